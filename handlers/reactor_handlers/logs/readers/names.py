"""Event names: a JSON array of them, lines of them, or a field of each record in any JSON log."""

import re
from collections.abc import Iterator
from typing import Any

from reactor import Machine
from reactor_handlers.logs.options import Part
from reactor_handlers.logs.readers.values import as_object, as_text, as_time
from reactor_handlers.logs.report import SessionReport
from reactor_handlers.logs.rows import RowChecker
from reactor_handlers.logs.scanner import Record, Scanner

_LEVEL = "(?:DEBUG|INFO|WARN|WARNING|ERROR)"
# What containers and loggers put before a line.
_PREFIXES = (
    r"\S+\s+\|\s*",  # web-1  |
    r"\d{4}-\d\d-\d\d[T ]\S+\s+(?:std(?:out|err) [FP] )?",  # 2026-01-01T00:00:00Z stdout F
    r"\[[^\]\"',]*(?:,\d+)?\]\s+",  # [pod/web]
    r"\w{3} +\d+ [\d:]{8} \S+ ",  # Jan  5 10:00:00 host
    r"[\w.-]+\[[\w.]+\]: ",  # app[123]:
    rf"{_LEVEL}(?::[\w.]+:|:?\s+)",  # INFO:app:
    r"-\s+",
)
_INVISIBLE = re.compile(r"\x1b\[[0-9;]*m|\ufeff")  # Colour codes and BOMs.
_PREFIX = re.compile(f"(?:{'|'.join(_PREFIXES)})*")
_NAME = re.compile(r"[^\W\d][\w-]*")
_COLUMN_HEADINGS = ("event", "events", "name")


class EventNames:
    """A table's events, found in any letter case."""

    def __init__(self, machine: Machine[Any]) -> None:
        names = [str(event) for event in machine.events]
        self._known = {name.casefold(): name for name in names} | {name: name for name in names}

    def find(self, name: Any) -> str | None:
        """The table's spelling of a name, or None if it has no such event."""
        if not isinstance(name, str):
            return None
        return self._known.get(name) or self._known.get(name.strip().casefold())

    def is_torn(self, word: str) -> bool:
        """Whether a word is only the start of a name."""
        return not self.find(word) and any(name.startswith(word.casefold()) for name in self._known)

    def in_line(self, line: str) -> list[str]:
        """The names on a line of text. One word alone counts as a name even if the table lacks it."""
        line = _INVISIBLE.sub("", line)
        match = _PREFIX.match(line)
        prefix = match[0] if match else ""
        bare = line.removeprefix(prefix)
        pieces = (piece.strip(" \"'[]") for piece in re.split(r"[,;\t]", bare))
        words = [piece for piece in pieces if piece]
        # Spaces separate names only if every one is known. Otherwise the line is a sentence.
        if len(words) == 1 and " " in words[0] and all(map(self.find, words[0].split())):
            words = words[0].split()
        if any(map(self.find, words)):
            is_prose = any(" " in word and not self.find(word) for word in words)
            if is_prose or line.startswith("#"):
                return []
            return words
        if re.search(_LEVEL, prefix) and "_" not in bare:  # A host's own line, such as "INFO ready".
            return []
        if len(words) == 1 and _NAME.fullmatch(words[0]) and words[0].casefold() not in _COLUMN_HEADINGS:
            return words
        return []


def read_list(part: Part) -> Iterator[SessionReport]:
    """Check a list of names, which is one session."""
    if not part.options.wants(part.id):
        return
    machine = part.options.table_for_names
    names = EventNames(machine)
    tally = part.new_tally(part.id, "event", machine)
    checker = RowChecker(tally, machine, machine.initial)
    # A place is a line number for as long as that tells names apart, and after that the name's index.
    counts_lines = part.array is None
    for record in part.records:
        if part.array is None:
            found = _names_on_line(record, names, part.scanner)
        else:
            found = [as_text(record.value)]
        if len(found) > 1:
            counts_lines = False
        for name in found:
            if counts_lines:
                tally.unit = "line"
                tally.number = record.number
            else:
                tally.unit = "event"
                tally.number = tally.session.events
            if tally.number <= part.options.until:
                checker.check_name(names.find(name) or name, None)
    yield checker.close()


def _names_on_line(record: Record, names: EventNames, scanner: Scanner) -> list[str]:
    found = names.in_line(record.value) if isinstance(record.value, str) else []
    if not found:
        scanner.skip(record.value)
        return []
    lacks_line_ending = scanner.is_cut and record.number == scanner.line
    if lacks_line_ending and record.number > 1 and names.is_torn(found[-1]):
        torn = found.pop()
        scanner.warn(record.number, f"skipped {torn!r}, which looks like a torn last line")
    return found


def read_fields(part: Part) -> Iterator[SessionReport]:
    """Check any JSON log, by the fields that the user has named."""
    fields = part.options.fields
    assert fields
    machine = part.options.table_for_names
    names = EventNames(machine)
    checkers: dict[str, RowChecker] = {}
    for record in part.records:
        if record.number > part.options.until:
            break
        given = field_of(record.value, fields.event)
        event = names.find(given)
        if event is None:
            if isinstance(given, str):
                part.scanner.skip_kind(given)
            else:
                part.scanner.skip(record.value)
            continue
        session = as_text(field_of(record.value, fields.session)) or part.id
        if not part.options.wants(session):
            continue
        if session not in checkers:
            tally = part.new_tally(session, record.unit, machine)
            checkers[session] = RowChecker(tally, machine, machine.initial)
        checker = checkers[session]
        checker.tally.number = record.number
        checker.check_name(event, as_time(field_of(record.value, fields.time)))
    yield from (checker.close() for checker in checkers.values())


def field_of(value: Any, path: str | None) -> Any:
    """The value at a dotted path, or None. A key that itself has dots in it is tried first."""
    if path is None or path in as_object(value):
        return as_object(value).get(path or "")
    for key in path.split("."):
        value = as_object(value).get(key)
    return value
