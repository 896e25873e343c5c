"""`Journal`: the interface that a database implements to replace the journal file."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable


@runtime_checkable
class Journal(Protocol):
    """One run's records, each a line of JSON without its newline, numbered from 0.

    A journal whose writes never wait may also have `append_nowait(seq, record)`; if that is
    not None, it is called instead of `append`, once, with no time limit.
    """

    async def open(self, start: int = 0) -> Sequence[bytes]:
        """Become the only writer, and return what `read(start)` does.

        Args:
            start: The number of the first record to return.

        Raises:
            JournalConflict: Another writer has the journal open.
        """

    async def append(self, seq: int, record: bytes) -> None:
        """Store one record.

        Repeating an identical append succeeds, since a database may commit and lose its reply.

        Args:
            seq: The record's number, which must be the next one.
            record: One line of JSON, without its newline.

        Raises:
            JournalConflict: `seq` is not the next number, and this is not a repeat.
        """

    async def close(self) -> None:
        """Stop being the writer."""

    async def read(self, start: int = 0) -> Sequence[bytes]:
        """Return the records, if there are any, without becoming the writer.

        Args:
            start: The number of the first record to return.
        """

    def child(self, key: str) -> "Journal":
        """The journal of a child run, not yet open.

        Args:
            key: Any text that names the job which starts the child run.
        """
