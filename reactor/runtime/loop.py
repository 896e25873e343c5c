"""The one loop: a run's live state, how it opens and closes, and the commit through which it changes.

The pump feeds it events. A commit is: step the core, cancel, write the record, and only then let the new
snapshot stand and its work start.
"""

import contextlib
import contextvars
import functools
import math
import threading
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, ClassVar, Generic

import anyio

from reactor.core import PlannedMachine, Snapshot, Step, begin, resolve, step
from reactor.core.codec import decode, encode
from reactor.core.limits import Limits
from reactor.core.stepping import foresee
from reactor.errors import Closed, DataError, EventDeclined, JournalError, LimitExceeded
from reactor.journal.protocol import Journal
from reactor.journal.replay import Reader, Replay
from reactor.machine.table import Machine
from reactor.machine.types import C, Event
from reactor.runtime.alarm import Alarm
from reactor.runtime.backends import current_backend
from reactor.runtime.driver import Driver
from reactor.runtime.hooks import TransitionHooks
from reactor.runtime.jobs import Jobs
from reactor.runtime.log import bound_log, log_step, log_warning
from reactor.runtime.mailbox import Letter, Mailbox
from reactor.runtime.pump import Pump
from reactor.runtime.tasks import Crew
from reactor.runtime.waiters import Waiters
from reactor.runtime.writer import Writer, header_of, record_of

Make = Callable[[Snapshot[Any], Event, float], Step[Any]]


