"""The one loop. It takes an event at a time: resolve, before hooks, step, journal, effects, after hooks.

A single task, the pump, does all of that. Only while the pump waits on a hook can anything else move:
book-keeping events are taken aside, and an event that stops the work cuts a deciding hook short, or
leaves an observer behind and goes on in a new pump.
"""

import contextlib
import contextvars
import functools
import math
import threading
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, Generic

import anyio
from msgspec import Raw
from msgspec.structs import replace

from reactor.core import PlannedMachine, Snapshot, Step, begin, halt, resolve, skip, step
from reactor.core.limits import Limits
from reactor.core.stepping import is_stale
from reactor.errors import Aborted, Closed, DataError, EventDeclined, EventDenied, LimitExceeded
from reactor.journal.codec import decode, encode
from reactor.journal.protocol import Journal
from reactor.journal.records import NO_DATA
from reactor.journal.replay import Reader, Replay
from reactor.machine.parts import ABORTED, DENIED, C, Event, Transition
from reactor.machine.table import Machine
from reactor.runtime import writer
from reactor.runtime.alarm import Alarm
from reactor.runtime.backends import Latch, current_backend
from reactor.runtime.driver import Driver, Work
from reactor.runtime.hooks import (
    Abort,
    CutShort,
    Hook,
    HookFailure,
    TransitionHooks,
    call_hook,
    cut_short,
    decide,
    maybe_await,
)  # fmt: skip
from reactor.runtime.jobs import Jobs
from reactor.runtime.log import bound_log, log_step
from reactor.runtime.mailbox import Letter, Mailbox
from reactor.runtime.tasks import Crew, Task, is_failure

EVENTS_BETWEEN_YIELDS = 100
_handling: contextvars.ContextVar[Letter | None] = contextvars.ContextVar("reactor_handling", default=None)
Make = Callable[[Snapshot[Any], Event, float], Step[Any]]


