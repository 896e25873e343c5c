"""Turns a log file, gzipped or not, into lines of UTF-8.

It reads a block at a time, so a big log needs little memory. It asks the file for nothing but `read(size)`,
so a pipe will do.
"""

import gzip
import itertools
import zlib
from collections.abc import Callable, Iterator
from typing import IO

from reactor.text import as_utf8
from reactor_handlers.logs.report import LogError

MAX_LINE = 128 * 2**20
_BLOCK_SIZE = 2**20
_GZIP_MAGIC = b"\x1f\x8b"

Progress = Callable[[int], object]


def read_lines(file: IO[bytes], name: str, progress: Progress | None = None) -> Iterator[bytes]:
    """A file's lines, each with its ending: LF, CRLF or CR.

    Args:
        file: The log, open for reading bytes.
        name: The log's name, for error messages.
        progress: Called after each read, with the number of bytes that it took from `file`.

    Raises:
        LogError: The gzip data is damaged, or a line is longer than `MAX_LINE`.
    """
    blocks = as_utf8(_read_blocks(file, name, progress))
    return itertools.chain.from_iterable(_split_into_lines(blocks, name))


class _PeekedFile:
    """A file whose first bytes have been looked at, and are given again by `read`. It reports progress."""

    def __init__(self, file: IO[bytes], progress: Progress | None) -> None:
        self._file = file
        self._progress = progress
        self._peeked = file.read(4)
        self.is_gzip = self._peeked.startswith(_GZIP_MAGIC)

    def read(self, size: int = _BLOCK_SIZE) -> bytes:
        data = self._peeked[:size]
        self._peeked = self._peeked[size:]
        data += self._file.read(size - len(data))
        if self._progress:
            self._progress(len(data))
        return data

    def seek(self, offset: int) -> int:
        """`GzipFile` requires this method, but calls it only to rewind, which nothing here does."""
        return self._file.seek(offset)


def _read_blocks(file: IO[bytes], name: str, progress: Progress | None) -> Iterator[bytes]:
    peeked = _PeekedFile(file, progress)
    source = gzip.GzipFile(fileobj=peeked, mode="rb") if peeked.is_gzip else peeked
    try:
        while block := source.read(_BLOCK_SIZE):
            yield block
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise LogError(f"{name}: damaged gzip data ({error})") from None


def _split_into_lines(blocks: Iterator[bytes], name: str) -> Iterator[list[bytes]]:
    """The lines that each block completes. Yielding a list for each block is faster than line by line."""
    unfinished: list[bytes] = []
    line_count = 0
    for block in blocks:
        unfinished.append(block)
        if b"\n" in block or b"\r" in block:
            # The last line waits for the next block, which may hold the rest of it or of its CRLF.
            *lines, last = b"".join(unfinished).splitlines(keepends=True)
            unfinished = [last]
            line_count += len(lines)
            yield lines
        if sum(map(len, unfinished)) > MAX_LINE:
            raise LogError(f"{name}, line {line_count + 1}: longer than the limit of {MAX_LINE >> 20} MB")
    yield b"".join(unfinished).splitlines(keepends=True)
