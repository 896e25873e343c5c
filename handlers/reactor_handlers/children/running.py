"""One turn of a child agent, tied to the piece of its parent's work that it runs in."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import anyio

from reactor import Agent, Approval, BuildError, Closed, Result, RunContext, Session, Usage, Work

T = TypeVar("T")


def checked_child(agent: Agent[T]) -> Agent[T]:
    if not isinstance(agent, Agent):
        raise BuildError(f"a child is an Agent, not {type(agent).__name__}")
    if hosts := [tool.name for tool in agent.tools if tool.run is None]:
        raise BuildError(f"{agent.name} cannot be a child: no host would run its tool {hosts[0]}")
    return agent


@dataclasses.dataclass(frozen=True)
class _Parent:
    """A state's `execute`, which has no session to charge."""

    work: Work
    on_usage: Callable[[Usage], object] | None

    @property
    def deadline(self) -> float | None:
        return self.work.deadline

    def spend(self, usage: Usage) -> None:
        if self.on_usage:
            self.on_usage(usage)


def child_id(work: RunContext | Work) -> str:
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
    """Run the turn, or go on with it. If the journal holds its end already, nothing runs."""
    parent = work if isinstance(work, RunContext) else _Parent(work, on_usage)
    async with agent.session(
        journal=work.journal, id=child_id(work), deps=deps, approver=approver, parent=parent
    ) as session:
        try:
            return await (await session.send(text, id="task")).result()
        except anyio.get_cancelled_exc_class():
            if not work.suspended:
                await _stop(session, agent.limits.cleanup_timeout)
            raise


async def _stop(session: Session[Any], grace: float | None) -> None:
    """End the turn on the record. Merely closing the session would leave it to be resumed."""
    session.interrupt("its parent stopped it")
    with anyio.move_on_after(grace, shield=True), contextlib.suppress(Closed):
        await session.wait_until_idle()
