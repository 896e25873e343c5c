"""Extracts what the user, the model and the tools did in a recorded run, and makes a scenario of it.

There are two stages:

1. **Extraction** reduces a recording to `Input`s, which came from outside, and `Work`, which says how each
   job ended. `Extractor` does this for a journal's steps, and `extract_messages` for a bare conversation.
2. **Conversion** writes those as a `Scenario`: see `from_journal` and `from_messages`.

Playback, in `reactor_handlers.logs`, shares the first stage and has a second of its own.
"""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from reactor.agent.pure.conversation import Conversation
from reactor.agent.pure.events import Answer, Denial, Incoming, Settings, Stop, Summary
from reactor.agent.pure.messages import Message, Reply, ToolResult, UserMessage
from reactor.agent.saved import Recording, Source
from reactor.core import Snapshot, Step, tokens
from reactor.core.codec import decode
from reactor.core.limits import Limits
from reactor.errors import BuildError
from reactor.machine.five_rows import IDLE
from reactor.testing.scenarios.files import checked
from reactor.testing.scenarios.scenario import Scenario

# Extraction

Ending = Literal["ok", "denied", "failed", "aborted", "timeout", "cancelled", "unfinished"]

# The events with which each kind of job ends well.
_SUCCESS_EVENTS = {
    tokens.MODEL: ("tool_needed", "ready_to_respond"),
    tokens.RESPOND: ("response_sent",),
    tokens.COMPACT: ("compacted",),
    tokens.CHECK: ("tool_started",),
    tokens.TOOL: ("tool_result",),
    tokens.APPROVAL: ("approved",),
}
# What any other event means for the jobs that it ends. One that is not listed cancels them.
_ENDINGS: dict[str, Ending] = {
    "denied": "denied",
    "refused": "denied",
    "model_failed": "failed",
    "failed": "failed",
    "aborted": "aborted",
    "model_timeout": "timeout",
    "stall_timeout": "timeout",
    "turn_timeout": "timeout",
    "tool_timeout": "timeout",
    "approval_timeout": "timeout",
}


class RecordedStep(Protocol):
    """One transition of an agent. The fields are those of `reactor_handlers.logs.Step`."""

    @property
    def time(self) -> float | None: ...
    @property
    def source(self) -> str: ...
    @property
    def event(self) -> str: ...
    @property
    def data(self) -> Any: ...
    @property
    def messages(self) -> Sequence[Message]: ...
    @property
    def started(self) -> Sequence[str]: ...
    @property
    def ended(self) -> Sequence[str]: ...
    @property
    def outcomes(self) -> Sequence[str]: ...


@dataclasses.dataclass
class Input:
    """What came from outside: a message, an interrupt, or a message that interrupts.

    Attributes:
        position: Its place in the order of all inputs and work.
        incoming: The message, if there is one.
        interrupts: Whether it is an interrupt.
        stop: The details of an interrupt, if they were recorded.
        when_idle: Whether it is a message that came between turns.
        seconds: The time since the step before it.
    """

    position: float
    incoming: Incoming | None = None
    interrupts: bool = False
    stop: Stop | None = None
    when_idle: bool = False
    seconds: float = 0.0


@dataclasses.dataclass
class Work:
    """One job, and how it ended.

    Attributes:
        position: The place of its end in the order of all inputs and work. Infinite if it is unfinished.
        token: The job's token.
        turn: How many turns had ended when its turn began.
        ending: How it ended.
        event: The event that ended it.
        ends_turn: Whether that event also ended a turn.
        seconds: How long it ran, counted from the last restart if there was one.
        turn_seconds: How long its turn had run when it ended, less any downtime.
        reason: Why it was denied or stopped.
        stop: The details, if the event that ended it can end a turn.
        reply: A model's finished reply, as it gave it.
        stored_reply: That reply as it entered the conversation, where every call has a unique id.
        summary: The compaction that came before a model's reply.
        result: A call's result, if it had one when the job ended.
        late_result: The result that the table gave a call afterwards, as it does after a timeout or a crash.
    """

    position: float
    token: str
    turn: int
    ending: Ending = "ok"
    event: str = ""
    ends_turn: bool = False
    seconds: float = 0.0
    turn_seconds: float = 0.0
    reason: str = ""
    stop: Stop = dataclasses.field(default_factory=Stop)
    reply: Reply | None = None
    stored_reply: Reply | None = None
    summary: Summary | None = None
    result: ToolResult | None = None
    late_result: ToolResult | None = None

    @property
    def kind(self) -> str:
        return tokens.kind_of(self.token)

    @property
    def partial_text(self) -> str:
        """What a model had said when it was cut off. A hook may have been holding up its whole reply."""
        if self.stop.reply:
            return self.stop.reply.text
        return self.stop.text