class Loop(Generic[C]):
    snapshot: Snapshot[C]

    def __init__(
        self, machine: Machine[C], driver: Driver[C], hooks: TransitionHooks, limits: Limits,
        journal: Journal | None, log: Any, log_data: bool,
    ) -> None:  # fmt: skip
        self.machine, self.driver, self.limits, self.journal = machine, driver, limits, journal
        driver.loop = self
        self.id, self.log = "", log
        self.mailbox, self.jobs = Mailbox(), Jobs(self)
        self.closed = True
        self.error: BaseException | None = None
        self._hooks, self._log_data = hooks, log_data
        self._plain = not isinstance(machine, PlannedMachine)
        self._step: Make = functools.partial(step, machine)
        self._max_transitions = math.inf if limits.max_transitions is None else limits.max_transitions
        self._append_nowait = getattr(journal, "append_nowait", None)
        self._write_lock: anyio.Lock | None = None
        self._writing: Snapshot[C] | None = None
        self._in_hand: Letter | None = None
        self._hook_wait: Callable[[], None] | None = None  # Ends the pump's wait on a hook.
        self._pump: Task | None = None
        self._aside: Task | None = None
        self._wake: Latch | None = None
        self._waiters: list[tuple[Callable[[], object], Latch]] = []
        self._left_behind = 0
        self._error_told = False

    # Opening and closing

    @contextlib.asynccontextmanager
    async def running(self, session: str, context: Any, context_type: Any = None) -> AsyncIterator[None]:
        """Open the run for the length of the block. An error leaves it as itself, never in a group."""
        if self.id:
            raise Closed("this run has been opened before; make a new one to reopen its journal")
        self.id, self.backend = session, current_backend()
        self.crew = Crew(self.backend, self.limits.cleanup_timeout)
        self.alarm = Alarm(self.backend, self.jobs.ring)
        self.host_context, self._thread = contextvars.copy_context(), threading.get_ident()
        self._block = anyio.CancelScope()
        if self.journal is not None and not self._append_nowait:
            self._write_lock = anyio.Lock(fast_acquire=True)
        lines = await self.journal.open() if self.journal is not None else ()
        error: BaseException | None = None
        async with self.backend.hosting():
            try:
                with self._block:
                    await self._open(lines, context, context_type)
                    del lines
                    yield
                    if not self.closed:
                        await self.until(self._at_rest)
            except BaseException as raised:
                error = raised
            try:
                await self._close()
            except BaseException as raised:
                error = error or raised
        if error or (error := None if self._error_told else self.error):
            raise error

    async def _open(self, lines: Sequence[bytes], context: Any, context_type: Any) -> None:
        first = None
        if any(line.strip() for line in lines):
            reader = Reader(lines, str(self.journal))
            self.id, self.snapshot = reader.header.session, Replay(reader, self.machine, context_type).last()
            self.alarm.not_before(self.snapshot.time)
        elif self.journal is not None:
            try:
                raw = encode(context)
                context = decode(raw, self.machine.context_type or context_type or Any)
            except DataError as error:
                raise DataError(f"the context: {error}") from None
            first = begin(self.machine, context, self.alarm.now())
            await self._append(0, writer.header_of(self.machine, self.id, raw, first))
        else:
            first = begin(self.machine, context, self.alarm.now())
        self.log = bound_log(self.log, self.id, self.machine.name)
        self.closed = False
        if first:
            self.snapshot = first.snapshot
            self.jobs.pending += first.start
            self._in_hand = letter = Letter(first.event, "raised")
            _handling.set(letter)
            await self._call_back(first)
            self._in_hand = None
        else:
            cut_off = self.snapshot.plan.jobs
            if resumed := self.driver.resumed(self.snapshot):
                await self._commit(resumed)
            for token, job in self.snapshot.plan.jobs.items():
                if token in cut_off:
                    self.jobs.lose(token, job, "a restart")
        self.jobs.start()
        self._start_pump()

    def _at_rest(self) -> bool:
        busy = self._in_hand or self.mailbox or self.snapshot.plan.due or self._left_behind
        return not busy and self.driver.at_rest(self.snapshot)

    async def _close(self) -> None:
        try:
            if not self.closed and self.journal is None:
                self._stop_work()
                event = self.driver.abandoned()
                while event and resolve(self.machine, self.snapshot, event, 0):
                    await self._commit(self.driver.stamp(event))
                    event = self.snapshot.plan.due
                    if event and (self.snapshot.state, event.name) in self._hooks.deciding:
                        break
        finally:
            self._stop_work()
            self._release()
            try:
                await self.crew.join(lambda task: self.warn("reactor.work_outlived_grace", work=task.token))
            finally:
                if self.journal is not None:
                    with anyio.move_on_after(self.limits.journal_timeout, shield=True):
                        await self.journal.close()

    def _stop_work(self) -> None:
        self.closed = True
        self.alarm.clear()
        for task in self.crew.tasks:
            task.cancel()

    def _release(self) -> None:
        """Wake everyone who waits, to find the run closed."""
        for letter in self.mailbox.drain():
            if letter.sender is not None:
                letter.sender.set()
        for _, latch in self._waiters:
            latch.set()

    def fail(self, error: BaseException) -> None:
        """End the run with an error. If nobody is waiting to be told, it stops the owner's block."""
        if self.error is None:
            letters = [self._in_hand, *self.mailbox.user, *self.mailbox.urgent]
            senders = any(
                letter and letter.sender is not None and not letter.event.token for letter in letters
            )
            self.error = error
            self._stop_work()
            self._release()
            if not senders and not any(wanted is not _changed for wanted, _ in self._waiters):
                self._block.cancel()

    def closed_error(self) -> BaseException:
        self._error_told = self.error is not None
        return self.error or Closed("the run is not open; use it inside its `async with` block")

    # Sending and waiting

    def post(self, letter: Letter) -> None:
        if letter.origin in ("interrupt", "timeout"):
            self._foresee(letter)
        self.mailbox.put(letter)
        if self._wake is not None:
            self._wake.set()
            self._wake = None
        elif self._hook_wait:
            self._while_hook_waits()

    def interrupt(self, event: Event) -> None:
        """Queue an interrupt, from any thread. It does nothing once the run has closed."""
        if self.closed:
            return
        if threading.get_ident() != self._thread:
            self.backend.call_from_any_thread(lambda: self.interrupt(event))
        else:
            self.post(Letter(event, "interrupt"))
            self.backend.call_from_any_thread(_nothing)  # From a signal handler, the selector is asleep.

    async def send(self, letter: Letter) -> Snapshot[C]:
        """The snapshot after the event has been handled to its end."""
        if self.closed:
            raise self.closed_error()
        if self._in_hand and letter.event.name not in self.driver.unseen:
            self.refuse_to_wait_on_itself()
        letter.sender = latch = self.backend.latch()
        self.post(letter)
        try:
            await latch.wait()
        finally:
            letter.sender = None
        if letter.error and letter.error is not self.error:
            raise letter.error
        if letter.answer is None or letter.error:
            raise self.closed_error()
        return letter.answer

    @property
    def called_from_handler(self) -> bool:
        return self._in_hand is not None and _handling.get() is self._in_hand

    def refuse_to_wait_on_itself(self) -> None:
        if self.called_from_handler:
            raise RuntimeError(
                "a hook or callback cannot wait for the loop that is waiting for it; use send_nowait"
            )

    async def until(self, condition: Callable[[], object]) -> None:
        """Wait until the condition is true at the end of an event, even if only of that one."""
        if condition():
            return
        if not self.closed:
            self.refuse_to_wait_on_itself()
            waiter = await self._wait(condition)
            if waiter or (condition() and not self.error):
                return
        raise self.closed_error()

    async def changed(self) -> None:
        """Wait for the end of the next event, a call to `wake_waiters`, or the close."""
        await self._wait(_changed)

    async def _wait(self, condition: Callable[[], object]) -> bool:
        self._waiters.append(waiter := (condition, self.backend.latch()))
        try:
            await waiter[1].wait()
        finally:
            if unmet := waiter in self._waiters:
                self._waiters.remove(waiter)
        return not unmet

    def wake_waiters(self, only_readers: bool = False) -> None:
        for waiter in tuple(self._waiters):
            if waiter[0] is _changed or (not only_readers and waiter[0]()):
                self._waiters.remove(waiter)
                waiter[1].set()

    def work_of(self, token: str) -> Work:
        job = self.snapshot.plan.jobs.get(token)
        covering = self.machine.lineage(job.owner) if job and job.owner else (None,)
        deadlines = [
            timer.deadline
            for key, timer in self.snapshot.plan.timers.items()
            if timer.owner in covering and (timer.owner or key.startswith((f"{token}/", "turn:")))
        ]
        deadline = min(deadlines) - self.alarm.now() + self.backend.time() if deadlines else None
        return Work(self.id, token, self.journal.child(token) if self.journal is not None else None, deadline)

    def warn(self, what: str, **fields: Any) -> None:
        if self.log:
            self.log.warning(what, **fields)

    # The pump

    def _start_pump(self) -> None:
        self._hook_wait = self._in_hand = None
        self._pump = self.crew.start("loop", self._serve, self.host_context)

    async def _serve(self, task: Task) -> None:
        handled = 0
        while self._pump is task and not self.closed:
            letter = self._in_hand = self.mailbox.take(self.snapshot.plan.due)
            if letter is None:
                handled, self._wake = 0, self.backend.latch()
                await self._wake.wait()
                continue
            _handling.set(letter)
            await self._deliver(letter, task)
            if (handled := handled + 1) % EVENTS_BETWEEN_YIELDS == 0:
                await anyio.lowlevel.checkpoint()

    async def _deliver(self, letter: Letter, task: Task) -> None:
        try:
            taken = await self._handle(letter)
            if taken and taken.route:
                letter.answer = taken.snapshot
                if taken.route.callbacks:
                    await self._call_back(taken)
                if observers := self._hooks.after.get(taken.route):
                    self._start_work()
                    await self._observe(observers, taken, task)
        except BaseException as error:
            if not is_failure(error):
                raise
            self._on_error(letter, error)
        finally:
            if letter.sender is not None:
                letter.sender.set()
            if self._in_hand is letter:
                self._in_hand = None
        self._start_work()
        if self._waiters:
            self.wake_waiters()

    def _start_work(self) -> None:
        if not self.closed:
            self.jobs.start()

    async def _handle(self, letter: Letter) -> Step[C] | None:
        event = letter.event
        if event.token is not None:
            if is_stale(self.snapshot, event):
                if letter.cause:
                    self.warn("reactor.cancelled_work_failed", work=event.token, exc_info=letter.cause)
                letter.error = Closed("this work has been cancelled")
                return await self._commit(Event(event.name, None, event.token))
            if not event.name:
                return await self._commit(Event("work_done", None, event.token), make=skip)
        event = self.driver.stamp(event)
        try:
            if (self.snapshot.state, event.name) in self._hooks.deciding:
                return await self._decide(letter, event)
            return await self._commit(event, letter)
        except EventDeclined:
            if letter.origin != "timeout":
                raise
            return await self._commit(event, make=skip)

    async def _decide(self, letter: Letter, event: Event) -> Step[C] | None:
        if event.data is not None:
            event = self._as_replayed(event)[0]
        found = resolve(self.machine, self.snapshot, event, self.alarm.now())
        if not found or not (hooks := self._hooks.before.get(found[0])):
            return await self._commit(event, letter)
        driver = self.driver

        def with_data(transition: Transition[C], value: Any) -> Transition[C]:
            replaced = Event(event.name, driver.replacement(event, value))
            return replace(transition, data=self._as_replayed(replaced)[0].data)

        try:
            shown, verdict = await decide(
                hooks,
                found[1:],
                with_data,
                self.limits.hook_timeout,
                None if letter.stops else self._deciding,
            )
        except CutShort:
            self.mailbox.overtaking = True
            if not driver.deniable(event):
                return await self._commit(event, letter)
            if letter.origin == "result":
                self.mailbox.put(letter)
            elif letter.origin != "due":
                raise EventDenied(self.snapshot.state, event.name, "its hook was cut short") from None
            return None
        except HookFailure as failure:
            if driver.deniable(event):
                return await self._commit(driver.stamp(driver.hook_failed(event, failure)))
            self.warn("reactor.hook_failed", hook=str(failure.hook), exc_info=failure.cause)
            return await self._commit(event, letter)
        finally:
            self._hook_wait = None
        if verdict is None or not driver.deniable(event):
            replaced = shown is not found[1] and driver.deniable(event)
            taken = await self._commit(
                replace(event, data=shown.data) if replaced else event, letter, replaced
            )
            if isinstance(verdict, Abort):
                abort = Letter(replace(driver.refusal(event, verdict), token=None), "raised")
                abort.stops = True
                self.post(abort)
            return taken
        letter.event = driver.stamp(driver.refusal(replace(event, data=shown.data), verdict))
        if letter.event.name == DENIED and not resolve(self.machine, self.snapshot, letter.event, shown.time):
            await self._commit(letter.event, make=skip)
            raise EventDenied(self.snapshot.state, event.name, verdict.reason)
        letter.stops = letter.event.name == ABORTED
        return await self._commit(letter.event, letter)

    async def _commit(
        self, event: Event, letter: Letter | None = None, replaced: bool = False, make: Make | None = None
    ) -> Step[C]:
        """Step, cancel, write, and only then let the new snapshot stand."""
        data = NO_DATA
        if event.data is not None:
            event, data = self._as_replayed(event)
            if letter and letter.origin == "due" and event.name in self.driver.echoes and not replaced:
                data = NO_DATA
        if self._plain and letter and letter.stops and event.name == ABORTED:
            make, letter.error = halt, Aborted(event.data)
        if self._write_lock:
            await self._write_lock.acquire()
        try:
            if self.error:
                raise self.error
            before = self.snapshot
            taken = (make or self._step)(before, event, self.alarm.now())
            if self._plain and taken.route and before.transitions >= self._max_transitions:
                raise LimitExceeded(
                    f"{event.name!r} in {before.state} would pass max_transitions={self._max_transitions}"
                )
            if taken.cancel:
                self.jobs.cancel(taken, letter)
            if self.journal is not None:
                self._writing = taken.snapshot
                await self._append(taken.snapshot.seq, writer.record_of(taken, data, replaced))
            self.snapshot = taken.snapshot
        finally:
            self._writing = None
            if self._write_lock:
                self._write_lock.release()
        self.jobs.pending += taken.start
        self.driver.committed(before, taken, letter)
        if self.log:
            log_step(self.log, before.state, taken, self.driver.ids(before, taken), self._log_data)
        return taken

    def _as_replayed(self, event: Event) -> tuple[Event, Raw]:
        kind = self.machine.data_types.get(event.name)
        if self.journal is None and (kind is None or not self._plain):
            return event, NO_DATA
        try:
            raw = encode(event.data)
            return Event(event.name, decode(raw, kind or Any), event.token), Raw(raw)
        except DataError as error:
            raise DataError(f"the data of {str(event.name)!r}: {error}") from None

    async def _append(self, seq: int, record: bytes) -> None:
        assert self.journal is not None
        try:
            if self._append_nowait:
                self._append_nowait(seq, record)
            else:
                await writer.append(self.journal, seq, record, self.limits.journal_timeout)
        except Exception as cause:
            error = writer.write_error(self.journal, seq, cause)
            self.fail(error)
            raise error from (None if error is cause else cause)

    async def _call_back(self, taken: Step[C]) -> None:
        assert taken.route and taken.transition
        for callback in taken.route.callbacks:
            await maybe_await(callback(taken.transition))

    async def _observe(self, hooks: Sequence[Hook], taken: Step[C], task: Task) -> None:
        def on_wait(_: anyio.CancelScope) -> None:
            if self._pump is task:
                self._hook_wait = self._leave_observer
                self._while_hook_waits()

        try:
            for hook in hooks:
                try:
                    await call_hook(hook, (taken.transition,), self.limits.hook_timeout, on_wait)
                except HookFailure as failure:
                    self.warn("reactor.hook_failed", hook=str(hook), exc_info=failure.cause)
        finally:
            if self._pump is task:
                self._hook_wait = None
            else:
                self._left_behind -= 1

    def _on_error(self, letter: Letter, error: BaseException) -> None:
        """An error goes to the event's sender; work's, to the table; any other, to the owner."""
        token, declined = letter.event.token, isinstance(error, EventDeclined)
        letter.error = error
        if isinstance(error, LimitExceeded) or error is self.error:
            self.fail(error)
        elif letter.sender is not None:
            return
        elif letter.cause:
            self.fail(letter.cause if declined else error)
        elif letter.origin == "result" and token and token in self.snapshot.plan.jobs:
            self.post(Letter(self.driver.failure(token, error), "raised", error))
        elif declined and letter.origin != "due":
            if letter.origin != "interrupt":
                self.warn("reactor.declined", state=str(self.snapshot.state), trigger=str(letter.event.name))
        else:
            self.fail(error)

    # What moves while the pump is busy

    def _foresee(self, letter: Letter) -> None:
        """If an interrupt or timeout will leave the state, cancel the work ahead of any hook or write."""
        with contextlib.suppress(Exception):  # It is met again, and reported, when the event is handled.
            foreseen = step(self.machine, self._writing or self.snapshot, letter.event, self.alarm.now())
            if foreseen.route and foreseen.route.row.target:
                letter.stops = True
                self.jobs.preempt(foreseen)

    def _deciding(self, scope: anyio.CancelScope) -> None:
        self._hook_wait = functools.partial(cut_short, scope)
        self._while_hook_waits()

    def _leave_observer(self) -> None:
        self._left_behind += 1
        self._start_pump()

    def _while_hook_waits(self) -> None:
        if self._hook_wait and self.mailbox.has_stop():
            self._hook_wait()
        elif self.driver.unseen and self.mailbox.user and not self._aside:
            self._aside = self.crew.start("loop", self._serve_aside, self.host_context)

    async def _serve_aside(self, task: Task) -> None:
        while self._hook_wait and (letter := self.mailbox.take_user(self.driver.unseen)):
            await self._deliver(letter, task)
        self._aside = None


def _changed() -> bool:
    return True


def _nothing() -> None:
    pass
