"""Finds the first place where a run under today's agent parts from its recording."""

import dataclasses
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from reactor import Message
from reactor_handlers.logs.playing.script import GO_ON
from reactor_handlers.logs.report import SessionReport, Step


@dataclasses.dataclass(frozen=True, repr=False)
class Difference:
    """What was `recorded` at a place, and what happens there `today`. `number` is what `until` takes."""

    file: str
    session: str
    where: str
    number: int
    recorded: str
    today: str

    def __repr__(self) -> str:
        place = f"{self.file}, session {self.session}, {self.where}"
        return f"{place}: recorded: {self.recorded}; today: {self.today}"


class _Mark(NamedTuple):
    """Something that both runs must share."""

    value: Any
    words: str
    step: Step


def first_difference(recorded: SessionReport, today: SessionReport) -> Difference | None:
    # A transcript does not say how its turns ended, and playing one interrupts where a user cut in.
    unmarked = () if recorded.format == "journal" else ("done", "interrupted")
    old, new = _marks(recorded, unmarked, ends=not unmarked), _marks(today, unmarked, ends=True)
    for index, mark in enumerate(old):
        if index == len(new) or new[index].value != mark.value:
            words = new[index].words if index < len(new) else "the run goes no further"
            return Difference(
                recorded.file, recorded.id, mark.step.where, mark.step.number, mark.words, words
            )
    if len(new) > len(old) and (last := recorded.steps[-1]).target == "IDLE":
        return Difference(recorded.file, recorded.id, last.where, last.number, "the end", new[len(old)].words)
    return None


def _marks(session: SessionReport, unmarked: tuple[str, ...], ends: bool) -> list[_Mark]:
    taken = [step for step in session.steps if step.kind in ("transition", "problem")]
    results = {
        step.data.call_id: step
        for step in taken
        if step.event == "tool_result" and step.data and step.kind != "problem"
    }
    asked = {step.data.id: step.data for step in taken if step.event == "approval_needed"}
    final = {step.data.id: step.data for step in taken if step.event == "tool_started"}
    final |= {call_id: approval.call for call_id, approval in asked.items()}

    def marks_of(message: Message, step: Step) -> Iterator[_Mark]:
        calls = [(call.name, call.arguments) for call in message.tool_calls]
        value = message.role, message.text, message.source, message.status, calls
        yield _Mark(value, _describe(message), results.get(message.call_id or "", step))
        for call in message.tool_calls:
            arguments, approval = final.get(call.id, call).arguments, asked.get(call.id)
            words = f"{call.name} is called with {_short(json.dumps(arguments, ensure_ascii=False))}"
            words += f", and waits for approval ({approval.reason})" if approval else ""
            yield _Mark((arguments, bool(approval)), words, step)

    marks: list[_Mark] = []
    starts: list[int] = []
    for step in taken:
        if step.dropped:
            del marks[starts[-step.dropped] :], starts[-step.dropped :]
        for message in step.messages:
            starts.append(len(marks))
            marks += () if message == GO_ON else marks_of(message, step)
        for outcome in step.outcomes if ends else ():
            if outcome not in unmarked:
                reason = getattr(step.data, "reason", "")
                marks.append(_Mark(outcome, f"the turn ends {outcome}" + (reason and f" ({reason})"), step))
    return marks


def _describe(message: Message) -> str:
    if message.role == "tool":
        return (
            f"the result of {message.name or message.call_id} is {message.status}: {_short(message.text)!r}"
        )
    if message.tool_calls:
        return f"the model calls {', '.join(call.name for call in message.tool_calls)}"
    who = "the model" if message.role == "assistant" else message.source or "the user"
    return f"{who} says {_short(message.text)!r}"


def _short(text: str) -> str:
    return text if len(text) <= 120 else f"{text[:119]}…"
