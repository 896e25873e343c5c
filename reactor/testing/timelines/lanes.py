"""A run as lanes over time: one for the model, one for each tool, and marks for what came from outside."""

import dataclasses
from typing import Any

from reactor.agent.pure.conversation import Conversation
from reactor.agent.pure.events import Incoming, Stop
from reactor.agent.pure.messages import Reply, ToolResult
from reactor.agent.saved import Recording, Source
from reactor.core import Job, Snapshot, Step, tokens
from reactor.journal.records import Record

_MARKED = ("interrupt", "resumed", "compact")
_ENDED_BY = {"model_failed": "error", "failed": "error", "denied": "denied", "refused": "denied"}


@dataclasses.dataclass
class Span:
    """A piece of work, or a stay in a state. `status` is a tool result's, `running`, or `state`."""

    lane: str
    start: float
    end: float
    status: str = "running"
    note: str = ""

    @property
    def words(self) -> str:
        """How it ended."""
        return (
            (self.note or "ok") if self.status == "ok" else ": ".join(filter(None, (self.status, self.note)))
        )


@dataclasses.dataclass(frozen=True)
class Mark:
    """An instant: a `message`, an `outcome`, a `fault`, or a plain machine's `event`."""

    time: float
    kind: str
    note: str


@dataclasses.dataclass
class Timeline:
    """What happened when, in seconds from the journal's first record. `str()` draws it as text."""

    spans: list[Span] = dataclasses.field(default_factory=list)
    marks: list[Mark] = dataclasses.field(default_factory=list)

    def __str__(self) -> str:
        return self.to_text()

    def to_text(self, width: int = 100, *, color: bool = False, most: int | None = 60) -> str:
        """The lanes, then what happened in words, cut to `most` lines. `color` adds terminal colours."""
        from reactor.testing.timelines.drawing import draw_text

        return draw_text(self, width, color, most)

    def to_svg(self, title: str = "") -> str:
        """The lanes as a picture."""
        from reactor.testing.timelines.picture import draw_svg

        return draw_svg(self, title)


def timeline(journal: Source) -> Timeline:
    """The timeline of any journal: a path, a `MemoryJournal` or its lines.

    Raises:
        JournalError: Naming the line that is damaged.
    """
    recording, drawn = Recording(journal), Timeline()
    add_journal(drawn, recording, recording.header.time)
    return drawn


def add_journal(drawn: Timeline, recording: Recording, origin: float, child: str = "") -> None:
    """Add a journal's lanes. A child's are named after it, and its marks are left out."""
    lanes = _Lanes(origin, recording.header.time)
    before = recording.first.snapshot if recording.first else None
    if before is None:
        lanes.enter(recording.header.state)
    for record, step in recording:
        lanes.advance(record.time)
        if step and before:
            lanes.agent_step(before, step)
            before = step.snapshot
        else:
            lanes.machine_record(record)
    for span in lanes.open.values():
        span.end = lanes.now
    drawn.spans += [dataclasses.replace(s, lane=f"{child}/{s.lane}") if child else s for s in lanes.spans]
    drawn.marks += [] if child else lanes.marks


class _Lanes:
    def __init__(self, origin: float, start: float) -> None:
        self.spans: list[Span] = []
        self.marks: list[Mark] = []
        self.open: dict[str, Span] = {}
        self._origin = origin
        self.advance(start)

    def advance(self, time: float) -> None:
        self.now = round(time - self._origin, 6)

    def _begin(self, token: str, lane: str) -> Span:
        self.spans.append(span := Span(lane, self.now, self.now))
        self.open[token] = span
        return span

    def _mark(self, kind: str, note: str) -> None:
        self.marks.append(Mark(self.now, kind, note))

    def enter(self, state: str) -> None:
        if stay := self.open.get(""):
            stay.end = self.now
        self._begin("", state).status = "state"

    def machine_record(self, record: Record) -> None:
        moved = record.target != self.open[""].lane or record.start
        ending = (
            f" → {record.target}" if moved else "" if record.kind == "transition" else f" ({record.kind})"
        )
        trouble = record.event in ("interrupt", "timeout", "failed", "denied", "aborted")
        self._mark("fault" if trouble else "event", record.event + ending)
        if moved:
            self.enter(record.target)

    def agent_step(self, before: Snapshot[Conversation], step: Step[Conversation]) -> None:
        if step.kind != "transition":
            return
        old, new, event = before.context, step.snapshot.context, step.event
        stop = event.data if isinstance(event.data, Stop) else None
        if event.name in _MARKED and not (stop and stop.then):
            self._mark(
                "fault", event.name + (f": {stop.reason}" if stop and stop.reason != "interrupted" else "")
            )
        if isinstance(incoming := stop.then if stop else event.data, Incoming):
            how = " (interrupts)" if stop else " (steers)" if incoming.mode == "steer" else ""
            self._mark("message", f"{incoming.message.source or 'user'}{how}: {incoming.message.text}")
        for token in step.cancel:
            span = self.open.pop(token)
            span.end = self.now
            span.status, span.note = _ending(before.plan.jobs[token], token, step, old)
            if tokens.kind_of(token) == tokens.CHECK and span.start == span.end and span.status == "ok":
                self.spans.pop(
                    next(at for at in range(-1, -len(self.spans) - 1, -1) if self.spans[at] is span)
                )
        for call in () if old.calls else new.calls:
            if call.result:  # It was refused as the batch opened, so it never has a job.
                self.spans.append(
                    Span(call.call.name, self.now, self.now, call.result.status, call.result.text)
                )
        for token in step.start:
            self._begin(token, _lane(step.snapshot.plan.jobs[token]))
        for ending in new.endings[len(old.endings) :]:
            why = f": {ending.error}" if ending.error and ending.error != ending.outcome else ""
            self._mark("outcome", f"turn {ending.numbers[0]} {ending.outcome}{why}")


def _lane(job: Job) -> str:
    if job.kind in ("tool", "check"):
        return f"{job.subject.call.name}{' (hooks)' if job.kind == 'check' else ''}"
    return job.kind


def _ending(job: Job, token: str, step: Step[Conversation], old: Conversation) -> tuple[str, str]:
    """A job's status, and a few words on how it ended."""
    event, new = step.event, step.snapshot.context
    data: Any = event.data
    if job.kind in ("tool", "check"):
        results = [*(call.result for call in new.calls), *new.messages[len(old.messages) :]]
        for result in results:
            if isinstance(result, ToolResult) and result.call_id == job.subject.call.id:
                return result.status, result.text
        return "ok", ""
    if isinstance(data, Reply):
        calls = ", ".join(call.name for call in data.tool_calls)
        return "ok", f"calls {calls}" if calls else data.text
    words = getattr(data, "reason", None) or event.name
    if event.name.endswith("timeout"):
        return "timeout", event.name
    if event.name in _ENDED_BY:
        return _ENDED_BY[event.name], words
    if event.token == token or event.name == "approved":
        return "ok", ""
    return "cut off", f"after {data.text!r}" if getattr(data, "text", "") else ""
