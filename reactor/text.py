"""Turns bytes that a user supplies into text: logs, scenario files, machine files and piped input.

The encoding is UTF-8, UTF-16 or UTF-32, with or without a byte order mark. `json.detect_encoding`, which
`json.loads` uses, tells which from the first four bytes, by the fixed rule that JSON and YAML share. Python's
manual does not list it, so CI tests it on the newest Python too. A statistical detector would not do here: it
can take a UTF-8 log with one damaged line for another encoding, and so garble every line.
"""

import codecs
import itertools
import json
from collections.abc import Iterable, Iterator

from reactor.errors import BuildError


def decode_file(content: bytes, name: str) -> str:
    """The text of a whole file.

    Raises:
        BuildError: A byte is not valid in the file's encoding. The message gives `name` and the line.
    """
    encoding, _ = _with_encoding([content])
    try:
        return content.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise BuildError(f"{name}, line {line}: this is not UTF-8 text; save the file as UTF-8") from None


def decode_stream(blocks: Iterable[bytes]) -> Iterator[str]:
    """The text of a stream, each piece as soon as its block arrives. Invalid bytes become U+FFFD."""
    encoding, blocks = _with_encoding(blocks)
    return codecs.iterdecode(blocks, encoding, "replace")


def as_utf8(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """A stream as UTF-8 with no byte order mark, for a reader that works on bytes.

    A stream that is UTF-8 already is passed on as it is, invalid bytes included. That costs nothing, and it
    lets log repair copy lines byte for byte.
    """
    encoding, blocks = _with_encoding(blocks)
    if encoding in ("utf-8", "utf-8-sig"):
        yield next(blocks).removeprefix(codecs.BOM_UTF8)
        yield from blocks
    else:
        for text in codecs.iterdecode(blocks, encoding, "replace"):
            yield text.encode()


def decode_utf8(piece: bytes) -> str:
    """The text of a piece of what `as_utf8` gave. Invalid bytes become U+FFFD."""
    return piece.decode("utf-8", "replace")


def _with_encoding(blocks: Iterable[bytes]) -> tuple[str, Iterator[bytes]]:
    """A stream's encoding, and all of its blocks, including the one that was read to find it."""
    blocks = iter(blocks)
    first = next(blocks, b"")
    return json.detect_encoding(first), itertools.chain([first], blocks)
