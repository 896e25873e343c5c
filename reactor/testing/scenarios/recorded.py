"""Turns what has happened, a conversation or a journal, into a scenario that does it again."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from reactor.agent.pure.conversation import Conversation
from reactor.agent.pure.events import Denial, Incoming, Stop
from reactor.agent.pure.messages import Message, Reply, ToolResult
from reactor.agent.saved import Recording, Source
from reactor.core import Job, Snapshot, Step
from reactor.core.codec import decode
from reactor.core.limits import Limits
from reactor.errors import BuildError
from reactor.testing.scenarios.files import checked
from reactor.testing.scenarios.scenario import Scenario

Data = dict[str, Any]
_JUST_BEFORE = 0.001
_TICK = 1e-6


def from_messages(messages: Iterable[Message]) -> Scenario:
    script: list[Data] = []
    calls: dict[str, Data] = {}
    for message in messages:
        if isinstance(message, Reply):
            last = script[-1] if script else None
            # A log may begin in mid-turn, or go on after an answer, but a model only speaks when asked.
            if last is None or ("model" in last and not last["calls"]):
                script.append({"user": "Go on."})
            script.append(line := _model_line(message))
            calls = {call["id"]: call for call in line["calls"]}
        elif isinstance(message, ToolResult):
            calls.get(message.call_id, {}).update(_ending_of(message))
        else:
            script.append({"user": message.text, "source": message.source})
    for call in (call for line in script for call in line.get("calls", ())):
        if "fails" not in call:
            call.setdefault("returns", "ok")
    if not script:
        raise BuildError("the conversation is empty, so there is nothing to simulate")
    # A recorded turn may be longer than the default allows, and must not be cut short by it.
    steps = longest = 0
    for line in script:
        steps = steps + 1 if "model" in line else 0
        longest = max(longest, steps)
    roomy = {"max_steps": longest + 1} if longest >= (Limits().max_steps or 0) else {}
    return checked({"script": script, "limits": roomy})


def _model_line(reply: Reply) -> Data:
    calls = [{"tool": call.name, "arguments": call.arguments, "id": call.id} for call in reply.tool_calls]
    return {"model": reply.text, "calls": calls, "usage": reply.usage}


def _ending_of(result: ToolResult) -> Data:
    return {"returns": result.text} if result.status == "ok" else {"fails": result.text}


def from_journal(journal: Source, stuck: bool = False) -> Scenario:
    """Work that is under way when the journal ends goes on to end well, or, if `stuck`, never ends."""
    recording = Recording(journal)
    if recording.first is None:
        return _from_machine(recording)
    before = recording.first.snapshot
    rebuilt = _Rebuilt(before)
    for _, step in recording:
        assert step is not None
        if step.kind == "transition":
            rebuilt.take(before, step)
        before = step.snapshot
    for job in before.plan.jobs.values() if stuck else ():
        rebuilt.hang(job)
    return rebuilt.scenario(before.context)


def _from_machine(recording: Recording) -> Scenario:
    """The events that came from outside, at their times. The machine's own work and timers give the rest."""
    script, faults = [], []
    for record, _ in recording:
        if record.token is None and record.kind == "transition":
            at, data = record.time - recording.header.time, decode(record.data) if record.data else None
            if record.event == "interrupt":
                faults.append({"do": "interrupt", "at": at, "text": str(data)})
            else:
                script.append({"event": record.event, "data": data, "at": at})
    return checked({"script": script, "faults": faults, "context": decode(recording.header.context)})


