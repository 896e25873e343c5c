"""Turns scenarios into plain data and YAML, and back, naming the place of every mistake."""

import dataclasses
import functools
import os
import types
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import FieldInfo

from reactor.core.codec import decode, encode
from reactor.core.limits import Limits
from reactor.errors import BuildError, DataError
from reactor.suggestions import did_you_mean
from reactor.testing.scenarios.moments import Point, read_duration, read_moment, write_duration
from reactor.testing.scenarios.scenario import (
    ON_WORK,
    Behaviour,
    Call,
    EventLine,
    Fault,
    ModelLine,
    Scenario,
    SlowHook,
    UserLine,
)

Place = tuple[str | int, ...]
_LINES = {"user": UserLine, "event": EventLine, "model": ModelLine, "calls": ModelLine}
_LIMITS = [each.name for each in dataclasses.fields(Limits)]
_TRAITS = ("timeout", "idempotent", "parallel")
_REASONS = ("fails", "denied", "aborted")
_FLAGS = {"yes": True, "on": True, "no": False, "off": False}
_CHILD_KEYS = ("script", "tools", "hooks", "limits", "responds")
_FAULT_KEYS = {
    "interrupt": ("text", "delivered"), "interrupt_turn": ("text", "delivered"),
    "message": ("text", "when_busy"), "news": ("text", "when_busy"), "event": ("text", "data"),
    "crash": ("takes",), "slow": ("takes",), "ignore_cancel": ("takes",), "fail": ("text",),
}  # fmt: skip
_WORDS = {str: "text", bool: "true or false", int: "a whole number, 0 or more"}


@functools.cache
def _fields(kind: type[Struct]) -> dict[str, FieldInfo]:
    return {each.encode_name: each for each in msgspec.structs.fields(kind)}


class _Reader:
    """Fits data, or a scenario built in Python, to the types that `Scenario` declares."""

    def __init__(self, bare: Callable[[Place], str | None] = lambda _: None) -> None:
        self._bare = bare
        self.mistakes: list[tuple[Place, str]] = []

    def read(self, value: Any, kind: Any, place: Place) -> Any:
        try:
            return self._read(value, kind, place)
        except ValueError as error:
            self.mistakes.append((place, str(error)))
            return None

    def _read(self, value: Any, kind: Any, place: Place) -> Any:
        origin, arguments = typing.get_origin(kind), typing.get_args(kind)
        if origin in (typing.Union, types.UnionType):
            if type(None) not in arguments:
                return self._line(value, place)
            return None if value is None else self._read(value, arguments[0], place)
        if origin is Annotated:
            if arguments[1] == "limits":
                return {key.lower(): self._limit(key, each, place) for key, each in _mapping(value).items()}
            read = read_duration(value) if arguments[1] == "duration" else read_moment(value)
            return str(read) if isinstance(read, Point) else read
        if origin is Literal:
            if (word := str(value).strip().lower()) not in arguments:
                raise ValueError(f"it cannot be {value!r}{did_you_mean(value, arguments)}")
            return word
        if origin is Sequence:
            if not isinstance(value, list | tuple | None):
                raise ValueError(f"expected a list, not {_shown(value)}")
            return tuple(self.read(each, arguments[0], (*place, at)) for at, each in enumerate(value or ()))
        if origin in (Mapping, dict):
            return {
                key: self.read(each, arguments[1], (*place, key)) for key, each in _mapping(value).items()
            }
        if kind is Any:
            return value
        if issubclass(kind, Struct):
            return self._struct(value, kind, place)
        if bare := self._bare(place):
            value = _as_meant(bare, value, kind, str(place[-1]).lower())
        if not isinstance(value, kind) or (kind is int and (isinstance(value, bool) or value < 0)):
            hint = "; put it in quotes" if kind is str and not isinstance(value, list | dict) else ""
            raise ValueError(f"expected {_WORDS[kind]}, not {_shown(value)}{hint}")
        if kind is str:
            encode(value)
        return value

    def _line(self, value: Any, place: Place) -> Any:
        if isinstance(value, UserLine | ModelLine | EventLine):
            return self._struct(value, type(value), place)
        keys = [key.strip().lower() for key in _mapping(value)] if isinstance(value, Mapping) else []
        for key, kind in _LINES.items():
            if key in keys:
                return self._struct(value, kind, place)
        hint = did_you_mean(keys[0], _LINES) if keys else ""
        raise ValueError(f"a line of the script has a user, model, calls or event key{hint}")

    def _struct(self, value: Any, kind: Any, place: Place) -> Any:
        fields, given, earlier = _fields(kind), {}, len(self.mistakes)
        if isinstance(value, kind):
            value = {key: getattr(value, each.name) for key, each in fields.items()}
        elif kind is Call and isinstance(value, str):
            value = {"tool": value}
        for key, each in _mapping(value).items():
            if not (found := fields.get(key.strip().lower())):
                self.mistakes.append(((*place, key), f"there is no key {key!r}{did_you_mean(key, fields)}"))
            elif found.name in given:
                self.mistakes.append(((*place, key), f"the key {found.encode_name!r} is given twice"))
            elif found.required or not (each is None or each is found.default):
                given[found.name] = self.read(each, found.type, (*place, key))
        if len(self.mistakes) > earlier:
            return None
        if missing := [key for key, each in fields.items() if each.required and each.name not in given]:
            raise ValueError(f"it needs the key {missing[0]!r}")
        made = kind(**given)
        if mistake := next(_misfits(made), None):
            raise ValueError(mistake)
        return made

    def _limit(self, key: str, value: Any, place: Place) -> Any:
        place, key = (*place, key), key.lower()
        try:
            if key not in _LIMITS:
                raise ValueError(f"there is no limit {key!r}{did_you_mean(key, _LIMITS)}")
            if isinstance(value, str) and value.lower() == "none":
                value = None
            if value is not None and key.endswith(("_timeout", "_delay")):
                value = read_duration(value)
            Limits(**{key: value})
        except ValueError as error:
            self.mistakes.append((place, str(error).removeprefix("Limits: ")))
        return value


