"""Puts a step in the journal, before any of its effects start."""

import math
from typing import Any

import anyio
from msgspec import Raw

from reactor.core import PlannedMachine, Step
from reactor.errors import JournalConflict, JournalError, describe
from reactor.journal.codec import encode
from reactor.journal.protocol import Journal
from reactor.journal.records import VERSION, Header, Record
from reactor.machine.table import Machine

TRIES, PAUSE = 3, 0.1


def header_of(machine: Machine[Any], session: str, context: bytes, first: Step[Any]) -> bytes:
    rows = () if isinstance(machine, PlannedMachine) else machine.rows
    header = Header(
        VERSION, session, machine.name, machine.fingerprint, first.snapshot.time, first.snapshot.state,
        Raw(context), first.start, tuple((row.source, row.event, row.target) for row in rows),
    )  # fmt: skip
    return encode(header)


def record_of(taken: Step[Any], data: Raw, replaced: bool) -> bytes:
    after, event = taken.snapshot, taken.event
    return encode(
        Record(after.seq, after.time, event.name, after.state, data, event.token, taken.start, taken.kind,
               replaced)
    )  # fmt: skip


async def append(journal: Journal, seq: int, record: bytes, timeout: float | None) -> None:
    """Shielded, time-limited and tried again, since repeating an identical append is safe."""
    for attempt in range(TRIES):
        try:
            with anyio.CancelScope(shield=True) as scope:
                if attempt:
                    await anyio.sleep(PAUSE * attempt)
                scope.deadline = anyio.current_time() + (timeout or math.inf)
                return await journal.append(seq, record)
            raise TimeoutError(f"no answer in {timeout:g} s")
        except JournalConflict:
            raise
        except Exception as error:
            if attempt == TRIES - 1:
                raise write_error(journal, seq, error) from error


def write_error(journal: Journal, seq: int, error: Exception) -> JournalError:
    if isinstance(error, JournalError):
        return error
    return JournalError(f"{journal}: record {seq} could not be written: {describe(error)}")
