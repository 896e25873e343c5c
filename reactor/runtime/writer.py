"""Puts steps in the journal."""

import math
from collections.abc import Sequence
from typing import Any

import anyio
from msgspec import Raw

from reactor.core import PlannedMachine, Step
from reactor.core.codec import encode, name_of_type
from reactor.errors import JournalConflict, JournalError, describe
from reactor.journal.protocol import Journal
from reactor.journal.records import NO_DATA, VERSION, Header, Record
from reactor.machine.table import Machine

TRIES, PAUSE = 3, 0.1


def header_of(machine: Machine[Any], session: str, context: bytes, first: Step[Any]) -> bytes:
    rows = () if isinstance(machine, PlannedMachine) else machine.rows
    table = tuple((row.source, row.event, row.target) for row in rows)
    kind = None if machine.context_type else name_of_type(type(first.snapshot.context))
    time, state = first.snapshot.time, first.snapshot.state
    return encode(
        Header(
            VERSION,
            session,
            machine.name,
            machine.fingerprint,
            time,
            state,
            Raw(context),
            first.start,
            table,
            kind,
        )
    )


def record_of(taken: Step[Any], data: bytes, replaced: bool = False) -> bytes:
    after, event, raw = taken.snapshot, taken.event, Raw(data) if data else NO_DATA
    return encode(
        Record(
            after.seq,
            after.time,
            event.name,
            after.state,
            raw,
            event.token,
            taken.start,
            taken.kind,
            replaced,
        )
    )


class Writer:
    """Writes inline if the journal can; if not, each append is shielded, time-limited and tried again."""

    __slots__ = ("_inline", "_journal", "_timeout", "lock")

    def __init__(self, journal: Journal, timeout: float | None) -> None:
        self._journal, self._timeout = journal, timeout or math.inf
        self._inline = getattr(journal, "append_nowait", None)
        self.lock: anyio.Lock | None = None

    async def open(self) -> Sequence[bytes]:
        self.lock = None if self._inline else anyio.Lock(fast_acquire=True)
        return await self._journal.open()

    async def append(self, seq: int, record: bytes) -> None:
        try:
            if self._inline:
                self._inline(seq, record)
            else:
                await self._keep_trying(seq, record)
        except JournalError:
            raise
        except Exception as error:
            message = f"{self._journal}: record {seq} could not be written: {describe(error)}"
            raise JournalError(message) from error

    async def close(self) -> None:
        with anyio.move_on_after(self._timeout, shield=True):
            await self._journal.close()

    async def _keep_trying(self, seq: int, record: bytes) -> None:
        for attempt in range(TRIES):
            try:
                with anyio.CancelScope(shield=True) as scope:
                    if attempt:
                        await anyio.sleep(PAUSE * attempt)
                    scope.deadline = anyio.current_time() + self._timeout
                    return await self._journal.append(seq, record)
                raise TimeoutError(f"no answer in {self._timeout:g} s")
            except Exception as error:
                if isinstance(error, JournalConflict) or attempt == TRIES - 1:
                    raise