class _Rebuilt:
    """A scenario, as data, growing with each step of a journal."""

    def __init__(self, first: Snapshot[Conversation]) -> None:
        self._origin = first.time
        self._script: list[Data] = []
        self._faults: list[Data] = []
        self._responds: float | None = None
        self._waiting: dict[int, Data] = {}  # Messages by number, until they enter.
        self._calls: dict[str, Data] = {}
        self._began: dict[str, float] = {}
        self._now = self._last = 0.0

    def scenario(self, c: Conversation) -> Scenario:
        script = [*self._script, *self._waiting.values()]
        calls = [call for line in script for call in line.get("calls", ())]
        defaults, called = dataclasses.asdict(Limits()), {call["tool"] for call in calls}
        limits = {k: v for k, v in dataclasses.asdict(c.settings.limits).items() if v != defaults[k]}
        tools = {
            name: {
                "timeout": t.timeout,
                "idempotent": t.idempotent or None,
                "parallel": False if t.alone else None,
            }
            for name, t in c.settings.tools.items()
            if name in called
        }
        for call in calls:
            if not call.keys() & {"fails", "hangs"}:
                call.setdefault("returns", "ok")
        responds = (self._responds or 0) if c.settings.responds else None
        return checked(
            {"script": script, "faults": self._faults, "tools": tools, "limits": limits, "responds": responds}
        )

    def hang(self, job: Job) -> None:
        if job.kind == "model":
            self._script.append({"model": "", "hangs": True})
        elif job.kind == "approval" and (call := self._calls.get(job.subject.id)):
            call["approval"] = "never"
        elif job.kind == "tool" and (call := self._calls.get(job.subject.call.id)):
            call["hangs"] = True
        elif job.kind == "respond":
            self._responds = max(self._responds or 0, 1)
            self._faults.append({"do": "hang", "at": self._now + _JUST_BEFORE})

    def take(self, before: Snapshot[Conversation], step: Step[Conversation]) -> None:
        old, new, event = before.context, step.snapshot.context, step.event
        self._last, self._now = self._now, round(step.snapshot.time - self._origin, 6)
        stop = event.data if isinstance(event.data, Stop) else Stop()
        if isinstance(incoming := stop.then or event.data, Incoming) and new.accepted is not old.accepted:
            self._accept(incoming, len(new.accepted), interrupts=stop.then is not None)
        elif event.name == "interrupt":
            kind = "interrupt" if stop.turn is None else "interrupt_turn"
            self._fault(kind, text=stop.reason, delivered=stop.delivered)
        elif event.name == "resumed" and before.state != "IDLE":
            # The journal cannot say when the process died, only that it was after the last record.
            down = min(self._last + _JUST_BEFORE, (self._last + self._now) / 2)
            self._faults.append({"do": "crash", "at": down, "takes": self._now - down})
            for token, job in before.plan.jobs.items():
                self._began[token] = self._now
                if job.kind == "tool" and not job.idempotent:
                    self._calls[job.subject.call.id]["takes"] = self._now - self._last + 1
        waiting = {entry.number for entry in new.inbox}
        for entry in old.inbox:
            if entry.number not in waiting and (line := self._waiting.pop(entry.number, None)):
                self._script.append(line | ({"denied": event.data.reason} if event.name == "denied" else {}))
        for token in step.cancel:
            if event.name != "resumed":
                self._end(before.plan.jobs[token], token, step, stop, old)
        self._began.update(dict.fromkeys(step.start, self._now))

    def _fault(self, do: str, **more: Any) -> None:
        self._faults.append({"do": do, "at": self._later_than_the_last(), **more})

    def _later_than_the_last(self) -> float:
        """What followed a record of the same instant must not race it."""
        return self._now + _TICK * (self._now == self._last and bool(self._script))

    def _accept(self, incoming: Incoming, number: int, interrupts: bool) -> None:
        message = incoming.message
        if incoming.mode == "note":
            return self._fault("news", text=message.text)
        how = "interrupt" if interrupts else "steer" if incoming.mode == "steer" else "queue"
        at = self._later_than_the_last()
        self._waiting[number] = {"user": message.text, "at": at, "when_busy": how, "source": message.source}

    def _end(self, job: Job, token: str, step: Step[Conversation], stop: Stop, old: Conversation) -> None:
        event, took = step.event, max(self._now - self._began.pop(token, self._now), 0)
        if job.kind == "model":
            self._script.append(self._model_try(step, stop, took, old))
            ids = [state.call.id for state in step.snapshot.context.calls]
            self._calls = dict(zip(ids, self._script[-1].get("calls", ()), strict=False))
        elif job.kind == "respond":
            self._responds = max(self._responds or 0, took + (event.token != token))
        elif job.kind == "approval" and (call := self._calls.get(job.subject.id)):
            answer = {"approved": "approve", "refused": "deny"}.get(event.name, "never")
            call.update(approval=answer, approval_takes=took)
        elif job.kind in ("tool", "check") and (call := self._calls.get(job.subject.call.id)):
            result = event.data if event.token == token and isinstance(event.data, ToolResult) else None
            if event.name == "aborted" and event.token == token:
                call["aborted"] = stop.reason
            elif result and result.status == "denied":
                call["denied"] = result.text
            elif result:
                call.update(_ending_of(result), takes=took + call.pop("takes", 0))
            elif job.kind == "tool":
                call["hangs"] = True
            elif event.name == "tool_started" and took:
                call["takes"] = took  # The time in its hooks.

    def _model_try(self, step: Step[Conversation], stop: Stop, took: float, old: Conversation) -> Data:
        name, data = step.event.name, step.event.data
        if isinstance(data, Reply):
            return _model_line(data) | {"takes": took}
        if isinstance(data, Denial) and data.reply:
            return _model_line(data.reply) | {"takes": took, "denied": data.reason}
        if name in ("model_failed", "failed"):
            return {"model": stop.text, "takes": took, "fails": stop.reason, "retryable": stop.passing}
        if name == "aborted":
            return {"model": stop.text, "takes": took, "aborted": stop.reason}
        silence = old.settings.limits.stall_timeout or 0 if name == "stall_timeout" else _JUST_BEFORE
        return {"model": (stop.reply or stop).text, "takes": max(took - silence, 0), "hangs": True}
