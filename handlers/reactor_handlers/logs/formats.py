"""Tells a file's format from its content, and finds the records inside whatever wraps them."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from reactor_handlers.logs.options import Format, Options, Part
from reactor_handlers.logs.readers import (
    anthropic,
    claude_code,
    codex,
    journal,
    openai_chat,
    openai_responses,
    structlog_lines,
)
from reactor_handlers.logs.readers.names import Names, field_of
from reactor_handlers.logs.readers.values import as_object, objects_in, word
from reactor_handlers.logs.scanner import Record, Scanner

Recognises = Callable[[dict[str, Any]], bool]

# One record is enough to tell these.
_LOGS: dict[Format, Recognises] = {
    "journal": journal.recognises,
    "structlog": structlog_lines.recognises,
    "codex": codex.recognises,
    "claude-code": claude_code.recognises,
}
# These look alike until a message has more than text.
_APIS: dict[Format, Recognises] = {
    "openai-chat": openai_chat.recognises,
    "anthropic": anthropic.recognises,
    "openai-responses": openai_responses.is_item,
}
_HINTS: dict[Format, tuple[str, ...]] = {
    "openai-responses": ("input_text", "output_text", "input_image"),
    "anthropic": ("image", "document", "thinking", "redacted_thinking"),
}
_LIKELY_KEYS = ("messages", "history", "traj", "input", "items", "events", "output")
_SECOND_THOUGHTS, _PLAIN_MESSAGES, _WRAPPERS = 20, 5000, 6


def parts_of(scanner: Scanner, options: Options) -> Iterator[Part]:
    """The parts of a file. Each one's records must be read before the next part is asked for."""
    return _Finder(scanner, options).parts()


def parts_in(value: Any, scanner: Scanner, options: Options) -> Iterator[Part]:
    """The parts of one JSON value."""
    return _Finder(scanner, options).nested([Record(value, 1)])


