"""What a database must do to stand in for the journal file."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable


@runtime_checkable
class Journal(Protocol):
    """One run's records, each a line of JSON without its newline, numbered from 0.

    A journal whose writes never wait may also have `append_nowait(seq, record)`; if that is
    not None, it is called instead of `append`, once, with no time limit.
    """

    async def open(self, start: int = 0) -> Sequence[bytes]:
        """Become the one writer and return what `read(start)` does. Raises `JournalConflict` if refused."""

    async def append(self, seq: int, record: bytes) -> None:
        """Store record number `seq`.

        Repeating an identical append succeeds, since a database may commit and lose its reply.
        Any other `seq` than the next raises `JournalConflict`.
        """

    async def close(self) -> None:
        """Stop being the writer."""

    async def read(self, start: int = 0) -> Sequence[bytes]:
        """The records from number `start` on, if there are any, without becoming the writer."""

    def child(self, key: str) -> "Journal":
        """The journal of the child run that the work named `key` starts. The key is any text."""
