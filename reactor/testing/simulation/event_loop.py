"""The event loop of one simulated process.

`VirtualClock` lends virtual time to a loop that something else owns. A simulation needs more: the same order
every time, a say in each tie, to know when nothing can move, and to stop dead between two callbacks.
"""

import asyncio
import contextvars
import heapq
import math
import threading
from collections.abc import Callable, Collection, Coroutine
from typing import Any

from reactor import wall_clock

NO_NETWORK = "a simulation has no network or subprocesses; script this work, or fake it in `deps`"
PATIENCE = 30.0  # Real seconds that a thread may take. After that it counts as hung.
BUSY_TICKS = 5000  # Code that spins this long without progress lets the clock move, as it would in life.


class SimulatedLoop(asyncio.BaseEventLoop):
    """It has no sockets or subprocesses. Timers due at one instant fire a tick apart, in the order set."""

    _ready: Any
    _stopping: bool

    def __init__(self, now: float, swaps: Collection[float], ticks: int) -> None:
        super().__init__()
        wall_clock.set_offset(self, 0.0)
        self.now, self.ticks_left, self.busy = now, ticks, 0
        self.ties: list[float] = []
        self.tasks: dict[asyncio.Task[Any], None] = {}
        self.errors: list[dict[str, Any]] = []
        self.last_timer: Any = None
        self.dead = self.buried = self.reached_out = False
        self.threads_busy: Callable[[], object] = bool
        self._swaps = swaps
        self._timers: list[tuple[float, int, Any]] = []
        self._due: list[Any] = []
        self._count = 0
        self._posted: threading.Event | None = None

    def time(self) -> float:
        return self.now

    def call_at(self, when: float, callback: Any, *args: Any, context: Any = None) -> Any:  # type: ignore[override]
        timer = asyncio.TimerHandle(when, callback, args, self, context)
        if when != math.inf:
            self._count += 1
            heapq.heappush(self._timers, (round(when, 6), self._count, timer))
            self.last_timer = timer
        return timer

    def create_task(self, coro: Any, **options: Any) -> Any:
        task = asyncio.Task(coro, loop=self, **options)
        self.tasks[task] = None
        return task

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        self.errors.append(context)

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> Any:  # type: ignore[override]
        """The thread runs to its end while the loop stands still, so that threads never race."""
        future, ending = self.create_future(), []

        def body() -> None:
            try:
                ending.append((future.set_result, func(*args)))
            except BaseException as error:
                ending.append(
                    (future.set_exception, RuntimeError(error) if type(error) is StopIteration else error)
                )

        thread = threading.Thread(target=body, daemon=True)
        thread.start()
        thread.join(PATIENCE)
        for settle, value in tuple(ending):
            self.call_soon(_settle, future, settle, value)
        return future

    def _refuse(self, *_: Any, **__: Any) -> Any:
        self.reached_out = True
        raise OSError(NO_NETWORK)

    getaddrinfo = create_connection = create_server = create_unix_connection = _refuse
    subprocess_exec = subprocess_shell = sock_connect = _refuse
    add_reader = add_writer = _refuse  # type: ignore[assignment]

    def start(self, work: Coroutine[Any, Any, None], context: contextvars.Context) -> "asyncio.Task[None]":
        task: asyncio.Task[None] = self.create_task(work, name="host", context=context.copy())
        return task

    def kill(self) -> None:
        """Run nothing after the callback in hand."""
        self.dead = self._stopping = True

    def bury(self) -> None:
        """Unwind whatever is left, with the clock stopped, and close."""
        self.dead = self.buried = True
        for _ in range(20):
            if all(task.done() for task in self.tasks):
                break
            # Run first: a task that is cancelled before it starts never tells its run that it has ended.
            self.ticks_left = 100
            self.run_forever()
            for task in self.tasks:
                task.cancel()
        for task in self.tasks:
            task._log_destroy_pending = False  # type: ignore[attr-defined]
        self.tasks.clear()
        self._timers.clear()
        self.close()

    def _timer_handle_cancelled(self, handle: Any) -> None:
        pass

    def _write_to_self(self) -> None:
        if self._posted:
            self._posted.set()

    def _run_once(self) -> None:
        """One tick. The loop stops when nothing can move, or the ticks run out."""
        ready = self._ready
        self.ticks_left -= 1
        self.busy += 1
        if not ready and self.threads_busy():
            self._posted = threading.Event()
            if not ready:
                self._posted.wait(PATIENCE)
        if not self.dead and (self._due or self._find_due(not ready or self.busy > BUSY_TICKS)):
            ready.append(self._due.pop())
        if not ready or self.ticks_left < 0:
            self._stopping = True
            return
        for _ in range(len(ready)):
            handle = ready.popleft()
            if not handle._cancelled:
                handle._run()
                if self._stopping:
                    return

    def _find_due(self, may_jump: bool) -> bool:
        timers, due = self._timers, self._due
        while timers and timers[0][2]._cancelled:
            heapq.heappop(timers)
        if not timers or (timers[0][0] > self.now and not may_jump):
            return False
        instant = timers[0][0]
        while timers and timers[0][0] == instant:
            if not (timer := heapq.heappop(timers)[2])._cancelled:
                due.append(timer)
                self.now = max(self.now, instant, timer.when())
        if len(due) > 1:
            self.ties.append(instant)
            if instant not in self._swaps:
                due.reverse()
        self.busy = 0
        return True


def _settle(future: "asyncio.Future[Any]", settle: Callable[[Any], None], value: Any) -> None:
    if not future.done():
        settle(value)


def apart_from_any_loop(function: Callable[..., Any], *args: Any) -> Any:
    """Call a function that runs an event loop. If this thread has one already, another thread runs it."""
    if asyncio._get_running_loop() is None:
        return function(*args)
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *args).result()
