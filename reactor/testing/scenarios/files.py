"""Turns scenarios into plain data and YAML, and back, naming the place of every mistake."""

import dataclasses
import functools
import os
import types
import typing
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import FieldInfo

from reactor.core.limits import Limits
from reactor.errors import BuildError, DataError
from reactor.journal.codec import decode, encode
from reactor.spelling import did_you_mean
from reactor.testing.scenarios.moments import Point, read_duration, read_moment, write_duration
from reactor.testing.scenarios.scenario import Call, EventLine, Fault, ModelLine, Scenario, UserLine

Place = tuple[str | int, ...]
MOST_VALUES = 1_000_000  # YAML's aliases can make a small file stand for billions of values.
_LINES = {"user": UserLine, "event": EventLine, "model": ModelLine, "calls": ModelLine}
_LIMITS = [each.name for each in dataclasses.fields(Limits)]
_TRAITS = ("timeout", "idempotent", "parallel")
_WORDS = {str: "text", bool: "true or false", int: "a whole number, 0 or more"}


@functools.cache
def _fields(kind: type[Struct]) -> dict[str, FieldInfo]:
    return {each.encode_name: each for each in msgspec.structs.fields(kind)}


class _Reader:
    """Fits data, or a scenario built in Python, to the types that `Scenario` declares."""

    def __init__(self) -> None:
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
        if isinstance(made, Fault) and made.do in ("slow", "event") and not (made.takes or made.text):
            raise ValueError(f"the fault {made.do!r} needs {'takes' if made.do == 'slow' else 'text'}")
        if isinstance(made, Fault) and made.do == "swap" and isinstance(made.at, str):
            raise ValueError("a tie is named by its time, not by a point")
        if isinstance(made, Call) and (traits := [name for name in _TRAITS if name in given]):
            raise ValueError(f"{traits[0]} belongs to the tool, under `tools`, not to one call")
        return made

    def _limit(self, key: str, value: Any, place: Place) -> Any:
        place, key = (*place, key), key.lower()
        try:
            if key not in _LIMITS:
                raise ValueError(f"there is no limit {key!r}{did_you_mean(key, _LIMITS)}")
            if value is not None and key.endswith(("_timeout", "_delay")):
                value = read_duration(value)
            Limits(**{key: value})
        except ValueError as error:
            self.mistakes.append((place, str(error).removeprefix("Limits: ")))
        return value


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
    import yaml

    try:
        root = yaml.compose(content, yaml.SafeLoader)
        _check_nodes(root, name)
        data = yaml.safe_load(content)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        raise BuildError(f"{name}, line {mark.line + 1 if mark else 1}: {error.problem}") from None
    except BuildError:
        raise
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise BuildError(f"{name}: this is not readable as YAML: {str(error).splitlines()[0]}") from None
    if not data:
        raise BuildError(f"{name}: the scenario is empty; it needs a `script`")
    reader = _Reader()
    made: Scenario = reader.read(data, Scenario, ())
    if reader.mistakes:
        raise BuildError(*(
            f"{name}, line {_line_of(root, place)}: {_path(place) or 'the scenario'}: {why}"
            for place, why in reader.mistakes
        ))  # fmt: skip
    return made


def _check_nodes(root: Any, name: str) -> None:
    """Refuse what YAML would take in silence: a repeated key, and aliases without end."""
    waiting, count = [root] if root else [], 0
    while waiting:
        node = waiting.pop()
        if (count := count + 1) + len(waiting) > MOST_VALUES:
            raise BuildError(f"{name}: the scenario has more than {MOST_VALUES:,} values")
        if node.id == "sequence":
            waiting += node.value
        elif node.id == "mapping":
            seen = set()
            for key, value in node.value:
                if key.id == "scalar":
                    if key.value in seen:
                        line = key.start_mark.line + 1
                        raise BuildError(f"{name}, line {line}: the key {key.value!r} is given twice")
                    seen.add(key.value)
                waiting += (key, value)


def _line_of(node: Any, place: Place) -> int:
    line: int = node.start_mark.line
    for part in place:
        if node.id == "sequence" and isinstance(part, int):
            node = node.value[part]
            line = node.start_mark.line
        elif node.id == "mapping" and (pairs := [pair for pair in node.value if pair[0].value == part]):
            key, node = pairs[0]
            line = key.start_mark.line
    return line + 1


def write_yaml(scenario: Scenario) -> str:
    import yaml

    # Unescaped, these would not read back as they were written.
    class Dumper(yaml.SafeDumper):
        def represent_str(self, data: str) -> Any:
            return self.represent_scalar("tag:yaml.org,2002:str", data, None if data.isprintable() else '"')

    Dumper.add_representer(str, Dumper.represent_str)
    return yaml.dump(
        _as_data(checked(scenario)), None, Dumper, sort_keys=False, allow_unicode=True, width=110
    )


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
