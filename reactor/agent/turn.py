"""`Turn`: the handle that `send` returns."""

import contextlib
from collections.abc import AsyncGenerator
from typing import Generic

from reactor.agent.driver import AgentDriver
from reactor.agent.pure.conversation import TurnResult
from reactor.agent.pure.events import Stop
from reactor.agent.result import OutputT, Result, result_of
from reactor.agent.updates import Reset, TurnEnded, Update
from reactor.errors import encodable
from reactor.machine.types import INTERRUPT, Event


class Turn(Generic[OutputT]):
    """The turn that one message starts or joins. `id` numbers the session's messages, from 1."""

    __slots__ = ("_cursor", "_driver", "_joins", "id")

    def __init__(self, driver: AgentDriver, id: int, cursor: str | None, joins: bool) -> None:
        self._driver, self.id, self._cursor, self._joins = driver, id, cursor, joins

    def __repr__(self) -> str:
        ending = self._ending()
        return f"<Turn {self.id}: {ending.outcome if ending else 'not over'}>"

    @property
    def done(self) -> bool:
        """Whether the turn is over, with any outcome."""
        return self._ending() is not None

    async def result(self) -> Result[OutputT]:
        """Wait for the turn's end. Cancelling this wait does not stop the turn.

        Raises:
            Closed: The session closed first. With a journal, the turn goes on at the next open.
        """
        driver = self._driver
        await driver.loop.until(self._ending)
        ending = self._ending()
        assert ending
        return result_of(
            driver.loop.snapshot.context, ending, driver.agent.output, driver.causes.get(self.id)
        )

    def interrupt(self, reason: str = "interrupted", *, delivered: int | None = None) -> None:
        """End this turn only; queued turns go on. Otherwise as `Session.interrupt`."""
        self._driver.loop.interrupt(interrupt_event(reason, delivered, self.id))

    async def updates(self) -> AsyncGenerator[Update, None]:
        """This turn's updates, from when its message was sent to its `TurnEnded`."""
        feed = self._driver.feed
        async with contextlib.aclosing(feed.read("" if self._cursor is None else self._cursor)) as updates:
            async for update in updates:
                over = self._ending() if isinstance(update, Reset) else None
                if self._joins or update.turn == self.id or isinstance(update, Reset):
                    yield update
                if over:
                    yield TurnEnded(over.outcome, over.error, cursor=update.cursor, turn=self.id)
                if over or (isinstance(update, TurnEnded) and update.turn == self.id):
                    return

    def _ending(self) -> TurnResult | None:
        return self._driver.loop.snapshot.context.endings.find(self.id)


def interrupt_event(reason: str, delivered: int | None, turn: int | None) -> Event:
    if delivered is not None and not (isinstance(delivered, int) and delivered >= 0):
        raise ValueError(f"delivered is a number of characters, 0 or more, not {delivered!r}")
    return Event(INTERRUPT, Stop(reason=encodable(str(reason)), delivered=delivered, turn=turn))
