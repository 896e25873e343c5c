"""A journal in a list, for tests and simulation."""

from collections.abc import Iterable, Sequence

from reactor.errors import JournalConflict


class MemoryJournal:
    """A `Journal` that lasts as long as the object.

    Args:
        records: The records to start with.

    Attributes:
        records: The journal's lines.
        children: The journals of child runs, by key.
    """

    def __init__(self, records: Iterable[bytes] = ()) -> None:
        self.records = list(records)
        self.children: dict[str, MemoryJournal] = {}
        self._is_open = False

    def __str__(self) -> str:
        return "<memory>"

    async def open(self, start: int = 0) -> Sequence[bytes]:
        """Become the only writer, and return the records.

        Args:
            start: The number of the first record to return.
        """
        if self._is_open:
            raise JournalConflict(f"{self}: another writer has this journal open")
        self._is_open = True
        return await self.read(start)

    async def append(self, seq: int, record: bytes) -> None:
        """Store one record.

        Args:
            seq: The record's number, which must be the next one.
            record: One line of JSON, without its newline.
        """
        if seq == len(self.records):
            self.records.append(record)
        elif self.records[seq : seq + 1] != [record]:  # An identical repeat is allowed.
            raise JournalConflict(f"{self}: record {seq} is not the next one")

    async def close(self) -> None:
        """Stop being the writer."""
        self._is_open = False

    async def read(self, start: int = 0) -> Sequence[bytes]:
        """Return the records, without becoming the writer.

        Args:
            start: The number of the first record to return.
        """
        return self.records[start:]

    def child(self, key: str) -> "MemoryJournal":
        """The journal of a child run.

        Args:
            key: Any text that names the job which starts the child run.
        """
        return self.children.setdefault(key, MemoryJournal())
