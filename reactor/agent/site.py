"""One job's place in a live session, and what it has made that the journal does not yet hold."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import anyio

from reactor.agent.pure import calls
from reactor.agent.pure.conversation import Conversation
from reactor.agent.pure.events import Approval
from reactor.agent.pure.messages import Reply, ToolResult, Usage
from reactor.errors import encodable
from reactor.machine.types import Event
from reactor.runtime.driver import Work
from reactor.runtime.mailbox import Letter
from reactor.runtime.tasks import Task

if TYPE_CHECKING:
    from reactor.agent.driver import AgentDriver

T = TypeVar("T")


class Finished(NamedTuple):
    """Stands in for the task of a call that the host ran."""

    token: str
    cancelled: bool = False
    done: bool = True


class LiveSite:
    """A `Site` in this process. Once its task is cancelled, nothing that it is given is kept."""

    __slots__ = ("_driver", "child", "chunks", "finished", "heard", "spent", "task")

    def __init__(self, driver: "AgentDriver", task: Task | Finished) -> None:
        self._driver, self.task = driver, task
        self.chunks: list[str] = []
        self.child: AgentDriver | None = None  # The session that this tool call is the parent of.
        self.heard = 0.0
        self.finished: Reply | ToolResult | None = None
        self.spent: Usage | None = None

    @property
    def deps(self) -> Any:
        return self._driver.deps

    @property
    def conversation(self) -> Conversation:
        return self._driver.loop.snapshot.context

    @property
    def work(self) -> Work:
        return self._driver.loop.jobs.work_of(self.task.token)

    @property
    def text(self) -> str:
        return "".join(self.chunks)

    def stream(self, text: str) -> None:
        if not isinstance(text, str):
            raise TypeError(f"request.stream takes text, not {type(text).__name__}")
        if not (self.task.cancelled or self.task.done or self._driver.loop.hops(self.stream, text)):
            self.heard = self._driver.loop.alarm.now()
            if text:
                self.chunks.append(text := text if text.isascii() else encodable(text))
                self._driver.feed.add_text(text)

    def retract(self) -> None:
        if self._driver.loop.hops(self.retract):
            return
        if self.chunks and not (self.task.cancelled or self.task.done):
            self._driver.feed.add_retraction(self.text)
            self.chunks = []

    def child_moved(self) -> None:
        """Whether this session, and those above it, are at rest may have changed."""
        self._driver.loop.waiters.wake()
        if above := self._driver.parent_site:
            above.child_moved()

    def spend(self, usage: Usage) -> None:
        self.spent = usage + self.spent
        self._driver.charge_parent()

    def hold(self, finished: Reply | ToolResult) -> None:
        if not self.task.cancelled:
            self.finished = finished

    async def report(self, event: Event, heir: str | None = None) -> None:
        letter = Letter(Event(event.name, event.data, self.task.token), "result")
        letter.heir = heir
        await self._driver.loop.send(letter)

    async def ask(self, approval: Approval) -> str | None:
        while True:
            call = calls.find(self.conversation, approval.via or "")
            for answer in call.answers:
                if answer.id == approval.id:
                    return answer.reason
            if any(asked.id == approval.id for asked, _ in call.asks):
                await self._driver.loop.waiters.changed()
            else:
                await self.report(Event("approval_needed", approval))

    async def in_thread(self, function: Callable[[], T]) -> T:
        threads, over = self._driver.threads, threading.Event()

        def body() -> T:
            threads.add(over)
            try:
                return function()
            finally:
                threads.discard(over)
                over.set()

        return await anyio.to_thread.run_sync(body, abandon_on_cancel=True)

    async def wait_until_alone(self) -> None:
        crew = self._driver.loop.crew
        await crew.wait_while(lambda task: task.cancelled and task.token.startswith("tool:"))
        for over in tuple(self._driver.threads):
            await anyio.to_thread.run_sync(over.wait, abandon_on_cancel=True)
