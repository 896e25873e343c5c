"""`track()`: the live loop, for a host that keeps a loop of its own and does the work itself."""

import contextlib
import dataclasses
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Iterator, Sequence
from typing import Any

import anyio

from reactor.agent.driver import Approver, SessionOptions
from reactor.agent.pure.events import Approval, Stop
from reactor.agent.pure.messages import Image, Message
from reactor.agent.session import Session, Turn, new_session
from reactor.agent.tracking.driver import TrackingDriver
from reactor.agent.tracking.steps import TrackedTurn, current_turn, one_at_a_time
from reactor.agent.updates import Update
from reactor.core.limits import Limits, checked_limits
from reactor.errors import TurnError, describe
from reactor.journal.file import JournalLike
from reactor.machine.five_rows import RESPONDING
from reactor.machine.types import INTERRUPT, Event
from reactor.runtime.hooks import Hook
from reactor.suggestions import checks_keywords

LEFT_EARLY = "the host left the turn before an answer"


class Tracker:
    """A conversation that the host runs. Made by `track()`. Its other members are as a `Session`'s."""

    def __init__(self, session: Session[Any], driver: TrackingDriver) -> None:
        self._session, self._driver, self._one_turn = session, driver, anyio.Lock()

    @contextlib.asynccontextmanager
    async def turn(self, text: str, *, images: Iterable[Image] = ()) -> AsyncIterator[TrackedTurn]:
        """Mark one turn, after any that is running.

        An interrupt, a limit or a hook that ends the turn cancels the block, which then ends quietly:
        see `turn.result`. The host's own error ends the turn `failed`, and leaves the block as itself.
        """
        driver = self._driver
        async with one_at_a_time(self._one_turn, "turn"):
            with self._shielded():  # Once it is accepted, only this block can end the turn.
                sent = await self._session.send(text, images=images)
            turn, scope = TrackedTurn(self._session, driver, sent.id, text), anyio.CancelScope()
            driver.on_step = lambda: scope.cancel() if sent.done else None
            end: Event | None = Event(INTERRUPT, Stop(reason=LEFT_EARLY))
            outer = current_turn.set(turn)
            try:
                await self._wait_for_start(sent)
                if running := driver.conversation.turn:
                    turn.text = driver.conversation.messages[running.first].text
                with scope:
                    driver.on_step()
                    yield turn
                    end = None if self.state == RESPONDING else end
            except Exception as error:
                if not (sent.done and _is_stop(error)):
                    end = Event("failed", Stop(reason=describe(error)))
                    raise
            finally:
                current_turn.reset(outer)
                driver.on_step = None
                with self._shielded():
                    await self._finish(sent, end)

    @contextlib.contextmanager
    def _shielded(self) -> Iterator[None]:
        """Shield a turn's start or end. `Task.cancel()` passes any shield, and must leave no turn running."""
        try:
            with anyio.CancelScope(shield=True):
                yield
        except anyio.get_cancelled_exc_class():
            self.interrupt(LEFT_EARLY)
            raise

    async def _wait_for_start(self, sent: Turn[Any]) -> None:
        """A turn ahead of this one has no block: its task was cancelled while its message was on its way."""
        driver = self._driver
        await driver.until(lambda: sent.done or driver.conversation.turn)
        if (ahead := self._session.turn) and ahead.id != sent.id:
            ahead.interrupt(LEFT_EARLY)
            await driver.until(lambda: ahead.done)
            await self._wait_for_start(sent)

    async def _finish(self, turn: Turn[Any], end: Event | None) -> None:
        driver = self._driver
        if not (driver.loop.closed or turn.done):
            if end:
                await driver.end_turn(end)
            driver.may_respond = end is None
            await driver.until(lambda: turn.done)
        driver.may_respond = False

    @property
    def id(self) -> str:
        """The conversation's name in its journal and log."""
        return self._session.id

    @property
    def state(self) -> str:
        """The state of the turn table."""
        return self._session.state

    @property
    def messages(self) -> Sequence[Message]:
        """The whole conversation, with every call answered once a turn is over."""
        return self._session.messages

    @property
    def approvals(self) -> list[Approval]:
        """The calls that wait for `approve` or `deny`."""
        return self._session.approvals

    def interrupt(self, reason: str = "interrupted", *, delivered: int | None = None) -> None:
        """End the running turn, and cancel its block. A plain call, from any thread."""
        self._session.interrupt(reason, delivered=delivered)

    async def approve(self, id: str) -> None:
        """Let a call in `approvals` enter its block."""
        await self._session.approve(id)

    async def deny(self, id: str, reason: str = "The user did not approve this call.") -> None:
        """Refuse a call in `approvals`."""
        await self._session.deny(id, reason)

    def updates(self, after: str | None = None) -> AsyncGenerator[Update, None]:
        """What happens in the conversation, until the tracker closes."""
        return self._session.updates(after)


def _is_stop(error: BaseException) -> bool:
    """Whether this is only how the turn's end reached blocks in the host's other tasks."""
    if isinstance(error, BaseExceptionGroup):
        return all(map(_is_stop, error.exceptions))
    return isinstance(error, TurnError)


@checks_keywords
@contextlib.asynccontextmanager
async def track(
    *,
    tools: Iterable[str] | None = None,
    hooks: Iterable[Hook | Iterable[Hook]] = (),
    limits: Limits | None = None,
    journal: JournalLike | None = None,
    deps: Any = None,
    history: Iterable[Message] = (),
    id: str | None = None,
    approver: Approver | None = None,
    log: Any = None,
    log_data: bool = False,
) -> AsyncIterator[Tracker]:
    """Put the turn table, hooks, limits, interrupts and a journal around a loop that the host keeps.

    The arguments are as for `Agent` and `Agent.session`, but for these.

    Args:
        tools: The names of the host's tools. Calls of others are then refused, and a hook that names
            another is an error. By default any name is taken.
        limits: The host decides how many calls run together, so `max_parallel_tools` does not apply.
        journal: One that exists goes on. A turn that it leaves unfinished ends `interrupted`.
    """
    limits = dataclasses.replace(checked_limits(limits), max_parallel_tools=None)
    driver = TrackingDriver(tools, hooks, limits, SessionOptions(journal, deps, id, approver, log, log_data))
    async with new_session(driver, history) as session:
        if driver.conversation.turn or driver.conversation.inbox:
            session.interrupt("the host stopped during this turn")
            await session.wait_until_idle()
        yield Tracker(session, driver)
