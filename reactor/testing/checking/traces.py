"""Tells a trace as a journal, and as a scenario that `simulate` can play on the real loop."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from reactor.agent.pure.events import Seed
from reactor.agent.pure.inbox import MESSAGES
from reactor.core import Snapshot, Step, begin, step
from reactor.errors import ReactorError
from reactor.journal.codec import encode
from reactor.machine.parts import INTERRUPT
from reactor.machine.table import Machine
from reactor.runtime.writer import header_of, record_of
from reactor.testing.scenarios.scenario import Behaviour, EventLine, Fault, Scenario

_TIMEOUTS = ("turn_timeout", "model_timeout", "stall_timeout", "tool_timeout", "approval_timeout")
_LONG = 60.0  # Longer than all the rest of a trace, so that no other timer of its kind fires first.


def record(before: Snapshot[Any], taken: Step[Any]) -> bytes:
    event = taken.event
    echoes = event is before.plan.due and event.name in MESSAGES  # The journal has that message already.
    return record_of(taken, b"" if event.data is None or echoes or not taken.route else encode(event.data))


def agent_scenario(machine: Machine[Any], seed: Seed, trace: Sequence[Step[Any]]) -> Scenario | None:
    """The walk ignores time, so this picks times, and timeouts, under which the same events happen."""
    try:
        lifted: dict[str, Any] = dict.fromkeys(_TIMEOUTS)
        limits = dataclasses.replace(seed.settings.limits, **lifted | _retime(machine, seed, trace)[1])
        seed = replace(seed, settings=replace(seed.settings, limits=limits))
        return Scenario.from_journal(_retime(machine, seed, trace)[0])
    except (ReactorError, ValueError):  # A faulty table can write what no scenario says.
        return None


def _retime(
    machine: Machine[Any], seed: Seed, trace: Sequence[Step[Any]]
) -> tuple[list[bytes], dict[str, float]]:
    """The trace's journal, and how long each kind of timeout had run when it first fired."""
    taken = begin(machine, seed, 0.0)
    lines, ran = [header_of(machine, "check", encode(seed), taken)], dict[str, float]()
    for event in (each.event for each in trace):
        before, time = taken.snapshot, taken.snapshot.time + 1
        if before.plan.due == event:
            event, time = before.plan.due, before.time
        elif timer := before.plan.timers.get(event.token or ""):
            limit = getattr(seed.settings.limits, event.name, None)
            time = before.time + _LONG if limit else max(timer.deadline, before.time)
            if limit:
                ran.setdefault(event.name, time - timer.deadline + limit)
        taken = step(machine, before, event, time)
        lines.append(record(before, taken))
    return lines, ran


def machine_scenario(first: Step[Any], trace: Sequence[Step[Any]], with_data: bool) -> Scenario:
    """Every state's work hangs, and the events that it would end with are sent in its place."""
    script, faults, now = [], [], 0.0
    deadlines = {token: timer.deadline for token, timer in first.snapshot.plan.timers.items()}
    for taken in trace:
        event, timers = taken.event, taken.snapshot.plan.timers
        if event.token in deadlines:
            now = max(now, deadlines[event.token])
        else:
            now = round(now + min([1.0, *((each - now) / 2 for each in deadlines.values() if each > now)]), 6)
            if event.name == INTERRUPT:
                faults.append(Fault("interrupt", now))
            else:
                script.append(EventLine(event.name, event.data if with_data else None, now))
        deadlines = {token: deadlines.get(token, now + timer.deadline) for token, timer in timers.items()}
    working = (job.owner or "" for each in (first, *trace) for job in each.snapshot.plan.jobs.values())
    states = dict.fromkeys(working, Behaviour(hangs=True))
    until = now + min([1.0, *((each - now) / 2 for each in deadlines.values() if each > now)])
    return Scenario(script, faults, states=states, context=first.snapshot.context, until=until)
