"""An agent as a state's `execute`, in a machine of the user's own."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from msgspec.structs import replace

from reactor import Agent, Approval, BuildError, Deny, Event, Result, Transition, Usage
from reactor.calling import call_sync_or_async
from reactor_handlers.children.running import checked_child, child_id, run_child

T = TypeVar("T")


def as_execute(
    agent: Agent[T],
    prompt: str | Callable[[Transition[Any]], str],
    event: str | Callable[[Result[T]], str | Event],
    *,
    deps: Any = None,
    approver: Callable[[Approval], Any] | None = None,
    on_usage: Callable[[Usage], object] | None = None,
) -> Callable[[Transition[Any]], Awaitable[Event]]:
    """An `execute` that runs one turn of `agent`. Each entry to the state is a new conversation.

    Give the state `idempotent=True`, and after a crash the child goes on from its own journal. Leaving the
    state stops the child. A turn whose outcome is not `done` raises `TurnError`, and so yields `failed`.

    Args:
        agent: The child.
        prompt: Its message, or a function from the `Transition` that entered the state to its message.
        event: The next event's name, or a function from the `Result` to a name or an `Event`. A name is
            given the result's `output` as its data.
        deps: What the child's tools and hooks see as `ctx.deps`.
        approver: Answers the child's approvals: a function as for a session, or an `Approvals`. With none,
            a call that needs approval is denied.
        on_usage: Called with tokens as they are spent, even in a turn that is then stopped. For a reopened
            child, it is first called with all that the child had already spent.
    """
    child = checked_child(agent)
    for name, value in (("prompt", prompt), ("event", event)):
        if not (isinstance(value, str) or callable(value)):
            raise BuildError(f"as_execute: {name} must be text or a function, got {type(value).__name__}")

    async def execute(t: Transition[Any]) -> Event:
        async def ask(approval: Approval) -> Any:
            if approver is None:
                return Deny(f"This call needs approval ({approval.reason}), and nobody can give it.")
            # One approver may serve many children, so the id says which child asks.
            via = child_id(t.work)
            return await call_sync_or_async(
                approver, (replace(approval, id=f"{via}/{approval.id}", via=via),)
            )

        text = prompt if isinstance(prompt, str) else prompt(t)
        result = await run_child(child, text, t.work, deps=deps, approver=ask, on_usage=on_usage)
        result.check()

        next_event = event if isinstance(event, str) else event(result)
        if not (isinstance(next_event, str | Event) and next_event):
            raise TypeError(
                f"the event for {child.name}'s answer must be a name or an Event, not {next_event!r}"
            )
        if isinstance(next_event, str):
            return Event(next_event, result.output)
        return next_event

    execute.__name__ = child.name
    return execute