class Extractor:
    """Follows an agent's journal, and owns the start times of the jobs that are running.

    Its caller passes each transition to `take` in order, and may then ask what is `unfinished`.
    """

    def __init__(self) -> None:
        self._position = 0
        self._time = 0.0
        self._started_at: dict[str, float] = {}
        self._ended: dict[str, Work] = {}
        self._summary: Summary | None = None  # It waits here for the end of the next model job.
        self._turns_ended = 0
        self._turn = 0
        self._turn_started_at = 0.0

    def take(self, step: RecordedStep) -> tuple[Input | None, list[Work]]:
        """The input that a step brought, if any, and the work that it ended.

        A later step may still fill in the work's `late_result`.
        """
        time = step.time or 0.0
        elapsed = time - self._time
        self._time = time

        arrived = None
        if step.event in ("message_accepted", "interrupt"):
            arrived = self._input(step, max(elapsed, 0.0))
        elif step.event == "resumed":
            # Jobs start again after a restart, and the downtime does not count against the turn.
            self._started_at = dict.fromkeys(self._started_at, time)
            self._turn_started_at += elapsed
        elif step.event == "compacted":
            self._summary = step.data
        elif step.event == "tool_result":
            earlier = self._ended.get(tokens.for_tool(step.data.call_id))
            if earlier:
                earlier.late_result = step.data

        ended = [self._end(token, step) for token in step.ended]
        for token in step.started:
            self._started_at[token] = time
        self._turns_ended += len(step.outcomes)
        if step.source == IDLE:
            self._turn = self._turns_ended
            self._turn_started_at = time
        self._position += 1
        return arrived, ended

    def unfinished(self) -> list[Work]:
        """The jobs that are still running after the last step."""
        return [Work(math.inf, token, self._turn, "unfinished") for token in self._started_at]

    def _input(self, step: RecordedStep, seconds: float) -> Input:
        arrived = Input(self._position, seconds=seconds)
        if step.event == "interrupt":
            arrived.interrupts = True
            arrived.stop = step.data
            if arrived.stop:
                arrived.incoming = arrived.stop.then
        else:
            arrived.incoming = step.data
        arrived.when_idle = arrived.incoming is not None and step.source == IDLE
        return arrived

    def _end(self, token: str, step: RecordedStep) -> Work:
        work = Work(self._position, token, self._turn, event=step.event, ends_turn=bool(step.outcomes))
        work.seconds = max(self._time - self._started_at.pop(token, self._time), 0.0)
        work.turn_seconds = self._time - self._turn_started_at
        if step.event not in _SUCCESS_EVENTS[work.kind]:
            work.ending = _ENDINGS.get(step.event, "cancelled")

        data = step.data
        if isinstance(data, Stop | Denial | Answer):
            work.reason = data.reason or ""
        if isinstance(data, Stop):
            work.stop = data

        if work.kind == tokens.MODEL:
            if isinstance(data, Reply):
                work.reply = data
            elif isinstance(data, Denial):
                work.reply = data.reply
            if work.reply:
                work.stored_reply = next((each for each in step.messages if isinstance(each, Reply)), None)
            work.summary = self._summary
            self._summary = None
        elif work.kind in (tokens.TOOL, tokens.CHECK):
            # A turn that is stopped keeps the finished results that a hook was holding up.
            results = (data,) if isinstance(data, ToolResult) else work.stop.results
            work.result = next((each for each in results if each.call_id == tokens.key_of(token)), None)
        self._ended[token] = work
        return work


