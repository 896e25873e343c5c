"""Where the loop's jobs meet a host that does their work: each job waits for the host's visit."""

from collections.abc import Callable, Iterable
from typing import Any

import anyio

from reactor.agent.agent import Agent
from reactor.agent.context import ModelRequest, RunContext
from reactor.agent.driver import AgentDriver, Approver
from reactor.agent.hooks import POINTS, before_tool
from reactor.agent.pure.conversation import Conversation
from reactor.agent.pure.events import ANY_TOOL
from reactor.agent.pure.messages import Reply, ToolResult
from reactor.agent.tools import Tool
from reactor.core import Job, Snapshot, Step
from reactor.core.limits import Limits
from reactor.errors import BuildError
from reactor.machine.types import Event
from reactor.runtime.hooks import Hook, checked_hooks
from reactor.runtime.mailbox import Letter
from reactor.runtime.tasks import Task


class Visit:
    """One of the host's blocks. The job gives it `given`, and it gives the job `made`."""

    def __init__(self) -> None:
        self.given: Any = None
        self.made: Reply | ToolResult | Exception | None = None
        self.scope = anyio.CancelScope()


class Rendezvous(AgentDriver):
    def __init__(
        self,
        tools: Iterable[str] | None,
        hooks: Iterable[Hook | Iterable[Hook]],
        limits: Limits,
        deps: Any,
        approver: Approver | None,
    ) -> None:
        hooks = checked_hooks(hooks, POINTS)
        if tools is None:
            tools = [ANY_TOOL, *sorted({name for hook in hooks for name in hook.filters.get("tool", ())})]
        elif isinstance(tools, str):
            raise BuildError("tools is a list of the names of the host's tools")
        agent: Agent[Any] = Agent(
            self._model,
            tools=[Tool(name, run=self._tool) for name in tools],
            # A call with a hook is checked before it starts, and the check is where it waits for the host.
            hooks=[before_tool(lambda call: None), *hooks],
            limits=limits,
            respond=self._respond,
        )
        super().__init__(agent, deps, approver, True)
        self.visits: dict[str, Visit] = {}  # By the token of a model step, or of a running tool.
        self.skipped: dict[str, ToolResult] = {}
        self.may_respond = False
        self.on_step: Callable[[], None] | None = None

    @property
    def conversation(self) -> Conversation:
        return self.loop.snapshot.context

    async def until(self, condition: Callable[[], object]) -> None:
        """Tell the other side of any change, and wait for a condition on the loop or on the visits."""
        self.loop.waiters.wake_readers()
        while not condition():
            if self.loop.closed:
                raise self.loop.closed_error()
            await self.loop.waiters.changed()

    async def work(self, job: Job, task: Task) -> Event | None:
        if job.kind == "model":
            await self.until(lambda: task.token in self.visits)
        elif job.kind == "check":
            call_id = job.subject.call.id
            await self.until(lambda: f"tool:{call_id}" in self.visits or call_id in self.skipped)
            if call_id in self.skipped:
                return Event("tool_result", self.skipped.pop(call_id))
        return await super().work(job, task)

    def committed(
        self, before: Snapshot[Conversation], taken: Step[Conversation], letter: Letter | None
    ) -> None:
        super().committed(before, taken, letter)
        if self.on_step:
            self.on_step()

    async def _model(self, request: ModelRequest) -> Any:
        return await self._hand_over(self.visits[self.conversation.running.asking or ""], request)

    async def _tool(self, arguments: dict[str, Any], ctx: RunContext) -> Any:
        return await self._hand_over(self.visits[ctx.key], arguments)

    async def _respond(self, text: str) -> None:
        await self.until(lambda: self.may_respond)
        self.may_respond = False

    async def _hand_over(self, visit: Visit, given: Any) -> Any:
        visit.given = given
        try:
            await self.until(lambda: visit.made is not None)
        except BaseException:
            visit.scope.cancel()
            raise
        if isinstance(visit.made, Exception):
            raise visit.made
        return visit.made
