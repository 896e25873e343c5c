"""Calls hooks within their timeouts, and makes one verdict of several."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import anyio
from msgspec.structs import replace

from reactor.core.commands import Ruling
from reactor.core.policy import Policy
from reactor.errors import HookFailure, describe, encodable
from reactor.machine.types import Event, Transition
from reactor.runtime.hooks import Abort, Ask, Deny, Hook, Replace, Verdict
from reactor.runtime.tasks import is_failure

OnFailure = Callable[[HookFailure], None]


async def call_hook(hook: Hook, args: tuple[Any, ...], timeout: float | None, ctx: Any = None) -> Any:
    """Call one hook, with as many of the last `args` as it takes, and return what it returns.

    Args:
        hook: The hook.
        args: All that a hook at its point can be given.
        timeout: Seconds that it may take, unless it has a timeout of its own.
        ctx: The `RunContext`, for a hook that asks for one.

    Raises:
        HookFailure: It raised or took too long.
    """
    seconds = hook.timeout or timeout or math.inf
    keywords = {hook.context_parameter: ctx} if hook.context_parameter else {}
    began = time.perf_counter()
    timed_out = False
    try:
        result = hook.function(*args[-hook.arity :], **keywords)
        if hasattr(result, "__await__"):
            with anyio.move_on_after(seconds) as scope:
                result = await result
            timed_out = scope.cancel_called
        # A hook that blocks cannot be cancelled, but it has overrun all the same.
        if timed_out or time.perf_counter() - began > seconds:
            raise TimeoutError(f"{hook} took longer than {seconds:g} s")
    except BaseException as error:
        if is_failure(error):
            raise HookFailure(hook, error) from error
        raise
    return result


async def run_hooks(
    hooks: Sequence[Hook],
    args: tuple[Any, ...],
    apply_replace: Callable[[Any, Any], Any],
    timeout: float | None,
    ctx: Any = None,
) -> tuple[Any, Verdict | None]:
    """Have each hook in turn decide on the last of `args`.

    `apply_replace(old, value)` makes the new subject from a hook's `Replace(value)`. The other arguments
    are those of `call_hook`.

    Returns:
        The subject as the hooks left it, and the strongest verdict: `Abort`, then `Deny`, then `Ask`.

    Raises:
        HookFailure: A hook failed. Later ones have not run.
    """
    verdict: Verdict | None = None
    for hook in hooks:
        said = await call_hook(hook, args, timeout, ctx)
        if said is None:
            continue
        if isinstance(said, Abort):
            return args[-1], said
        if isinstance(said, Replace):
            try:
                args = (*args[:-1], apply_replace(args[-1], said.value))
            except Exception as error:
                raise HookFailure(hook, error) from error
        elif isinstance(said, Deny):
            if not isinstance(verdict, Deny):
                verdict = said
        elif isinstance(said, Ask) and hook.point == "before_tool":
            verdict = verdict or said
        else:
            ask = "Ask, " if hook.point == "before_tool" else ""
            allowed = f"None, Replace, Deny, {ask}or Abort"
            raise HookFailure(hook, TypeError(f"it returned {type(said).__name__}, not {allowed}"))
    return args[-1], verdict


async def run_before_hooks(
    hooks: Sequence[Hook],
    policy: Policy[Any],
    event: Event,
    transition: Transition[Any],
    timeout: float | None,
    on_replace: Callable[[Event], None],
    on_failure: OnFailure,
) -> Ruling:
    """Run an event's `before` hooks, and put their verdict in the scheduler's terms.

    Args:
        hooks: The hooks of the row that would take the event.
        policy: Says what each verdict means for this kind of machine.
        event: The event.
        transition: What the hooks are shown.
        timeout: Seconds that each hook may take.
        on_replace: Told of the event each time that a hook changes it, since a later hook may be cancelled.
        on_failure: Told of a failure that the ruling does not report.
    """

    def apply_replace(shown: Transition[Any], value: Any) -> Transition[Any]:
        data = policy.replacement(replace(event, data=shown.data), value)
        changed, _ = policy.stored_form(replace(event, data=data))
        on_replace(changed)
        return replace(shown, data=changed.data)

    can_deny = policy.can_deny(event)
    try:
        shown, verdict = await run_hooks(hooks, (transition,), apply_replace, timeout)
    except HookFailure as failure:
        if not can_deny:
            on_failure(failure)
            return Ruling(event)
        failed = policy.hook_failure_event(event, describe(failure))
        if failed is None:
            return Ruling(event, error=failure.cause)
        return Ruling(failed, cause=failure.cause)

    if not can_deny:
        # The event is taken as it is. An abort can only follow it.
        if isinstance(verdict, Abort):
            abort = policy.abort_event(event, encodable(str(verdict.reason)))
            return Ruling(event, abort=replace(abort, token=None))
        return Ruling(event)

    replaced = shown is not transition
    if replaced:
        event = replace(event, data=shown.data)
    if verdict is None:
        return Ruling(event, replaced=replaced)
    refusal = policy.abort_event if isinstance(verdict, Abort) else policy.denial_event
    return Ruling(refusal(event, encodable(str(verdict.reason))), refused=True)


async def run_after_hooks(
    hooks: Sequence[Hook], transition: Transition[Any], timeout: float | None, on_failure: OnFailure
) -> None:
    """Show a transition to each `after` hook. One that fails is reported, and the others still run."""
    for hook in hooks:
        try:
            await call_hook(hook, (transition,), timeout)
        except HookFailure as failure:
            on_failure(failure)
