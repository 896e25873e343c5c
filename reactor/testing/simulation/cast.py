"""Puts the user's code on the stage: what an agent's part and a machine's have in common."""

import asyncio
import contextvars
import dataclasses
import functools
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import anyio

from reactor.agent import hooks as agent_hooks
from reactor.calling import call_sync_or_async
from reactor.core.limits import Limits
from reactor.machine.types import name_of
from reactor.runtime.hooks import Hook, after, before
from reactor.testing.scenarios.scenario import SlowHook
from reactor.testing.simulation import audit
from reactor.testing.simulation.stage import Activity, Stage, the_stage
from reactor.testing.simulation.store import Store


def begin(stage: Stage, kind: str, name: str = "", own_code: bool = True) -> Activity:
    activity = stage.begin(kind, name)
    loop, task = activity.loop, activity.task = stage.running()
    activity.own_code = own_code
    if loop and task:
        activity.token = task.token
        if isinstance(store := loop.journal, Store):
            activity.store, activity.seq, activity.opening = store, len(store.written), store.openings
            store.loop = loop
        if kind in ("tool", "work", "model"):
            activity.deadline = loop.policy.job_deadline(loop.snapshot, task.token)
    return activity


async def do_job(stage: Stage, activity: Activity, again: bool, function: Any, *args: Any) -> Any:
    audit.job_begins(stage, activity, again)
    result = await stage.perform(activity, function, *args)
    audit.job_returns(stage, activity)
    return result


async def call_as_the_loop_would(function: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    """Call a function where the loop would: a sync one in a thread."""
    return await call_sync_or_async(function, args, keywords, in_thread)


def in_thread(function: Callable[[], Any]) -> Awaitable[Any]:
    return asyncio.get_running_loop().run_in_executor(None, contextvars.copy_context().run, function)


def watched_hooks(hooks: Sequence[Hook], added: Sequence[SlowHook], limits: Limits) -> list[Hook]:
    return [
        # The driver steps an `around_turn` generator by hand, and it never waits.
        *(hook if hook.point == "around_turn" else _watched_hook(hook, limits, True) for hook in hooks),
        *(_watched_hook(_slow_hook(hook), limits, False) for hook in added),
    ]


def _watched_hook(hook: Hook, limits: Limits, own_code: bool) -> Hook:
    async def watched(*args: Any, **keywords: Any) -> Any:
        stage = await the_stage()
        activity = begin(stage, "hook", watched.__name__, own_code)
        if seconds := hook.timeout or limits.hook_timeout:
            activity.deadline = activity.start + seconds
        return await stage.perform(activity, functools.partial(hook.function, *args, **keywords))

    watched.__name__ = name_of(hook.function)
    return dataclasses.replace(hook, function=watched)


def _slow_hook(hook: SlowHook) -> Hook:
    async def wait(_: Any) -> None:
        await anyio.sleep(hook.takes)

    wait.__name__ = f"slow_{hook.point}"
    if hook.point in ("before", "after"):
        return (before if hook.point == "before" else after)(wait, event=hook.event)
    made: Hook = getattr(agent_hooks, hook.point)(wait)
    return made
