"""Against a false "done": checks the work when the model answers, and sends it back if the check fails."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, overload

import anyio

from reactor import Abort, BuildError, Deny, Hook, Reply, RunContext, after_model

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
        tries: Answers that may fail in one turn. The last of them ends it `aborted`.
        timeout: Seconds for one check. One that overruns, or raises, ends the turn `failed`.
    """
    if tries is not None and not (isinstance(tries, int) and tries > 0):
        raise BuildError(f"verifier: tries is a whole number above 0, or None, not {tries!r}")
    if check is None:
        return functools.partial(verifier, tries=tries, timeout=timeout)
    shape = after_model(check)
    if shape.arity != 1:
        raise BuildError("a verifier's check takes (reply) or (reply, ctx)")

    async def verify(reply: Reply, ctx: RunContext) -> Deny | Abort | None:
        if reply.tool_calls:
            return None
        keywords = {shape.context_parameter: ctx} if shape.context_parameter else {}
        problem = _problem(await _run(check, reply, **keywords))
        if problem is None:
            return None
        if tries is not None and _failures(ctx) + 1 >= tries:
            return Abort(f"the work failed its check (tries={tries}): {problem}")
        return Deny(NOT_DONE + problem)

    verify.__name__ = getattr(check, "__name__", "verifier")
    return after_model(verify, timeout=timeout)


async def _run(check: Check, *arguments: Any, **keywords: Any) -> Any:
    bound = functools.partial(check, *arguments, **keywords)
    if inspect.iscoroutinefunction(check):
        return await bound()
    said = await anyio.to_thread.run_sync(bound, abandon_on_cancel=True)
    return await said if inspect.isawaitable(said) else said


def _problem(said: object) -> str | None:
    if said is None or said is True:
        return None
    if said is False or isinstance(said, str):
        return said or "It failed a check."  # The empty output of a failed command is not a pass.
    raise TypeError(f"it returned {type(said).__name__}, not None, True, False or text")


def _failures(ctx: RunContext) -> int:
    return sum(each.source == "feedback" and each.text.startswith(NOT_DONE) for each in ctx.turn_messages)
