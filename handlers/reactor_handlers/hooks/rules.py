"""`Rule`: which calls a permission is about. Doubt counts against the call, whichever list the rule is in."""

import posixpath
import re
from fnmatch import fnmatchcase
from typing import Any

import msgspec

from reactor import BuildError, ToolCall

_OPERATOR = re.compile(r"[;&|<>`()\n\r]|\$\{?")
# A parent folder, or a word that starts at a root, a home or a drive.
_WAY_OUT = re.compile(r"""(?<![\w.])\.\.(?![\w.])|(?<![^\s"'=])(?:[/\\~]|[A-Za-z]:[/\\])|^[A-Za-z]:""")


class Rule:
    """Calls of a tool whose arguments all fit: `Rule("shell", command="git status*")`.

    Args:
        tool: A tool's name, which may hold the wildcards `*`, `?` and `[...]`.
        arguments: For each, text with those wildcards; a compiled regular expression, which must match
            the whole value; a function from the value to true or false; or a value to equal.
    """

    def __init__(self, tool: str, /, **arguments: Any) -> None:
        if not (isinstance(tool, str) and tool):
            raise BuildError(f"a permission rule is a tool's name or a Rule, not {tool!r}")
        for name, pattern in arguments.items():
            if not (isinstance(pattern, str | re.Pattern | int | float | None) or callable(pattern)):
                kinds = "text, a compiled pattern, a function or a plain value"
                raise BuildError(f"rule for {tool}: {name} is {kinds}; for alternatives, write several rules")
        self.tool, self.arguments = tool, arguments

    def __str__(self) -> str:
        shown = ", ".join(f"{name}={_shown(pattern)}" for name, pattern in self.arguments.items())
        return f"{self.tool}({shown})" if shown else self.tool

    def __repr__(self) -> str:
        return f"<Rule {self}>"


def covers(rule: Rule, call: ToolCall, *, surely: bool) -> bool:
    """Whether the rule is `surely` about this call, as an allow rule must be, or else whether it may be."""
    return fnmatchcase(call.name, rule.tool) and all(
        name in call.arguments and _fits(call.arguments[name], pattern, surely)
        for name, pattern in rule.arguments.items()
    )


def _fits(value: Any, pattern: Any, surely: bool) -> bool:
    if callable(pattern):
        return bool(pattern(value))
    if isinstance(value, list):
        if surely:
            return bool(value) and all(_fits(each, pattern, True) for each in value)
        as_command = " ".join(map(str, value))
        return any(_fits(each, pattern, False) for each in (*value, as_command))
    if isinstance(pattern, re.Pattern):
        if surely:
            return isinstance(value, str) and bool(pattern.fullmatch(value))
        any_case = re.compile(pattern.pattern, pattern.flags | re.IGNORECASE)
        return any(pattern.fullmatch(form) or any_case.fullmatch(form) for form in _forms(str(value)))
    if isinstance(pattern, str):
        if surely:
            return _surely_matches(str(value), pattern)
        return any(fnmatchcase(form.casefold(), pattern.casefold()) for form in _forms(str(value)))
    try:  # A tool reads "true" and 1 as True, so its rule must as well.
        return bool(msgspec.convert(value, type(pattern), strict=False) == pattern)
    except msgspec.ValidationError:
        return False


def _surely_matches(text: str, pattern: str) -> bool:
    """A wildcard never stands for a second command, or for a way out of a folder."""
    return fnmatchcase(text, pattern) and all(
        risky.findall(text) == risky.findall(pattern) for risky in (_OPERATOR, _WAY_OUT)
    )


def _forms(text: str) -> set[str]:
    """The text itself, the text as a path, and each command of it as a chain."""
    commands = (" ".join(command.split()) for command in _OPERATOR.split(text))
    return {text, posixpath.normpath(re.sub(r"[/\\]+", "/", text)), *commands}


def _shown(pattern: Any) -> str:
    if callable(pattern):
        return str(getattr(pattern, "__name__", type(pattern).__name__))
    return repr(pattern.pattern if isinstance(pattern, re.Pattern) else pattern)
