"""A simulated run's journal.

It is written inline, as a file is. If a fault is to land in a write, each takes a tick, as a database's does.
"""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec

from reactor.errors import JournalConflict
from reactor.journal.memory import MemoryJournal
from reactor.runtime.loop import Loop
from reactor.testing.simulation.stage import current, the_stage


class Written(msgspec.Struct):
    """As much of a record, or of the header, as an audit needs."""

    event: str = ""
    target: str = ""
    token: str | None = None
    start: tuple[str, ...] = ()
    kind: str = "transition"
    data: msgspec.Raw = msgspec.Raw()


_read = msgspec.json.Decoder(Written).decode


class Store:
    """A `Journal` that outlives crashes. `memory` holds what has been committed."""

    def __init__(self, memory: MemoryJournal, inline: bool, key: str = "") -> None:
        self.append_nowait = self._append_inline if inline else None
        self.memory, self.key, self.name = memory, key, key
        self.written: list[Written] = []
        self.started: set[str] = set()  # The jobs that its records name.
        self.begun: set[str] = set()  # The jobs that really began, and may not again.
        self.openings = 0
        self.loop: Loop[Any] | None = None  # The run that last did work on it.
        self.on_commit: Callable[[], None] | None = None
        self._children: dict[str, Store] = {}
        self._holder: object = None
        self._broken: ConnectionError | None = None

    def __str__(self) -> str:
        return f"the journal of {self.key}" if self.key else "the journal"

    def family(self) -> Iterator["Store"]:
        """This store and its descendants that hold records."""
        if self.written:
            yield self
        for child in self._children.values():
            yield from child.family()

    async def open(self, start: int = 0) -> Sequence[bytes]:
        life = (await the_stage()).life
        if self._holder is life:
            raise JournalConflict(f"{self}: another writer has this journal open")
        self._holder, self._broken = life, None
        self.openings += 1
        return await self.read(start)

    async def append(self, seq: int, record: bytes) -> None:
        stage = await the_stage()
        if self._broken:
            raise self._broken
        life = stage.life
        life.busy = 0
        try:
            await stage.perform(stage.begin("write"), self._commit, seq, record)
        except BaseException as error:
            stage.failed_writes += not life.dead
            # Before the commit, it is a full disk, until the next open. After it, only the reply is lost.
            if isinstance(error, ConnectionError) and seq == len(self.written):
                self._broken = error
            raise

    async def _commit(self, seq: int, record: bytes) -> None:
        await asyncio.sleep(0)
        await the_stage()
        self._keep(seq, record)

    def _append_inline(self, seq: int, record: bytes) -> None:
        stage = current.get()
        if asyncio.get_running_loop() is not stage.life or stage.life.dead:
            raise ConnectionError("the process has crashed")
        stage.life.busy = 0
        stage.begin("write").end = stage.life.now
        self._keep(seq, record)

    def _keep(self, seq: int, record: bytes) -> None:
        records = self.memory.records
        if seq == len(records):
            records.append(record)
            self.written.append(written := _read(record))
            self.started.update(written.start)
            if self.on_commit:
                self.on_commit()
        elif records[seq : seq + 1] != [record]:
            raise JournalConflict(f"{self}: record {seq} is not the next one")

    async def close(self) -> None:
        if self._holder is asyncio.get_running_loop():
            self._holder = None

    async def read(self, start: int = 0) -> Sequence[bytes]:
        return await self.memory.read(start)

    def child(self, key: str) -> "Store":
        if key not in self._children:
            self._children[key] = Store(
                self.memory.child(key), bool(self.append_nowait), f"{self.key} {key}".strip()
            )
        return self._children[key]
