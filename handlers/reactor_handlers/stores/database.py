"""What the database stores share: a journal as rows, fenced by its primary key."""

import abc
import hashlib
import re
import secrets
from collections.abc import Sequence
from typing import NamedTuple, Self

import anyio

from reactor import BuildError, Journal, JournalConflict, JournalError


class Place(NamedTuple):
    """Which journal: a session's own has no `child`."""

    session: str
    child: str = ""


class Row(NamedTuple):
    writer: int
    record: bytes


class Database(abc.ABC):
    """Connected from the first `async with` to the end of the last, so a host and its pool may both enter."""

    def __init__(self, prefix: str) -> None:
        if not (isinstance(prefix, str) and re.fullmatch(r"[a-z_][a-z0-9_]{0,39}", prefix)):
            raise BuildError(f"prefix is up to 40 small letters, digits and underscores, not {prefix!r}")
        self._prefix = prefix
        self._users = 0
        self._entering = anyio.Lock()
        self._held: set[Place] = set()

    async def __aenter__(self) -> Self:
        async with self._entering:
            if not self._users:
                await self._connect()
            self._users += 1
        return self

    async def __aexit__(self, *_: object) -> None:
        with anyio.CancelScope(shield=True):
            async with self._entering:
                self._users -= 1
                if not self._users:
                    await self._disconnect()

    def journal(self, id: str) -> Journal:
        """The session's journal, not yet open."""
        return _RowJournal(self, Place(id))

    def _not_connected(self) -> JournalError:
        return JournalError(f"{self}: the store is not connected; use it inside `async with store:`")

    @abc.abstractmethod
    async def _connect(self) -> None: ...

    @abc.abstractmethod
    async def _disconnect(self) -> None: ...

    @abc.abstractmethod
    async def _read(self, place: Place, start: int) -> list[bytes]: ...

    @abc.abstractmethod
    async def _insert(self, place: Place, seq: int, row: Row) -> Row | None:
        """Add the row and make its session due, if `seq` is the next. Returns the row that `seq` then has."""


class _RowJournal:
    def __init__(self, database: Database, place: Place) -> None:
        self._database, self._place = database, place
        self._writer: int | None = None
        self._inherited = 0  # How many records the opening showed there to be.

    def __str__(self) -> str:
        session, child = self._place
        return f"{self._database}, session {session!r}" + (f", child {child}" if child else "")

    async def open(self, start: int = 0) -> Sequence[bytes]:
        held = self._database._held
        if self._place in held:
            raise JournalConflict(f"{self}: another writer has this journal open")
        held.add(self._place)
        try:
            records = await self.read(start)
        except BaseException:
            held.remove(self._place)
            raise
        self._writer, self._inherited = secrets.randbits(63), start + len(records) if records else 0
        return records

    async def append(self, seq: int, record: bytes) -> None:
        if (writer := self._writer) is None:
            raise JournalError(f"{self}: the journal is not open")
        row = await self._database._insert(self._place, seq, Row(writer, record))
        if row is None:
            raise JournalConflict(f"{self}: record {seq} is not the next one")
        # A rival's record may be the same to the byte, and only one of the two may act on it.
        if row.record != record or (row.writer != writer and seq >= self._inherited):
            raise JournalConflict(f"{self}: another writer has written record {seq}")

    async def close(self) -> None:
        if self._writer is not None:
            self._writer = None
            self._database._held.remove(self._place)

    async def read(self, start: int = 0) -> Sequence[bytes]:
        return await self._database._read(self._place, start)

    def child(self, key: str) -> Journal:
        path = f"{self._place.child}/{key}".encode("utf-8", "surrogatepass")
        return _RowJournal(self._database, Place(self._place.session, hashlib.sha256(path).hexdigest()[:32]))
