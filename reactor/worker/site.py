"""One job's place on a worker, far from its run."""

import math
import threading
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import anyio

from reactor.agent.pure import calls
from reactor.agent.pure.conversation import Conversation
from reactor.agent.pure.events import Approval
from reactor.agent.pure.messages import Reply, ToolResult, Usage
from reactor.core import Snapshot
from reactor.errors import Closed, encodable
from reactor.machine.types import Event
from reactor.runtime.backends import current_backend
from reactor.runtime.driver import Work
from reactor.worker import wire

T = TypeVar("T")
# Most jobs end straight after what they hold, and their own report is then enough.
WORTH_TELLING_AFTER = 0.05
# A run can't hand over during a job, and an engine limits its requests. So after telling of tokens, a job
# rests for this share of its age: one that spends all the time makes under 100 requests in ten minutes.
REST = 0.1


class RemoteSite:
    """A `Site` whose run is at the other end of a link."""

    def __init__(
        self,
        work: Work,
        snapshot: Snapshot[Conversation],
        link: wire.Link,
        reread: Callable[[], Awaitable[Snapshot[Conversation]]],
    ) -> None:
        self.work, self._snapshot, self._link, self._reread = work, snapshot, link, reread
        self.deps: Any = None
        self.finished: Reply | ToolResult | None = None
        self.spent: Usage | None = None
        self.chunks: list[str] = []
        self._backend = current_backend()  # A sync model or tool calls in from its own thread.
        self._heard = self._backend.time()
        self._untold, self._held = anyio.Event(), anyio.Event()
        self._threads: list[threading.Event] = []

    @property
    def conversation(self) -> Conversation:
        return self._snapshot.context

    def stream(self, text: str) -> None:
        if not isinstance(text, str):
            raise TypeError(f"request.stream takes text, not {type(text).__name__}")
        self._heard = self._backend.time()
        self.chunks.append(encodable(text))

    def retract(self) -> None:
        self.chunks = []

    def spend(self, usage: Usage) -> None:
        self.spent = usage + self.spent
        self._backend.call_from_any_thread(lambda: self._untold.set())

    def hold(self, finished: Reply | ToolResult) -> None:
        self.finished = finished
        self._held.set()
        self._untold.set()

    async def report(self, event: Event) -> None:
        request = wire.Request(wire.pack(Event(event.name, event.data, self.work.key)))
        if not (await wire.post(self._link, request)).taken:
            raise Closed("this work has been cancelled")
        self._snapshot, self._heard = await self._reread(), anyio.current_time()

    async def ask(self, approval: Approval) -> str | None:
        while True:
            call = calls.find(self.conversation, approval.via or "")
            if answer := next((each for each in call.answers if each.id == approval.id), None):
                return answer.reason
            if approval.id not in (asked.id for asked in self.conversation.approvals):
                await self.report(Event("approval_needed", approval))
                continue
            await wire.until(self._link, lambda status: status.seq > self._snapshot.seq)
            seen, self._snapshot = self._snapshot.seq, await self._reread()
            if self._snapshot.seq == seen:
                raise Closed("the session is no longer running")

    async def in_thread(self, function: Callable[[], T]) -> T:
        def body() -> T:
            self._threads.append(over := threading.Event())
            try:
                return function()
            finally:
                over.set()

        return await anyio.to_thread.run_sync(body, abandon_on_cancel=True)

    async def wait_until_alone(self) -> None:
        await wire.until(self._link, lambda status: status.alone)

    async def keep_run_told(self) -> None:
        """Send on what the job holds, so that it is kept if the turn is stopped."""
        began = anyio.current_time()
        while True:
            await self._untold.wait()
            await anyio.sleep(WORTH_TELLING_AFTER)
            self._untold, self._held = anyio.Event(), anyio.Event()
            made = wire.Made(finished=self.finished, spent=self.spent)
            try:
                await wire.post(self._link, wire.Request(token=self.work.key, made=made))
            except Exception:  # It must not fail the job, so it is only tried again.
                self._untold.set()
                await anyio.sleep(wire.LONGEST_PAUSE)
            else:
                with anyio.move_on_after(REST * (anyio.current_time() - began)):
                    await self._held.wait()

    async def stall(self, seconds: float) -> None:
        """Return once the model has been silent for this long."""
        while self.finished or anyio.current_time() < self._heard + seconds:
            await anyio.sleep_until(math.inf if self.finished else self._heard + seconds)

    async def join_threads(self, seconds: float | None) -> None:
        """A cancelled call counts as running while its thread does, so that a tool that runs alone waits."""
        with anyio.move_on_after(seconds, shield=True):
            for over in self._threads:
                while not over.is_set():
                    await anyio.sleep(wire.FIRST_PAUSE)
