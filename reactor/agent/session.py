"""`Session`: one conversation with an agent, live."""

import contextvars
import copy
from collections.abc import AsyncGenerator, Iterable, Sequence
from typing import Any, Generic

from reactor.agent import requests, work
from reactor.agent.driver import AgentDriver
from reactor.agent.pure.conversation import Conversation
from reactor.agent.pure.events import Approval, Incoming, InitialContext
from reactor.agent.pure.inbox import is_repeat
from reactor.agent.pure.messages import Image, Message, ToolCall, Usage, UserMessage
from reactor.agent.pure.planning import COMPACTING
from reactor.agent.requests import WhenBusy
from reactor.agent.result import OutputT, Result, result_of
from reactor.agent.site import Finished, LiveSite
from reactor.agent.turn import Turn, interrupt_event
from reactor.agent.updates import Update
from reactor.errors import BuildError, Busy, EventDeclined, TurnError
from reactor.machine.five_rows import IDLE
from reactor.machine.types import INTERRUPT, Event
from reactor.runtime.loop import Loop
from reactor.runtime.mailbox import Letter
from reactor.runtime.reactor import Block
from reactor.suggestions import checks_keywords, did_you_mean


class Session(Block[Conversation], Generic[OutputT]):
    """Made by `agent.session()`, and open for the length of an `async with` block.

    A block that ends normally waits until the session is idle, or waits only for an approval or the host.
    One that ends by an error or cancellation stops work at once: with a journal the turn goes on at the
    next open, and without one it is `interrupted`.
    """

    def __init__(
        self, loop: Loop[Conversation], driver: AgentDriver, id: str | None, seed: InitialContext
    ) -> None:
        super().__init__(loop, id, seed)
        self._driver = driver
        self._turns: dict[int, Turn[OutputT]] = {}
        self._arriving = 0

    @property
    def _conversation(self) -> Conversation:
        if not hasattr(self._loop, "snapshot"):
            raise self._loop.closed_error()
        return self._loop.snapshot.context

    @property
    def messages(self) -> Sequence[Message]:
        """The whole conversation as it stands now, read-only."""
        return self._conversation.messages

    @property
    def usage(self) -> Usage:
        """The tokens that the whole session has used."""
        return self._conversation.usage

    @property
    def turn(self) -> Turn[OutputT] | None:
        """The running turn, or None."""
        turn = self._conversation.turn
        return self._turn(turn.numbers[0]) if turn else None

    @property
    def queued(self) -> Sequence[UserMessage]:
        """The accepted messages that wait to enter the conversation, in order."""
        return self._conversation.queued

    @property
    def approvals(self) -> list[Approval]:
        """The calls that wait for `approve` or `deny`."""
        return copy.deepcopy(self._conversation.approvals)  # What runs must be what was journalled.

    @property
    def host_calls(self) -> list[ToolCall]:
        """The calls of tools with no body, which wait for `provide`."""
        return self._conversation.host_calls

    @property
    def cursor(self) -> str:
        """The cursor for `updates(after=)` that gives only what happens from now on."""
        return self._driver.feed.cursor

    @checks_keywords
    async def send(
        self, text: str, *, when_busy: WhenBusy = "queue", id: str | None = None, images: Iterable[Image] = ()
    ) -> Turn[OutputT]:
        """Send a user's message. It is journalled by the time that this returns.

        Args:
            text: The message.
            when_busy: If a turn is running, `queue` gives the message its own turn later, `steer` adds it
                to that turn before the next model step, `interrupt` ends that turn, `reject` raises `Busy`.
            id: Sending the same id again, even after a restart, only returns the first one's turn.
            images: Pictures that go with the text.
        """
        return await self._accept(requests.send(text, when_busy, id, images))

    @checks_keywords
    async def notify(
        self,
        text: str,
        *,
        source: str = "host",
        wake: bool = False,
        when_busy: WhenBusy = "steer",
        id: str | None = None,
    ) -> Turn[OutputT] | None:
        """Bring in outside news, which the model sees at its next step, marked with its source.

        With `wake` it is sent as a message is, under `when_busy`, and its turn is returned.
        """
        turn = await self._accept(requests.notify(text, source, wake, when_busy, id))
        return turn if wake else None

    def interrupt(self, reason: str = "interrupted", *, delivered: int | None = None) -> None:
        """End the running turn and those queued, keeping their messages. A plain call, from any thread.

        Args:
            reason: Becomes the results' `error`.
            delivered: Keep only this many characters of the reply: what the listener heard.
        """
        self._loop.interrupt(interrupt_event(reason, delivered, None))

    async def approve(self, id: str) -> None:
        """Let a call in `approvals` run. Raises `LookupError` if none has this id."""
        await self._answer(requests.approve(id))

    async def deny(self, id: str, reason: str = "The user did not approve this call.") -> None:
        """Give a call in `approvals` a `denied` result. Raises `LookupError` if none has this id."""
        await self._answer(requests.deny(id, reason))

    async def provide(self, call_id: str, result: Any) -> None:
        """Give a call in `host_calls` its result: what a tool would return, or an exception.

        Raises:
            LookupError: No such call is waiting.
        """
        call, made = requests.provide(self.host_calls, call_id, result)
        token, driver, loop = f"tool:{call_id}", self._driver, self._loop
        site = driver.sites[token] = LiveSite(driver, Finished(token))
        event = await work.review_result(driver.agent, site, call, made)
        try:
            await loop.send(Letter(Event(event.name, event.data, token), "result"))
        except Exception:
            if loop.closed or call in self.host_calls:
                raise
            raise LookupError(f"call {call_id!r} no longer waits for the host") from None

    async def compact(self) -> bool:
        """Have the agent's `compaction` run once no turn is. Returns whether it summarised anything.

        Raises:
            TurnError: It was interrupted, timed out or failed. The conversation is unchanged.
        """
        if self._driver.agent.compaction is None:
            raise BuildError("this agent cannot compact; give it Agent(compaction=...)")
        while True:
            await self.wait_until_idle()
            try:
                started = await self._loop.send(Letter(Event("compact"), "user"))
                break
            except EventDeclined:  # A turn got in first.
                continue
        await self._loop.until(lambda: self.state != COMPACTING)
        end = self._driver.last_compaction
        if end and end.name != "compacted":
            outcome = {"interrupt": "interrupted", "model_timeout": "timeout"}.get(end.name, end.name)
            raise TurnError(outcome, end.data.reason or None)
        return self._conversation.summary is not started.context.summary

    async def wait_until_idle(self) -> None:
        """Wait until no turn is running or queued."""
        await self._loop.until(lambda: self.state == IDLE and not self._conversation.inbox)

    def updates(self, after: str | None = None) -> AsyncGenerator[Update, None]:
        """What happens in the session, until it closes.

        Args:
            after: The cursor of the last update seen. With none, a new conversation is given from its
                start, and an older one as a `Reset`. So is any cursor that has expired, and `""`.
        """
        if not hasattr(self._loop, "snapshot"):
            raise self._loop.closed_error()
        return self._driver.feed.read(after)

    async def results(self) -> AsyncGenerator[Result[OutputT], None]:
        """Each finished turn, from the conversation's first, in order of ending, until the session closes."""
        loop, count = self._loop, 0
        while True:
            c = self._conversation
            if count < len(c.endings):
                yield result_of(c, c.endings[count], self._driver.agent.output)
                count += 1
            elif loop.error:
                raise loop.closed_error()
            elif loop.closed:
                return
            else:
                await loop.waiters.changed()

    async def _accept(self, event: Event) -> Turn[OutputT]:
        loop, cuts_in = self._loop, event.name == INTERRUPT
        incoming: Incoming = event.data.then if cuts_in else event.data
        mode = "interrupt" if cuts_in else incoming.mode
        letter = Letter(event, "interrupt" if cuts_in else "user")
        if mode not in ("interrupt", "reject") and not is_repeat(self._conversation, incoming):
            await loop.wait_for_room(self._has_room)
        if mode != "note":
            letter.context = contextvars.copy_context()
        cursor = self.cursor
        self._arriving += 1
        try:
            accepted = (await loop.send(letter)).context.accepted
        except EventDeclined:
            if incoming.id is None or (number := self._conversation.accepted.find(incoming.id)) is None:
                raise Busy(requests.REJECTED) from None
            return self._turn(number)
        finally:
            self._arriving -= 1
        return self._turn(len(accepted), cursor, mode == "steer")

    def _has_room(self) -> bool:
        c, limit = self._conversation, self._loop.limits.max_queued
        if limit is None:
            return True
        return len(c.inbox) + self._arriving < limit or not (c.inbox or self._loop.mailbox.user)

    def _turn(self, number: int, cursor: str | None = None, joins: bool = True) -> Turn[OutputT]:
        turn = self._turns.setdefault(number, Turn(self._driver, number, cursor, joins))
        if cursor is not None:
            turn._cursor, turn._joins = cursor, joins
        return turn

    async def _answer(self, event: Event) -> None:
        try:
            await self._loop.send(Letter(event, "result"))
        except EventDeclined:
            waiting = [approval.id for approval in self.approvals]
            raise LookupError(
                f"no approval {event.data.id!r} is waiting{did_you_mean(event.data.id, waiting)}"
            ) from None