class Loop(Generic[C]):
    snapshot: Snapshot[C]
    # For the pytest plugin alone. Given each loop as it opens, with its context and its journal's lines
    # so far, it returns what to tell of each step, the first included.
    watch: ClassVar[Callable[["Loop[Any]", Any, Sequence[bytes]], Callable[[Step[Any]], None]] | None] = None

    def __init__(
        self,
        machine: Machine[C],
        driver: Driver[C],
        hooks: TransitionHooks,
        limits: Limits,
        journal: Journal | None,
        log: Any,
        log_data: bool,
    ) -> None:
        self.machine, self.driver, self.limits, self.journal = machine, driver, limits, journal
        driver.loop = self
        self.id, self.log, self._log_data = "", log, log_data
        self.mailbox, self.jobs, self.pump = Mailbox(), Jobs(self), Pump(self, hooks)
        self.closed = True
        self.error: BaseException | None = None
        self.plain = not isinstance(machine, PlannedMachine)
        most = limits.max_transitions if self.plain else None
        self._most_transitions = math.inf if most is None else most
        self._step: Make = functools.partial(step, machine)
        self._writer = None if journal is None else Writer(journal, limits.journal_timeout)
        self._writing: Snapshot[C] | None = None
        self._line: anyio.Lock | None = None
        self._error_told = False

    # Opening and closing

    @contextlib.asynccontextmanager
    async def running(self, session: str, context: Any, context_type: Any = None) -> AsyncIterator[None]:
        """Open the run for the length of the block. An error leaves it as itself, never in a group."""
        if self.id:
            raise Closed("this run has been opened before; make a new one to reopen its journal")
        self.id, self.backend = session, current_backend()
        self.crew, self.waiters = Crew(self.backend, self.limits.cleanup_timeout), Waiters(self.backend)
        self.alarm = Alarm(self.backend, self.jobs.ring)
        self.host_context, self._thread = contextvars.copy_context(), threading.get_ident()
        self._block = anyio.CancelScope()
        lines = await self._writer.open() if self._writer else ()
        self._watcher = Loop.watch(self, context, lines) if Loop.watch else None
        error: BaseException | None = None
        async with self.backend.hosting():
            try:
                if any(line.strip() for line in lines):
                    await self._resume(lines, context_type)
                else:
                    await self._begin(context, context_type)
                del lines
                self.pump.start()
                with self._block:
                    yield
                    if not self.closed:
                        await self.until(self.at_rest)
            except BaseException as raised:
                error = raised
            try:
                await self._close()
            except BaseException as raised:
                error = error or raised
        if error or (error := None if self._error_told else self.error):
            raise error

    async def _begin(self, context: Any, context_type: Any) -> None:
        if self._writer:
            try:
                raw = encode(context)
                context = decode(raw, self.machine.context_type or context_type or Any)
            except DataError as error:
                raise DataError(f"the context: {error}") from None
        first = begin(self.machine, context, self.alarm.now())
        if self._writer:
            await self._writer.append(0, header_of(self.machine, self.id, raw, first))
        self._stand_at(first.snapshot)
        if self._watcher:
            self._watcher(first)
        self.jobs.pending += first.start
        await self.pump.enter(first)

    async def _resume(self, lines: Sequence[bytes], context_type: Any) -> None:
        reader = Reader(lines, str(self.journal))
        self.id = reader.header.session
        self._stand_at(Replay(reader, self.machine, context_type).last())
        self.alarm.not_before(self.snapshot.time)
        cut_off = self.snapshot.plan.jobs
        if resumed := self.driver.resumed(self.snapshot):
            await self.commit(resumed)
        for token, job in self.snapshot.plan.jobs.items():
            if token in cut_off:
                self.jobs.lose(token, job, "a restart")
        self.jobs.ring(self.alarm.now())  # What fell due in the downtime goes ahead of any new event.

    def _stand_at(self, snapshot: Snapshot[C]) -> None:
        self.snapshot, self.closed = snapshot, False
        self.log = bound_log(self.log, self.id, self.machine.name)

    def at_rest(self) -> bool:
        """Whether nothing will happen until the outside world, or a timer, moves."""
        busy = self.pump.busy or self.mailbox or self.snapshot.plan.due
        return not busy and self.driver.at_rest(self.snapshot)

    async def _close(self) -> None:
        was_open = not self.closed
        in_hand = [self.pump.in_hand] if self.pump.stopping and not self._writing else []
        unhandled = [
            letter for letter in (*in_hand, *self.mailbox.urgent) if letter and letter.sender is None
        ]
        self._stop()
        try:
            if was_open and any(letter.origin == "interrupt" for letter in unhandled):
                await self._keep_the_stop(unhandled)
            event = self.driver.abandoned() if was_open and not self._writer else None
            while event and resolve(self.machine, self.snapshot, event, 0):
                await self.commit(self.driver.stamp(event))
                event = self.snapshot.plan.due
                if event and self.pump.would_decide(event):
                    break
        finally:
            try:
                await self.crew.join(lambda task: self.warn("reactor.work_outlived_grace", work=task.token))
            finally:
                self.driver.closed()
                if self._writer:
                    await self._writer.close()

    async def _keep_the_stop(self, letters: list[Letter]) -> None:
        """An interrupt just before the block ended must hold at the next open. No hook runs any more."""
        with anyio.CancelScope(shield=True):
            for letter in letters:
                event = letter.event
                if not (self.driver.deniable(event) and self.pump.would_decide(event)):
                    with contextlib.suppress(EventDeclined, DataError, LimitExceeded):
                        await self.commit(self.driver.stamp(event))

    def _stop(self) -> None:
        """Cancel all work, and wake everyone who waits, to find the run closed."""
        self.closed = True
        self.alarm.clear()
        for task in self.crew.tasks:
            task.cancel()
        for letter in self.mailbox.drain():
            letter.wake_sender()
        self.waiters.release()

    def fail(self, error: BaseException) -> None:
        """End the run with an error. If nobody is waiting to be told, it stops the owner's block."""
        if self.error is None:
            letters = [self.pump.in_hand, *self.mailbox.user, *self.mailbox.urgent]
            senders = any(each and each.sender is not None and not each.event.token for each in letters)
            self.error = error
            if not (senders or self.waiters.conditions):
                self._block.cancel()
            self._stop()

    def closed_error(self) -> BaseException:
        self._error_told = self.error is not None
        return self.error or Closed("the run is not open; use it inside its `async with` block")

    def warn(self, what: str, error: BaseException | None = None, **fields: Any) -> None:
        if self.log:
            log_warning(self.log, what, error, **fields)

    # Sending and waiting

    def post(self, letter: Letter) -> None:
        if letter.stops or letter.origin in ("interrupt", "timeout") or self.driver.aborts(letter.event):
            self._foresee(letter)
        self.mailbox.put(letter)
        self.pump.wake()

    def _foresee(self, letter: Letter) -> None:
        """If an event that stops things will leave the state, cancel the work ahead of any hook or write."""
        with contextlib.suppress(Exception):  # It is met again, and reported, when the event is handled.
            survivors = foresee(self.machine, self._writing or self.snapshot, letter.event, self.alarm.now())
            if survivors is not None:
                letter.stops = True
                self.jobs.preempt(survivors)

    def hops(self, function: Callable[..., None], *args: Any) -> bool:
        """From another thread, have the function called in the loop's own, and return true."""
        if elsewhere := threading.get_ident() != self._thread:
            self.backend.call_from_any_thread(lambda: None if self.closed else function(*args))
        return elsewhere

    def interrupt(self, event: Event) -> None:
        """Queue an interrupt, from any thread. It does nothing once the run has closed."""
        if self.closed:
            return
        if not self.hops(self.interrupt, event):
            self.post(Letter(event, "interrupt"))
            self.backend.call_from_any_thread(lambda: None)  # Under a signal handler, the selector sleeps.

    async def send(self, letter: Letter) -> Snapshot[C]:
        """The snapshot after the event has been handled to its end."""
        if self.closed:
            raise self.closed_error()
        if self.pump.in_hand and letter.event.name not in self.driver.unseen:
            self.pump.refuse_to_wait_on_itself()
        letter.sender = latch = self.backend.latch()
        self.post(letter)
        try:
            await latch.wait()
        finally:
            letter.sender, letter.awaited = None, True
        if letter.error and letter.error is not self.error:
            raise letter.error
        if letter.answer is None or letter.error:
            raise self.closed_error()
        return letter.answer

    async def wait_for_room(self, has_room: Callable[[], bool]) -> None:
        """Senders wait in line, so that room for one wakes only one."""
        if has_room() and not (self._line and self._line.locked()):
            return
        self.pump.refuse_to_wait_on_itself()
        self._line = self._line or anyio.Lock(fast_acquire=True)
        async with self._line:
            while not has_room():
                await self.until(has_room)

    async def until(self, condition: Callable[[], object]) -> None:
        """Wait until the condition is true at the end of an event, even if only of that one."""
        if condition():
            return
        if not self.closed:
            self.pump.refuse_to_wait_on_itself()
            if await self.waiters.until(condition) or (condition() and not self.error):
                return
        raise self.closed_error()

    # The commit

    async def commit(self, event: Event, letter: Letter | None = None, make: Make | None = None) -> Step[C]:
        writer, data = self._writer, b""
        if event.data is not None:
            event, data = self.as_replayed(event)
        if writer and writer.lock:  # A book-keeping event may be in the middle of its write.
            await writer.lock.acquire()
        try:
            if self.error:
                raise self.error
            before = self.snapshot
            taken = (make or self._step)(before, event, self.alarm.now())
            if taken.snapshot.transitions > self._most_transitions:
                limit = f"max_transitions={self.limits.max_transitions}"
                raise LimitExceeded(f"{str(event.name)!r} in {before.state} would go past {limit}")
            if taken.cancel:
                self.jobs.cancel(taken, letter)
            if writer:
                replaced = letter is not None and letter.replaced
                if letter and letter.origin == "due" and event.name in self.driver.echoes and not replaced:
                    data = b""
                self._writing = taken.snapshot
                await writer.append(taken.snapshot.seq, record_of(taken, data, replaced))
            self.snapshot = taken.snapshot
        except JournalError as error:
            if self._writing:
                self.fail(error)
            raise
        finally:
            self._writing = None
            if writer and writer.lock:
                writer.lock.release()
        self.jobs.pending += taken.start
        self.driver.committed(before, taken, letter)
        if self._watcher:
            self._watcher(taken)
        if self.log:
            log_step(self.log, before.state, taken, self.driver.ids(before, taken), self._log_data)
        return taken

    def as_replayed(self, event: Event) -> tuple[Event, bytes]:
        """The event with its data as replay will decode it, and that data as JSON."""
        kind = self.machine.data_types.get(event.name)
        if not self._writer and (kind is None or not self.plain):  # An agent checks data as it comes in.
            return event, b""
        try:
            raw = encode(event.data)
            return Event(event.name, decode(raw, kind or Any), event.token), raw
        except DataError as error:
            raise DataError(f"the data of {str(event.name)!r}: {error}") from None
