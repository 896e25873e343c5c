"""Tasks that are cancelled once, get a grace for their clean-up, and are then cancelled for good.

anyio's cancellation is level-triggered, so it would cut every `await` in a `finally`; a native
`task.cancel()` would pierce the work's own shields. So an outer scope delivers the cancellation, and at
the moment that it lands an inner scope raises a shield, with the grace as its deadline.
"""

import asyncio
import math
import sys
import types
from collections.abc import Awaitable, Callable, Generator
from contextvars import Context
from typing import Any, TypeVar

import anyio

from reactor.runtime.backends import Backend, Latch

T = TypeVar("T")
_REASON = "cancelled by Reactor"


@types.coroutine
def watch(
    awaitable: Awaitable[T],
    on_wait: Callable[[], None] | None = None,
    on_error: Callable[[BaseException], BaseException] | None = None,
) -> Generator[Any, Any, T]:
    """Await, calling `on_wait` when that first really waits and `on_error` on what is thrown into it."""
    steps: Any = awaitable if isinstance(awaitable, types.CoroutineType) else awaitable.__await__()
    resume, value = steps.send, None
    while True:
        try:
            signal = resume(value)
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]
        if on_wait:
            on_wait()
            on_wait = None
        try:
            resume, value = steps.send, (yield signal)
        except BaseException as error:
            resume, value = steps.throw, on_error(error) if on_error else error
        else:
            if on_error and value is not None and (failure := getattr(value, "error", None)):
                on_error(failure)  # Trio sends an exception in, wrapped as an outcome.


def is_failure(error: BaseException) -> bool:
    """Whether the user's code failed, as opposed to being cancelled or the process being stopped."""
    if isinstance(error, asyncio.CancelledError):  # As from awaiting another task that was cancelled.
        task = asyncio.current_task()
        return task is not None and not task.cancelling()
    return isinstance(error, Exception | SystemExit)


def is_stopping(error: BaseException) -> bool:
    """Whether the task is being cancelled or the process stopped, so that the error must pass."""
    kinds = (anyio.get_cancelled_exc_class(), KeyboardInterrupt, GeneratorExit)
    if isinstance(error, BaseExceptionGroup):
        return error.subgroup(kinds) is not None
    return isinstance(error, kinds) and not is_failure(error)


class Task:
    """One piece of running work. `token` is the job that it serves."""

    __slots__ = ("_body", "_crew", "_inner", "_native", "_outer", "cancelled", "done", "token")

    def __init__(self, crew: "Crew", token: str, body: Callable[["Task"], Awaitable[None]], context: Context):
        self.token, self._crew, self._body = token, crew, body
        self.cancelled = self.done = False
        self._outer, self._inner = crew.new_scope(), crew.new_scope()
        self._native = crew.backend.spawn(self._run, f"reactor {token}", context)

    def cancel(self) -> None:
        if not (self.done or self.cancelled):
            self.cancelled = True
            self._outer.cancel(_REASON)

    async def _run(self) -> None:
        try:
            if not self.cancelled:
                with self._outer, self._inner:
                    await watch(self._body(self), on_error=self._on_error)
        except asyncio.CancelledError:
            if not self.cancelled:
                raise
        finally:
            self.done, self._native = True, None
            self._crew.leave(self)

    def _on_error(self, error: BaseException) -> BaseException:
        if not self.cancelled or self._inner.shield or _REASON not in str(error):
            return error
        native = isinstance(error, asyncio.CancelledError)
        # Behind the shield, a task group in the work would take the cancellation for its own, swallow
        # it and run on. On asyncio a plain CancelledError gets past; on trio such work gets no grace.
        if native or not sys.modules["trio"].lowlevel.current_task().child_nurseries:
            self._inner.shield = True
            self._inner.deadline = anyio.current_time() + self._crew.grace
        return asyncio.CancelledError() if native else error


class Crew:
    """Every task of one run, so that none outlives it."""

    def __init__(self, backend: Backend, grace: float | None) -> None:
        self.backend = backend
        self.grace = math.inf if grace is None else grace
        self.new_scope = type(anyio.CancelScope())  # Finding the backend costs more than making a scope.
        self.tasks: dict[Task, None] = {}
        self._waiters: list[Latch] = []

    def start(self, token: str, body: Callable[[Task], Awaitable[None]], context: Context) -> Task:
        task = Task(self, token, body, context)
        self.tasks[task] = None
        return task

    def leave(self, task: Task) -> None:
        del self.tasks[task]
        while self._waiters:
            self._waiters.pop().set()

    async def wait_while(self, matters: Callable[[Task], bool]) -> None:
        while any(map(matters, self.tasks)):
            self._waiters.append(latch := self.backend.latch())
            await latch.wait()

    async def join(self, on_overdue: Callable[[Task], None]) -> None:
        """Wait for every task, however often the host is cancelled meanwhile."""
        cancelled: BaseException | None = None
        overdue = anyio.current_time() + self.grace + 0.001
        while self.tasks:
            try:
                with anyio.CancelScope(shield=True, deadline=overdue):
                    await self.wait_while(bool)
            except asyncio.CancelledError as error:
                cancelled = error
            else:
                overdue = math.inf
                for task in self.tasks:
                    on_overdue(task)
        if cancelled:
            raise cancelled
