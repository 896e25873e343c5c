"""The program around a simulated run: it opens it, sends what comes from outside, and reopens it."""

import asyncio
import contextlib
import contextvars
import copy
import functools
from collections.abc import Coroutine, Sequence
from typing import Any

import anyio

from reactor.agent.agent import Agent
from reactor.agent.pure.messages import ToolCall
from reactor.agent.session import Session
from reactor.core.limits import Limits
from reactor.errors import Aborted, BuildError, Busy, EventDeclined, JournalError, ReactorError, TurnError
from reactor.machine.table import Machine
from reactor.runtime.hooks import Hook
from reactor.runtime.loop import Loop
from reactor.runtime.reactor import Reactor
from reactor.testing.scenarios.scenario import EventLine, Fault, ModelLine, UserLine
from reactor.testing.simulation import audit
from reactor.testing.simulation.acting import act, id_of_line
from reactor.testing.simulation.agent_part import AgentPart
from reactor.testing.simulation.stage import Stage
from reactor.testing.simulation.store import Store

REOPEN_AFTER = 1.0
RUN_ID = "simulated"
_REFUSALS = Busy | EventDeclined | Aborted | TurnError
Errand = UserLine | EventLine | Fault


class Host:
    """It stands for the world outside too, so it outlives crashes, and sends again what was not answered."""

    def __init__(self, stage: Stage, store: Store, deps: Any) -> None:
        self.stage, self.store, self.deps = stage, store, deps
        stage.from_outside = self._fault
        scenario = stage.scenario
        self.lines = {
            id_of_line(index): line
            for index, line in enumerate(scenario.script)
            if not isinstance(line, ModelLine)
        }
        # What comes at a set time: a line's id, or a fault's index.
        self._cues: dict[str | int, float] = {
            id: line.at for id, line in self.lines.items() if line.at is not None
        }
        for index, fault in enumerate(scenario.faults):
            if not isinstance(fault.at, str) and fault.do != "swap":
                self._cues[index] = fault.at
        self.unsent = dict(self.lines)
        self.outbox: dict[str, Errand] = {}
        self.acknowledged: list[str] = []
        self.refused: dict[str, str] = {}
        self.loop: Loop[Any] | None = None  # The last that was open.
        self.error: BaseException | None = None
        self.downtime, self.finished, self.is_open = 0.0, False, False
        self._poked: asyncio.Future[None] | None = None
        self._faults = 0

    async def live(self) -> None:
        """One process, from its start to the scenario's end."""
        life = self.stage.life
        limiter = anyio.to_thread.current_default_thread_limiter()
        life.threads_busy = lambda: limiter.borrowed_tokens
        self._context, self.is_open = contextvars.copy_context(), False
        for cue, when in self._cues.items():
            life.call_at(when, self._cue, cue)
        while True:
            failures, error = self.stage.failed_writes, None
            try:
                await self._open_and_serve()
            except Exception as raised:
                error = raised
            if life.dead:
                return
            audit.block_ends(self.stage)
            if not (isinstance(error, JournalError) and self.stage.failed_writes > failures):
                self.error, self.finished = self.error or error, True
                return
            await anyio.sleep(REOPEN_AFTER)

    async def _open_and_serve(self) -> None:
        block = self.make()
        life = self.stage.life
        async with block:
            self.block, self.is_open = block, True
            loop = self.loop = self.store.loop = next(
                each for each in reversed(self.stage.loops) if each.journal is self.store
            )
            try:
                for id in tuple(self.outbox):
                    self.spawn(self._deliver(id))
                await self.serve(loop)
            finally:
                if not life.dead:
                    self.is_open = False

    def make(self) -> Any:
        raise NotImplementedError

    async def serve(self, loop: Loop[Any]) -> None:
        raise NotImplementedError

    async def send(self, id: str, errand: Any) -> None:
        raise NotImplementedError

    def interrupt(self, fault: Fault) -> None:
        raise NotImplementedError

    def nudge(self) -> bool:
        """Nothing can move. Returns whether the host has a next step of its own."""
        return False

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self.stage.life.start(work, self._context)

    def post(self, id: str, errand: Errand) -> None:
        self.unsent.pop(id, None)
        self.outbox[id] = errand
        if self.is_open:
            self.spawn(self._deliver(id))

    def next_line(self) -> str | None:
        """The first line not yet sent, if it does not wait for a time."""
        id = next(iter(self.unsent), None)
        return id if id and self.unsent[id].at is None else None

    @property
    def expects_more(self) -> bool:
        return bool(self.outbox or self._cues)

    async def poked(self) -> None:
        self._poked = self.stage.life.create_future()
        await self._poked

    def poke(self) -> None:
        if self._poked and not self._poked.done():
            self._poked.set_result(None)

    def _cue(self, cue: str | int) -> None:
        del self._cues[cue]
        if isinstance(cue, str):
            self.post(cue, self.lines[cue])
        else:
            self.stage.land(cue)
        self.poke()

    def _fault(self, fault: Fault) -> None:
        if fault.do == "crash":
            self.downtime = fault.takes
            self.stage.life.kill()
        elif fault.do.startswith("interrupt"):
            if self.is_open:
                self.interrupt(fault)
        else:
            self._faults += 1
            self.post(f"fault-{self._faults}", fault)

    async def _deliver(self, id: str) -> None:
        loop, life = self.loop, self.stage.life
        try:
            await self.send(id, self.outbox[id])
        except Exception as error:
            if life.dead or (loop and loop.closed):
                return self.poke()
            # A plain machine's sender is also told of bad data, and of a hook that a fault has spoiled.
            told = (
                ReactorError | ConnectionError | TimeoutError if loop and loop.policy.is_plain else _REFUSALS
            )
            if isinstance(error, BuildError) or not isinstance(error, told):
                self.error = self.error or error
            self.refused[id] = str(error)
        if not life.dead:
            self.outbox.pop(id, None)
            self.poke()


