"""Prints untrusted text, such as a log's or a model's, so that it cannot control the terminal."""

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console

# Control characters but tab and newline, direction overrides, and lone surrogates.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    """The text with escape codes shown rather than obeyed."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], str(text))


def one_line(text: object, width: int | None = None) -> str:
    """The text as one printable line, cut to a width."""
    line = printable(" ".join(str(text).split()))
    if width is None or len(line) <= width:
        return line
    return line[: width - 1] + "…"


def console(*, stderr: bool = False) -> "Console":
    """A rich console that reads no markup or emoji codes in what it prints."""
    from rich.console import Console

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)
