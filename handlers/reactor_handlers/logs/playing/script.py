"""Turns a recorded session into cues: what came from outside, and what each piece of work answered."""

import dataclasses
import math
from collections import defaultdict, deque
from typing import Any

from reactor import Abort, Deny, Message, ModelError, Reply, ToolResult, UserMessage
from reactor_handlers.logs.report import SessionReport, Step

GO_ON = UserMessage("Go on.", source="playback")
"""Starts a turn where a transcript has a reply to nothing."""

_TIMEOUTS = ("model_timeout", "stall_timeout", "turn_timeout", "tool_timeout", "approval_timeout")
_MARGIN = 0.001


@dataclasses.dataclass
class Cue:
    """How a piece of work ended. Cues and actions take their turns in `order`.

    Attributes:
        seconds: How long it took.
        value: What it returned or raised. None if it was cut off.
        text: What a model streamed without finishing.
        stalls: The model went silent.
    """

    order: float
    seconds: float = 0.0
    value: Any = None
    text: str = ""
    stalls: bool = False


@dataclasses.dataclass
class Action:
    """A message or an interrupt from outside.

    Attributes:
        seconds: The time since the event before it.
        when_idle: It came between turns.
        message: With none, it is an interrupt, and `stop` has the details.
        mode: `queue`, `steer` or `note`, as the table has them, or `interrupt`.
    """

    order: float
    seconds: float
    when_idle: bool
    message: UserMessage | None = None
    mode: str = "queue"
    id: str | None = None
    stop: Any = None


