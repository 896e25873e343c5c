"""YAML to plain data and back. A bare word is text unless JSON would read it otherwise.

YAML's older rules would turn `NO`, `12:30` and `01234` into False, 750 and 668 without a word.
"""

import re
from typing import Any

import yaml

from reactor.errors import BuildError

MOST_VALUES = 1_000_000  # YAML's aliases can make a small file stand for billions of values.
_TAG = "tag:yaml.org,2002:"
_WHOLE = r"-?(?:0|[1-9][0-9]*)"
_NOT_TEXT = {
    "null": r"~|null|",
    "bool": r"true|false",
    "int": _WHOLE,
    "float": rf"{_WHOLE}(?:\.[0-9]+)?(?:e[-+]?[0-9]+)?",
    "merge": r"<<",
}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012


class _Dumper(yaml.SafeDumper):
    """It quotes any text that either these rules or the older ones would read as something else."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        return self.represent_scalar(f"{_TAG}str", data, None if data.isprintable() else '"')


_Dumper.add_representer(str, _Dumper.represent_str)
for _kind, _pattern in _NOT_TEXT.items():
    for _side in (_Loader, _Dumper):
        _side.add_implicit_resolver(_TAG + _kind, re.compile(rf"(?:{_pattern})\Z", re.IGNORECASE), None)


class Document:
    """A file's `data`, and where and how each value in it was written."""

    def __init__(self, content: bytes, name: str) -> None:
        try:
            loader = _Loader(content)
            self._root = loader.get_single_node()
            _check_nodes(self._root, name)
            self.data: Any = self._root and loader.construct_document(self._root)
        except yaml.MarkedYAMLError as error:
            mark = error.problem_mark or error.context_mark
            cause = ", ".join(filter(None, (error.context, error.problem)))
            raise BuildError(
                f"{name}, line {mark.line + 1 if mark else 1}: not valid YAML: {cause}"
            ) from None
        except BuildError:
            raise
        except (yaml.YAMLError, ValueError, KeyError, AttributeError, RecursionError) as error:
            raise BuildError(f"{name}: this is not readable as YAML: {str(error).splitlines()[0]}") from None

    def line(self, place: tuple[str | int, ...]) -> int:
        return self._find(place)[1] + 1

    def bare(self, place: tuple[str | int, ...]) -> str | None:
        """The value as it was written, if that was a word or a number with no quotes."""
        node = self._find(place)[0]
        return node.value if node.id == "scalar" and node.style is None else None

    def _find(self, place: tuple[str | int, ...]) -> tuple[Any, int]:
        node: Any = self._root
        line = node.start_mark.line
        for part in place:
            if node.id == "sequence" and isinstance(part, int):
                node = node.value[part]
                line = node.start_mark.line
            elif node.id == "mapping" and (pairs := [pair for pair in node.value if pair[0].value == part]):
                key, node = pairs[-1]  # Merged keys come first, and the mapping's own override them.
                line = key.start_mark.line
        return node, line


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


def dump(data: Any) -> str:
    return yaml.dump(data, None, _Dumper, sort_keys=False, allow_unicode=True, width=110)
