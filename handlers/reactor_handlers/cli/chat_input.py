"""What the user of `reactor chat` says: typed at a prompt, or piped in."""

import contextlib
import io
import re
import sys
from collections.abc import Iterator

import click

from reactor import ReactorError
from reactor.text import decode_stream

_ANSWERS = {"y": True, "yes": True, "n": False, "no": False, "": False}
_LINE_ENDING = re.compile(r"\r\n?|\n")


class Keyboard:
    """Owns standard input, from which the chat takes both messages and answers to its questions.

    At a terminal, its methods raise `KeyboardInterrupt` on Ctrl-C.

    Args:
        one_message: Take all of the input as a single message, rather than one message for each line.

    Attributes:
        is_terminal: Whether a person is typing at a prompt.
    """

    def __init__(self, one_message: bool) -> None:
        if sys.stdin is None:
            raise ReactorError("standard input is closed, so there is nothing to send")
        self.is_terminal = sys.stdin.isatty() and not one_message
        self._piped = _whole_input() if one_message else _piped_lines()
        self._put_back: str | None = None
        if self.is_terminal:
            with contextlib.suppress(ImportError):
                import readline  # noqa: F401  Importing it gives `input` editing and history.
            if isinstance(sys.stdin, io.TextIOWrapper):
                sys.stdin.reconfigure(errors="replace")

    def message(self) -> str | None:
        """The next message that is not blank, or None at the end of the input."""
        while True:
            line = self._read_line("> ")
            if line is None or line.strip():
                return line

    def agrees(self, question: str) -> bool | None:
        """Ask for yes or no. None means that nobody answered.

        A terminal is asked again until it answers. A piped line that is no answer becomes the next message.
        """
        while True:
            line = self._read_line(f"{question} [y/N] ")
            if line is None:
                return None
            word = line.strip().lower()
            if word in _ANSWERS:
                return _ANSWERS[word]
            if not self.is_terminal:
                self._put_back = line
                return None

    def _read_line(self, prompt: str) -> str | None:
        if self.is_terminal:
            return _prompt(prompt)
        if self._put_back is None:
            return next(self._piped, None)
        line = self._put_back
        self._put_back = None
        return line


def _prompt(prompt: str) -> str | None:
    try:
        if sys.stdout.isatty():
            return input(prompt)
        # `input` would write the prompt to standard output, among the replies.
        click.echo(prompt, nl=False, err=True)
        return input()
    except EOFError:
        click.echo(err=True)
        return None


def _piped_text() -> Iterator[str]:
    """Standard input's text, as soon as each line arrives, and then a newline to end the last line."""
    yield from decode_stream(sys.stdin.buffer)
    yield "\n"


def _piped_lines() -> Iterator[str]:
    """The lines that are not blank."""
    unfinished = ""
    for text in _piped_text():
        *lines, unfinished = _LINE_ENDING.split(unfinished + text)
        for line in lines:
            line = line.removeprefix("\ufeff")  # Files joined by `cat` each bring their byte order mark.
            if line.strip():
                yield line


def _whole_input() -> Iterator[str]:
    """All of the input as one message, unless it is blank."""
    text = _LINE_ENDING.sub("\n", "".join(_piped_text())).strip("\n")
    if text.strip():
        yield text
