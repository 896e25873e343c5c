"""Checks the model's work when it gives its final answer, and sends it back to work if the check fails."""

import functools
from collections.abc import Callable
from typing import Any, overload

from reactor import Abort, BuildError, Deny, Hook, Reply, RunContext, after_model
from reactor.calling import call_sync_or_async
from reactor.core.limits import is_amount

NOT_DONE = "Your work is not done yet. "
Check = Callable[..., Any]


@overload
def verifier(check: Check, /, *, tries: int | None = ..., timeout: float = ...) -> Hook: ...
@overload
def verifier(*, tries: int | None = ..., timeout: float = ...) -> Callable[[Check], Hook]: ...
def verifier(check: Check | None = None, /, *, tries: int | None = 3, timeout: float = 600) -> Any:
    """Make a hook of a check on the final answer. It may be used as a decorator.

    Args:
        check: Takes the `Reply` and, if it asks, the `RunContext`. It returns None or True if the work is
            done, and otherwise False or text that says what is wrong. A sync one runs in a thread.
        tries: How many answers may fail in one turn. The last of them ends it `aborted`. None means no limit.
        timeout: Seconds for one check. One that overruns, or raises, ends the turn `failed`.
    """
    if not (tries is None or is_amount(tries, fractional=False) or tries is True):
        raise BuildError(f"verifier: tries must be a whole number above 0, or None, got {tries!r}")
    if check is None:
        return functools.partial(verifier, tries=tries, timeout=timeout)
    as_hook = after_model(check)  # Made only to learn which parameters the check takes.
    if as_hook.arity != 1:
        raise BuildError("a verifier's check must take (reply) or (reply, ctx), got (request, reply)")

    async def verify(reply: Reply, ctx: RunContext) -> Deny | Abort | None:
        if reply.tool_calls:
            return None
        keywords = {as_hook.context_parameter: ctx} if as_hook.context_parameter else {}
        problem = _problem_in(await call_sync_or_async(check, (reply,), keywords))
        if problem is None:
            return None
        if tries is not None and _earlier_failures(ctx) + 1 >= tries:
            return Abort(f"the work failed its check (tries={tries}): {problem}")
        return Deny(NOT_DONE + problem)

    verify.__name__ = getattr(check, "__name__", "verifier")
    return after_model(verify, timeout=timeout)


def _problem_in(returned: object) -> str | None:
    """What a check's return value says is wrong, or None if the check passed."""
    if returned is None or returned is True:
        return None
    if returned is False or isinstance(returned, str):
        return returned or "It failed a check."  # The empty output of a failed command is not a pass.
    raise TypeError(f"it returned {type(returned).__name__}, but must return None, True, False or text")


def _earlier_failures(ctx: RunContext) -> int:
    # Counting in the conversation survives a restart. A journal does not say which hook gave some feedback,
    # so this hook knows its own by the first words.
    feedback = [message.text for message in ctx.turn_messages if message.source == "feedback"]
    return len([text for text in feedback if text.startswith(NOT_DONE)])
