"""Calls a user's function: an async one directly, and a sync one in a thread."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import anyio
from anyio.lowlevel import RunVar

T = TypeVar("T")
ThreadRunner = Callable[[Callable[[], Any]], Awaitable[Any]]

_threads_running: RunVar[int] = RunVar("reactor_threads_running", 0)
_BORROWER = object()


def is_async(function: Any) -> bool:
    """Whether this is an async function, or an object whose `__call__` is one."""
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


async def maybe_await(result: Any) -> Any:
    """The result of a call that may or may not have returned an awaitable."""
    if inspect.isawaitable(result):
        return await result
    return result


async def run_in_thread(function: Callable[[], T]) -> T:
    """Run a function in a thread that starts at once. If the caller is cancelled, the thread runs on.

    The call does not queue for one of anyio's 40 shared threads. There, slow tools in some sessions would
    hold up every other session and the host, and a tool could use up its timeout without having started.
    """
    with _counted_as_busy():
        own_limiter = anyio.CapacityLimiter(1)
        return await anyio.to_thread.run_sync(function, abandon_on_cancel=True, limiter=own_limiter)


async def call_sync_or_async(
    function: Callable[..., Any],
    args: Sequence[Any] = (),
    keywords: Mapping[str, Any] | None = None,
    thread_runner: ThreadRunner = run_in_thread,
) -> Any:
    """Await an async function, or run a sync one in a thread and await any awaitable that it returns."""
    call = functools.partial(function, *args, **(keywords or {}))
    if is_async(function):
        return await call()
    return await maybe_await(await thread_runner(call))


class Threads:
    """The threads of one session's tools. A cancelled tool's thread runs on, and can be waited for here."""

    __slots__ = ("_runner", "_running")

    def __init__(self, runner: ThreadRunner = run_in_thread) -> None:
        self._runner = runner
        self._running: list[threading.Event] = []

    async def run(self, function: Callable[[], T]) -> T:
        """Run a function in a thread, and return its result."""

        def tracked() -> T:
            ended = threading.Event()
            self._running.append(ended)
            try:
                return function()
            finally:
                self._running.remove(ended)
                ended.set()

        result: T = await self._runner(tracked)
        return result

    async def join(self) -> None:
        """Wait for the threads that are running now."""
        for ended in tuple(self._running):
            await run_in_thread(ended.wait)


@contextlib.contextmanager
def _counted_as_busy() -> Iterator[None]:
    """Hold one token of anyio's default limiter for all of Reactor's threads together, while any runs.

    Virtual clocks watch that limiter, to know that a thread is at work and that time must not jump.
    """
    limiter = anyio.to_thread.current_default_thread_limiter()
    _threads_running.set(_threads_running.get() + 1)
    if _BORROWER not in limiter.statistics().borrowers:
        with contextlib.suppress(anyio.WouldBlock):  # A full limiter shows busy threads already.
            limiter.acquire_on_behalf_of_nowait(_BORROWER)
    try:
        yield
    finally:
        _threads_running.set(_threads_running.get() - 1)
        if _threads_running.get() == 0 and _BORROWER in limiter.statistics().borrowers:
            limiter.release_on_behalf_of(_BORROWER)
