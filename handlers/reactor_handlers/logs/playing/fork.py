"""`fork`: a live session that starts from any step of a recorded one."""

import contextlib
import os
import uuid
from collections.abc import AsyncIterator, Iterable
from typing import Any, TypeVar

import msgspec

from reactor import Agent, FileJournal, Journal, MemoryJournal, Session
from reactor_handlers.logs.formats import parts_of
from reactor_handlers.logs.options import Options
from reactor_handlers.logs.readers.journal import Lines
from reactor_handlers.logs.replaying import TRANSCRIPTS, Log, replay, scanning
from reactor_handlers.logs.report import LogError, Report, SessionReport

OutputT = TypeVar("OutputT")


@contextlib.asynccontextmanager
async def fork(
    agent: Agent[OutputT],
    log: str | os.PathLike[str] | MemoryJournal,
    *,
    until: int | None = None,
    session: str | None = None,
    journal: str | os.PathLike[str] | Journal | None = None,
    id: str | None = None,
    **options: Any,
) -> AsyncIterator[Session[OutputT]]:
    """Open a live session, with the real model and tools, from a step of a log. The log is left alone.

    From a journal it goes on as after a crash at that record, so a turn that was running continues. From a
    transcript it waits for a message. Either way a call that was open gets an `unknown` result.

    Args:
        agent: The agent to go on with.
        log: A journal or a transcript.
        until: The `number` of the last step to keep. By default, all are kept.
        session: Which session, if the log has several.
        journal: Where the new session journals. It must be empty.
        id: The new session's id. By default a random one.
        options: The other arguments of `agent.session`.
    """
    recorded = recorded_session(log, session, until)
    journal, id = journal or MemoryJournal(), id or uuid.uuid4().hex
    if recorded.format == "journal":
        header, *records = _lines_of(log, recorded.id, 1 + len(recorded.steps))
        fields = msgspec.json.decode(header, type=dict[str, msgspec.Raw])
        await write_journal(journal, [msgspec.json.encode({**fields, "session": id}), *records])
    else:
        await write_journal(journal, [])
        options["history"] = [*recorded.messages, *recorded.early_results]
    async with agent.session(journal=journal, id=id, **options) as live:
        yield live


def has_conversation(session: SessionReport) -> bool:
    return session.format in TRANSCRIPTS or (session.format == "journal" and session.machine is Agent.machine)


def recorded_session(
    log: Log | SessionReport, session: str | None, until: int | None = None
) -> SessionReport:
    """The one session that is meant, with its steps, if it can be run again."""
    found = (
        log
        if isinstance(log, SessionReport)
        else replay(log, session=session, until=until, steps=True).only()
    )
    if not has_conversation(found):
        raise LogError(f"{found.file}: only a transcript or an agent's journal holds a conversation")
    if found.events and not found.steps:
        raise LogError("this session has no steps; read it with replay(..., steps=True)")
    if found.format == "journal" and not found.valid:
        raise LogError(f"{found.file}, {found.problems[0].where}: {found.problems[0].message}")
    return found


async def write_journal(target: str | os.PathLike[str] | Journal, records: Iterable[bytes]) -> None:
    journal = FileJournal(target) if isinstance(target, str | os.PathLike) else target
    existing = await journal.open()
    try:
        if existing:
            raise LogError(f"{journal}: this journal is not empty; name a new one")
        for seq, record in enumerate(records):
            await journal.append(seq, record)
    finally:
        await journal.close()


def _lines_of(log: Log, session: str, count: int) -> list[bytes]:
    with scanning(log, Report()) as scanner:
        for part in parts_of(scanner, Options(format="journal")):
            lines = Lines(part)
            while lines.header:
                is_wanted, records = lines.header.value["session"] == session, list(lines)
                if is_wanted:
                    return [record.rstrip() for record in records[:count]]
    raise LogError(f"{scanner.name}: the file changed while it was read")
