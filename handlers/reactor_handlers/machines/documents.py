"""Reads YAML, TOML and JSON into one tree, in which every value knows its place. It runs no code."""

import dataclasses
import json
import tomllib
from pathlib import Path
from typing import Any

import yaml

from reactor import BuildError, did_you_mean

SUFFIXES = (".yaml", ".yml", ".toml", ".json")
MAX_BYTES = 1_000_000
MAX_VALUES = 50_000
_YAML_TAG = "tag:yaml.org,2002:"
_PLAIN_TAGS = {"str", "int", "float", "bool", "null", "timestamp", "seq", "map", "merge", "value"}


@dataclasses.dataclass(frozen=True)
class Node:
    """A value. Every scalar is text, so that a state named `on`, `no` or `1.10` keeps its name.

    A mapping is a tuple of (key, value) pairs, repeats included; a sequence is a list.
    """

    value: "str | list[Node] | tuple[tuple[Node, Node], ...] | None"
    place: str


def read_document(path: Path) -> Node:
    """The file's tree. Raises `BuildError`, naming the place, if it is not what its suffix says."""
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise BuildError(f"{path}: a machine file cannot end in {suffix!r}{did_you_mean(suffix, SUFFIXES)}")
    with path.open("rb") as file:
        raw = file.read(MAX_BYTES + 1)
    if len(raw) > MAX_BYTES:
        raise BuildError(f"{path}: a machine file has at most {MAX_BYTES:,} bytes")
    try:
        text = raw.decode(json.detect_encoding(raw))  # UTF-8, or what a byte order mark says.
        if suffix == ".json":
            parsed = json.loads(text, object_pairs_hook=tuple, parse_float=str, parse_int=str)
            return _from_data(parsed, path, "")
        if suffix == ".toml":
            return _from_data(tomllib.loads(text), path, "")
        top = yaml.compose(text, yaml.SafeLoader)
        return _YamlTree(path).convert(top) if top else Node(None, str(path))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise BuildError(f"{path}, line {line}: this is not UTF-8 text; save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        raise BuildError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}") from None
    except yaml.MarkedYAMLError as error:
        place = f"{path}, line {error.problem_mark.line + 1}" if error.problem_mark else path
        cause = ", ".join(filter(None, (error.context, error.problem)))
        raise BuildError(f"{place}: not valid YAML: {cause}") from None
    except (yaml.YAMLError, tomllib.TOMLDecodeError) as error:
        raise BuildError(f"{path}: not valid {'TOML' if suffix == '.toml' else 'YAML'}: {error}") from None
    except RecursionError:
        raise BuildError(f"{path}: it is nested too deeply, or refers to itself") from None


def _from_data(data: Any, path: Path, at: str) -> Node:
    place = f"{path}, at {at.lstrip('.')}" if at else str(path)
    if isinstance(data, dict | tuple):
        pairs = data.items() if isinstance(data, dict) else data
        values = [(key, _from_data(value, path, f"{at}.{key}")) for key, value in pairs]
        return Node(tuple((Node(key, value.place), value) for key, value in values), place)
    if isinstance(data, list):
        return Node([_from_data(item, path, f"{at}[{index}]") for index, item in enumerate(data)], place)
    return Node(None if data is None else str(data), place)


class _YamlTree:
    """Counts the values that it makes, since a few aliases can stand for billions."""

    def __init__(self, path: Path) -> None:
        self._path, self._values = path, 0

    def convert(self, node: yaml.Node) -> Node:
        place, tag = f"{self._path}, line {node.start_mark.line + 1}", node.tag.removeprefix(_YAML_TAG)
        self._values += 1
        if self._values > MAX_VALUES:
            raise BuildError(f"{self._path}: a machine file has at most {MAX_VALUES:,} values")
        if tag not in _PLAIN_TAGS:
            raise BuildError(f"{place}: the tag {tag!r} is not allowed; a machine file is plain data")
        if isinstance(node, yaml.SequenceNode):
            return Node([self.convert(item) for item in node.value], place)
        if isinstance(node, yaml.MappingNode):
            return Node(self._pairs(node), place)
        return Node(None if tag == "null" else node.value, place)

    def _pairs(self, node: yaml.MappingNode) -> tuple[tuple[Node, Node], ...]:
        own = [(self.convert(key), self.convert(value)) for key, value in node.value]
        pairs = [pair for pair in own if pair[0].value != "<<"]
        for merged in (value for key, value in own if key.value == "<<"):
            for source in merged.value if isinstance(merged.value, list) else [merged]:
                if not isinstance(source.value, tuple):
                    raise BuildError(f"{source.place}: `<<` merges a mapping")
                taken = {str(key.value) for key, _ in pairs}
                pairs += [pair for pair in source.value if str(pair[0].value) not in taken]
        return tuple(pairs)
