"""Writes a repaired file. Lines that need no change are copied byte for byte."""

import json
import re
from typing import Any

from reactor_handlers.logs.formats import parts_of
from reactor_handlers.logs.options import Format, Options
from reactor_handlers.logs.repairing.editors import EDITORS
from reactor_handlers.logs.repairing.mending import Change, mend
from reactor_handlers.logs.replaying import Log, name_of, nothing_in, opened
from reactor_handlers.logs.report import LogError, Report
from reactor_handlers.logs.scanner import Scanner, Span, unprefixed

_PASSES = 10


def repair_file(log: Log, format: Format | None = None) -> tuple[bytes, list[Change], list[str]]:
    """The repaired file as UTF-8, the changes, and any warnings."""
    with opened(log) as source:
        content = b"".join(source)
    report = Report()
    content, changes = _repair_once(content, name_of(log), format, report)
    # Joining the broken links of a tree can bring lines together that show a further problem.
    further = changes
    for _ in range(_PASSES):
        if not further:
            return content, changes, report.warnings
        content, further = _repair_once(content, name_of(log), format, Report())
        changes = [*changes, *further]
    raise LogError(f"{name_of(log)}, {changes[-1].where}: the links between lines are too damaged to repair")


def _repair_once(
    content: bytes, name: str, format: Format | None, report: Report
) -> tuple[bytes, list[Change]]:
    lines, options = content.splitlines(keepends=True), Options(format=format, steps=True)
    scanner = Scanner(lines, name, report, exact=True)
    changes: list[Change] = []
    added: dict[int, list[Any]] = {}
    gone: set[int] = set()
    formats = set()
    for part in parts_of(scanner, options):
        formats.add(part.format)
        if part.format not in EDITORS:
            continue
        records, made = mend(part)
        changes += made
        if part.array is None:
            before = {id(record.value) for record in part.records}
            gone |= before - set(map(id, records))
            for record in records:
                if id(record) in before:
                    added[id(record)] = following = []
                else:
                    following.append(record)
    if not formats:
        raise nothing_in(scanner, options)
    if formats.isdisjoint(EDITORS):
        raise LogError(
            f"{scanner.name}: only a transcript can be repaired, and its format is {formats.pop()}"
        )
    for span in reversed(scanner.spans if changes else []):
        old = lines[span.first - 1 : span.last]
        values = [] if id(span.value) in gone else [span.value]
        lines[span.first - 1 : span.last] = [_written(values, added.get(id(span.value), []), old, span)]
    return b"".join(lines), changes


def _written(kept: list[Any], added: list[Any], old: list[bytes], span: Span) -> bytes:
    """Values in the place of some lines, laid out as those were."""
    text = unprefixed(old, span.prefix, span.margin).rstrip().removesuffix(span.suffix)
    newline = b"\r\n" if old[0].endswith(b"\r\n") else b"\n"
    indent = re.match(rb"[ \t]*", old[1][span.margin :]) if len(old) > 1 else None
    colon = ": " if re.match(rb'[^"]*"[^"]*": ', text) else ":"
    comma = ", " if colon == ": " and not indent else ","
    pieces = []
    for value in (*kept, *added):
        if value is span.value and json.dumps(json.loads(text)) == json.dumps(value):
            pieces.append(b"".join(old).rstrip(b"\r\n"))
            continue
        escapes = text.isascii() and b"\\u" in text
        dumped = json.dumps(
            value,
            ensure_ascii=escapes,
            indent=indent[0].decode() if indent else None,
            separators=(comma, colon),
        )
        rows = dumped.encode("utf-8", "backslashreplace").replace(b"\n", newline + old[0][: span.margin])
        pieces.append(old[0][: span.prefix] + rows + span.suffix)
    ending = old[-1][len(old[-1].rstrip(b"\r\n")) :]
    return newline.join(pieces) + ending if pieces else b""
