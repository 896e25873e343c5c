"""`Reactor`: a machine, running."""

import os
from collections.abc import Iterable
from types import TracebackType
from typing import Any, Generic, Self

from reactor.core.limits import Limits, checked_limits
from reactor.errors import Aborted, BuildError, Busy, Closed, encodable
from reactor.journal.file import JournalLike, as_journal
from reactor.machine.table import Machine
from reactor.machine.types import INTERRUPT, C, Event
from reactor.runtime.driver import Driver
from reactor.runtime.hooks import Hook, TransitionHooks, checked_hooks
from reactor.runtime.loop import Loop
from reactor.runtime.mailbox import Letter
from reactor.suggestions import checks_keywords, did_you_mean


class Block(Generic[C]):
    """A loop as an `async with` block."""

    def __init__(self, loop: Loop[C], id: str | None, context: Any) -> None:
        if id is not None and not (isinstance(id, str) and id):
            raise BuildError(f"id is a non-empty string, not {id!r}")
        self._loop, self._id, self._context = loop, id or os.urandom(16).hex(), context

    async def __aenter__(self) -> Self:
        kind = None if self._context is None else type(self._context)
        block = self._loop.running(self._id, self._context, kind)
        await block.__aenter__()
        self._block = block
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> bool | None:
        return await self._block.__aexit__(kind, error, trace)

    @property
    def id(self) -> str:
        """The run's name in its journal and log."""
        return self._loop.id or self._id

    @property
    def state(self) -> str:
        """The innermost state."""
        return self._loop.snapshot.state if hasattr(self._loop, "snapshot") else self._loop.machine.initial


class Reactor(Block[C]):
    """Runs a machine for the length of an `async with` block.

    When the block ends normally, the events already queued are handled; then all work is cancelled.

    Args:
        machine: The table.
        context: The initial context. A journal that exists has its own.
        hooks: `@before` and `@after` hooks, run in this order.
        limits: The bounds on the run.
        journal: A path or a `Journal`. One that exists is resumed.
        id: The run's name in its journal and log. By default a random one.
        log: A structlog logger. By default the host's, if it has configured structlog.
        log_data: Put events' data in the log too.
    """

    @checks_keywords
    def __init__(
        self,
        machine: Machine[C],
        *,
        context: C | None = None,
        hooks: Iterable[Hook | Iterable[Hook]] = (),
        limits: Limits | None = None,
        journal: JournalLike | None = None,
        id: str | None = None,
        log: Any = None,
        log_data: bool = False,
    ) -> None:
        if not isinstance(machine, Machine):
            hint = "; did you mean to call .build()?" if hasattr(machine, "build") else ""
            raise BuildError(f"a Reactor runs a Machine, not {type(machine).__name__}{hint}")
        table = TransitionHooks(machine, checked_hooks(hooks, ("before", "after")))
        loop = Loop(machine, Driver(), table, checked_limits(limits), as_journal(journal), log, log_data)
        super().__init__(loop, id, context)

    @property
    def context(self) -> C:
        """The context after the last event."""
        opened = hasattr(self._loop, "snapshot")
        return self._loop.snapshot.context if opened else self._context

    async def send(self, event: str | Event, data: Any = None) -> str:
        """Wait for room in the queue, then for the event to be handled. Returns the new state.

        Raises:
            EventDeclined: No row takes it, or a hook denied it. Nothing has changed.
        """
        await self._loop.wait_for_room(self._has_room)
        return (await self._loop.send(Letter(self._event(event, data), "user"))).state

    def send_nowait(self, event: str | Event, data: Any = None) -> None:
        """Only queue the event, from any thread. From a hook or callback it goes ahead of outside ones.

        Raises:
            Busy: The queue is full.
        """
        loop = self._loop
        if loop.closed:
            raise loop.closed_error()
        if not (loop.pump.is_caller or self._has_room()):
            raise Busy(f"{loop.limits.max_queued} events are waiting already; `await send` waits for room")
        event = self._event(event, data)
        if event.data is not None:  # Later there would be nobody to tell of data that cannot be stored.
            event = loop.as_replayed(event)[0]
        letter = Letter(event, "raised" if loop.pump.is_caller else "user")
        if not loop.hops(loop.post, letter):
            loop.post(letter)

    def interrupt(self, reason: str = "interrupted") -> None:
        """Raise `interrupt` ahead of the queue, from any thread. It is ignored if no row takes it."""
        self._loop.interrupt(Event(INTERRUPT, encodable(str(reason))))

    async def wait_for(self, *states: str) -> str:
        """Wait until the run is in one of these states, or by default in a final one. Returns that state.

        Raises:
            Closed: The run ended elsewhere.
        """
        loop, machine = self._loop, self._loop.machine
        for name in states:
            if name not in machine.states:
                raise BuildError(f"the table has no state '{name}'{did_you_mean(name, machine.states)}")
        seen: list[str] = []

        def settled() -> bool:
            seen[:] = machine.lineage(self.state)
            over = machine.states[seen[0]].final or loop.snapshot.aborted is not None
            return over or not set(states).isdisjoint(seen)

        if not loop.id:
            raise loop.closed_error()
        await loop.until(settled)
        if not set(states).isdisjoint(seen) or (not states and machine.states[seen[0]].final):
            return seen[0]
        if loop.snapshot.aborted is not None:
            raise Aborted(loop.snapshot.aborted)
        raise Closed(f"the run ended in {seen[0]}, not in {' or '.join(states)}")

    def _has_room(self) -> bool:
        limit = self._loop.limits.max_queued
        return limit is None or len(self._loop.mailbox.user) < limit

    def _event(self, event: str | Event, data: Any) -> Event:
        if not self._loop.closed and self._loop.snapshot.aborted is not None:
            raise Aborted(self._loop.snapshot.aborted)
        if isinstance(event, str):
            return Event(event, data)
        if isinstance(event, Event):
            return Event(event.name, event.data if data is None else data)
        raise TypeError(f"an event is a name or an Event, not {type(event).__name__}")