def extract_messages(messages: Sequence[Message], opener: UserMessage) -> Iterator[Input | Work]:
    """The inputs and the work that would give this conversation. It has no times, so they take none.

    Args:
        messages: The conversation.
        opener: The message to put before a reply that answers nothing. A log may begin in mid-turn, or go on
            after an answer, but a model only speaks when it is asked.
    """
    turn = -1
    is_prompted = False  # Whether a reply would have a message or a batch of calls to answer.
    in_turn = False
    last_result = None  # The position of the latest result, until the model has seen it.
    for position, message in enumerate(messages):
        if isinstance(message, ToolResult):
            yield Work(position, tokens.for_tool(message.call_id), turn, result=message)
            last_result = position
        elif isinstance(message, Reply):
            if not is_prompted:
                yield Input(position - 0.5, Incoming(opener, "steer"), when_idle=True)
                turn += 1
            token = tokens.make(tokens.MODEL, position)
            yield Work(position, token, turn, reply=message, stored_reply=message)
            is_prompted = in_turn = bool(message.tool_calls)
            last_result = None
        elif message.source and last_result is not None:
            # This notification joined the turn, so it must arrive before the batch's last result does.
            yield Input(last_result - 0.5, Incoming(message, "note"))
            is_prompted = True
        else:
            if in_turn:
                yield Input(position, interrupts=True)
            # A user's message always starts a turn. A notification did so only if a reply follows it.
            is_answered = position + 1 < len(messages) and isinstance(messages[position + 1], Reply)
            in_turn = is_answered or not message.source
            yield Input(position, Incoming(message, "steer" if in_turn else "note"), when_idle=True)
            if in_turn:
                turn += 1
            is_prompted = True
            last_result = None


# Conversion to a scenario

Data = dict[str, Any]  # A part of a scenario, with the keys of a scenario file.
_MARGIN = 0.001  # Seconds. It puts one thing clearly before or after another.
_TICK = 1e-6  # The smallest difference between two times of a scenario.


def from_messages(messages: Iterable[Message]) -> Scenario:
    """A conversation as a scenario. Raises `BuildError` if it is empty."""
    script: list[Data] = []
    open_calls: dict[str, Data] = {}
    for item in extract_messages(list(messages), UserMessage("Go on.")):
        if isinstance(item, Input):
            if item.incoming:
                script.append({"user": item.incoming.message.text, "source": item.incoming.message.source})
        elif item.reply:
            line = _reply_line(item.reply)
            script.append(line)
            open_calls = {call["id"]: call for call in line["calls"]}
        elif item.result and item.result.call_id in open_calls:
            open_calls[item.result.call_id].update(_result_keys(item.result))
    if not script:
        raise BuildError("the conversation is empty, so there is nothing to simulate")
    _finish_open_calls(script)
    return checked({"script": script, "limits": _limits_to_fit(script)})


def from_journal(journal: Source, stuck: bool = False) -> Scenario:
    """A journal as a scenario.

    Args:
        journal: An agent's or a plain machine's journal.
        stuck: Whether the work that is running when the journal ends hangs. By default it ends well.
    """
    recording = Recording(journal)
    if recording.first is None:
        return _from_plain_machine(recording)
    before = recording.first.snapshot
    builder = _ScenarioBuilder(before.time)
    for _, step in recording:
        assert step is not None
        if step.kind == "transition":
            builder.take(before, step)
        before = step.snapshot
    if stuck:
        for token in before.plan.jobs:
            builder.hang(token)
    return builder.build(before.context.settings)


def _from_plain_machine(recording: Recording) -> Scenario:
    """The events that came from outside, at their times. The machine's own work and timers give the rest."""
    script: list[Data] = []
    faults: list[Data] = []
    for record, _ in recording:
        if record.token is not None or record.kind != "transition":
            continue
        at = record.time - recording.header.time
        data = decode(record.data) if record.data else None
        if record.event == "interrupt":
            faults.append({"do": "interrupt", "at": at, "text": str(data)})
        else:
            script.append({"event": record.event, "data": data, "at": at})
    return checked({"script": script, "faults": faults, "context": decode(recording.header.context)})


class _CoreStep(NamedTuple):
    """A step of the core as a `RecordedStep`."""

    time: float
    source: str
    event: str
    data: Any
    messages: Sequence[Message]
    started: Sequence[str]
    ended: Sequence[str]
    outcomes: Sequence[str]


