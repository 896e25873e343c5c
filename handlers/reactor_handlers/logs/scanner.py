"""Finds the JSON values in a log's lines: one to a line, after a prefix, or spread over many."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
from msgspec import Struct

from reactor_handlers.logs.lines import MAX_LINE
from reactor_handlers.logs.report import LogError, NothingToReplay, Report

MAX_DEPTH = 200
MAX_VALUE = 512 * 2**20
DAMAGED = object()
"""The value of a line that is JSON gone wrong."""
_MAX_WARNINGS = 5
_DOCKER_PIECE = 16_000

_decode = msgspec.json.Decoder().decode
_OPENING = re.compile(rb'\{\s*+(?:"|\}?\s*+$)|\[\s*+(?:["{\[]|\]?\s*+$)')
_GOES_ON = re.compile(rb'\s*+(?:["{}\]]|\[\s*+(?:["{\[\]]|$))')
_SUFFIX = re.compile(rb"(?:,|\x1b\[[0-9;]*m){1,4}$")
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"')
_OUTSIDE_STRINGS = re.compile(rb"(?:[\s\[\]{},:0-9.eE+-]++|true|false|null|NaN|Infinity)*+")


class Record(Struct, gc=False):
    """A JSON value, or a line of plain text, and its place."""

    value: Any
    number: int
    unit: str = "line"


class Span(Struct, frozen=True):
    """A value, its lines, and how many bytes come before it: on the first line, and on each other."""

    value: Any
    first: int
    last: int
    prefix: int
    margin: int
    suffix: bytes


class Scanner:
    """Iterating gives each JSON object or array, and each other line that is not blank as a `str`.

    With `exact`, for rewriting the file, nothing is mended, and `spans` has each value's lines.
    `is_cut` is true at a line of text that has no line ending.
    """

    def __init__(self, lines: Iterable[bytes], name: str, report: Report, *, exact: bool = False) -> None:
        self.name, self.report = name, report
        self.line = 0
        self.is_cut = False
        self.spans: list[Span] = []
        self.first_damage: LogError | None = None
        self.damage: LogError | None = None
        self._lines, self._exact = iter(lines), exact
        self._unread: list[bytes] = []
        self._pieces = bytearray()
        self._found = self._texts = self._warnings = 0

    def __iter__(self) -> Iterator[Record]:
        for line in self.lines():
            if record := self.read(line):
                yield record

    def lines(self) -> Iterator[bytes]:
        """The lines not yet read, for a reader that can take most of them as they are."""
        while line := self._unread.pop() if self._unread else next(self._lines, b""):
            self.line += 1
            yield line

    def read(self, line: bytes) -> Record | None:
        """What begins on the line just taken."""
        number = self.line
        opening = _OPENING.search(line)
        if opening is None:
            text = line.decode("utf-8", "replace").strip()
            self.is_cut = not line.endswith((b"\n", b"\r"))
            self._texts += bool(text)
            return Record(text, number) if text else None
        start, margin = opening.start(), 0
        try:
            value, suffix = self._parse_line(line[start:], number)
        except ValueError as error:
            margin, suffix = self._margin(start), b""
            value = self._read_on(line, start, margin, error)
            if not isinstance(value, dict | list):
                return Record(value, number)
        self._found += 1
        if self._exact:
            self.spans.append(Span(value, number, self.line, start, margin, suffix))
        elif "stream" in value and isinstance(value, dict) and isinstance(value.get("log"), str):
            return self._read_docker(value["log"].encode(), number)
        return Record(value, number)

    def skip(self, value: Any) -> None:
        """Count something that is no part of any session."""
        kind = value.get("type", value.get("role")) if isinstance(value, dict) else None
        kind = "damaged JSON" if value is DAMAGED else kind
        self.skip_kind(kind if isinstance(kind, str) else "text" if isinstance(value, str) else "other JSON")

    def skip_kind(self, kind: str) -> None:
        skipped = self.report.skipped
        skipped[kind[:60] if len(skipped) < 100 or kind in skipped else "other JSON"] += 1

    def warn(self, number: int, message: str) -> None:
        self._warnings += 1
        if self._warnings <= _MAX_WARNINGS:
            more = "; any more are only counted" if self._warnings == _MAX_WARNINGS else ""
            self.report.warnings.append(f"{self.name}, line {number}: {message}{more}")

    def error(self, number: int, cause: str) -> LogError:
        return LogError(f"{self.name}, line {number}: {cause}")

    def _parse_line(self, raw: bytes, number: int) -> tuple[Any, bytes]:
        """A value, and the comma or the colour code that follows it."""
        try:
            return self._parse(raw, number), b""
        except ValueError:
            raw = raw.rstrip()
            if not (suffix := _SUFFIX.search(raw[-40:])):
                raise
        return self._parse(raw.removesuffix(suffix[0]), number), suffix[0]

    def _parse(self, raw: bytes, number: int) -> Any:
        try:
            value = json.loads(raw) if self._exact else _loads(raw)
            if (
                len(raw) < 2 * MAX_DEPTH
                or raw.count(b"[") + raw.count(b"{") <= MAX_DEPTH
                or _is_shallow(value)
            ):
                return value
        except RecursionError:
            pass
        except UnicodeDecodeError:
            raise self.error(number, "this is not UTF-8") from None
        raise self.error(number, f"nested deeper than the limit of {MAX_DEPTH} levels")

    def _read_docker(self, line: bytes, number: int) -> Record | None:
        """Docker's own log files hold each line of output as a string, and a long one in pieces."""
        if len(line) >= _DOCKER_PIECE and not line.endswith(b"\n") and len(self._pieces) < MAX_LINE:
            self._pieces += line
            return None
        line, self._pieces = bytes(self._pieces + line), bytearray()
        opening = _OPENING.search(line)
        try:
            if opening:
                return Record(self._parse_line(line[opening.start() :], number)[0], number)
        except ValueError:
            pass
        return Record(line.decode().strip(), number) if line.strip() else None

    def _margin(self, start: int) -> int:
        """A container puts its prefix before every line of a value, and a logger only before the first."""
        if not self._unread and (following := next(self._lines, b"")):
            self._unread.append(following)
        return 0 if self._unread and _GOES_ON.match(self._unread[-1]) else start

    def _read_on(self, line: bytes, start: int, margin: int, error: ValueError) -> Any:
        """The value that a line only opens, or else its text, or `DAMAGED`."""
        number, taken = self.line, [line]
        if _depth_change(line[start:]) and self._take_rest(taken, start, margin):
            try:
                return self._parse(unprefixed(taken, start, margin), number)
            except ValueError as later:
                error = later
        damage = _damage(error, number, start)
        if len(taken) > 1 and not (start or self._found):
            raise self.error(*damage)
        self._unread += reversed(taken[1:])
        self.line = number
        if start and not line.startswith(b'{"', start):
            return line.decode("utf-8", "replace").strip()
        self.damage = self.error(*damage)
        if not self.first_damage:
            # A page or a program may hold something like JSON, and is still no damaged log.
            is_prose = self._texts > self._found
            self.first_damage = NothingToReplay(str(self.damage)) if is_prose else self.damage
        is_last = not line.endswith((b"\n", b"\r"))
        self.warn(number, "skipped a torn last line" if is_last else f"skipped {damage[1]}")
        return DAMAGED

    def _take_rest(self, taken: list[bytes], start: int, margin: int) -> bool:
        """Add lines until the brackets close or JSON stops. False if the first was only a torn record."""
        first = taken[0][start:].strip()
        depth, size = _depth_change(first) or 0, len(first)
        for line in self.lines():
            rest = line[margin:]
            change = _depth_change(rest)
            if len(taken) == 1 and change == 0 and rest.startswith(b"{") and _is_torn_record(first):
                self._unread.append(line)
                return False
            taken.append(line)
            depth, size = depth + (change or 0), size + len(line)
            if change is None or not 0 < depth <= MAX_DEPTH:
                break
            if size > MAX_VALUE:
                raise self.error(self.line, f"one JSON value is over the limit of {MAX_VALUE >> 20} MB")
        if depth > MAX_DEPTH:
            raise self.error(self.line, f"nested deeper than the limit of {MAX_DEPTH} levels")
        return True


