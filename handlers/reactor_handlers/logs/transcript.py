"""Takes a transcript's entries through the turn table, and goes on after each that it will not take."""

from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from reactor import FIVE_ROWS, Agent, Event, Message, Reply, ToolCall, ToolResult, Usage, UserMessage, core
from reactor_handlers.logs.entries import Entry, Happening, Rewind
from reactor_handlers.logs.report import SessionReport, Step
from reactor_handlers.logs.tally import Tally, step_of

NO_RESULT = "No result was recorded for this call. It may or may not have taken effect."
TABLE = Agent.machine
_DATA = TABLE.data_types
_REMEMBERED = 1000

# The table starts a turn only with a message and ends one only with a reply. A transcript may have neither.
_GO_ON, _SILENCE = UserMessage(source="replay"), Reply()
_NO_LIMITS = {"max_steps": None, "token_budget": None, "max_parallel_tools": None, "model_retries": 0}
_SEED: Any = msgspec.convert({"settings": {"limits": _NO_LIMITS}}, TABLE.context_type)
_TRAITS = msgspec.convert({"limits": {}, "tools": {"": {}}}, _DATA["resumed"]).tools[""]


class Call(Struct):
    """A call as the transcript has it. `id` is the table's, which is unique."""

    call: ToolCall
    id: str
    entry: Entry
    result: Entry | None = None
    problem: int | None = None


class Stray(Struct):
    """A result that answers no open call."""

    entry: Entry
    call_id: str
    kind: Literal["orphan", "second", "late"]
    call: Call | None


