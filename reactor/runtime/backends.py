"""The few things that the loop takes straight from asyncio or trio.

anyio's task groups and timers cost several times a whole step, and it has no plain call that is safe
from any thread. Cancellation is anyio's on both.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextvars import Context
from typing import Any, Protocol

import anyio
from msgspec import Struct

Body = Callable[[], Coroutine[Any, Any, None]]


class Latch(Protocol):
    def set(self) -> None: ...
    def wait(self) -> Awaitable[object]: ...


class Backend(Protocol):
    """`time() + epoch` is the time since 1970."""

    epoch: float

    def time(self) -> float: ...
    def latch(self) -> Latch: ...
    def yield_once(self) -> Awaitable[None]: ...
    def spawn(self, body: Body, name: str, context: Context) -> object: ...
    def call_at(self, when: float, function: Callable[[], None]) -> Callable[[], None]: ...
    def call_from_any_thread(self, function: Callable[[], None]) -> None: ...
    def hosting(self) -> contextlib.AbstractAsyncContextManager[object]: ...


def current_backend() -> Backend:
    return _Asyncio() if anyio.get_cancelled_exc_class() is asyncio.CancelledError else _Trio()


class _Latch(Struct, eq=False):
    """For one waiter. It is no subclass of `Future`, since a task awaits only the exact type quickly."""

    future: asyncio.Future[None]

    def set(self) -> None:
        if not self.future.done():
            self.future.set_result(None)

    def wait(self) -> Awaitable[None]:
        return self.future


class _Asyncio:
    def __init__(self) -> None:
        self._loop = loop = asyncio.get_running_loop()
        # A virtual clock gives its loop an epoch, so that runs on it share one calendar.
        self.epoch = getattr(loop, "reactor_epoch", time.time() - loop.time())

    def time(self) -> float:
        return self._loop.time()

    def latch(self) -> Latch:
        return _Latch(asyncio.Future(loop=self._loop))

    def yield_once(self) -> Awaitable[None]:
        return asyncio.sleep(0)

    def spawn(self, body: Body, name: str, context: Context) -> object:
        return self._loop.create_task(body(), name=name, context=context.copy())

    def call_at(self, when: float, function: Callable[[], None]) -> Callable[[], None]:
        return self._loop.call_at(when, function).cancel

    def call_from_any_thread(self, function: Callable[[], None]) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(function)

    def hosting(self) -> contextlib.AbstractAsyncContextManager[object]:
        return contextlib.nullcontext()


class _Trio:
    def __init__(self) -> None:
        import trio

        self._trio, self._token = trio, trio.lowlevel.current_trio_token()
        self.epoch = time.time() - trio.current_time()

    def time(self) -> float:
        return self._trio.current_time()

    def latch(self) -> Latch:
        return self._trio.Event()

    def yield_once(self) -> Awaitable[None]:
        return self._trio.lowlevel.checkpoint()

    def spawn(self, body: Body, name: str, context: Context) -> object:
        async def shielded() -> None:
            with self._trio.CancelScope(shield=True):
                await body()

        context.copy().run(lambda: self._nursery.start_soon(shielded, name=name))
        return None

    def call_at(self, when: float, function: Callable[[], None]) -> Callable[[], None]:
        scope = self._trio.CancelScope(shield=True)

        async def sleeper() -> None:
            with scope:
                await self._trio.sleep_until(when)
                if not scope.cancel_called:
                    function()

        self._nursery.start_soon(sleeper)
        return scope.cancel

    def call_from_any_thread(self, function: Callable[[], None]) -> None:
        with contextlib.suppress(self._trio.RunFinishedError):
            self._token.run_sync_soon(function)

    @contextlib.asynccontextmanager
    async def hosting(self) -> AsyncIterator[None]:
        async with self._trio.open_nursery() as self._nursery:
            yield