class AgentHost(Host):
    part: AgentPart
    block: Session[Any]

    def make(self) -> Session[Any]:
        self._providing: set[str] = set()
        if any(each.run is None for each in self.part.agent.tools):
            self.store.on_commit = lambda: self.spawn(self._provide_all())
        agent: Agent[Any] = self.part.agent
        return agent.session(journal=self.store, deps=self.deps, id=RUN_ID, approver=self.part.approve)

    async def serve(self, loop: Loop[Any]) -> None:
        def idle() -> bool:
            return loop.snapshot.state == "IDLE" and not loop.snapshot.context.inbox and loop.is_at_rest()

        if self.store.on_commit:
            self.store.on_commit()
        while True:
            await loop.until(idle)
            if loop.closed:
                raise loop.closed_error()
            if not self.outbox and (id := self.next_line()):
                self.post(id, self.lines[id])
            if self.expects_more:
                await self.poked()
            elif idle():
                return

    async def send(self, id: str, errand: UserLine | Fault) -> None:
        session = self.block
        if isinstance(errand, UserLine) and errand.source:
            await session.notify(errand.text, source=errand.source, wake=True, id=id)
        elif isinstance(errand, UserLine):
            await session.send(errand.text, when_busy=errand.when_busy, id=id)
        elif errand.do == "message":
            await session.send(errand.text or "One more thing.", when_busy=errand.when_busy, id=id)
        elif errand.do == "news":
            await session.notify(errand.text or "Something changed.", wake=errand.when_busy == "steer", id=id)
        else:
            await session.compact()
            return
        self.acknowledged.append(id)

    def interrupt(self, fault: Fault) -> None:
        if target := self.block if fault.do == "interrupt" else self.block.turn:
            target.interrupt(fault.text or "interrupted", delivered=fault.delivered)

    async def _provide_all(self) -> None:
        for call in self.block.host_calls if self.is_open else ():
            if call.id not in self._providing:
                self._providing.add(call.id)
                self.spawn(self._provide(self.block, call))

    async def _provide(self, session: Session[Any], call: ToolCall) -> None:
        behaviour = self.part.behaviour(self.stage, self.loop, call.id, call.name)
        try:
            result = await self.stage.perform(self.stage.begin("tool", call.name), act, behaviour, None, "ok")
        except Exception as error:
            result = error
        with contextlib.suppress(LookupError, ReactorError):  # The call was stopped meanwhile.
            await session.provide(call.id, result)


class MachineHost(Host):
    machine: Machine[Any]
    hooks: Sequence[Hook]
    limits: Limits
    block: Reactor[Any]
    _over = False

    @functools.cached_property
    def _sent_at(self) -> dict[str, int]:
        return {}

    def make(self) -> Reactor[Any]:
        if (until := self.stage.scenario.until) is not None:
            self.stage.life.call_at(until, self._end)
        self.store.on_commit = self.poke
        context = copy.deepcopy(self.stage.scenario.context)
        return Reactor(
            self.machine, context=context, hooks=self.hooks, limits=self.limits, journal=self.store, id=RUN_ID
        )

    async def serve(self, loop: Loop[Any]) -> None:
        while not self._over:
            await loop.until(lambda: self._over or loop.is_at_rest())
            if loop.closed:
                raise loop.closed_error()
            state = loop.snapshot.state
            if loop.snapshot.aborted is not None or self.machine.states[state].final:
                return
            if not self.outbox and (id := self.next_line()):
                line = self.lines[id]
                if isinstance(line, EventLine) and line.event in self.machine.expected(state):
                    self.post(id, line)
            if not self._over:
                await self.poked()

    def nudge(self) -> bool:
        """A machine that only waits for an event is at rest, not in a deadlock."""
        loop = self.loop
        if self._over or not (self.is_open and loop and loop.is_at_rest()) or loop.snapshot.plan.jobs:
            return False
        self._end()
        return True

    def _end(self) -> None:
        self._over = True
        self.poke()

    async def send(self, id: str, errand: EventLine | Fault) -> None:
        name = errand.event if isinstance(errand, EventLine) else errand.text or ""
        # Events have no ids, so the journal tells whether one that a crash left unanswered had arrived.
        if id in self._sent_at and any(
            each.event == name for each in self.store.written[self._sent_at[id] :]
        ):
            return
        self._sent_at[id] = len(self.store.written)
        await self.block.send(name, errand.data)

    def interrupt(self, fault: Fault) -> None:
        self.block.interrupt(fault.text or "interrupted")