class Script:
    """`model` and `respond` have each turn's cues, by how many had ended as it began. `calls` is by token."""

    def __init__(self, session: SessionReport, timed: bool) -> None:
        self.actions: deque[Action] = deque()
        self.model: defaultdict[int, deque[Cue]] = defaultdict(deque)
        self.respond: defaultdict[int, deque[Cue]] = defaultdict(deque)
        self.summaries: dict[float, Any] = {}
        self.calls: dict[str, Cue] = {}
        self._timed = timed
        if session.format == "journal":
            self._from_journal([step for step in session.steps if step.kind == "transition"])
        else:
            self._from_transcript(session)

    def _from_journal(self, steps: list[Step]) -> None:
        began: dict[str, float] = {}
        ended, turn, summary, previous, turn_began = 0, 0, None, 0.0, 0.0
        for order, step in enumerate(steps):
            time = step.time or 0.0
            if step.event == "resumed":
                began, turn_began = dict.fromkeys(began, time), turn_began + time - previous
            elif step.event == "compacted":
                summary = step.data
            elif step.event in ("message_accepted", "interrupt"):
                self.actions.append(_action(step, order, self._seconds(previous, time)))
            elif step.event == "tool_result":
                self._add_late_result(step.data)
            for token in step.ended:
                seconds = self._seconds(began.pop(token, time), time)
                if step.event in _TIMEOUTS and self._timed:
                    # Hooks and the loop took some of the turn's time, and here they take none.
                    seconds = (time - turn_began if step.event == "turn_timeout" else seconds) + _MARGIN
                cue = self._add(token, turn, Cue(order, seconds), step)
                if token.startswith("model:") and summary:
                    self.summaries[cue.order], summary = summary, None
            began |= dict.fromkeys(step.started, time)
            ended, previous = ended + len(step.outcomes), time
            if step.source == "IDLE":
                turn, turn_began = ended, time
        for token in began:
            self._add(token, turn, Cue(math.inf), None)

    def _add(self, token: str, turn: int, cue: Cue, end: Step | None) -> Cue:
        kind, event = token.partition(":")[0], end.event if end else None
        data: Any = end.data if end else None
        if kind == "model":
            if end:
                self._end_of_model(cue, end)
            if event not in ("aborted", "failed") or data.instead_of:  # Or else a hook came before the model.
                self.model[turn].append(cue)
        elif kind == "respond":
            cue.value = RuntimeError(data.reason) if event == "failed" else event == "response_sent" or None
            self.respond[turn].append(cue)
        elif kind == "tool":
            # A turn that is stopped keeps a finished result that a hook was holding up.
            results = [data] if event == "tool_result" else getattr(data, "results", ())
            cue.value = next((each for each in results if f"tool:{each.call_id}" == token), None)
            cue.order += 0.25 if cue.value is None else -0.25
            self.calls[token] = cue
        elif kind == "approval":
            refused = event == "refused" or (event == "approval_timeout" and not self._timed)
            cue.value = Deny(data.reason) if refused else event == "approved" or None
            self.calls[token] = cue
        return cue

    def _add_late_result(self, result: ToolResult) -> None:
        """The table gives a call its result after a timeout or a crash has ended it."""
        cue = self.calls.get(f"tool:{result.call_id}")
        if cue and not (self._timed and result.status == "timeout"):
            cue.value = result

    def _end_of_model(self, cue: Cue, end: Step) -> None:
        data = end.data
        cue.text, cue.stalls = getattr(data, "text", ""), end.event == "stall_timeout"
        if end.event in ("tool_needed", "ready_to_respond", "denied"):
            cue.value = next((each for each in end.messages if isinstance(each, Reply)), None)
        elif end.event in ("model_failed", "failed"):
            wait = data.retry_after if self._timed else 0
            cue.value = ModelError(data.reason, retryable=data.passing, retry_after=wait)
        elif end.event == "aborted":
            cue.value = Abort(data.reason)
        elif end.event in _TIMEOUTS and not self._timed:
            cue.value = ModelError(end.event, retryable=end.target == "THINKING", retry_after=0)
        elif reply := getattr(data, "reply", None):
            cue.text = reply.text

    def _from_transcript(self, session: SessionReport) -> None:
        seconds = self._durations(session.steps)
        messages = [*session.messages, *session.early_results]
        turn, busy, in_batch, last_result = -1, False, False, 0
        for order, message in enumerate(messages):
            answered = order + 1 < len(messages) and messages[order + 1].role == "assistant"
            if message.role == "tool":
                self.calls[f"tool:{message.call_id}"] = Cue(order, seconds.get(id(message), 0.0), message)
                in_batch, last_result = True, order
            elif message.role == "assistant":
                if not busy:
                    self.actions.append(Action(order - 0.5, 0.0, True, GO_ON, "steer"))
                    turn += 1
                self.model[turn].append(Cue(order, seconds.get(id(message), 0.0), message))
                self.calls |= {f"tool:{call.id}": Cue(math.inf) for call in message.tool_calls}
                busy, in_batch = bool(message.tool_calls), False
            elif (
                message.source and in_batch
            ):  # It must be accepted before the batch ends and the model is asked.
                self.actions.append(Action(last_result - 0.5, 0.0, False, message, "note"))
            else:
                if busy:
                    self.actions.append(Action(order, 0.0, False))
                busy, in_batch = answered or not message.source, False
                self.actions.append(Action(order, 0.0, True, message, "steer" if busy else "note"))
                turn += busy

    def _durations(self, steps: list[Step]) -> dict[int, float]:
        """How long each reply and result took to come, by the message's `id`."""
        seconds, previous, asked = {}, None, None
        for step in steps:
            message: Message | None = step.data if step.event == "tool_result" else None
            if message:
                seconds[id(message)] = self._seconds(asked, step.time)
            elif step.messages and isinstance(step.messages[0], Reply):
                seconds[id(step.messages[0])], asked = self._seconds(previous, step.time), step.time
            previous = step.time
        return seconds

    def _seconds(self, since: float | None, until: float | None) -> float:
        return max(until - since, 0.0) if self._timed and since is not None and until is not None else 0.0


def _action(step: Step, order: int, seconds: float) -> Action:
    idle = step.source == "IDLE"
    incoming = step.data if step.event == "message_accepted" else step.data and step.data.then
    if not incoming:
        return Action(order, seconds, False, stop=step.data)
    mode = "interrupt" if step.event == "interrupt" else incoming.mode
    return Action(order, 0.0 if idle else seconds, idle, incoming.message, mode, incoming.id)
