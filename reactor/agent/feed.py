"""The recent past of a session, for readers of `updates()`.

A step is stored as it is, and turned into updates only when someone reads it. Readers keep their own place
and the store is bounded, so a slow one costs the turn nothing: it is given a `Reset`.
"""

import os
from collections import deque
from collections.abc import AsyncGenerator, Iterator, Sequence
from typing import TYPE_CHECKING

import anyio
from msgspec import Struct
from msgspec.structs import replace

from reactor.agent import updates as u
from reactor.agent.pure.conversation import Conversation, TurnTransition
from reactor.agent.pure.messages import Reply, ToolResult
from reactor.machine.five_rows import RESPONDING

if TYPE_CHECKING:
    from reactor.agent.driver import AgentDriver

KEPT_ENTRIES = 512


class _Text(Struct):
    turn: int | None
    chunks: list[str]


class _Taken(Struct):
    before: Conversation
    move: TurnTransition
    streamed: str | None  # What readers have of the model call that the step ended, if it ended one.


_Entry = _Text | _Taken | u.Retraction


class Feed:
    def __init__(self, driver: "AgentDriver") -> None:
        self._driver = driver
        self._entries: deque[_Entry] = deque(maxlen=KEPT_ENTRIES)
        self._count = 0
        self._opening = os.urandom(
            4
        ).hex()  # A cursor from before a restart must not be taken for one of ours.

    def add_step(self, before: Conversation, move: TurnTransition, streamed: str | None) -> None:
        self._entries.append(_Taken(before, move, streamed))
        self._count += 1

    def add_text(self, text: str) -> None:
        if self._entries and isinstance(last := self._entries[-1], _Text):
            last.chunks.append(text)
        else:
            self._entries.append(_Text(_turn_of(self._driver.loop.snapshot.context), [text]))
            self._count += 1
        self._driver.loop.waiters.wake_readers()

    def add_retraction(self, text: str) -> None:
        self._entries.append(u.Retraction(text, turn=_turn_of(self._driver.loop.snapshot.context)))
        self._count += 1
        self._driver.loop.waiters.wake_readers()

    @property
    def cursor(self) -> str:
        if self._entries and isinstance(last := self._entries[-1], _Text):
            return self._cursor(self._count - 1, len(last.chunks))
        return self._cursor(self._count, 0)

    def _cursor(self, entry: int, part: int) -> str:
        return f"{self._opening}-{entry}-{part}"

    def reset(self) -> u.Reset:
        snapshot = self._driver.loop.snapshot
        c = snapshot.context
        site = self._driver.sites.get(c.turn.asking or "") if c.turn else None
        text = site.text if site else ""
        return u.Reset(
            snapshot.state,
            tuple(c.messages),
            text,
            tuple(c.approvals),
            tuple(_results(c)),
            c.queued,
            cursor=self.cursor,
            turn=_turn_of(c),
        )

    def _place(self, cursor: str | None) -> tuple[int, int]:
        """A cursor's entry and how many of its parts are read. An entry below 0 has expired."""
        if cursor is None:
            first = self._entries[0] if self._entries else None
            c = first.before if isinstance(first, _Taken) else self._driver.loop.snapshot.context
            return -bool(c.messages), 0
        opening, *place = cursor.split("-", 2)
        if (
            opening != self._opening
            or len(place) != 2
            or not all(n.isdecimal() and len(n) < 20 for n in place)
        ):
            return -1, 0
        return int(place[0]), int(place[1])

    async def read(self, after: str | None) -> AsyncGenerator[u.Update, None]:
        loop = self._driver.loop
        index, done = self._place(after)
        while True:
            oldest = self._count - len(self._entries)
            if not oldest <= index <= self._count:
                reset = self.reset()
                index, done = self._place(reset.cursor)
                yield reset
                continue
            entry = self._entries[index - oldest] if index < self._count else None
            if isinstance(entry, _Text):
                while done < len(entry.chunks):
                    done += 1
                    yield u.TextDelta(
                        entry.chunks[done - 1], cursor=self._cursor(index, done), turn=entry.turn
                    )
            elif entry is not None:
                parts = [entry] if isinstance(entry, u.Retraction) else list(self._changes(entry))
                for number, part in enumerate(parts[done:], done + 1):
                    yield replace(part, cursor=self._cursor(index, number))
            if entry is not None and (index + 1 < self._count or not isinstance(entry, _Text)):
                index, done = index + 1, 0
                await anyio.lowlevel.checkpoint_if_cancelled()
            elif loop.error:
                raise loop.closed_error()
            elif loop.closed:
                return
            else:
                await loop.waiters.changed()

    def _changes(self, taken: _Taken) -> Iterator[u.Update]:
        old, move, streamed, new = taken.before, taken.move, taken.streamed, taken.move.context
        turn = _turn_of(old) or _turn_of(new)
        added = new.messages[len(old.messages) :]
        if streamed is not None:
            yield from _correct(streamed, next((m.text for m in added if isinstance(m, Reply)), ""), turn)
        elif move.source == RESPONDING and new.messages is not old.messages:
            heard = new.messages[-1].text if len(new.messages) == len(old.messages) else ""
            yield from _correct(old.messages[-1].text, heard, turn)
        if move.event not in self._driver.unseen:
            yield u.Transitioned(move.source, move.event, move.target, move.time, turn=turn)
        if (old.inbox or new.inbox) and old.queued != new.queued:
            yield u.QueueChanged(new.queued, turn=turn)
        told = {result.call_id for result in _results(old)}
        results = [m for m in added if isinstance(m, ToolResult)]
        for message in added[: len(added) - len(results)]:
            yield u.MessageAdded(message, turn=turn)
            yield from (u.ToolCalled(call, turn=turn) for call in message.tool_calls)
        yield from (u.ToolFinished(r, turn=turn) for r in (*_results(new), *results) if r.call_id not in told)
        yield from (u.MessageAdded(result, turn=turn) for result in results)
        yield from (
            u.ApprovalSettled(each.id, turn=turn) for each in old.approvals if each not in new.approvals
        )
        yield from (u.ApprovalNeeded(each, turn=turn) for each in new.approvals if each not in old.approvals)
        for ending in new.endings[len(old.endings) :]:
            yield from (u.TurnEnded(ending.outcome, ending.error, turn=number) for number in ending.numbers)


def _turn_of(c: Conversation) -> int | None:
    return c.turn.numbers[0] if c.turn else None


def _results(c: Conversation) -> Sequence[ToolResult]:
    return [call.result for call in c.calls if call.phase == "done" and call.result]


def _correct(shown: str, kept: str, turn: int | None) -> Iterator[u.Update]:
    """What turns the text that readers have into the text that the conversation has."""
    if shown.startswith(kept):
        wrong, missing = shown[len(kept) :], ""
    else:
        wrong, missing = ("", kept[len(shown) :]) if kept.startswith(shown) else (shown, kept)
    if wrong:
        yield u.Retraction(wrong, turn=turn)
    if missing:
        yield u.TextDelta(missing, turn=turn)