class _Finder:
    def __init__(self, scanner: Scanner, options: Options) -> None:
        self._scanner, self._options = scanner, options
        self._names = Names(options.table_for_names)
        # Any text may hold an array of words. Only in a list of names is it one whatever the words.
        self._any_names = False

    def parts(self) -> Iterator[Part]:
        scanner, records = self._scanner, iter(self._scanner)
        if self._options.fields:
            yield self._part("fields", _flattened(records, self._options.fields.event))
            return
        held: list[Record] = []
        words: list[Record] = []
        count = 0
        for count, record in enumerate(records, 1):
            if log := self._log_format(record.value):
                self._skip([*words, *held])
                yield self._part(log, itertools.chain([record], records))
                return
            if held or self._could_start(record.value):
                # A host's log may show a request or a name before the first line of Reactor's.
                held.append(record)
                if len(held) > _SECOND_THOUGHTS:
                    break
            elif len(words) < 1000 and self._could_be_names(record.value, count):
                words.append(record)
            else:
                scanner.skip(record.value)
                if not scanner.first_damage and journal.is_record(as_object(record.value)):
                    scanner.first_damage = scanner.error(
                        record.number, "a journal's record, with no header before it"
                    )
        if len(words) == count and self._allows("events"):
            held, words, self._any_names = words, [], True
        own: list[Record] = []
        yield from self._looser_parts(words, held, self._before_own_log(records, own))
        if own and (log := self._log_format(own[0].value)):
            yield self._part(log, itertools.chain(own, records))

    def _before_own_log(self, records: Iterator[Record], own: list[Record]) -> Iterator[Record]:
        """The records up to the first of Reactor's own, which is put in `own`."""
        for record in records:
            if self._log_format(record.value) in ("journal", "structlog"):
                own.append(record)
                return
            yield record

    def _skip(self, records: Iterable[Record]) -> None:
        for record in records:
            self._scanner.skip(record.value)

    def _could_be_names(self, value: Any, count: int) -> bool:
        """Whether these would be names, though none of the table's, in a file with nothing else."""
        if isinstance(value, str):
            return bool(self._names.in_line(value))
        return count == 1 and _is_words(value.get("events") if isinstance(value, dict) else value)

    def _looser_parts(
        self, words: list[Record], held: list[Record], rest: Iterator[Record]
    ) -> Iterator[Part]:
        if held and isinstance(held[0].value, str):
            yield self._part("events", itertools.chain(words, held, rest))
            return
        self._skip(words)
        records = itertools.chain(held, rest)
        if not (held and _is_message(held[0].value)):
            yield from self.nested(records)
            return
        opening = []
        for record in itertools.islice(records, _PLAIN_MESSAGES):
            opening.append(record)
            if any(recognises(as_object(record.value)) for recognises in _APIS.values()):
                break
        api = self._options.format or _api_of([each.value for each in opening]) or "openai-chat"
        yield self._part(api, itertools.chain(opening, records))

    def nested(self, records: Iterable[Record]) -> Iterator[Part]:
        ids = map(str, itertools.count())
        for record in records:
            found = False
            for format, array, holder in self._arrays(record.value, {}, "", 0):
                unit = "message" if format in _APIS else "event" if format == "events" else "record"
                inner = [Record(value, index, unit) for index, value in enumerate(array)]
                yield Part(format, inner, self._scanner, self._options, next(ids), array, holder)
                found, self._any_names = True, format == "events"
            if not found:
                self._scanner.skip(record.value)

    def _part(self, format: Format, records: Iterable[Record]) -> Part:
        return Part(format, records, self._scanner, self._options)

    def _allows(self, format: Format) -> bool:
        return self._options.format in (None, format)

    def _log_format(self, value: Any) -> Format | None:
        if isinstance(value, dict):
            for format, recognises in _LOGS.items():
                if self._allows(format) and recognises(value):
                    return format
        return None

    def _could_start(self, value: Any) -> bool:
        if isinstance(value, str):
            return self._allows("events") and any(map(self._names.find, self._names.in_line(value)))
        if _is_message(value):
            return self._options.format in (None, *_APIS)
        return any(self._arrays(value, {}, "", 0))

    def _arrays(
        self, value: Any, holder: dict[str, Any], key: str, depth: int
    ) -> Iterator[tuple[Format, list[Any], dict[str, Any]]]:
        """Each array of records in a value, with its format, and the object that holds it."""
        if depth > _WRAPPERS:
            return
        if isinstance(value, list):
            if format := self._array_format(value, holder, key, depth):
                yield format, value, holder
                return
            for each in value:
                yield from self._arrays(each, {}, "", depth + 1)
        elif isinstance(value, dict):
            # A wrapper may hold other views of the same conversation, so only the first is read.
            for name in (name for name in _LIKELY_KEYS if name in value):
                if found := list(self._arrays(value[name], value, name, depth + 1)):
                    yield from found
                    return
            for name, each in value.items():
                if isinstance(each, list | dict) and name not in _LIKELY_KEYS:
                    yield from self._arrays(each, value, name, depth + 1)

    def _array_format(self, array: list[Any], holder: dict[str, Any], key: str, depth: int) -> Format | None:
        if log := next(filter(None, map(self._log_format, array)), None):
            return log
        if any(map(_is_message, array)):
            if self._options.format:
                return self._options.format if self._options.format in _APIS else None
            return _api_of(array) or _api_of_request(holder, key)
        is_meant = self._any_names and (depth == 0 or key == "events") and _is_words(array)
        return (
            "events" if self._allows("events") and (is_meant or any(map(self._names.find, array))) else None
        )


def _is_words(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(each, str) for each in value)


def _is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    has_content = "content" in value or openai_chat.recognises(value)
    return (word(value, "role") in openai_chat.ROLES and has_content) or openai_responses.is_item(value)


def _api_of(messages: list[Any]) -> Format | None:
    """The API with the most calls and results, or else one whose other content is there."""
    found = objects_in(messages)
    votes = Counter(api for each in found for api, recognises in _APIS.items() if recognises(each))
    kinds = {word(part, "type") for each in found for part in objects_in(each.get("content"))}
    hinted = (api for api, hints in _HINTS.items() if not kinds.isdisjoint(hints))
    return votes.most_common(1)[0][0] if votes else next(hinted, None)


def _api_of_request(request: dict[str, Any], key: str) -> Format:
    if key in ("input", "output"):
        return "openai-responses"
    is_anthropic = (
        "system" in request
        or word(request, "model").startswith("claude")
        or any("input_schema" in tool for tool in objects_in(request.get("tools")))
    )
    return "anthropic" if is_anthropic else "openai-chat"


def _flattened(records: Iterable[Record], event_field: str) -> Iterator[Record]:
    """The records of a JSON log, which may be in an array, or in an object around one."""
    for record in records:
        if (array := _array_with(event_field, record.value, 0)) is None:
            yield record
        else:
            yield from (Record(each, index, "record") for index, each in enumerate(array))


def _array_with(field: str, value: Any, depth: int) -> list[Any] | None:
    if isinstance(value, list):
        return value if any(field_of(each, field) for each in value) else None
    if not isinstance(value, dict) or depth > _WRAPPERS or field_of(value, field) is not None:
        return None
    return next(filter(None, (_array_with(field, each, depth + 1) for each in value.values())), None)
