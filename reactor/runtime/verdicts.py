"""Calls hooks, within their timeouts, and makes one verdict of several."""

import functools
import inspect
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import anyio

from reactor.errors import describe
from reactor.runtime.hooks import Abort, Ask, Deny, Hook, Replace, Verdict
from reactor.runtime.tasks import is_failure, watch

OnWait = Callable[[anyio.CancelScope], None]


class HookFailure(Exception):
    """A hook raised, overran its timeout or returned no verdict."""

    def __init__(self, hook: Hook, cause: BaseException) -> None:
        super().__init__(hook, cause)
        self.hook, self.cause = hook, cause

    def __str__(self) -> str:
        return f"{self.hook} failed: {describe(self.cause)}"


class CutShort(Exception):
    """An interrupt or a timeout cancelled a waiting hook."""


async def call_hook(
    hook: Hook, args: tuple[Any, ...], timeout: float | None, on_wait: OnWait | None = None, ctx: Any = None
) -> Any:
    """What the hook returns. `on_wait` is given the scope that cuts it short, if it comes to wait."""
    seconds, began = hook.timeout or timeout or math.inf, time.perf_counter()
    try:
        if hook.context_parameter:
            result = hook.function(*args[-hook.arity :], **{hook.context_parameter: ctx})
        else:
            result = hook.function(*args[-hook.arity :])
        if not hook.waits:
            result = await result
        if not (hook.waits and hasattr(result, "__await__")):
            if time.perf_counter() - began > seconds:  # It could not be cancelled, but it has overrun.
                raise _overrun(hook, seconds)
            return result
        with anyio.CancelScope() as scope:
            result = await watch(result, functools.partial(_arm, scope, seconds, on_wait))
        if scope.cancel_called and scope.deadline != -math.inf:
            raise _overrun(hook, seconds)
    except BaseException as error:
        if is_failure(error):
            raise HookFailure(hook, error) from error
        raise
    if scope.cancel_called:
        raise CutShort
    return result


def _arm(scope: anyio.CancelScope, seconds: float, on_wait: OnWait | None) -> None:
    scope.deadline = anyio.current_time() + seconds
    if on_wait:
        on_wait(scope)


def _overrun(hook: Hook, seconds: float) -> TimeoutError:
    return TimeoutError(f"{hook} took longer than {seconds:g} s")


def cut_short(scope: anyio.CancelScope) -> None:
    scope.deadline = -math.inf
    scope.cancel()


async def decide(
    hooks: Sequence[Hook],
    args: tuple[Any, ...],
    replace: Callable[[Any, Any], Any],
    timeout: float | None,
    on_wait: OnWait | None = None,
    ctx: Any = None,
) -> tuple[Any, Verdict | None]:
    """Show the last of `args` to each hook in turn. Returns it as replaced, and the strongest verdict."""
    verdict: Verdict | None = None
    for hook in hooks:
        said = await call_hook(hook, args, timeout, on_wait, ctx)
        if said is None:
            continue
        try:
            if isinstance(said, Replace):
                args = (*args[:-1], replace(args[-1], said.value))
            elif isinstance(said, Abort):
                return args[-1], said
            elif isinstance(said, Deny):
                verdict = verdict if isinstance(verdict, Deny) else said
            elif isinstance(said, Ask) and hook.point == "before_tool":
                verdict = verdict or said
            else:
                ask = "Ask, " if hook.point == "before_tool" else ""
                raise TypeError(f"it returned {type(said).__name__}, not None, Replace, Deny, {ask}or Abort")
        except Exception as error:
            raise HookFailure(hook, error) from error
    return args[-1], verdict


async def maybe_await(result: Awaitable[Any] | Any) -> Any:
    return await result if inspect.isawaitable(result) else result
