"""Turns a file into lines of UTF-8, a block at a time, whether or not it is gzipped or UTF-16."""

import codecs
import gzip
import itertools
import json
import zlib
from collections.abc import Callable, Iterator
from typing import IO

from reactor_handlers.logs.report import LogError

MAX_LINE = 128 * 2**20
_BLOCK = 2**20

Progress = Callable[[int], object]


def read_lines(file: IO[bytes], name: str, progress: Progress | None = None) -> Iterator[bytes]:
    """The lines with their endings. `progress` is told how many more bytes of the file have been read."""
    return itertools.chain.from_iterable(_split(_as_utf8(_blocks(file, name, progress)), name))


class _Counted:
    """A file whose first bytes can be looked at, even if it is a pipe."""

    def __init__(self, file: IO[bytes], progress: Progress | None) -> None:
        self._file, self._progress = file, progress
        self.head = file.read(4)

    def read(self, size: int = _BLOCK) -> bytes:
        data, self.head = self.head[:size], self.head[size:]
        data += self._file.read(size - len(data))
        if self._progress:
            self._progress(len(data))
        return data

    def seek(self, offset: int) -> int:
        return self._file.seek(offset)


def _blocks(file: IO[bytes], name: str, progress: Progress | None) -> Iterator[bytes]:
    counted = _Counted(file, progress)
    source = gzip.GzipFile(fileobj=counted, mode="rb") if counted.head.startswith(b"\x1f\x8b") else counted
    try:
        while block := source.read(_BLOCK):
            yield block
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise LogError(f"{name}: damaged gzip data ({error})") from None


def _as_utf8(blocks: Iterator[bytes]) -> Iterator[bytes]:
    first = next(blocks, b"")
    encoding = json.detect_encoding(first)
    if encoding.startswith("utf-8"):
        return itertools.chain([first.removeprefix(codecs.BOM_UTF8)], blocks)
    return (
        text.encode() for text in codecs.iterdecode(itertools.chain([first], blocks), encoding, "replace")
    )


def _split(blocks: Iterator[bytes], name: str) -> Iterator[list[bytes]]:
    unfinished: list[bytes] = []
    count = 0
    for block in blocks:
        unfinished.append(block)
        if b"\n" in block or b"\r" in block:
            # The last line waits for the next block, which may hold the rest of it or of its CRLF.
            *lines, last = b"".join(unfinished).splitlines(keepends=True)
            unfinished, count = [last], count + len(lines)
            yield lines
        if sum(map(len, unfinished)) > MAX_LINE:
            raise LogError(f"{name}, line {count + 1}: longer than the limit of {MAX_LINE >> 20} MB")
    yield b"".join(unfinished).splitlines(keepends=True)
