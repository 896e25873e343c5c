"""Stands in for a live session's model, tools and user, and gives each its cue in the recorded order."""

import dataclasses
import math
from collections import deque
from typing import Any

import anyio

from reactor import (
    Abort,
    Approval,
    Conversation,
    MemoryJournal,
    ModelError,
    ModelRequest,
    Recording,
    Reply,
    RunContext,
    Session,
    Summary,
    Tool,
    ToolError,
    Turn,
    core,
)
from reactor_handlers.logs.playing.script import Action, Cue, Script

NO_ANSWER = "The recording has no answer for this."


class Watched(MemoryJournal):
    """A journal that knows the snapshot after its last record, and says when there is another."""

    snapshot: core.Snapshot[Conversation]

    def __init__(self) -> None:
        super().__init__()
        self.changed, self.written_at = anyio.Event(), 0.0
        self.turn = 0  # How many turns had ended as the latest began.
        self._unread: deque[bytes] = deque()

    async def append(self, seq: int, record: bytes) -> None:
        await super().append(seq, record)
        self._unread.append(record)
        if seq == 0:
            recording = Recording(iter(self._unread.popleft, None))
            self._steps, taken = iter(recording), recording.first
        else:
            taken = next(self._steps)[1]
        assert taken
        if taken.transition and taken.transition.source == "IDLE":
            self.turn = len(taken.snapshot.context.endings)
        self.snapshot, self.written_at = taken.snapshot, anyio.current_time()
        self.wake()

    def wake(self) -> None:
        self.changed.set()
        self.changed = anyio.Event()


@dataclasses.dataclass
class _Waiting:
    cue: Cue
    due: float
    go: anyio.Event = dataclasses.field(default_factory=anyio.Event)


class Director:
    """Work waits here for its cue. Once all of it does, the earliest cue or action goes next."""

    def __init__(self, script: Script) -> None:
        self.journal = Watched()
        self._script = script
        self._waiting: dict[str, _Waiting] = {}
        self._turns: dict[int, Turn[Any]] = {}
        self._abort: Abort | None = None

    # The stand-ins

    async def model(self, request: ModelRequest) -> Reply:
        conversation = self.journal.snapshot.context
        cues = self._script.model[self.journal.turn]
        cue = cues.popleft() if cues else Cue(math.inf)
        if cue.text and not isinstance(cue.value, Reply):
            request.stream(cue.text)
        # A journal has no chunks, but a model that did not stall must have sent some.
        stall = None if cue.stalls else conversation.settings.limits.stall_timeout
        waiting = self._enter(conversation.running.model_token or "", cue)
        while not waiting.go.is_set():
            with anyio.move_on_after(stall and stall / 2):
                await waiting.go.wait()
            request.stream("")
        if isinstance(cue.value, Reply):
            request.stream(cue.value.text)
            return cue.value
        if isinstance(cue.value, Abort):
            self._abort = cue.value
            return Reply()
        raise cue.value or ModelError(NO_ANSWER)

    def stand_in_for(self, tool: Tool) -> Tool:
        async def run(arguments: dict[str, Any], ctx: RunContext) -> Any:
            if tool.validate:
                tool.validate(arguments)
            value = await self._wait(f"tool:{ctx.call_id}", self._script.calls.get(f"tool:{ctx.call_id}"))
            if value is None:
                raise ToolError(NO_ANSWER)
            return value

        return dataclasses.replace(tool, run=run)

    async def approver(self, approval: Approval) -> Any:
        token = f"approval:{approval.id}"
        return await self._wait(token, self._script.calls.get(token)) or True

    async def respond(self, text: str) -> None:
        snapshot = self.journal.snapshot
        cues = self._script.respond[self.journal.turn]
        value = await self._wait(next(iter(snapshot.plan.jobs)), cues.popleft() if cues else None)
        if isinstance(value, Exception):
            raise value

    async def compaction(self, request: ModelRequest, why: str) -> Summary | None:
        cues = self._script.model[self.journal.turn]
        summary: Summary | None = self._script.summaries.pop(cues[0].order, None) if cues else None
        return summary

    def abort_again(self, reply: Reply) -> Abort | None:
        """A reply that a hook aborted on is not in the journal, so no hook can be shown it."""
        abort, self._abort = self._abort, None
        return abort

    async def _wait(self, token: str, cue: Cue | None) -> Any:
        if cue is None:
            return None
        await self._enter(token, cue).go.wait()
        return cue.value

    def _enter(self, token: str, cue: Cue) -> _Waiting:
        waiting = self._waiting[token] = _Waiting(cue, anyio.current_time() + cue.seconds)
        self.journal.wake()
        return waiting

    # The direction

    async def direct(self, session: Session[Any]) -> None:
        """Returns when the recording has nothing more to give."""
        journal, actions = self.journal, self._script.actions
        while True:
            snapshot, until = journal.snapshot, math.inf
            self._waiting = {key: each for key, each in self._waiting.items() if key in snapshot.plan.jobs}
            if snapshot.plan.due is None and len(self._waiting) == len(snapshot.plan.jobs):
                token = min(self._waiting, key=lambda key: self._waiting[key].cue.order, default=None)
                if self._acts_next(snapshot, token):
                    until = journal.written_at + (0 if snapshot.state == "IDLE" else actions[0].seconds)
                    if until <= anyio.current_time():
                        await self._act(session, actions.popleft())
                        continue
                elif token and (self._waiting[token].cue.order < math.inf or self._goes_on()):
                    until = self._waiting[token].due
                    if until <= anyio.current_time():
                        self._waiting.pop(token).go.set()
                        continue
                elif token or snapshot.state == "IDLE":
                    return
            with anyio.CancelScope(deadline=until):
                await journal.changed.wait()

    def _acts_next(self, snapshot: core.Snapshot[Conversation], token: str | None) -> bool:
        if not self._script.actions:
            return False
        action = self._script.actions[0]
        if snapshot.state == "IDLE" or action.when_idle:
            return snapshot.state == "IDLE"
        # With no work waiting, the session is between tries at a model step.
        cues = [self._waiting[token].cue] if token else self._script.model[self.journal.turn]
        return not cues or action.order <= cues[0].order

    def _goes_on(self) -> bool:
        """Whether the recording has later turns, which work with no answer must not hold up."""
        turn = self.journal.turn
        return bool(self._script.actions) or any(cues for at, cues in self._script.model.items() if at > turn)

    async def _act(self, session: Session[Any], action: Action) -> None:
        message, stop, turn = action.message, action.stop, None
        if message and message.source:
            wake = action.mode != "note"
            turn = await session.notify(message.text, source=message.source, wake=wake, id=action.id)
        elif message:
            mode: Any = "queue" if action.mode in ("reject", "kept") else action.mode
            turn = await session.send(message.text, when_busy=mode, id=action.id, images=message.images)
        elif session.state != "IDLE":
            target = self._turns.get(stop.turn) if stop and stop.turn else session
            if target is session or (isinstance(target, Turn) and not target.done):
                seq = self.journal.snapshot.seq
                target.interrupt(stop.reason if stop else "a new message", delivered=stop and stop.delivered)
                while self.journal.snapshot.seq == seq:
                    await self.journal.changed.wait()
        if turn:
            self._turns[turn.id] = turn