class _ScenarioBuilder:
    """Owns the script and the faults of a scenario while `from_journal` passes it each transition."""

    def __init__(self, origin: float) -> None:
        self._extractor = Extractor()
        self._origin = origin
        self._now = 0.0
        self._previous = 0.0  # The time of the transition before this one.
        self._script: list[Data] = []
        self._faults: list[Data] = []
        self._respond_seconds = 0.0  # A scenario has one duration for all responses, so this is the longest.
        # A script lists messages in the order that they enter the conversation. Until then they wait here.
        self._queued: dict[int, Data] = {}
        self._open_calls: dict[str, Data] = {}

    def take(self, before: Snapshot[Conversation], step: Step[Conversation]) -> None:
        """Add what happened in one transition."""
        old, new = before.context, step.snapshot.context
        event = step.event
        self._previous = self._now
        self._now = round(step.snapshot.time - self._origin, 6)
        recorded = _CoreStep(
            time=self._now,
            source=before.state,
            event=event.name,
            data=event.data,
            messages=new.messages[len(old.messages) :],
            started=step.start,
            ended=step.cancel,
            outcomes=[ending.outcome for ending in new.endings[len(old.endings) :]],
        )
        arrived, ended = self._extractor.take(recorded)

        if arrived:
            self._add_input(arrived, number=len(new.accepted))
        self._add_entered_messages(old, step)
        if event.name == "resumed":
            if before.state != IDLE:
                self._add_crash(before)
            return
        for work in ended:
            if work.kind == tokens.MODEL:
                self._add_model_call(work, old.settings.limits)
            else:
                self._add_other_work(work, ended_itself=event.token == work.token)

    def hang(self, token: str) -> None:
        """Make a job that is running at the end of the journal run forever."""
        kind = tokens.kind_of(token)
        call = self._open_calls.get(tokens.key_of(token))
        if kind == tokens.MODEL:
            self._script.append({"model": "", "hangs": True})
        elif kind == tokens.APPROVAL and call:
            call["approval"] = "never"
        elif kind == tokens.TOOL and call:
            call["hangs"] = True
        elif kind == tokens.RESPOND:
            self._respond_seconds = max(self._respond_seconds, 1)
            self._faults.append({"do": "hang", "at": self._now + _MARGIN})

    def build(self, settings: Settings) -> Scenario:
        """The scenario, with the agent's limits and the options of the tools that were called."""
        script = [*self._script, *self._queued.values()]
        _finish_open_calls(script)

        called = {call["tool"] for call in _calls_in(script)}
        tools: dict[str, Data] = {}
        for name, options in settings.tools.items():
            if name in called:
                tools[name] = {"timeout": options.timeout}
                if options.idempotent:
                    tools[name]["idempotent"] = True
                if options.alone:
                    tools[name]["parallel"] = False

        defaults = dataclasses.asdict(Limits())
        limits = dataclasses.asdict(settings.limits)
        changed_limits = {name: value for name, value in limits.items() if value != defaults[name]}
        scenario: Data = {"script": script, "faults": self._faults, "tools": tools, "limits": changed_limits}
        if settings.responds:
            scenario["responds"] = self._respond_seconds
        return checked(scenario)

    def _add_input(self, arrived: Input, number: int) -> None:
        at = self._now
        if self._now == self._previous and self._script:
            at += _TICK  # It followed a record of the same instant, and must not race it.

        incoming = arrived.incoming
        if incoming is None:
            stop = arrived.stop or Stop()
            do = "interrupt" if stop.turn is None else "interrupt_turn"
            self._faults.append({"do": do, "at": at, "text": stop.reason, "delivered": stop.delivered})
        elif incoming.mode == "note":
            self._faults.append({"do": "news", "at": at, "text": incoming.message.text})
        else:
            line = {"user": incoming.message.text, "at": at, "source": incoming.message.source}
            if arrived.interrupts:
                line["when_busy"] = "interrupt"
            elif incoming.mode == "steer":
                line["when_busy"] = "steer"
            self._queued[number] = line

    def _add_entered_messages(self, old: Conversation, step: Step[Conversation]) -> None:
        still_queued = {entry.number for entry in step.snapshot.context.inbox}
        for entry in old.inbox:
            if entry.number in self._queued and entry.number not in still_queued:
                line = self._queued.pop(entry.number)
                if step.event.name == "denied":
                    line["denied"] = step.event.data.reason
                self._script.append(line)

    def _add_crash(self, before: Snapshot[Conversation]) -> None:
        # The journal cannot say when the process died, only that it was after the last record.
        crashed_at = min(self._previous + _MARGIN, (self._previous + self._now) / 2)
        self._faults.append({"do": "crash", "at": crashed_at, "takes": self._now - crashed_at})
        for token, job in before.plan.jobs.items():
            if job.kind == tokens.TOOL and not job.idempotent:
                # It is not started again, so it only has to last until after the crash.
                self._open_calls[tokens.key_of(token)]["takes"] = self._now - self._previous + 1

    def _add_model_call(self, work: Work, limits: Limits) -> None:
        line: Data = {"model": work.stop.text, "takes": work.seconds}
        if work.reply:
            line.update(_reply_line(work.reply))
            if work.ending == "denied":
                line["denied"] = work.reason
        elif work.ending == "failed":
            line.update(fails=work.reason, retryable=work.stop.passing)
        elif work.ending == "aborted":
            line["aborted"] = work.reason
        else:
            # It was cut off. The line streams its text and goes silent, early enough to be cut off again.
            silence = _MARGIN
            if work.event == "stall_timeout":
                silence = limits.stall_timeout or 0
            line.update(model=work.partial_text, takes=max(work.seconds - silence, 0), hangs=True)
        self._script.append(line)

        self._open_calls = {}
        if work.stored_reply:
            ids = [call.id for call in work.stored_reply.tool_calls]
            self._open_calls = dict(zip(ids, line["calls"], strict=False))

    def _add_other_work(self, work: Work, ended_itself: bool) -> None:
        """Add a job that is not the model's. `ended_itself` says that its own event ended it."""
        call = self._open_calls.get(tokens.key_of(work.token))
        if work.kind == tokens.RESPOND:
            # A response that was cut off would have gone on for longer.
            seconds = work.seconds if ended_itself else work.seconds + 1
            self._respond_seconds = max(self._respond_seconds, seconds)
        elif work.kind == tokens.APPROVAL and call:
            call["approval"] = {"ok": "approve", "denied": "deny"}.get(work.ending, "never")
            call["approval_takes"] = work.seconds
        elif work.kind in (tokens.TOOL, tokens.CHECK) and call:
            _describe_call(call, work, ended_itself)


