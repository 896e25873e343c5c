"""`Run`: how a simulation went."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

from reactor.agent.pure.conversation import Conversation
from reactor.agent.pure.messages import Message
from reactor.agent.result import Result, result_of
from reactor.agent.saved import Recording
from reactor.errors import JournalError
from reactor.journal.memory import MemoryJournal
from reactor.testing.scenarios.scenario import Scenario
from reactor.testing.simulation.stage import Activity, Stage
from reactor.testing.simulation.store import Store
from reactor.testing.timelines.lanes import Mark, Span, Timeline, add_journal


class Problem(NamedTuple):
    """Something wrong with a run.

    Attributes:
        kind: A promise, one of your invariants, `Write first`, `Task left`, `Deadlock`, `Endless`, `Error`,
            `Expected` or `Unused`.
        message: What happened.
    """

    kind: str
    message: str

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}"


@dataclasses.dataclass(eq=False, repr=False)
class Run:
    """One simulated run. It is also what an invariant is given.

    Attributes:
        scenario: What was run. Simulating it again gives the same run.
        problems: What went wrong, if anything did.
        state: The last state.
        context: The last context: an agent's `Conversation`, or a plain machine's own.
        deps: What `deps` made for this run, as the run left it.
        journal: Every record that was written.
        error: The error that ended the run, if one did.
    """

    scenario: Scenario
    problems: list[Problem]
    state: str
    context: Any
    deps: Any
    journal: MemoryJournal
    error: BaseException | None
    _stage: Stage
    _store: Store
    _ties: list[float]

    def __repr__(self) -> str:
        faults = ", ".join(map(str, self.scenario.faults)) or "no faults"
        return f"<Run with {faults}: {'; '.join(map(str, self.problems)) or 'ok'}>"

    def __str__(self) -> str:
        return "\n".join([str(self.timeline), "", *map(str, self.problems)]).strip("\n")

    def __bool__(self) -> bool:
        return self.ok

    @property
    def ok(self) -> bool:
        """Whether there are no problems. It is the run's truth value too."""
        return not self.problems

    @property
    def messages(self) -> Sequence[Message]:
        """An agent's whole conversation."""
        return self.context.messages if isinstance(self.context, Conversation) else ()

    @property
    def results(self) -> list[Result[str]]:
        """An agent's finished turns, in order of ending."""
        c = self.context
        return [result_of(c, ending) for ending in c.endings] if isinstance(c, Conversation) else []

    def check(self) -> Self:
        """This run, if it has no problems. Otherwise raises `AssertionError`, with the timeline."""
        __tracebackhide__ = True
        if self.problems:
            raise AssertionError(f"{self.problems[0]}\n\n{self}")
        return self

    @functools.cached_property
    def timeline(self) -> Timeline:
        """The journal's timeline, with the children's lanes, and what only the simulation saw."""
        drawn = Timeline()
        for store in self._store.family():
            try:
                add_journal(drawn, Recording(store.memory), 0.0, store.name if store.key else "")
            except JournalError as error:
                drawn.marks.append(Mark(0.0, "fault", str(error)))
        if stays := [span for span in drawn.spans if span.status == "state"]:
            stays[-1].end = max(stays[-1].end, round(self._stage.life.now, 6))
        faults, marks = self.scenario.faults, []
        for index, time in self._stage.landed.items():
            fault, time = faults[index], round(time, 6)
            journalled = any(mark.time == time and mark.note.startswith("interrupt") for mark in drawn.marks)
            if fault.do not in ("message", "news", "event") and not (
                fault.do.startswith("inter") and journalled
            ):
                marks.append(Mark(time, "fault", str(fault)))
            if fault.do == "crash":
                _cut_at(drawn, time, time + fault.takes)
        drawn.marks = sorted(marks + drawn.marks, key=lambda mark: mark.time)
        drawn.spans += (span for activity in self._stage.activities for span in _spans_of(activity))
        return drawn


def _spans_of(activity: Activity) -> Iterator[Span]:
    """What a journal does not show of an activity."""
    start, end = (
        round(activity.start, 6),
        round(activity.life.now if activity.end is None else activity.end, 6),
    )
    status = (
        "ok" if activity.returned else "cut off" if activity.cancelled or activity.end is None else "error"
    )
    if end == start:
        return
    if activity.kind in ("hook", "write", "callback"):
        yield Span(activity.kind, start, end, status, activity.name)
    elif activity.kind == "cleanup":
        yield Span("cleanup", start, end, "ok")
    elif activity.kind == "work":
        yield Span(f"{activity.name} (work)", start, end, status)
    elif activity.cancelled and activity.returned:
        lane = f"{activity.name or activity.kind} (late)"
        yield Span(lane, start, end, "stale", "it went on after it was cancelled")
    for (since, callee), (until, _) in itertools.pairwise([*activity.awaited, (end, "")]):
        if callee:
            yield Span(f"{activity.name} awaits", since, until, status if until == end else "ok", callee)


def _cut_at(drawn: Timeline, crash: float, restart: float) -> None:
    """A journal shows work that a crash cut off as lasting through the downtime."""
    for span in tuple(drawn.spans):
        if span.status != "state" and span.start <= crash <= restart <= span.end and span.start < restart:
            if span.end > restart:
                drawn.spans.append(dataclasses.replace(span, start=restart))
                span.status, span.note = "cut off", "by the crash"
            span.end = crash