def _as_meant(word: str, value: Any, kind: type, key: str) -> Any:
    """What a word or number with no quotes means, which depends on where it stands."""
    if kind is bool:
        return _FLAGS.get(word.lower(), value)
    if key in _REASONS and (isinstance(value, bool) or word.lower() in _FLAGS):
        raise ValueError(f"expected the reason in words, not {word!r}; leave the key out for none")
    return word if kind is str and value is not None else value


def _given(made: Struct) -> list[str]:
    values = ((key, each, getattr(made, each.name)) for key, each in _fields(type(made)).items())
    return [key for key, each, value in values if value != each.default and value not in ({}, ())]


def _misfits(made: Struct) -> Iterator[str]:
    """Keys that are missing, or that would have no effect, so that a test would pass for no reason."""
    if isinstance(made, Fault):
        needed = {"slow": "takes", "event": "text"}.get(made.do)
        if needed and not getattr(made, needed):
            yield f"the fault {made.do!r} needs {needed}"
        for key in _given(made):
            if key not in ("do", "at", *_FAULT_KEYS.get(made.do, ())):
                yield f"the fault {made.do!r} has no use for {key}"
        if made.do == "swap" and isinstance(made.at, str):
            yield "a tie is named by its time, not by a point"
        if made.do in ON_WORK and str(made.at).startswith("after "):
            yield f"the work is over by then; did you mean {str(made.at).replace('after', 'end of', 1)!r}?"
    elif isinstance(made, Call):
        for key in _TRAITS:
            if getattr(made, key) is not None:
                yield f"{key} belongs to the tool, under `tools`, not to one call"
    elif isinstance(made, Behaviour) and made.timeout == 0:
        yield "timeout is a duration above 0"
    elif isinstance(made, SlowHook) and made.event and made.point not in ("before", "after"):
        yield f"event narrows a `before` or `after` hook, not {made.point!r}"
    elif isinstance(made, Scenario):
        for name, child in made.children.items():
            for key in _given(child):
                if key not in _CHILD_KEYS:
                    yield f"{key} belongs at the top, not to the child {name!r}"


def _mapping(value: Any) -> Mapping[str, Any]:
    if isinstance(value, Limits):
        return dataclasses.asdict(value)
    if not isinstance(value, Mapping | None):
        raise ValueError(f"expected keys and values, not {_shown(value)}")
    for key in value or ():
        if not isinstance(key, str):
            raise ValueError(f"the key {key!r} is not text; put it in quotes")
    return value or {}


def _shown(value: Any) -> str:
    return repr(value)[:60] if isinstance(value, str | int | float | None) else f"a {type(value).__name__}"


def _path(place: Place) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in place).lstrip(".")


def checked(scenario: Scenario | Mapping[str, Any]) -> Scenario:
    """The scenario with every field of its declared type. Raises `BuildError` with every mistake."""
    if not isinstance(scenario, Scenario | Mapping):
        hint = (
            "read a file with Scenario.load"
            if isinstance(scenario, str | os.PathLike)
            else "the scenario comes first"
        )
        raise BuildError(f"expected a Scenario, not {type(scenario).__name__}; {hint}")
    reader = _Reader()
    made: Scenario = reader.read(scenario, Scenario, ())
    if reader.mistakes:
        raise BuildError(*(f"{_path(('scenario', *place))}: {why}" for place, why in reader.mistakes))
    return made


def read_yaml(content: bytes, name: str) -> Scenario:
    from reactor.testing.scenarios.documents import Document

    document = Document(content, name)
    if not document.data:
        raise BuildError(f"{name}: the scenario is empty; it needs a `script`")
    if isinstance(document.data, dict) and "transitions" in document.data:
        raise BuildError(f"{name}: this is a machine file; a scenario has a `script` of events to send to it")
    reader = _Reader(document.bare)
    made: Scenario = reader.read(document.data, Scenario, ())
    if reader.mistakes:
        raise BuildError(*(
            f"{name}, line {document.line(place)}: {_path(place) or 'the scenario'}: {why}"
            for place, why in reader.mistakes
        ))  # fmt: skip
    return made


def write_yaml(scenario: Scenario) -> str:
    from reactor.testing.scenarios.documents import dump

    scenario = checked(scenario)
    events = (each for each in (*scenario.script, *scenario.faults) if isinstance(each, EventLine | Fault))
    values = (scenario.context, *(each.data for each in events))
    note = "# The context and the events' data read back as plain data, unless the machine declares a type.\n"
    return note * any(_plain(each) != each for each in values) + dump(_as_data(scenario))


def _as_data(value: Any, key: str = "") -> Any:
    if isinstance(value, float) and key:
        return write_duration(value)
    if isinstance(value, tuple):
        return [_as_data(each) for each in value]
    if isinstance(value, dict):
        return {name: _as_data(each, name) for name, each in value.items()}
    if not isinstance(value, Struct):
        return value
    data = {}
    for name, field in _fields(type(value)).items():
        each = getattr(value, field.name)
        names_the_line = name == "model" and not getattr(value, "calls", ())
        if names_the_line or (each != field.default and (each or field.default_factory is msgspec.NODEFAULT)):
            data[name] = _plain(each) if field.type is Any or name == "arguments" else _as_data(each, name)
    return data


def _plain(value: Any) -> Any:
    try:
        return decode(encode(value))
    except DataError:
        return repr(value)
