"""Adds up one session as its events go by: counts, times, tokens, problems and findings."""

from collections.abc import Iterable
from typing import Any

import msgspec

from reactor import Conversation, Machine, Message, Usage, core
from reactor_handlers.logs.report import (
    INVALID,
    Finding,
    FindingKind,
    Problem,
    SessionReport,
    Step,
    ToolTotals,
)

LISTED_FINDINGS = 100
REPEATS = 3
_REMEMBERED_CALLS = 10_000
_NOTABLE: dict[str, FindingKind] = {
    "interrupt": "interrupt",
    "timeout": "timeout",
    "tool_timeout": "timeout",
    "model_timeout": "timeout",
    "stall_timeout": "timeout",
    "turn_timeout": "timeout",
    "approval_timeout": "timeout",
    "retry": "retry",
    "max_steps": "limit",
    "budget": "limit",
    "failed": "failure",
    "model_failed": "failure",
    "aborted": "failure",
    "denied": "denial",
    "refused": "denial",
    "resumed": "resume",
    "compacted": "compaction",
    "rewind": "rewind",
}
_canonical = msgspec.json.Encoder(order="deterministic").encode


class Tally:
    """A reader sets `number` to each record's place, and then says what happened there."""

    __slots__ = ("_began", "_open", "_repeats", "_time", "keeps", "number", "session", "unit")

    def __init__(self, session: SessionReport, unit: str, keeps: bool) -> None:
        self.session, self.unit, self.keeps = session, unit, keeps
        self.number = 0
        self._began: float | None = None
        self._time: float | None = None
        self._open: dict[str, tuple[str, float | None]] = {}
        self._repeats: dict[int, int] = {}

    @property
    def where(self) -> str:
        return f"{self.unit} {self.number}"

    def event(self, time: float | None, source: str, event: str, data: Any = None) -> None:
        """Count a step. Its problems and its calls are told before it."""
        session, last = self.session, self._time
        if time is not None:
            if last is None:
                self._began = self._time = time
            elif time > last:
                by_state = session.seconds_by_state
                by_state[source] = by_state.get(source, 0.0) + time - last
                self._time = time
        if event in _NOTABLE:
            self.finding(_NOTABLE[event], f"{event} in {source}{self._detail(data)}")
        session.events += 1

    def stale(self) -> None:
        self.session.events += 1

    def turn(self) -> None:
        self.session.turns += 1
        self._repeats.clear()

    def called(self, call_id: str, name: str, arguments: Any, time: float | None) -> None:
        session = self.session
        session.tool_calls += 1
        if (totals := session.tools.get(name)) is None:
            totals = session.tools[name] = ToolTotals()
        totals.calls += 1
        self._open[call_id] = name, time
        if arguments is not None:
            repeats = self._repeats
            if len(repeats) > _REMEMBERED_CALLS:
                repeats.clear()
            key = hash((name, _canonical(arguments)))
            repeats[key] = count = repeats.get(key, 0) + 1
            if count == REPEATS:
                self.finding("repeat", f"{name} is called {REPEATS} times in a turn with the same arguments")

    def answered(self, call_id: str | None, status: str, time: float | None) -> None:
        self.session.tool_results += 1
        if call_id is not None and (call := self._open.pop(call_id, None)):
            name, since = call
            totals = self.session.tools[name]
            if time is not None and since is not None and time > since:
                totals.seconds += time - since
            if status != "ok":
                totals.failures += 1
                if status == "denied":
                    self.finding("denial", f"call {call_id} ({name}) was denied")

    def open_calls(self) -> list[str]:
        return list(self._open)

    def abandon(self, call_id: str) -> None:
        """Stop waiting for a result that the log does not have."""
        self._open.pop(call_id, None)

    def spend(self, usage: Usage | None) -> None:
        self.session.usage += usage

    def problem(
        self,
        state: str,
        event: str,
        message: str,
        expected: Iterable[str],
        call_id: str | None = None,
        call_where: str | None = None,
    ) -> None:
        step = self.session.events
        found = Problem(self.where, str(state), event, call_id, message, tuple(expected), step, call_where)
        self.session.problems.append(found)

    def finding(self, kind: FindingKind, message: str) -> None:
        session = self.session
        count = session.finding_counts[kind] = session.finding_counts.get(kind, 0) + 1
        if count <= LISTED_FINDINGS:
            session.findings.append(Finding(kind, self.where, message, session.events))

    def close(self, state: str) -> SessionReport:
        session = self.session
        session.events -= 1  # What is still open belongs to the last step.
        for call_id, (name, _) in self._open.items():
            self.finding("open_call", f"call {call_id} ({name}) has no result yet")
        session.events += 1
        session.valid = not session.problems
        session.state = str(state) if session.valid else INVALID
        if self._time is not None and self._began is not None:
            session.seconds = self._time - self._began
        return session

    def _detail(self, data: Any) -> str:
        if isinstance(data, str) and data in self._open:
            return f": call {data} ({self._open[data][0]})"
        reason = data if isinstance(data, str) else getattr(data, "reason", None)
        return f": {reason[:300]}" if isinstance(reason, str) and reason else ""


def new_session(id: str, file: str, format: str, machine: Machine[Any] | None) -> SessionReport:
    return SessionReport(id=id, file=file, format=format, state="", machine=machine)


def step_of(
    number: int, where: str, time: float | None, before: core.Snapshot[Any], taken: core.Step[Any]
) -> Step:
    """A step of the core, as a report keeps it."""
    old, new = before.context, taken.snapshot.context
    added: tuple[Message, ...] = ()
    outcomes: tuple[str, ...] = ()
    dropped = 0
    if isinstance(new, Conversation):
        count = len(old.messages)
        # An interrupt cuts the last reply down to what was delivered.
        dropped = int(count > 0 and new.messages[count - 1 : count] != [old.messages[-1]])
        added = tuple(new.messages[count - dropped :])
        outcomes = tuple(ending.outcome for ending in new.endings[len(old.endings) :])
    event = taken.event
    return Step(
        number, where, time, str(before.state), str(event.name), str(taken.snapshot.state), taken.kind,
        event.data, added, dropped, taken.start, taken.cancel, outcomes,
    )  # fmt: skip
