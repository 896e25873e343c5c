"""Runs one turn of a child agent inside a job of its parent: a tool call, or a state's `execute`."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import anyio

from reactor import Agent, Approval, BuildError, Closed, Result, RunContext, Session, Usage, Work

T = TypeVar("T")


def checked_child(agent: Agent[T]) -> Agent[T]:
    """The agent, if it can be a child. Raises `BuildError` if it cannot."""
    if not isinstance(agent, Agent):
        raise BuildError(f"a child must be an Agent, got {type(agent).__name__}")
    for tool in agent.tools:
        if tool.run is None:
            raise BuildError(f"{agent.name} cannot be a child: no host would run its tool {tool.name}")
    return agent


@dataclasses.dataclass(frozen=True)
class _ExecuteParent:
    """The `parent` of a session that runs in a state's `execute`. Its tokens are reported to `on_usage`."""

    work: Work
    on_usage: Callable[[Usage], object] | None

    @property
    def deadline(self) -> float | None:
        return self.work.deadline

    def spend(self, usage: Usage) -> None:
        if self.on_usage:
            self.on_usage(usage)


def child_id(work: RunContext | Work) -> str:
    """The child's session id. It is the same after a crash, so the child finds its journal again."""
    return f"{work.session_id}/{work.key}"


async def run_child(
    agent: Agent[T],
    text: str,
    work: RunContext | Work,
    *,
    deps: Any,
    approver: Callable[[Approval], Any],
    on_usage: Callable[[Usage], object] | None = None,
) -> Result[T]:
    """Run the child's turn, or resume it. If the journal shows that it has ended, just return its result."""
    parent = work if isinstance(work, RunContext) else _ExecuteParent(work, on_usage)
    async with agent.session(
        journal=work.journal, id=child_id(work), deps=deps, approver=approver, parent=parent
    ) as session:
        try:
            # The id is fixed, so sending again after a crash returns the same turn.
            turn = await session.send(text, id="task")
            return await turn.result()
        except anyio.get_cancelled_exc_class():
            if not work.suspended:  # A suspended parent will be resumed, and its child with it.
                await _interrupt(session, agent.limits.cleanup_timeout)
            raise


async def _interrupt(session: Session[Any], cleanup_timeout: float | None) -> None:
    """End the turn in the journal. Only closing the session would leave the turn to be resumed."""
    session.interrupt("its parent stopped it")
    with anyio.move_on_after(cleanup_timeout, shield=True), contextlib.suppress(Closed):
        await session.wait_until_idle()
