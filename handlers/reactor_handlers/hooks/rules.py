"""`Rule`: which tool calls a permission applies to.

Matching errs on the side of not running the call, so there are two kinds. An allow rule must *surely* match:
`git status*` does not allow `git status; rm -r .`. A deny or ask rule applies if it *may* match: `rm *`
denies `ls && RM -r .`.
"""

import posixpath
import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any

import msgspec

from reactor import BuildError, ToolCall

_SHELL_OPERATOR = re.compile(r"[;&|<>`()\n\r]|\$\{?")
# What takes a path out of its folder: `..`, or a word that starts at a root, a home folder or a drive.
_PATH_ESCAPE = re.compile(r"""(?<![\w.])\.\.(?![\w.])|(?<![^\s"'=])(?:[/\\~]|[A-Za-z]:[/\\])|^[A-Za-z]:""")


class Rule:
    """Matches the calls of a tool whose arguments all match: `Rule("shell", command="git status*")`.

    Args:
        tool: A tool's name, which may hold the wildcards `*`, `?` and `[...]`.
        arguments: For each, text with those wildcards; a compiled regular expression, which must match
            the whole value; a function from the value to true or false; or a value to equal.
    """

    def __init__(self, tool: str, /, **arguments: Any) -> None:
        if not (isinstance(tool, str) and tool):
            raise BuildError(f"a permission rule must be a tool's name or a Rule, got {tool!r}")
        for name, pattern in arguments.items():
            if not (isinstance(pattern, str | re.Pattern | int | float | None) or callable(pattern)):
                raise BuildError(
                    f"rule for {tool}: {name} must be text, a compiled pattern, a function or a plain value, "
                    f"got {type(pattern).__name__}; for alternatives, write several rules"
                )
        self.tool = tool
        self.arguments = arguments

    def __str__(self) -> str:
        if not self.arguments:
            return self.tool
        arguments = ", ".join(f"{name}={_describe(pattern)}" for name, pattern in self.arguments.items())
        return f"{self.tool}({arguments})"

    def __repr__(self) -> str:
        return f"<Rule {self}>"


def surely_matches(rule: Rule, call: ToolCall) -> bool:
    """The strict match, for allow rules."""
    return _matches(rule, call, _value_surely_matches)


def may_match(rule: Rule, call: ToolCall) -> bool:
    """The broad match, for deny and ask rules."""
    return _matches(rule, call, _value_may_match)


def _matches(rule: Rule, call: ToolCall, value_matches: Callable[[Any, Any], bool]) -> bool:
    if not fnmatchcase(call.name, rule.tool):
        return False
    return all(
        name in call.arguments and value_matches(call.arguments[name], pattern)
        for name, pattern in rule.arguments.items()
    )


def _value_surely_matches(value: Any, pattern: Any) -> bool:
    if callable(pattern):
        return bool(pattern(value))
    if isinstance(value, list):
        return bool(value) and all(_value_surely_matches(item, pattern) for item in value)
    if isinstance(pattern, re.Pattern):
        return isinstance(value, str) and bool(pattern.fullmatch(value))
    if isinstance(pattern, str):
        # A wildcard never stands for a second command or a way out of a folder. So the text must have
        # exactly those that the pattern spells out.
        text = str(value)
        return (
            fnmatchcase(text, pattern)
            and _SHELL_OPERATOR.findall(text) == _SHELL_OPERATOR.findall(pattern)
            and _PATH_ESCAPE.findall(text) == _PATH_ESCAPE.findall(pattern)
        )
    return _equals_after_conversion(value, pattern)


def _value_may_match(value: Any, pattern: Any) -> bool:
    if callable(pattern):
        return bool(pattern(value))
    if isinstance(value, list):
        as_command_line = " ".join(map(str, value))
        return any(_value_may_match(item, pattern) for item in (*value, as_command_line))
    if isinstance(pattern, re.Pattern):
        any_case = re.compile(pattern.pattern, pattern.flags | re.IGNORECASE)
        return any(pattern.fullmatch(text) or any_case.fullmatch(text) for text in _readings(str(value)))
    if isinstance(pattern, str):
        return any(fnmatchcase(text.casefold(), pattern.casefold()) for text in _readings(str(value)))
    return _equals_after_conversion(value, pattern)


def _equals_after_conversion(value: Any, expected: Any) -> bool:
    """A tool reads "true" and 1 as True, so its rule must as well."""
    try:
        return bool(msgspec.convert(value, type(expected), strict=False) == expected)
    except msgspec.ValidationError:
        return False


def _readings(text: str) -> set[str]:
    """What a tool may take the text for: itself, a normalised path, or any command of a shell chain."""
    path = posixpath.normpath(re.sub(r"[/\\]+", "/", text))
    commands = [" ".join(command.split()) for command in _SHELL_OPERATOR.split(text)]
    return {text, path, *commands}


def _describe(pattern: Any) -> str:
    if callable(pattern):
        return str(getattr(pattern, "__name__", type(pattern).__name__))
    if isinstance(pattern, re.Pattern):
        return repr(pattern.pattern)
    return repr(pattern)
