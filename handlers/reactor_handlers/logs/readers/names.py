"""Event names: a JSON array of them, lines of them, or a field of each record in any JSON log."""

import re
from collections.abc import Iterator
from typing import Any

from reactor import Machine
from reactor_handlers.logs.options import Part
from reactor_handlers.logs.readers.values import as_object, as_text, as_time
from reactor_handlers.logs.report import SessionReport
from reactor_handlers.logs.rows import RowFollower

_LEVEL = "(?:DEBUG|INFO|WARN|WARNING|ERROR)"
_PREFIXES = (
    r"\S+\s+\|\s*",  # web-1  |
    r"\d{4}-\d\d-\d\d[T ]\S+\s+(?:std(?:out|err) [FP] )?",  # 2026-01-01T00:00:00Z stdout F
    r"\[[^\]\"',]*(?:,\d+)?\]\s+",  # [pod/web]
    r"\w{3} +\d+ [\d:]{8} \S+ ",  # Jan  5 10:00:00 host
    r"[\w.-]+\[[\w.]+\]: ",  # app[123]:
    rf"{_LEVEL}(?::[\w.]+:|:?\s+)",  # INFO:app:
    r"-\s+",
)
_UNSEEN = re.compile(r"\x1b\[[0-9;]*m|\ufeff")
_PREFIX = re.compile(f"(?:{'|'.join(_PREFIXES)})*")
_NAME = re.compile(r"[^\W\d][\w-]*")
_HEADINGS = ("event", "events", "name")


class Names:
    """A table's events, found in any letter case."""

    def __init__(self, machine: Machine[Any]) -> None:
        names = [str(event) for event in machine.events]
        self._known = {name.casefold(): name for name in names} | {name: name for name in names}

    def find(self, name: Any) -> str | None:
        if not isinstance(name, str):
            return None
        return self._known.get(name) or self._known.get(name.strip().casefold())

    def is_torn(self, word: str) -> bool:
        """Whether a word is only the start of a name."""
        return not self.find(word) and any(name.startswith(word.casefold()) for name in self._known)

    def in_line(self, line: str) -> list[str]:
        """The names on a line of text. One word alone counts as a name even if the table lacks it."""
        line = _UNSEEN.sub("", line)
        prefix = found[0] if (found := _PREFIX.match(line)) else ""
        bare = line.removeprefix(prefix)
        words = [word for piece in re.split(r"[,;\t]", bare) if (word := piece.strip(" \"'[]"))]
        if len(words) == 1 and " " in words[0] and all(map(self.find, words[0].split())):
            words = words[0].split()
        if any(map(self.find, words)):
            is_prose = any(" " in word and not self.find(word) for word in words)
            return [] if is_prose or line.startswith("#") else words
        if re.search(_LEVEL, prefix) and "_" not in bare:  # INFO ready
            return []
        is_name = len(words) == 1 and _NAME.fullmatch(words[0]) and words[0].casefold() not in _HEADINGS
        return words if is_name else []


def read_list(part: Part) -> Iterator[SessionReport]:
    machine = part.options.table_for_names
    if not part.options.wants(part.id):
        return
    names = Names(machine)
    follower = RowFollower(part.tally(part.id, "event", machine), machine, machine.initial)
    tally, by_line = follower.tally, part.array is None
    for record in part.records:
        if part.array is not None:
            found = [as_text(record.value)]
        elif not (found := names.in_line(record.value) if isinstance(record.value, str) else []):
            part.scanner.skip(record.value)
        elif part.scanner.is_cut and record.number == part.scanner.line > 1 and names.is_torn(found[-1]):
            part.scanner.warn(record.number, f"skipped {found.pop()!r}, which looks like a torn last line")
        by_line = by_line and len(found) < 2
        for name in found:
            tally.unit, tally.number = ("line", record.number) if by_line else ("event", tally.session.events)
            if tally.number <= part.options.until:
                follower.take_name(names.find(name) or name, None)
    yield follower.close()


def read_fields(part: Part) -> Iterator[SessionReport]:
    fields, machine = part.options.fields, part.options.table_for_names
    assert fields
    names = Names(machine)
    followers: dict[str, RowFollower] = {}
    for record in part.records:
        if record.number > part.options.until:
            break
        given = field_of(record.value, fields.event)
        if (event := names.find(given)) is None:
            part.scanner.skip({"type": given} if isinstance(given, str) else record.value)
            continue
        session = as_text(field_of(record.value, fields.session)) or part.id
        if not part.options.wants(session):
            continue
        if (follower := followers.get(session)) is None:
            follower = RowFollower(part.tally(session, record.unit, machine), machine, machine.initial)
            followers[session] = follower
        follower.tally.number = record.number
        follower.take_name(event, as_time(field_of(record.value, fields.time)))
    yield from (follower.close() for follower in followers.values())


def field_of(value: Any, path: str | None) -> Any:
    if path is None or path in as_object(value):
        return as_object(value).get(path or "")
    for key in path.split("."):
        value = as_object(value).get(key)
    return value
