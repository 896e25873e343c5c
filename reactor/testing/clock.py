"""Virtual time for asyncio: whenever everything is asleep, the clock jumps to the next deadline."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn, Self, TypeVar

import anyio

from reactor import wall_clock
from reactor.testing.waiting import frames_of, own_wait

T = TypeVar("T")


def _deadlock(loop: asyncio.AbstractEventLoop) -> NoReturn:
    __tracebackhide__ = True
    waits = (own_wait(frames_of(task.get_coro())) for task in asyncio.all_tasks(loop))
    waiting = sorted(f"{who} waits{where}" for who, where in waits if who)
    raise RuntimeError("; ".join(["Deadlock: everything waits, and no timeout is left", *waiting]))


class VirtualClock:
    """Makes an hour's timeout take milliseconds.

    Inside an async test, use `with VirtualClock() as clock:`; from sync code, `VirtualClock().run(main)`.
    Real I/O does not hold the clock, so do not mix it with timeouts. On trio, use trio's `MockClock`.

    Args:
        patience: Real seconds that a worker thread may hold the clock still before it jumps anyway.
            After five times as long with no timer, worker thread or socket to wait for, a deadlock is raised.
        epoch: The time since 1970 at which the clock starts. By default, the real time.
    """

    def __init__(self, *, patience: float = 2.0, epoch: float | None = None) -> None:
        self._patience, self._epoch = patience, epoch
        self._start = self._now = 0.0
        self._threads = 0
        self._undo: list[Callable[[], object]] = []

    @property
    def now(self) -> float:
        """Virtual seconds since the clock started."""
        return round(self._now - self._start, 6)

    def run(self, main: Callable[..., Awaitable[T]], *args: Any) -> T:
        """Run an async function on an event loop of its own, on this clock."""

        async def on_the_clock() -> T:
            self._install(0.0)
            return await main(*args)

        try:
            return asyncio.run(on_the_clock())
        finally:
            self._undo.clear()

    def __enter__(self) -> Self:
        self._install(None)
        return self

    def __exit__(self, *_: object) -> None:
        while self._undo:
            self._undo.pop()()

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *_: object) -> None:
        self.__exit__()

    def _install(self, start: float | None) -> None:
        try:
            loop: Any = asyncio.get_running_loop()
            selector = loop._selector
        except (RuntimeError, AttributeError):
            raise RuntimeError(
                "VirtualClock needs asyncio's own event loop to be running: use it in an async test, "
                "or call VirtualClock().run(main)"
            ) from None
        select, call_at, in_executor = selector.select, loop.call_at, loop.run_in_executor
        limiter = anyio.to_thread.current_default_thread_limiter()
        # A whole number keeps sums of simple durations exact.
        self._start = self._now = float(math.ceil(loop.time())) if start is None else start

        def select_or_jump(timeout: float | None = None) -> Any:
            is_alone = len(selector.get_map()) == 1 and not (self._threads or limiter.borrowed_tokens)
            if timeout is None and is_alone:  # Only a thread of the user's own could still wake it.
                return select(5 * self._patience) or _deadlock(loop)
            if not timeout:
                return select(timeout)
            ready = select(self._patience if self._threads or limiter.borrowed_tokens else 0)
            if not ready:
                self._now = loop._scheduled[0].when()
            return ready

        def call_unless_never(when: float, callback: Any, *args: Any, context: Any = None) -> Any:
            if when == math.inf:  # Or sleeping for ever would run the clock away.
                return asyncio.TimerHandle(when, callback, args, loop, context)
            return call_at(when, callback, *args, context=context)

        def counted_in_executor(*args: Any) -> Any:
            future = in_executor(*args)
            self._threads += 1
            future.add_done_callback(lambda _: setattr(self, "_threads", self._threads - 1))
            return future

        epoch = round(time.time()) if self._epoch is None else self._epoch
        earlier_offset = wall_clock.set_offset(loop, epoch - self._start)
        self._undo.append(lambda: wall_clock.set_offset(loop, earlier_offset))
        self._patch(selector, select=select_or_jump)
        self._patch(
            loop, time=lambda: self._now, call_at=call_unless_never, run_in_executor=counted_in_executor,
            _clock_resolution=1e-6,  # With a finer one, float rounding stops the clock after a virtual year.
        )  # fmt: skip

    def _patch(self, target: Any, **attributes: Any) -> None:
        own = vars(target)
        before = {name: own[name] for name in attributes if name in own}
        own.update(attributes)

        def undo() -> None:
            for name in attributes:
                del own[name]
            own.update(before)

        self._undo.append(undo)
