"""`replay`: from files, folders and streams to a report."""

import contextlib
import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any, get_args

from reactor import Machine, MemoryJournal, did_you_mean
from reactor_handlers.logs.entries import Entry
from reactor_handlers.logs.formats import parts_of
from reactor_handlers.logs.lines import Progress, read_lines
from reactor_handlers.logs.options import Fields, Format, Options, Part
from reactor_handlers.logs.readers import (
    anthropic,
    claude_code,
    codex,
    journal,
    names,
    openai_chat,
    openai_responses,
    structlog_lines,
)
from reactor_handlers.logs.readers.values import text_in
from reactor_handlers.logs.report import LogError, NothingToReplay, Report, SessionReport, no_such_session
from reactor_handlers.logs.scanner import Scanner
from reactor_handlers.logs.transcript import TABLE, Follower

Log = str | os.PathLike[str] | IO[bytes] | MemoryJournal

TRANSCRIPTS: dict[str, Callable[[Part], Iterator[Entry]]] = {
    "openai-chat": openai_chat.entries,
    "openai-responses": openai_responses.entries,
    "anthropic": anthropic.entries,
    "claude-code": claude_code.entries,
    "codex": codex.entries,
}
_OTHERS: dict[str, Callable[[Part], Iterator[SessionReport]]] = {
    "events": names.read_list,
    "fields": names.read_fields,
    "journal": journal.read,
    "structlog": structlog_lines.read,
}
UNIQUE_IDS = ("anthropic", "openai-responses")


def replay(
    *logs: Log,
    session: str | None = None,
    machine: Machine[Any] | None = None,
    format: Format | None = None,
    fields: Fields | None = None,
    until: int | None = None,
    steps: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Check logs against the table, and say what happened in them. Nothing in them is run.

    Args:
        logs: Files, folders to search, open binary files, or a `MemoryJournal`. Files may be gzipped.
        session: Read only the session with this id.
        machine: The table for lists of names and plain machines' logs.
        format: The format, if the content would tell another.
        fields: Read any JSON log, by these fields.
        until: Stop each session after the step with this `number`.
        steps: Keep every step and message. Without them, a log is read in little memory.
        progress: Called with the number of further bytes read.

    Raises:
        LogError: Nothing could be replayed. If anything could, the other files' errors are in the report.
    """
    if format is not None and (format not in get_args(Format) or (format == "fields" and not fields)):
        known = [name for name in get_args(Format) if name != "fields"]
        raise LogError(f"no format is named {format!r}{did_you_mean(format, known)}")
    wanted = None if session is None else str(session)
    options = Options(wanted, machine, format, fields, math.inf if until is None else until, steps)
    report = Report()
    for log, is_named in files_in(logs):
        known_warnings, skipped = len(report.warnings), report.skipped.copy()
        try:
            with scanning(log, report, progress) as scanner:
                report.sessions += _sessions(scanner, options)
        except LogError as error:
            del report.warnings[known_warnings:]
            report.skipped = skipped
            if is_named or not isinstance(error, NothingToReplay):
                report.errors.append(str(error))
            else:
                report.skipped["files with nothing to replay"] += 1
    if report.sessions:
        return report
    if wanted is not None and options.passed_over:
        raise no_such_session(wanted, list(options.passed_over))
    raise LogError(
        report.errors[0] if report.errors else f"{', '.join(map(name_of, logs))}: nothing to replay"
    )


def files_in(logs: Iterable[Log]) -> Iterator[tuple[Log, bool]]:
    """Each file, and whether it was named rather than found in a folder."""
    for log in logs:
        if not (isinstance(log, str | os.PathLike) and os.path.isdir(log)):
            yield log, True
            continue
        for folder, folders, files in os.walk(log):
            folders[:] = sorted(name for name in folders if not name.startswith("."))
            paths = (Path(folder, name) for name in sorted(files) if not name.startswith("."))
            yield from ((path, False) for path in paths if path.is_file())


def name_of(log: Log) -> str:
    if isinstance(log, str | os.PathLike):
        return os.fspath(log)
    name = getattr(log, "name", None)
    return name if isinstance(name, str) else "<memory>"


@contextlib.contextmanager
def opened(log: Log, progress: Progress | None = None) -> Iterator[Iterable[bytes]]:
    """A log's lines."""
    name = name_of(log)
    try:
        if isinstance(log, MemoryJournal):
            yield (record + b"\n" for record in log.records)
        elif isinstance(log, str | os.PathLike):
            with open(log, "rb") as file:
                yield read_lines(file, name, progress)
        elif hasattr(log, "read"):
            yield read_lines(getattr(log, "buffer", log), name, progress)
        else:
            raise LogError(
                f"a log is a path, an open binary file or a MemoryJournal, not {type(log).__name__}"
            )
    except OSError as error:
        raise LogError(f"{name}: {error.strerror or error}") from None


@contextlib.contextmanager
def scanning(log: Log, report: Report, progress: Progress | None = None) -> Iterator[Scanner]:
    with opened(log, progress) as lines:
        yield Scanner(lines, name_of(log), report)


def _sessions(scanner: Scanner, options: Options) -> list[SessionReport]:
    sessions: list[SessionReport] = []
    for part in parts_of(scanner, options):
        if part.format in TRANSCRIPTS:
            sessions += (follower.close() for follower in follow(part))
        else:
            sessions += _OTHERS[part.format](part)
    if not sessions and not options.passed_over:
        raise nothing_in(scanner, options)
    return sessions


def nothing_in(scanner: Scanner, options: Options) -> LogError:
    if scanner.first_damage:
        return scanner.first_damage
    why = "it has no event names, journal, Reactor log lines or transcript"
    if not scanner.line:
        why = "the file is empty"
    elif options.until != math.inf:
        why = f"it has no event up to {options.until}"
    elif options.fields:
        why = f"no record's {options.fields.event!r} is an event of {options.table_for_names.name!r}"
    elif options.format:
        why = f"it is not in the format {options.format}"
    elif set(scanner.report.skipped) - {"text"}:
        why += "; to read another JSON log, name its field with --event-field"
    return NothingToReplay(f"{scanner.name}: nothing to replay: {why}")


def follow(part: Part) -> list[Follower]:
    """Take each session of a transcript through the table."""
    options = part.options
    if options.until != math.inf:
        part.records = itertools.takewhile(lambda record: record.number <= options.until, part.records)
    followers: dict[str, Follower] = {}
    for entry in TRANSCRIPTS[part.format](part):
        session = entry.session or part.id
        if (follower := followers.get(session)) is None:
            if not options.wants(session):
                continue
            tally = part.tally(session, entry.record.unit, TABLE)
            if options.steps:
                tally.session.instructions = text_in(
                    part.holder.get("system") or part.holder.get("instructions")
                )
            follower = followers[session] = Follower(tally, unique_ids=part.format in UNIQUE_IDS)
        follower.take(entry)
    return list(followers.values())
