"""The one YAML loader, for scenario files and machine files, and the writer that matches it.

An unquoted word is text unless JSON would read it as something else. PyYAML's own rules, those of YAML 1.1,
would silently turn `NO`, `12:30` and `01234` into False, 750 and 668. Where `yes` or `no` is meant as a flag,
the reader of that kind of file says so, because only it knows which keys are flags.

This is the only module that imports PyYAML. Within `reactor`, import it inside the function that needs it, so
that a program which reads no YAML does not pay for the import.
"""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import yaml

from reactor.errors import BuildError

YamlNode = yaml.Node
KeyPath = tuple[str | int, ...]
"""The keys and list indexes that lead from the top of a document to one value."""

_TAG_PREFIX = "tag:yaml.org,2002:"
_INTEGER = r"-?(?:0|[1-9][0-9]*)"
# For each tag, the unquoted scalars that get it, in any letter case. All others are text.
_IMPLICIT_TAGS = {
    "null": r"~|null|",
    "bool": r"true|false",
    "int": _INTEGER,
    "float": rf"{_INTEGER}(?:\.[0-9]+)?(?:e[-+]?[0-9]+)?",
    "merge": r"<<",
}
_UNCOUNTABLE = 10**9  # Counting stops here, far above the limit of any kind of file.


class UnreadableYaml(Exception):
    """The text cannot be read as YAML, and PyYAML names no line. `__cause__` is what it raised."""


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012  Starts empty, to drop YAML 1.1's rules.


class _Dumper(yaml.SafeDumper):
    """Quotes any text that either this module's rules or YAML 1.1's would read as something else."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        style = None if data.isprintable() else '"'
        return self.represent_scalar(f"{_TAG_PREFIX}str", data, style)


_Dumper.add_representer(str, _Dumper.represent_str)
for _tag, _pattern in _IMPLICIT_TAGS.items():
    for _class in (_Loader, _Dumper):
        _class.add_implicit_resolver(_TAG_PREFIX + _tag, re.compile(rf"(?:{_pattern})\Z", re.I), None)


class YamlDocument:
    """A parsed YAML file, which remembers where and how each value was written. It runs no code.

    A few aliases can stand for billions of values, so compare `size` with a limit before walking `root` or
    calling `to_data`.

    Args:
        text: The file's text.
        name: The file's name, for error messages.

    Attributes:
        root: The top node, or None if the file is empty.
        size: How many keys and values there are, with every alias written out.
        is_recursive: Whether a value contains itself, through an alias. If so, `size` is over any limit.

    Raises:
        BuildError: There is a syntax error, at the line that the message gives.
        UnreadableYaml: The text cannot be parsed for some other reason.
    """

    def __init__(self, text: str, name: str) -> None:
        self._name = name
        with self._translating_errors():
            self._loader = _Loader(text)
            self.root: YamlNode | None = self._loader.get_single_node()
        self.is_recursive = False
        self.size = 0 if self.root is None else self._count(self.root, {})

    def to_data(self) -> Any:
        """The document as dicts, lists and scalars. It raises as the constructor does."""
        if self.root is None:
            return None
        self._refuse_repeated_keys(self.root)
        with self._translating_errors():
            return self._loader.construct_document(self.root)

    def line_at(self, path: KeyPath) -> int:
        """The line of a value of `to_data` or, in a mapping, of its key."""
        _, line = self._find(path)
        return line

    def unquoted_at(self, path: KeyPath) -> str | None:
        """A value of `to_data` as it was written, if that was a word or a number with no quotes."""
        node, _ = self._find(path)
        if isinstance(node, yaml.ScalarNode) and node.style is None:
            return str(node.value)
        return None

    def _find(self, path: KeyPath) -> tuple[YamlNode, int]:
        assert self.root is not None
        node = self.root
        line = line_of(node)
        for part in path:
            if is_sequence(node) and isinstance(part, int):
                node = node.value[part]
                line = line_of(node)
            elif is_mapping(node):
                matches = [(key, value) for key, value in node.value if key.value == part]
                if matches:
                    key, node = matches[-1]  # Merged keys come first, and the mapping's own override them.
                    line = line_of(key)
        return node, line

    def _count(self, node: YamlNode, sizes: dict[YamlNode, int | None]) -> int:
        """A node's size. An alias is the same node as its anchor, so `sizes` lets each be counted once."""
        if node in sizes:
            known = sizes[node]
            if known is None:
                self.is_recursive = True
                return _UNCOUNTABLE
            return known
        sizes[node] = None  # It is being counted.
        size = 1
        for child in _children(node):
            size = min(size + self._count(child, sizes), _UNCOUNTABLE)
        sizes[node] = size
        return size

    def _refuse_repeated_keys(self, root: YamlNode) -> None:
        """PyYAML would silently keep the last of them."""
        waiting = [root]
        while waiting:
            node = waiting.pop()
            waiting += _children(node)
            if not is_mapping(node):
                continue
            seen = set()
            for key, _ in node.value:
                if not isinstance(key, yaml.ScalarNode):
                    continue
                if key.value in seen:
                    raise BuildError(
                        f"{self._name}, line {line_of(key)}: the key {key.value!r} is given twice"
                    )
                seen.add(key.value)

    @contextlib.contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except yaml.MarkedYAMLError as error:
            mark = error.problem_mark or error.context_mark
            line = mark.line + 1 if mark else 1
            cause = ", ".join(filter(None, (error.context, error.problem)))
            raise BuildError(f"{self._name}, line {line}: not valid YAML: {cause}") from None
        # PyYAML lets built-in errors out when a value does not fit its tag, as in `!!bool maybe`.
        except (yaml.YAMLError, ValueError, KeyError, AttributeError, RecursionError) as error:
            raise UnreadableYaml(str(error)) from error


def is_mapping(node: YamlNode) -> bool:
    """Whether `node.value` is a list of (key, value) pairs of nodes."""
    return isinstance(node, yaml.MappingNode)


def is_sequence(node: YamlNode) -> bool:
    """Whether `node.value` is a list of nodes."""
    return isinstance(node, yaml.SequenceNode)


def line_of(node: YamlNode) -> int:
    """The line that a node starts on, counted from 1."""
    return int(node.start_mark.line) + 1


def tag_of(node: YamlNode) -> str:
    """A node's tag. A standard one is given by its short name, such as `str`."""
    return node.tag.removeprefix(_TAG_PREFIX)


def dump_yaml(data: Any) -> str:
    """Plain data as YAML that reads back unchanged, here or in any other loader."""
    return yaml.dump(data, None, _Dumper, sort_keys=False, allow_unicode=True, width=110)


def _children(node: YamlNode) -> list[YamlNode]:
    if is_mapping(node):
        return [child for pair in node.value for child in pair]
    if is_sequence(node):
        return list(node.value)
    return []
