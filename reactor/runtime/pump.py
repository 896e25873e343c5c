"""The task that takes one event at a time: before hooks, commit, callbacks, work, after hooks.

Only while it waits on a hook can anything else move. Book-keeping events are then taken aside, and an
event that stops the work cuts a deciding hook short, or leaves an observer behind for a new pump.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import anyio

from reactor.core import Step, halt, resolve, skip
from reactor.core.stepping import is_stale
from reactor.errors import Aborted, Closed, DataError, EventDeclined, EventDenied, LimitExceeded
from reactor.machine.types import ABORTED, DENIED, Event
from reactor.runtime.backends import Latch
from reactor.runtime.hooks import Hook, TransitionHooks
from reactor.runtime.mailbox import Letter
from reactor.runtime.ruling import rule
from reactor.runtime.tasks import Task, is_failure, is_stopping
from reactor.runtime.verdicts import CutShort, HookFailure, call_hook, cut_short, maybe_await

if TYPE_CHECKING:
    from reactor.runtime.loop import Loop

EVENTS_BETWEEN_YIELDS = 100
WORK_DONE = "work_done"
_handling: contextvars.ContextVar[Letter | None] = contextvars.ContextVar("reactor_handling", default=None)


class Pump:
    def __init__(self, loop: "Loop[Any]", hooks: TransitionHooks) -> None:
        self._loop, self._hooks = loop, hooks
        self.in_hand: Letter | None = None
        self._task: Task | None = None
        self._aside: Task | None = None
        self._asleep: Latch | None = None
        self._end_wait: Callable[[], None] | None = None  # Set while a hook waits.
        self._left_behind = 0

    @property
    def busy(self) -> bool:
        return bool(self.in_hand or self._aside or self._left_behind)

    @property
    def stopping(self) -> bool:
        return self.in_hand is not None and self.in_hand.holds and self.in_hand.answer is None

    @property
    def is_caller(self) -> bool:
        """Whether the code that asks is a hook or callback that the pump is waiting for."""
        return self.in_hand is not None and _handling.get() is self.in_hand

    def refuse_to_wait_on_itself(self) -> None:
        if self.is_caller:
            raise RuntimeError(
                "a hook or callback cannot wait for the loop that waits for it; use send_nowait"
            )

    def would_decide(self, event: Event) -> bool:
        return (self._loop.snapshot.state, event.name) in self._hooks.deciding

    async def enter(self, first: Step[Any]) -> None:
        """Run the initial state's callbacks, in the task that opens the run."""
        self.in_hand = Letter(first.event, "raised")
        outer = _handling.set(self.in_hand)
        try:
            await _call_back(first)
        finally:
            _handling.reset(outer)

    def start(self) -> None:
        self._end_wait = self.in_hand = None
        self._task = self._loop.crew.start("loop", self._serve, self._loop.host_context)
        self._loop.jobs.start()

    def wake(self) -> None:
        """There may be something new to take."""
        loop = self._loop
        if self._asleep is not None:
            self._asleep.set()
            self._asleep = None
        elif self._end_wait and loop.mailbox.has_stop():
            self._end_wait()
        elif self._end_wait and loop.driver.unseen and loop.mailbox.user and not self._aside:
            self._aside = loop.crew.start("loop", self._serve_aside, loop.host_context)

    async def _serve(self, task: Task) -> None:
        loop, handled = self._loop, 0
        try:
            while self._task is task and not loop.closed:
                due = loop.snapshot.plan.due and loop.driver.due(loop.snapshot)
                letter = self.in_hand = loop.mailbox.take(due)
                if letter:
                    _handling.set(letter)
                    await self._deliver(letter, task)
                    if (handled := handled + 1) < EVENTS_BETWEEN_YIELDS:
                        continue
                # Work that has just been started may end at once, and then sleeping would cost a wake-up.
                if letter or (handled and loop.jobs.tasks):
                    await loop.backend.yield_once()
                else:
                    self._asleep = loop.backend.latch()
                    await self._asleep.wait()
                handled = 0
        except BaseException as error:  # Without a pump, every sender would wait for ever.
            if is_stopping(error):
                raise
            loop.fail(error)

    async def _serve_aside(self, task: Task) -> None:
        loop = self._loop
        while self._end_wait and (letter := loop.mailbox.take_user(loop.driver.unseen)):
            await self._deliver(letter, task)
        self._aside = None
        self.wake()
        loop.waiters.wake()

    async def _deliver(self, letter: Letter, task: Task) -> None:
        loop = self._loop
        try:
            taken = await self._handle(letter)
            if taken and taken.route:
                letter.answer = taken.snapshot
                if taken.route.callbacks:
                    await _call_back(taken)
                if observers := self._hooks.after.get(taken.route):
                    await self._observe(observers, taken, task)
        except BaseException as error:
            if not is_failure(error):
                raise
            self._on_error(letter, error)
        finally:
            letter.wake_sender()
            if self.in_hand is letter:
                self.in_hand = None
        loop.jobs.start()
        loop.waiters.wake()

    async def _handle(self, letter: Letter) -> Step[Any] | None:
        loop, event = self._loop, letter.event
        if event.token is not None:
            if is_stale(loop.snapshot, event):
                if letter.cause:
                    loop.warn("reactor.cancelled_work_failed", work=event.token, error=letter.cause)
                letter.error = Closed("this work has been cancelled")
                if loop.plain and event.name:  # Its data may be the only trace of what the work did.
                    with contextlib.suppress(DataError):
                        return await loop.commit(event)
                return await loop.commit(Event(event.name or WORK_DONE, None, event.token))
            if not event.name:
                return await loop.commit(Event(WORK_DONE, None, event.token), make=skip)
        event = loop.driver.stamp(event)
        if loop.plain and letter.stops and letter.origin == "raised":
            return await self._refuse(letter, event, event)
        try:
            if (loop.snapshot.state, event.name) in self._hooks.deciding:
                return await self._decide(letter, event)
            return await loop.commit(event, letter)
        except EventDeclined:
            job = loop.snapshot.plan.jobs.get(event.token or "")
            if letter.cause and job and not job.idempotent:  # Or every later open would meet it again.
                await loop.commit(event, make=skip)
            if letter.origin != "timeout":
                raise
            return await loop.commit(event, make=skip)

    async def _decide(self, letter: Letter, event: Event) -> Step[Any] | None:
        loop, driver = self._loop, self._loop.driver
        if event.data is not None:
            event = loop.as_replayed(event)[0]
        found = resolve(loop.machine, loop.snapshot, event, loop.alarm.now())
        if not found or not (hooks := self._hooks.before.get(found[0])):
            return await loop.commit(event, letter)
        on_wait = None if letter.stops else self._deciding
        try:
            timeout = loop.limits.hook_timeout
            ruling = await rule(driver, hooks, event, found[1], timeout, loop.as_replayed, on_wait)
        except CutShort:
            self._end_wait = None
            loop.mailbox.overtake(letter, deniable := driver.deniable(event))
            if not deniable:
                return await loop.commit(event, letter)
            if letter.origin not in ("result", "due"):
                raise EventDenied(loop.snapshot.state, event.name, "its hook was cut short") from None
            return None
        finally:
            self._end_wait = None
        if failure := ruling.failure:
            if driver.deniable(event):
                letter.cause = failure.cause
                return await loop.commit(driver.stamp(ruling.event), letter)
            loop.warn("reactor.hook_failed", hook=str(failure.hook), error=failure.cause)
        if ruling.refused:
            return await self._refuse(letter, event, driver.stamp(ruling.event))
        letter.replaced = ruling.replaced
        taken = await loop.commit(ruling.event, letter)
        if ruling.then:
            abort = Letter(ruling.then, "raised")
            abort.stops = True
            loop.post(abort)
        return taken

    async def _refuse(self, letter: Letter, event: Event, refusal: Event) -> Step[Any]:
        loop, letter.replaced = self._loop, False
        if loop.plain and refusal.name == ABORTED:
            letter.error = Aborted(refusal.data)
            return await loop.commit(refusal, make=halt)
        if refusal.name == DENIED and not resolve(loop.machine, loop.snapshot, refusal, loop.alarm.now()):
            letter.error = EventDenied(loop.snapshot.state, event.name, refusal.data["reason"])
            return await loop.commit(refusal, make=skip)
        return await loop.commit(refusal, letter)

    def _deciding(self, scope: anyio.CancelScope) -> None:
        self._end_wait = functools.partial(cut_short, scope)
        self.wake()

    async def _observe(self, hooks: Sequence[Hook], taken: Step[Any], task: Task) -> None:
        loop, on_wait = self._loop, functools.partial(self._observing, task)
        try:
            for hook in hooks:
                try:
                    await call_hook(hook, (taken.transition,), loop.limits.hook_timeout, on_wait)
                except HookFailure as failure:
                    loop.warn("reactor.hook_failed", hook=str(hook), error=failure.cause)
        finally:
            if self._task is task:
                self._end_wait = None
            else:
                self._left_behind -= 1

    def _observing(self, task: Task, _: anyio.CancelScope) -> None:
        if self._task is task:
            self._loop.jobs.start()
            self._end_wait = self._leave_behind
            self.wake()

    def _leave_behind(self) -> None:
        self._left_behind += 1
        self.start()

    def _on_error(self, letter: Letter, error: BaseException) -> None:
        """An error goes to the event's sender; work's, to the table; any other, to the owner."""
        loop, token, declined = self._loop, letter.event.token, isinstance(error, EventDeclined)
        letter.error = error
        if isinstance(error, LimitExceeded) or error is loop.error:
            loop.fail(error)
        elif letter.sender is not None:
            return
        elif letter.cause:
            loop.fail(letter.cause if declined else error)
        elif letter.origin == "result" and token and token in loop.snapshot.plan.jobs:
            loop.post(Letter(loop.driver.failure(token, error), "raised", error))
        elif letter.awaited:
            loop.warn("reactor.sender_gone", trigger=str(letter.event.name), error=error)
        elif declined and letter.origin != "due":
            if letter.origin != "interrupt":
                loop.warn("reactor.declined", state=str(loop.snapshot.state), trigger=str(letter.event.name))
        else:
            loop.fail(error)


async def _call_back(taken: Step[Any]) -> None:
    assert taken.route and taken.transition
    for callback in taken.route.callbacks:
        await maybe_await(callback(taken.transition))
