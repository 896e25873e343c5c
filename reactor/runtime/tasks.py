"""Tasks that are cancelled once, get a grace period for their clean-up, and are then cancelled for good.

Neither kind of cancellation does that by itself. anyio's is level-triggered: it would cut every `await` in
a `finally`. asyncio's `task.cancel()` comes only once, but pierces the work's own shields. So each task
runs inside two cancel scopes:

    with outer:         # `cancel()` cancels this one. anyio delivers that wherever the work is unshielded.
        with inner:     # When it is delivered, this one becomes a shield, with the grace as its deadline.
            await work()

To see the moment of delivery, the task steps the work's coroutine itself (`_watch`).

Every task reports how it ended exactly once, to its `on_done`, so no exception is lost in a task that
nobody awaits.
"""

import asyncio
import math
import types
from collections.abc import Callable, Coroutine, Generator
from contextvars import Context, ContextVar
from typing import Any

import anyio

from reactor.runtime.backends import Backend, OneShotEvent

TaskBody = Callable[["Task"], Coroutine[Any, Any, Any]]
OnDone = Callable[["Task", Any, BaseException | None], None]

_task: ContextVar["Task | None"] = ContextVar("reactor_task", default=None)


class Task:
    """One piece of running work. Made by `TaskSet.start`.

    Attributes:
        token: The job that it runs, or a word for what else it does.
        cancelled: It has been told to stop, though it may not have yet.
        done: Its work has ended.
    """

    __slots__ = (
        "_inner", "_is_discarded", "_native", "_on_done", "_on_wait", "_outer", "_work",
        "cancelled", "done", "owner", "token",
    )  # fmt: skip

    def __init__(
        self,
        owner: "TaskSet",
        token: str,
        work: TaskBody,
        context: Context,
        on_done: OnDone,
        on_wait: Callable[["Task"], None] | None,
    ) -> None:
        self.owner = owner
        self.token = token
        self.cancelled = False
        self.done = False
        self._is_discarded = False  # Its coroutine was closed unfinished, as when its event loop is gone.
        self._work = work
        self._on_done = on_done
        self._on_wait = on_wait
        self._outer = owner.backend.new_cancel_scope()
        self._inner = owner.backend.new_cancel_scope()
        self._native = owner.backend.spawn(self._run, f"reactor {token}", context, self._lost)

    @property
    def native(self) -> object:
        """The event loop's own task."""
        return self._native

    def cancel(self) -> None:
        """Cancel the work. If it has not begun, it never does."""
        if not (self.done or self.cancelled):
            self.cancelled = True
            self._outer.cancel()

    async def _run(self) -> None:
        if self._native is None:  # Trio does not say which task it has started.
            self._native = self.owner.backend.current_task()
        _task.set(self)
        result = None
        try:
            if not self.cancelled:
                with self._outer, self._inner:
                    result = await self._watch(self._work(self))
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) or self._is_discarded:
                raise  # The process or its event loop is ending.
            self._report(None, error)
        else:
            self._report(result, None)
        finally:
            self._leave()

    def _lost(self) -> None:
        """Someone else cancelled the native task before `_run` began."""
        try:
            self._report(None, asyncio.CancelledError())
        finally:
            self._leave()

    def _leave(self) -> None:
        self.done = True
        # Tasks that the work started keep this object in their context variables, so it must hold nothing.
        self._native = None
        del self._work, self._on_done, self._on_wait
        self.owner.remove(self)

    def _report(self, result: Any, error: BaseException | None) -> None:
        self.done = True
        if error is not None and _consists_of(error, asyncio.CancelledError) and self.is_told_to_stop():
            self.cancelled = True
            error = None
        self._on_done(self, result, error)

    def is_told_to_stop(self) -> bool:
        """Whether it has been cancelled: by its owner, or by a host that cancels every task."""
        return self.cancelled or self.owner.all_cancelled()

    @types.coroutine
    def _watch(self, work: Coroutine[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """Await the work as `await` would, but see when it first waits, and each exception thrown into it."""
        on_wait = self._on_wait
        resume: Callable[[Any], Any] = work.send
        value: Any = None
        while True:
            try:
                waiting_for = resume(value)
            except StopIteration as stop:
                return stop.value
            if on_wait:
                on_wait(self)
                on_wait = None
            try:
                value = yield waiting_for
            except BaseException as error:
                resume, value = work.throw, self._on_thrown(error)
            else:
                resume = work.send
                if self.cancelled:
                    sent = self.owner.backend.error_sent(value)
                    if sent:
                        self._on_thrown(sent)

    def _on_thrown(self, error: BaseException) -> BaseException:
        """Begin the grace period if this exception is the task's cancellation. Returns what to throw in."""
        if isinstance(error, GeneratorExit):
            self._is_discarded = True
            return error
        if self._inner.shield or not isinstance(error, anyio.get_cancelled_exc_class()):
            return error
        if not self.cancelled:
            if self.owner.all_cancelled():
                # The host got here first. The owner's own cancellation, next, must not cut the clean-up.
                self.cancelled = True
                self._begin_grace()
            return error

        # The work has cancel scopes of its own, and this may come from one of those. It is ours only if the
        # work is cancelled now, and would not be without `outer`. Raising the shield tests that.
        if not _is_in_cancelled_scope():
            return error
        self._inner.shield = True
        cancellation = self.owner.backend.unswallowable(error)
        if _is_in_cancelled_scope() or cancellation is None:
            self._inner.shield = False
            return error
        self._begin_grace()
        return cancellation

    def _begin_grace(self) -> None:
        self._inner.shield = True
        self._inner.deadline = anyio.current_time() + self.owner.grace


class TaskSet:
    """The tasks of one owner, such as a run, so that none outlives it.

    Args:
        backend: The event loop.
        grace: Seconds that a cancelled task gets for its clean-up. None is no limit.

    Attributes:
        tasks: The tasks that have not exited, in the order that they were started.
        sentinel: A native task that its owner never cancels, and that runs no code that might. If it is
            cancelled all the same, the host is cancelling every task.
    """

    def __init__(self, backend: Backend, grace: float | None) -> None:
        self.backend = backend
        self.grace = math.inf if grace is None else grace
        self.tasks: dict[Task, None] = {}
        self.sentinel: object = None
        self._waiters: list[OneShotEvent] = []

    def start(
        self,
        token: str,
        work: TaskBody,
        context: Context,
        on_done: OnDone,
        on_wait: Callable[[Task], None] | None = None,
    ) -> Task:
        """Start a task. Its work never begins before this returns.

        Args:
            token: Its name.
            work: An async function of the task.
            context: The context variables that it gets a copy of.
            on_done: Called with the task, the work's result and its exception. Both are None if it ended
                by being cancelled.
            on_wait: Called with the task when the work first has to wait for something.
        """
        task = Task(self, token, work, context, on_done, on_wait)
        self.tasks[task] = None
        return task

    def remove(self, task: Task) -> None:
        """A task has exited."""
        del self.tasks[task]
        while self._waiters:
            self._waiters.pop().set()

    def all_cancelled(self) -> bool:
        """Whether the host is cancelling every task, as a SIGTERM handler and `asyncio.run` do."""
        return self.backend.is_cancelling(self.sentinel)

    async def wait_for(self, selected: Callable[[Task], bool] = bool) -> None:
        """Wait until none of the selected tasks is left. By default, that is all of them."""
        while any(map(selected, self.tasks)):
            exited = self.backend.new_event()
            self._waiters.append(exited)
            await exited.wait()

    async def join(self, on_overdue: Callable[[Task], None] | None = None) -> None:
        """Wait for every task, however often the caller is cancelled meanwhile.

        `on_overdue` is called once for each task that is still running after the grace period.
        """
        cancellation: BaseException | None = None
        overdue_at = anyio.current_time() + self.grace + 0.001
        while self.tasks:
            try:
                with anyio.CancelScope(shield=True, deadline=overdue_at):
                    await self.wait_for()
            except asyncio.CancelledError as error:  # `task.cancel()` pierces the shield.
                cancellation = error
                continue
            overdue_at = math.inf
            if on_overdue:
                for task in self.tasks:
                    on_overdue(task)
        if cancellation:
            raise cancellation


def inherited_task() -> Task | None:
    """The `Task` that the caller runs in, or that started the task or thread that the caller runs in."""
    return _task.get()


def current_task() -> Task | None:
    """The `Task` that the caller itself runs in."""
    task = _task.get()
    if task is not None and task.native is task.owner.backend.current_task():
        return task
    return None


def is_error(error: BaseException) -> bool:
    """Whether user code may raise this and have it reported, rather than end the run.

    That includes `SystemExit`, as from argparse, and a stray `CancelledError`, as from awaiting a task that
    someone else cancelled. It leaves out the likes of `KeyboardInterrupt` and `pytest.fail`.
    """
    return _consists_of(error, (Exception, SystemExit, asyncio.CancelledError))


def is_failure(error: BaseException) -> bool:
    """Whether the caller should handle this exception as the failure of the user code that it ran.

    If not, it must let the exception pass: either the caller is being cancelled, or it is no mere error.
    """
    if not is_error(error):
        return False
    task = current_task()
    if task is not None:
        return not task.is_told_to_stop()
    if _consists_of(error, (Exception, SystemExit)):
        return True
    # In the host's own task, only asyncio can say whether a `CancelledError` is meant for it.
    return anyio.get_cancelled_exc_class() is not asyncio.CancelledError or not _host_is_cancelling()


def _host_is_cancelling() -> bool:
    task = asyncio.current_task()
    return task is None or task.cancelling() > 0


def _consists_of(error: BaseException, kinds: type[BaseException] | tuple[type[BaseException], ...]) -> bool:
    """Whether the exception is of these kinds, or is a group of nothing else."""
    if isinstance(error, BaseExceptionGroup):
        return all(_consists_of(each, kinds) for each in error.exceptions)
    return isinstance(error, kinds)


def _is_in_cancelled_scope() -> bool:
    return anyio.current_effective_deadline() == -math.inf
