"""The bars of the timeline: each piece of work, and each wait, from the step that began it to its last."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence

from reactor import ToolResult
from reactor_handlers.logs import Step

# By the part of a work token before its colon: the lane, and a label unless the call's tool gives one.
WORK = {
    "model": ("model", "model"),
    "compact": ("model", "compaction"),
    "tool": ("tool", "{}"),
    "check": ("wait", "hooks: {}"),
    "approval": ("wait", "approval: {}"),
    "respond": ("wait", "respond"),
}
# A log that names no work of a lane still says when the agent was in that lane's state.
BY_STATE = {"THINKING": ("model", "model"), "TOOL_CALL": ("tool", "tools")}
FINISHES = ("tool_needed", "ready_to_respond", "compacted", "tool_result")
TONES = {"ok": "", "error": "problem", "failed": "problem"}


@dataclasses.dataclass
class Span:
    lane: str
    label: str
    first: int
    last: int
    status: str = ""
    tone: str = ""

    def end_as(self, status: str) -> None:
        self.status, self.tone = "" if status == "ok" else status, tone_of(status)


def tone_of(status: str) -> str:
    return TONES.get(status, "notable")


def spans_of(steps: Sequence[Step], tools: Mapping[str, str], is_agent: bool) -> list[Span]:
    """In order of beginning. `tools` gives the tool's name for a call's id."""
    if not is_agent:
        return [Span("state", state, first, last) for state, first, last in _stays(steps)]
    spans = _work(steps, tools)
    lanes = {span.lane for span in spans}
    for state, first, last in _stays(steps):
        if state == "IDLE" and first < last:
            spans.append(Span("wait", "idle", first, last))
        elif state in BY_STATE and BY_STATE[state][0] not in lanes:
            spans.append(Span(*BY_STATE[state], first, last))
    for index, step in enumerate(steps):
        if step.event == "retry" and step.kind == "transition":
            failed = next(
                (n for n in range(index - 1, -1, -1) if steps[n].event != "message_accepted"), index
            )
            spans.append(Span("wait", "back-off", failed, index))
    return sorted(spans, key=lambda span: span.first)


def _stays(steps: Sequence[Step]) -> Iterator[tuple[str, int, int]]:
    first = 0
    for state, run in itertools.groupby(step.target for step in steps):
        after = first + len(list(run))
        yield state, first, min(after, len(steps) - 1)
        first = after


def _work(steps: Sequence[Step], tools: Mapping[str, str]) -> list[Span]:
    spans: list[Span] = []
    running: dict[str, Span] = {}
    latest: dict[str, Span] = {}
    for index, step in enumerate(steps):
        for token in step.ended:
            if span := running.pop(token, None):
                span.last = index
                cut = span.lane != "wait" and step.event not in FINISHES
                span.end_as(step.event.removeprefix("model_") if cut else "ok")
        # A call's result may come after its work has ended, as it does at a timeout.
        for id, status in _statuses(step).items():
            if (span := latest.get(f"tool:{id}")) and f"tool:{id}" not in running:
                span.end_as(status)
        for token in step.started:
            kind, _, id = token.partition(":")
            if kind in WORK and token not in running:
                lane, label = WORK[kind]
                span = Span(lane, label.format(tools.get(id.partition("/")[0], id)), index, len(steps) - 1)
                span.end_as("unfinished")
                running[token] = latest[token] = span
                spans.append(span)
    return spans


def _statuses(step: Step) -> dict[str, str]:
    """How the calls that a step answered came out, by id."""
    if isinstance(step.data, dict) and "call_id" in step.data:  # A structlog line.
        return {str(step.data["call_id"]): str(step.data.get("status", "ok"))}
    return {each.call_id: each.status for each in (*step.messages, step.data) if isinstance(each, ToolResult)}