class Follower:
    """Follows one session. If its tally keeps steps, `batches` and `strays` say how its results pair up."""

    def __init__(self, tally: Tally, *, unique_ids: bool = False) -> None:
        self.tally, self._unique_ids = tally, unique_ids
        self.batches: list[tuple[Entry, list[Call]]] = []
        self.strays: list[Stray] = []
        self._snapshot = core.begin(TABLE, _SEED, 0.0).snapshot
        self._open: list[Call] = []
        self._closed: dict[str, Call] = {}
        self._lengths: list[tuple[int, int]] = []
        self._time: float | None = None
        self._goes_on = False

    def take(self, entry: Entry) -> None:
        item, tally = entry.item, self.tally
        if isinstance(item, Usage):
            return tally.spend(item)
        if isinstance(item, UserMessage) and item.source == "system" and not tally.session.events:
            if tally.keeps:
                tally.session.instructions = "\n\n".join(
                    filter(None, (tally.session.instructions, item.text))
                )
            return None
        happening = item.event if isinstance(item, Happening) else None
        if self._snapshot.state == "RESPONDING" and happening != "interrupt":
            self._finish_reply(isinstance(item, Reply) or (self._goes_on and happening != "response_sent"))
        tally.number, self._time = entry.record.number, entry.time
        if isinstance(item, ToolResult):
            self._result(item, entry)
        elif isinstance(item, Reply):
            self._reply(item, entry)
        elif isinstance(item, UserMessage):
            self._message(item)
        elif isinstance(item, Rewind):
            self._rewind(item.number)
        else:
            self._happen(item)
        count = len(self._snapshot.context.messages)
        if tally.keeps:
            self._lengths.append((tally.number, count))
        elif count > _REMEMBERED and self._snapshot.state in ("IDLE", "THINKING"):
            self._forget()
        return None

    def close(self) -> SessionReport:
        if self._snapshot.state == "RESPONDING":
            self._finish_reply(self._goes_on)
        return self.tally.close(self._snapshot.state)

    def _message(self, message: UserMessage) -> None:
        event = "notice" if message.source else "user_message"
        self._require(event)
        if not message.source:
            self.tally.turn()
        self._accept(message, "note" if message.source else "steer")
        self._step(event, message)

    def _reply(self, reply: Reply, entry: Entry) -> None:
        event = "tool_needed" if reply.tool_calls else "ready_to_respond"
        if self._snapshot.state == "IDLE":
            self.tally.turn()
            self._accept(_GO_ON, "steer")
            self._step("notice")
        self._require(event)
        settings = self._snapshot.context.settings
        if new := {call.name: _TRAITS for call in reply.tool_calls if call.name not in settings.tools}:
            self._move("resumed", replace(settings, tools=settings.tools | new))
        before, taken = self._snapshot, self._move(event, reply)
        parts = [part for part in entry.parts or [entry] for _ in getattr(part.item, "tool_calls", ())]
        for call, opened, part in zip(reply.tool_calls, taken.snapshot.context.calls, parts, strict=True):
            self._open.append(Call(call, opened.call.id, part))
            self.tally.called(opened.call.id, call.name, call.arguments, part.time)
            if self._unique_ids and opened.call.id != call.id:
                self.tally.finding("reused_id", f"call id {call.id!r} is not unique; repair gives it another")
        if self.tally.keeps and self._open:
            self.batches.append((entry, list(self._open)))
        self.tally.spend(reply.usage)
        self._goes_on = entry.goes_on
        self._count(before, taken)

    def _finish_reply(self, goes_on: bool) -> None:
        if goes_on:
            self._accept(_GO_ON, "steer")
        before, taken = self._snapshot, self._move("response_sent")
        self._count(before, replace(taken, start=self._move("notice").start) if goes_on else taken)

    def _result(self, result: ToolResult, entry: Entry) -> None:
        call = next((each for each in self._open if each.call.id == result.call_id), None)
        self.tally.answered(call.id if call else None, result.status, entry.time)
        if call is None:
            return self._stray(result, entry)
        call.result = entry
        self._close(call)
        return self._step("tool_result", replace(result, call_id=call.id, name=call.call.name))

    def _stray(self, result: ToolResult, entry: Entry) -> None:
        call_id, state, problems = result.call_id, self._snapshot.state, self.tally.session.problems
        call = self._closed.get(call_id)
        stray = Stray(entry, call_id, "orphan", call)
        message = f"the result for {call_id or '(no id)'} has no call before it"
        if call and call.problem is not None:
            stray.kind, message = "late", f"the result for {_named(call)} comes too late"
            late = f"{_named(call)} was not answered until {self.tally.where}"
            problems[call.problem], call.problem = replace(problems[call.problem], message=late), None
        elif call:
            stray.kind, message = "second", f"{_named(call)} is answered a second time"
        self.tally.problem(state, "tool_result", message, FIVE_ROWS.expected(state), call_id)
        self._count_other(state, "tool_result", "problem", result)
        if self.tally.keeps:
            self.strays.append(stray)

    def _require(self, event: str) -> None:
        """If the table has no row for the event, calls are open: report them, and answer them."""
        state = self._snapshot.state
        if (state, event) in TABLE.routes:
            return
        for call in self._open:
            call.problem = len(self.tally.session.problems)
            message = f"{_named(call)} was never answered"
            made = f"{self.tally.unit} {call.entry.record.number}"
            self.tally.problem(state, event, message, FIVE_ROWS.expected(state), call.call.id, made)
        before = self._snapshot
        for call in list(self._open):
            self._close(call)
            self.tally.abandon(call.id)
            taken = self._move("tool_result", ToolResult(call.id, NO_RESULT, "unknown", call.call.name))
        refused = replace(taken, event=Event(event), cancel=tuple(before.plan.jobs))
        self._count(before, refused, "problem")

    def _close(self, call: Call) -> None:
        self._open = [each for each in self._open if each is not call]
        self._closed.pop(call.call.id, None)
        # Without its records, which may be large.
        self._closed[call.call.id] = call if self.tally.keeps else _bare(call)
        if len(self._closed) > _REMEMBERED:
            del self._closed[next(iter(self._closed))]

    def _happen(self, happening: Happening) -> None:
        event, state = happening.event, self._snapshot.state
        if event == "response_sent":
            if state == "THINKING":
                self._step("ready_to_respond", _SILENCE)
                self._step(event)
        elif event == "compacted":
            if state == "IDLE":
                self._step("compact")
            self._require(event)
            self._step(event, _DATA[event](happening.text, len(self._snapshot.context.visible)))
        elif event == "retry" or state in ("IDLE", "TOOL_CALL"):
            # The table would answer the open calls, but the harness that wrote this has still to.
            self._count_other(state, event, "ignored", _DATA["interrupt"](reason=happening.text))
        else:
            self._step(event, _DATA[event](reason=happening.text))

    def _rewind(self, number: int) -> None:
        before = self._snapshot
        length = next((length for at, length in reversed(self._lengths) if at <= number), 0)
        self._lengths = [pair for pair in self._lengths if pair[1] <= length]
        if self._open:  # The provider never sees this branch again, so its calls need no answer.
            del self.batches[-1:]
        while self._open:
            self.tally.abandon(self._open.pop().id)
        messages = before.context.messages
        self._begin(tuple(messages[:length]))
        self._count_other(before.state, "rewind", "transition", f"back to {self.tally.unit} {number}")
        if self.tally.keeps:
            steps, added = self.tally.session.steps, _shown(self._snapshot.context.messages[length:])
            dropped = len(_shown(messages[length:]))
            steps[-1] = replace(steps[-1], messages=added, dropped=dropped, ended=tuple(before.plan.jobs))

    def _forget(self) -> None:
        state = self._snapshot.state
        self._begin(())
        if state == "THINKING":
            self._accept(_GO_ON, "steer")
            self._move("notice")

    def _begin(self, history: tuple[Message, ...]) -> None:
        self._snapshot = core.begin(TABLE, replace(_SEED, history=history), 0.0).snapshot

    def _accept(self, message: UserMessage, mode: str) -> None:
        self._move("message_accepted", _DATA["message_accepted"](message, mode))

    def _move(self, event: str, data: Any = None) -> core.Step[Any]:
        taken = core.step(TABLE, self._snapshot, Event(event, data), 0.0)
        self._snapshot = taken.snapshot
        return taken

    def _step(self, event: str, data: Any = None) -> None:
        self._count(self._snapshot, self._move(event, data))

    def _count(self, before: core.Snapshot[Any], taken: core.Step[Any], kind: str = "transition") -> None:
        tally = self.tally
        tally.event(self._time, before.state, taken.event.name, taken.event.data)
        if tally.keeps:
            step = step_of(tally.number, tally.where, self._time, before, taken)
            data = None if step.data is _SILENCE else step.data
            tally.session.steps.append(replace(step, kind=kind, data=data, messages=_shown(step.messages)))

    def _count_other(self, source: str, event: str, kind: str, data: Any) -> None:
        tally, target = self.tally, self._snapshot.state
        tally.event(self._time, source, event, data)
        if tally.keeps:
            tally.session.steps.append(
                Step(tally.number, tally.where, self._time, source, event, target, kind, data)
            )


def _shown(messages: Any) -> tuple[Message, ...]:
    return tuple(message for message in messages if message is not _GO_ON and message is not _SILENCE)


def _named(call: Call) -> str:
    return f"call {call.call.id or '(no id)'} ({call.call.name})"


def _bare(call: Call) -> Call:
    bare = ToolCall(call.call.id, call.call.name)
    return Call(bare, call.id, Entry(_SILENCE, replace(call.entry.record, value=None)), None, call.problem)
