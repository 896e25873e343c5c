"""The few things that Reactor takes straight from asyncio or trio, rather than through anyio.

They are what anyio does not offer: a task that outlives the call that starts it and has its own context
variables, a timer that calls a function, and a plain call that is safe from any thread. Cancellation is
anyio's on both.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextvars import Context
from typing import Any, Protocol

import anyio

from reactor import wall_clock

Body = Callable[[], Coroutine[Any, Any, None]]


class OneShotEvent(Protocol):
    """An event that is set once, and that one task waits for."""

    def set(self) -> None: ...
    def wait(self) -> Awaitable[object]: ...


class Backend(Protocol):
    """One event loop. `time() + epoch` is the time since 1970."""

    epoch: float

    def time(self) -> float:
        """The event loop's own clock, which is also anyio's."""

    def new_event(self) -> OneShotEvent: ...

    def new_cancel_scope(self) -> anyio.CancelScope:
        """A cancel scope. Unlike `anyio.CancelScope()`, this also works outside any task, as in a timer."""

    def yield_once(self) -> Awaitable[None]:
        """Let the other tasks run."""

    def hosting(self) -> contextlib.AbstractAsyncContextManager[object]:
        """The block within which `spawn` and `call_at` may be used."""

    def spawn(self, body: Body, name: str, context: Context, on_lost: Callable[[], None]) -> object:
        """Start a task, in a copy of `context`. It never begins before this returns.

        The caller must keep the result for as long as the task runs. `on_lost` is called if someone cancels
        the task before `body` has begun, since it then never does.
        """

    def call_at(self, when: float, function: Callable[[], None]) -> Callable[[], None]:
        """Call a function at a time on the loop's clock. Returns a function that cancels the call."""

    def call_from_any_thread(self, function: Callable[[], None]) -> None:
        """Have a function called soon on the event loop, unless the loop has closed."""

    def current_task(self) -> object: ...

    def is_cancelling(self, task: object) -> bool:
        """Whether someone has called `cancel()` on this result of `spawn` or `current_task`."""

    def error_sent(self, value: object) -> BaseException | None:
        """The exception, if any, that the event loop delivers by resuming a coroutine with this value."""

    def unswallowable(self, cancellation: BaseException) -> BaseException | None:
        """A form of this cancellation that no task group of the current task will swallow, if there is one.

        Behind a shield, a task group takes any cancellation from a cancel scope for its own.
        """


def current_backend() -> Backend:
    if anyio.get_cancelled_exc_class() is asyncio.CancelledError:
        return _Asyncio()
    return _Trio()


def _cancel_scope_maker() -> Callable[[], anyio.CancelScope]:
    return anyio.lowlevel.current_token().backend_class.create_cancel_scope


class _FutureEvent:
    __slots__ = ("_future",)

    def __init__(self, future: asyncio.Future[None]) -> None:
        self._future = future

    def set(self) -> None:
        if not self._future.done():
            self._future.set_result(None)

    def wait(self) -> Awaitable[None]:
        return self._future


class _Asyncio:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.new_cancel_scope = _cancel_scope_maker()
        self.epoch = wall_clock.offset_of(self._loop)

    def time(self) -> float:
        return self._loop.time()

    def new_event(self) -> OneShotEvent:
        return _FutureEvent(self._loop.create_future())

    def yield_once(self) -> Awaitable[None]:
        return asyncio.sleep(0)

    def hosting(self) -> contextlib.AbstractAsyncContextManager[object]:
        return contextlib.nullcontext()

    def spawn(self, body: Body, name: str, context: Context, on_lost: Callable[[], None]) -> object:
        task: asyncio.Task[None] | None = None

        def lost(_: object) -> None:
            coroutine.close()  # A task factory may have wrapped it in one that never began.
            on_lost()

        async def begin() -> None:
            if task is None:
                # An eager task factory runs a task inside the call that creates it. Whoever is starting this
                # one has not finished doing so, and `body` must not call back into them yet.
                await asyncio.sleep(0)
            assert task is not None
            task.remove_done_callback(lost)
            await body()

        # The host's task factory is honoured. Not all accept `name=` or `context=`, so neither is passed.
        coroutine = begin()
        task = context.copy().run(self._loop.create_task, coroutine)
        task.set_name(name)
        task.add_done_callback(lost)
        return task

    def call_at(self, when: float, function: Callable[[], None]) -> Callable[[], None]:
        return self._loop.call_at(when, function).cancel

    def call_from_any_thread(self, function: Callable[[], None]) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(function)

    def current_task(self) -> object:
        return asyncio.current_task(self._loop)

    def is_cancelling(self, task: object) -> bool:
        return isinstance(task, asyncio.Task) and task.cancelling() > 0

    def error_sent(self, value: object) -> BaseException | None:
        return None  # asyncio throws its exceptions in.

    def unswallowable(self, cancellation: BaseException) -> BaseException | None:
        return asyncio.CancelledError()  # anyio's scopes let one that they did not make pass.


class _Trio:
    def __init__(self) -> None:
        import trio

        self._trio = trio
        self._token = trio.lowlevel.current_trio_token()
        self.new_cancel_scope = _cancel_scope_maker()
        self.epoch = time.time() - trio.current_time()

    def time(self) -> float:
        return self._trio.current_time()

    def new_event(self) -> OneShotEvent:
        return self._trio.Event()

    def yield_once(self) -> Awaitable[None]:
        return self._trio.lowlevel.checkpoint()

    @contextlib.asynccontextmanager
    async def hosting(self) -> AsyncIterator[None]:
        async with self._trio.open_nursery() as self._nursery:
            yield

    def spawn(self, body: Body, name: str, context: Context, on_lost: Callable[[], None]) -> object:
        async def shielded() -> None:
            # As on asyncio, cancelling the host does not reach the task. Its owner decides when to.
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

    def current_task(self) -> object:
        return self._trio.lowlevel.current_task()

    def is_cancelling(self, task: object) -> bool:
        return False  # A trio task cannot be cancelled by name.

    def error_sent(self, value: object) -> BaseException | None:
        import outcome  # A dependency of trio, which resumes a task with an outcome of its wait.

        if isinstance(value, outcome.Error):
            return value.error
        return None

    def unswallowable(self, cancellation: BaseException) -> BaseException | None:
        if self._trio.lowlevel.current_task().child_nurseries:
            return None
        return cancellation