def unprefixed(lines: list[bytes], prefix: int, margin: int) -> bytes:
    return lines[0][prefix:] + b"".join(line[margin:] or b"\n" for line in lines[1:])


def _loads(raw: bytes) -> Any:
    try:
        return _decode(raw)
    except ValueError:
        # Real logs hold NaN, half of an emoji that was cut in two, and bytes of other encodings.
        value = json.loads(raw.decode("utf-8", "replace"))
        return json.loads(json.dumps(value, ensure_ascii=False).encode("utf-8", "replace"))


def _is_shallow(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        children = (each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [child for group in children for child in group if isinstance(child, (dict, list))]):
            return True
    return False


def _depth_change(line: bytes) -> int | None:
    """How many brackets a line leaves open, or None if it cannot be a line of JSON."""
    bare = _STRING.sub(b"", line) if _closes_its_strings(line) else b'"'
    if not _OUTSIDE_STRINGS.fullmatch(bare):
        return None
    return bare.count(b"{") + bare.count(b"[") - bare.count(b"}") - bare.count(b"]")


def _closes_its_strings(line: bytes) -> bool:
    # Searching a line that is torn inside a string would start again at each escaped quote.
    return line.replace(b"\\\\", b"").replace(b'\\"', b"").count(b'"') % 2 == 0


def _is_torn_record(first: bytes) -> bool:
    return first.startswith(b"{") and not first.endswith(b"[")


def _damage(error: ValueError, number: int, start: int) -> tuple[int, str]:
    if isinstance(error, json.JSONDecodeError):
        cause = f"damaged JSON at column {start + error.colno} ({error.msg.removesuffix(' at')})"
        return number + min(error.lineno - 1, error.doc.rstrip().count("\n")), cause
    return number, f"damaged JSON ({error})"
