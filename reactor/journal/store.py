"""`Store`: the interface that a database implements to hold many sessions."""

from collections.abc import Mapping
from typing import Protocol, runtime_checkable

from reactor.journal.protocol import Journal


@runtime_checkable
class Store(Protocol):
    """A journal for each session, and a list of the sessions that have something left to do.

    A session on that list is *due*. Every append must make its session due, in the same transaction or
    before it, so that a crash can never hide an unfinished turn. Appends to a child's journal do not.
    If the store is an async context manager, the pool enters it.
    """

    def journal(self, id: str) -> Journal:
        """The session's journal, not yet open.

        Args:
            id: The session's id. It can be any text, so never use it as a path or as SQL.
        """

    async def due(self) -> Mapping[str, float]:
        """When each session must next be opened, in seconds since 1970. 0 means at once."""

    async def settle(self, id: str, seq: int, until: float | None) -> None:
        """Record that a session has nothing to do until a later time.

        The session's writer calls this while it has the journal open.

        Args:
            id: The session's id.
            seq: The number of the session's last record. If it is not the last, nothing changes.
            until: Seconds since the epoch, or None for "until its next append".
        """
