"""Reactor's own structlog lines, among whatever else the host logs."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import msgspec

from reactor import Agent, Usage
from reactor_handlers.logs.options import Part
from reactor_handlers.logs.readers.names import Names
from reactor_handlers.logs.readers.values import as_count, as_object, as_text, as_time
from reactor_handlers.logs.report import SessionReport, Step
from reactor_handlers.logs.rows import RowFollower
from reactor_handlers.logs.tally import Tally

_KINDS = {f"reactor.{kind}": kind for kind in ("transition", "stale", "ignored", "aborted")}
# Where log collectors put the line that they were given.
_ENVELOPES = ("jsonPayload", "textPayload", "message", "MESSAGE", "log", "_source")


def recognises(line: dict[str, Any]) -> bool:
    return _kind(_unwrapped(line)) is not None


def _unwrapped(line: dict[str, Any]) -> dict[str, Any]:
    for key in () if "trigger" in line else _ENVELOPES:
        inner = line.get(key)
        if isinstance(inner, str) and '"trigger"' in inner:
            with contextlib.suppress(ValueError, RecursionError):
                inner = msgspec.json.decode(inner[inner.index("{") :])
        if isinstance(inner, dict) and _kind(inner):
            return inner
    return line


def _kind(line: dict[str, Any]) -> str | None:
    if "trigger" not in line or type(line.get("seq")) is not int:
        return None
    for key in ("event", "message", "msg"):  # Hosts often rename it.
        if isinstance(name := line.get(key), str) and name.lower() in _KINDS:
            return _KINDS[name.lower()]
    return None


class _Session(RowFollower):
    seq = 0
    time: float | None = None


def read(part: Part) -> Iterator[SessionReport]:
    sessions: dict[str, _Session] = {}
    unchecked: set[str] = set()
    names = functools.cache(Names)
    for record in part.records:
        if record.number > part.options.until:
            break
        line = _unwrapped(as_object(record.value))
        if (kind := _kind(line)) is None:
            part.scanner.skip(record.value)
            continue
        session_id = as_text(line.get("session")) or part.id
        if not part.options.wants(session_id):
            continue
        if (session := sessions.get(session_id)) is None:
            name, given = as_text(line.get("machine")), part.options.machine
            machine = (
                Agent.machine if name == Agent.machine.name and not (given and given.name == name) else given
            )
            if machine is None and name not in unchecked:
                unchecked.add(name)
                part.scanner.warn(record.number, f"give --machine to check {name!r} against its rows")
            session = sessions[session_id] = _Session(
                part.tally(session_id, record.unit, machine), machine, None
            )
        session.tally.number = record.number
        if table := session.tally.session.machine:
            line["trigger"] = names(table).find(line["trigger"]) or line["trigger"]
        if not _take(session, line, kind):
            part.scanner.skip_kind("repeated line")
    yield from (session.close() for session in sessions.values())


def _take(session: _Session, line: dict[str, Any], kind: str) -> bool:
    tally, seq, time = session.tally, line["seq"], as_time(line.get("time"))
    if (seq, time) == (session.seq, session.time):
        return False
    source, event, target = (as_text(line.get(key)) for key in ("source", "trigger", "target"))
    if seq != session.seq + 1:
        _lose_track(session, seq)
    if seq == 1 and (machine := tally.session.machine):
        session.states = [machine.initial]
    session.seq, session.time = seq, time
    started: tuple[str, ...] = ()
    ended: tuple[str, ...] = ()
    if kind == "transition":
        started, ended = _count_calls(tally, line, target, time)
        if (source, target) == ("IDLE", "THINKING"):
            tally.turn()
        if "input_tokens" in line:
            tally.spend(Usage(as_count(line["input_tokens"]), as_count(line.get("output_tokens"))))
    outcomes = (as_text(line["outcome"]),) if "outcome" in line else ()
    step = Step(
        tally.number, tally.where, time, source, event, target, kind, line, (), 0, started, ended, outcomes
    )
    session.take_step(step)
    return True


def _lose_track(session: _Session, seq: int) -> None:
    tally = session.tally
    for call_id in tally.open_calls():
        tally.abandon(call_id)
    session.states = []
    if seq == 1:  # With no journal, a session that is opened again starts again.
        return
    tally.session.complete = False
    if not tally.session.events:
        tally.finding("gap", f"the log starts in mid-session, at record {seq}")
    else:
        tally.finding("gap", f"record {seq} follows record {session.seq}")


def _count_calls(
    tally: Tally, line: dict[str, Any], target: str, time: float | None
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    calls, ended = as_object(line.get("calls")), []
    for call_id, name in calls.items():
        tally.called(call_id, as_text(name), None, time)
    if "call_id" in line and line["trigger"] == "tool_result":
        ended.append(as_text(line["call_id"]))
        tally.answered(ended[0], as_text(line.get("status")), time)
    if target != "TOOL_CALL":
        for call_id in tally.open_calls():
            ended.append(call_id)
            tally.answered(call_id, "unknown", time)
    return tuple(f"tool:{each}" for each in calls), tuple(f"tool:{each}" for each in ended)