def _describe_call(call: Data, work: Work, ended_itself: bool) -> None:
    """Write into a call of the script how its checks, or its run, ended."""
    if ended_itself and work.ending == "aborted":
        call["aborted"] = work.reason
    elif ended_itself and work.event == "tool_result" and work.result:
        if work.result.status == "denied":
            call["denied"] = work.result.text
        else:
            call.update(_result_keys(work.result))
            call["takes"] = call.get("takes", 0) + work.seconds
    elif work.kind == tokens.TOOL:
        call["hangs"] = True
    elif work.ending == "ok" and work.seconds:
        call["takes"] = work.seconds  # The time in its hooks, to which its run is added.


def _reply_line(reply: Reply) -> Data:
    calls = [{"tool": call.name, "arguments": call.arguments, "id": call.id} for call in reply.tool_calls]
    return {"model": reply.text, "calls": calls, "usage": reply.usage}


def _result_keys(result: ToolResult) -> Data:
    if result.status == "ok":
        return {"returns": result.text}
    return {"fails": result.text}


def _calls_in(script: list[Data]) -> list[Data]:
    return [call for line in script for call in line.get("calls", ())]


def _finish_open_calls(script: list[Data]) -> None:
    """Give a result to each call that has no recorded end, since the real tool would run otherwise."""
    for call in _calls_in(script):
        if "fails" not in call and "hangs" not in call:
            call.setdefault("returns", "ok")


def _limits_to_fit(script: list[Data]) -> Data:
    """A higher `max_steps`, if the default would cut a recorded turn short."""
    steps = 0
    longest = 0
    for line in script:
        steps = steps + 1 if "model" in line else 0
        longest = max(longest, steps)
    if longest >= (Limits().max_steps or 0):
        return {"max_steps": longest + 1}
    return {}
