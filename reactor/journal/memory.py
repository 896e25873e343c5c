"""A journal in a list, for tests and simulation."""

from collections.abc import Iterable, Sequence

from reactor.errors import JournalConflict


class MemoryJournal:
    """A `Journal` that lasts as long as the object. `.records` holds its lines."""

    def __init__(self, records: Iterable[bytes] = ()) -> None:
        self.records = list(records)
        self.children: dict[str, MemoryJournal] = {}
        self._held = False

    def __str__(self) -> str:
        return "<memory>"

    async def open(self, start: int = 0) -> Sequence[bytes]:
        if self._held:
            raise JournalConflict(f"{self}: another writer has this journal open")
        self._held = True
        return await self.read(start)

    async def append(self, seq: int, record: bytes) -> None:
        if seq == len(self.records):
            self.records.append(record)
        elif self.records[seq : seq + 1] != [record]:
            raise JournalConflict(f"{self}: record {seq} is not the next one")

    async def close(self) -> None:
        self._held = False

    async def read(self, start: int = 0) -> Sequence[bytes]:
        return self.records[start:]

    def child(self, key: str) -> "MemoryJournal":
        return self.children.setdefault(key, MemoryJournal())
