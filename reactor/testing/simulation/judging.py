"""Finds what is wrong with a finished simulation."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from reactor.agent.pure.conversation import Conversation
from reactor.errors import describe
from reactor.machine.types import name_of
from reactor.suggestions import did_you_mean
from reactor.testing.scenarios.moments import KINDS, Point, read_moment
from reactor.testing.scenarios.scenario import EventLine, Expect, UserLine
from reactor.testing.simulation import audit
from reactor.testing.simulation.event_loop import NO_NETWORK, SimulatedLoop
from reactor.testing.simulation.hosts import AgentHost, Host
from reactor.testing.simulation.run import Problem, Run
from reactor.testing.simulation.stage import Activity
from reactor.testing.timelines.drawing import clock_time
from reactor.testing.waiting import frames_of, own_wait

Invariant = Callable[[Run], object]


def judge(host: Host, lives: Sequence[SimulatedLoop], invariants: Sequence[Invariant], strict: bool) -> Run:
    stage, store, scenario = host.stage, host.store, host.stage.scenario
    found = [*stage.breaches, *_unfinished(host)]
    for each in store.family():
        found += audit.breaches_in(stage, each)
    state, context = (host.loop.snapshot.state, host.loop.snapshot.context) if host.loop else ("", None)
    if isinstance(context, Conversation):
        lost = [id for id in host.acknowledged if context.accepted.find(id) is None]
        found += [("Heard", f"sending {id} returned, but the journal does not hold it") for id in lost]
    if host.error and scenario.expect.error is None:
        found.append(("Error", f"the run ended with {describe(host.error)}"))
    for life in lives:
        found += [("Error", NO_NETWORK)] if life.reached_out else []
        for report in life.errors:
            cause = f": {describe(report['exception'])}" if "exception" in report else ""
            found += [("Error", report["message"] + cause)] if "handle" in report else []
    ties = [tie for life in lives for tie in life.ties]
    run = Run(scenario, [], state, context, host.deps, store.memory, host.error, stage, store, ties)
    found += _broken_invariants(run, invariants)
    if strict:
        found += _unexpected(run, scenario.expect, host)
        found += (("Unused", how) for how in _unused(host, ties))
        if isinstance(host, AgentHost) and scenario.expect.statuses is None:
            found += (("Error", f"{how} (if that is meant, set `expect.statuses`)") for how in _slips(host))
    run.problems += map(Problem._make, dict.fromkeys(found))
    return run


def _unfinished(host: Host) -> Iterator[audit.Breach]:
    life = host.stage.life
    if host.finished:
        for task in life.tasks:
            error = task.exception() if task.done() and not task.cancelled() else None
            if error and task.get_name().startswith(("reactor ", "host")):
                yield "Error", f"the task {task.get_name()!r} ended with {describe(error)}"
        return
    for task in life.tasks:  # What is not an `Exception`, such as `pytest.fail`, ends the host's own task.
        if task.get_name() == "host" and task.done() and not task.cancelled() and (error := task.exception()):
            yield "Error", f"the run ended with {describe(error)}"
            return
    waiting = [_waiting(each) for each in host.stage.activities if each.life is life and each.end is None]
    state = host.loop.snapshot.state if host.loop else "its first state"
    if life.ticks_left < 0:
        advice = "set `until` for a machine that is meant to"
        yield (
            "Endless",
            "; ".join([f"the run is still going at {clock_time(life.now)}, in {state}", *waiting, advice]),
        )
    else:
        blocked = "the block's end waits" if host.loop and host.loop.closed else f"the run waits in {state}"
        yield "Deadlock", "; ".join([f"{blocked}, and no timeout is left", *waiting])


def _waiting(activity: Activity) -> str:
    """Who waits for what: the innermost line of the user's own code, and the call that it is in."""
    _, place = own_wait(frames_of(activity.steps))
    if activity.spoiled or not place:
        since = activity.waits[-1][0] if activity.waits else activity.start
        return f"{activity} has hung since {clock_time(since)}"
    return f"{activity} waits{place}"


def _broken_invariants(run: Run, invariants: Sequence[Invariant]) -> Iterator[audit.Breach]:
    for invariant in invariants:
        try:
            held = invariant(run)
        except AssertionError as error:
            yield name_of(invariant), str(error).partition("\n")[0] or "an assertion failed"
        except Exception as error:
            yield name_of(invariant), f"it raised {describe(error)}"
        else:
            if hasattr(held, "__await__"):
                getattr(held, "close", bool)()
                yield name_of(invariant), "an invariant is a plain function, not an async one"
            elif held is not None and not held:
                yield name_of(invariant), "it does not hold"


def _unexpected(run: Run, expect: Expect, host: Host) -> Iterator[audit.Breach]:
    replies = [message.text for message in run.messages if message.role == "assistant"]
    facts: dict[str, Any] = {
        "outcomes": [result.outcome for result in run.results],
        "statuses": [message.status for message in run.messages if message.role == "tool"],
        "text": replies[-1] if replies else "",
        "state": run.state,
    }
    for name, fact in facts.items():
        wanted = getattr(expect, name)
        if wanted is not None and (wanted := list(wanted) if isinstance(fact, list) else wanted) != fact:
            yield "Expected", f"{name} {wanted!r}, but got {fact!r}"
    if expect.error is not None and not (run.error and expect.error in describe(run.error)):
        yield (
            "Expected",
            f"an error with {expect.error!r}, but got {describe(run.error) if run.error else 'none'}",
        )
    took = host.loop.snapshot.time if host.loop else 0
    if expect.within is not None and took > expect.within:
        yield "Expected", f"an end within {clock_time(expect.within)}, but it came at {clock_time(took)}"


def _slips(host: AgentHost) -> Iterator[str]:
    """The agent takes these in its stride, so a search would pass without having run the tool's code."""
    yield from host.part.misfits()
    for activity in host.stage.activities:
        if activity.kind == "tool" and activity.slip:
            yield f"{activity} raised {activity.slip}"


def _unused(host: Host, ties: Sequence[float]) -> Iterator[str]:
    """A fault that never lands would make a test pass for no reason."""
    stage = host.stage
    if not host.finished or host.error:
        return
    names = dict.fromkeys([*KINDS, *(each.name for each in stage.activities if each.name)])
    for index, fault in enumerate(stage.scenario.faults):
        if index in stage.landed or (fault.do == "swap" and fault.at in ties):
            continue
        why = "no two timers were due" if fault.do == "swap" else "the run was over, or no work was running"
        if isinstance(point := read_moment(fault.at), Point):
            count = sum(point.what in (each.kind, each.name) for each in stage.activities)
            why = (
                f"the run has only {count} of {point.what!r}"
                if count < point.number
                else "it has no such wait"
            )
            if point.what not in names:
                why = f"nothing named {point.what!r} ran{did_you_mean(point.what, names)}"
        yield f"the fault '{fault}' never landed: {why}"
    if not stage.scenario.faults:
        for name in stage.scenario.children:
            if name not in stage.children:
                yield f"no child agent named {name!r} ran{did_you_mean(name, stage.children)}"
        for id, line in host.unsent.items():
            yield f"{_named(id, line)} was never sent: the run came to rest without a row for it"
        if host.loop and host.loop.policy.is_plain and stage.scenario.expect == Expect():
            yield from (
                f"{_named(id, host.lines[id])} was refused: {why}" for id, why in host.refused.items()
            )


def _named(id: str, line: UserLine | EventLine) -> str:
    what = line.event if isinstance(line, EventLine) else line.text
    return f"{what!r} ({id.replace('-', ' ')} of the script)"
