"""An agent as a state's work, in a machine of the user's own."""

import inspect
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import anyio
from msgspec.structs import replace

from reactor import Agent, Approval, BuildError, Deny, Event, Result, Transition, Usage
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
        on_usage: Told of tokens as they are spent, even by a turn that is then stopped. A reopened child
            first tells of all that it had spent.
    """
    child = checked_child(agent)
    for role, given in (("prompt", prompt), ("event", event)):
        if not (isinstance(given, str) or callable(given)):
            raise BuildError(f"as_execute: {role} is text or a function, not {type(given).__name__}")

    async def execute(t: Transition[Any]) -> Event:
        async def ask(approval: Approval) -> Any:
            if approver is None:
                return Deny(f"This call needs approval ({approval.reason}), and nobody can give it.")
            via = child_id(t.work)
            return await _answer(approver, replace(approval, id=f"{via}/{approval.id}", via=via))

        text = prompt if isinstance(prompt, str) else prompt(t)
        result = (await run_child(child, text, t.work, deps=deps, approver=ask, on_usage=on_usage)).check()
        chosen = event if isinstance(event, str) else event(result)
        if not (isinstance(chosen, str | Event) and chosen):
            raise TypeError(f"the event for {child.name}'s answer is a name or an Event, not {chosen!r}")
        return Event(chosen, result.output) if isinstance(chosen, str) else chosen

    execute.__name__ = child.name
    return execute


async def _answer(approver: Callable[[Approval], Any], approval: Approval) -> Any:
    """A sync approver may block on a person, so it runs in a thread."""
    if inspect.iscoroutinefunction(approver) or inspect.iscoroutinefunction(type(approver).__call__):
        return await approver(approval)
    said = await anyio.to_thread.run_sync(approver, approval, abandon_on_cancel=True)
    return await said if inspect.isawaitable(said) else said
