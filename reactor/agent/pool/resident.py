"""One session's stay in a pool's memory, from its opening to its eviction."""

import contextlib
from typing import Any

import anyio

from reactor.agent.pool.slots import is_work
from reactor.agent.session import Session
from reactor.journal.store import Store


class Resident:
    __slots__ = ("_uses", "error", "gone", "holders", "id", "leaving", "opened", "ready", "session")

    def __init__(self, id: str, session: Session[Any]) -> None:
        self.id, self.session = id, session
        self.holders = self._uses = 0
        self.opened = self.leaving = False
        self.ready = anyio.Event()  # It has opened, or never will.
        self.gone = anyio.Event()
        self.error: BaseException | None = None

    @property
    def usable(self) -> bool:
        return self.opened and not (self.leaving or self.session._loop.closed)

    @property
    def at_rest(self) -> bool:
        """Whether it is idle, or waits only for a person or the host."""
        return self.usable and self.session._loop.at_rest()

    def let_go(self) -> None:
        self.holders -= 1
        self._uses += 1
        if self.usable and not self.holders:
            self.session._loop.waiters.wake()

    async def stay(self, store: Store, idle_timeout: float | None) -> float | None:
        """Keep the session open until it has been unused for long enough. Returns when it is next due."""
        async with self.session:
            self.opened = True
            self.ready.set()
            while not await self._lay_unused(store, idle_timeout):
                pass
            self.leaving = True
            return self._next_due()

    async def settle(self, store: Store) -> None:
        """Tell the store that nothing is left to do for now, if that is so."""
        if self._can_sleep():
            # Unsettled, it is only opened once more than it need be.
            with contextlib.suppress(Exception):
                await store.settle(self.id, self.session._loop.snapshot.seq, self._next_due())

    async def _lay_unused(self, store: Store, seconds: float | None) -> bool:
        loop = self.session._loop
        await loop.until(lambda: not self.holders and self._can_sleep())
        before = self._uses, loop.snapshot.seq

        def used() -> bool:
            return bool(self.holders) or before != (self._uses, loop.snapshot.seq) or not self._can_sleep()

        with anyio.move_on_after(seconds):
            await loop.until(used)
        # A `turn.result()` may outlast the block that sent the message.
        while loop.waiters.count and not used():
            with anyio.move_on_after(seconds or 1):
                await loop.until(used)
        if not used():
            await self.settle(store)
        return not used()

    def _can_sleep(self) -> bool:
        """Whether closing it changes nothing. Of all timers, only an approval's runs while it is closed."""
        if not self.at_rest:
            return False
        plan = self.session._loop.snapshot.plan
        timed = any(timer.event != "approval_timeout" for timer in plan.timers.values())
        return not timed and not any(map(is_work, plan.jobs.values()))

    def _next_due(self) -> float | None:
        timers = self.session._loop.snapshot.plan.timers
        return min((timer.deadline for timer in timers.values()), default=None)
