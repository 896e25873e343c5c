"""What the user of `reactor chat` says: typed at a prompt, or piped in."""

import codecs
import contextlib
import io
import re
import sys
from collections.abc import Iterator

import click

from reactor import ReactorError

_ANSWERS = {"y": True, "yes": True, "n": False, "no": False}


class Keyboard:
    """Standard input. At a terminal, its methods raise `KeyboardInterrupt` on Ctrl-C."""

    def __init__(self, one_message: bool) -> None:
        if sys.stdin is None:
            raise ReactorError("standard input is closed, so there is nothing to send")
        self.is_terminal = sys.stdin.isatty() and not one_message
        self._lines = _piped_lines(one_message)
        self._held: str | None = None
        if self.is_terminal:
            with contextlib.suppress(ImportError):
                import readline  # noqa: F401  Importing it gives `input` editing and history.
            if isinstance(sys.stdin, io.TextIOWrapper):
                sys.stdin.reconfigure(errors="replace")

    def message(self) -> str | None:
        """The next message, or None at the end of the input."""
        while (line := self._line("> ")) is not None and not line.strip():
            pass
        return line

    def agrees(self, question: str) -> bool | None:
        """Yes or no, or None if nobody answered. A piped line that is neither stays as the next message."""
        while (line := self._line(f"{question} [y/N] ")) is not None:
            answer = _ANSWERS.get(line.strip().lower() or "no")
            if answer is not None:
                return answer
            if not self.is_terminal:
                self._held = line
                break
        return None

    def _line(self, prompt: str) -> str | None:
        if not self.is_terminal:
            line, self._held = self._held or next(self._lines, None), None
            return line
        if not sys.stdout.isatty():  # Or the prompt would go where the replies do.
            click.echo(prompt, nl=False, err=True)
        try:
            return input(prompt if sys.stdout.isatty() else "")
        except EOFError:
            click.echo(err=True)
            return None


def _piped_lines(whole: bool) -> Iterator[str]:
    """Lines that are not blank, each as soon as it comes."""
    source = sys.stdin.buffer
    for raw in source:
        is_utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        if whole or is_utf16:
            raw += source.read()
        text = re.sub("\r\n?", "\n", raw.decode("utf-16" if is_utf16 else "utf-8-sig", "replace"))
        yield from (line for line in ([text.strip("\n")] if whole else text.split("\n")) if line.strip())
