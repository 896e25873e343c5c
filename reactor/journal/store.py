"""What a database must do to hold many sessions."""

from collections.abc import Mapping
from typing import Protocol, runtime_checkable

from reactor.journal.protocol import Journal


@runtime_checkable
class Store(Protocol):
    """A journal for each session, and a list of the sessions that have something left to do.

    Every append makes its session due at once, in the same step or before it, so a crash can never hide
    an unfinished turn. Appends to a child's journal do not. A store that is an async context manager is
    entered by the pool.
    """

    def journal(self, id: str) -> Journal:
        """The session's journal, not yet open. The id is any text: never a path, and never SQL."""

    async def due(self) -> Mapping[str, float]:
        """When each session must next be opened, in seconds since 1970. 0 means at once."""

    async def settle(self, id: str, seq: int, until: float | None) -> None:
        """Note that a session has nothing to do until then or, with None, until it is written to again.

        Its writer calls this while it has the journal open. It does nothing unless `seq` is the last record.
        """
