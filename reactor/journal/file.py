"""The journal as a JSON Lines file, with one writer at a time."""

import asyncio
import codecs
import contextlib
import hashlib
import io
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

import anyio
import msgspec

from reactor.errors import BuildError, JournalConflict, JournalError, ReactorWarning
from reactor.journal.locks import is_claimed, private, try_lock
from reactor.journal.protocol import Journal
from reactor.journal.records import HEADER_PREFIX

JournalLike = str | os.PathLike[str] | Journal


class FileJournal:
    """A `Journal` in a file that only its owner can read. A path given as `journal=` means this.

    A written record survives the death of the process. With `fsync=True` it survives a power cut too.
    """

    def __init__(self, path: str | os.PathLike[str], *, fsync: bool = False) -> None:
        self.path = Path(path)
        self._fsync = fsync
        # Without fsync, a hop to a thread would cost more than a whole tool round.
        self.append_nowait = None if fsync else self._write
        self._file: io.FileIO | None = None
        self._count = self._size = 0
        self._last = b""
        self._mend: bytes | None = None

    def __str__(self) -> str:
        return str(self.path)

    async def open(self) -> Sequence[bytes]:
        with contextlib.ExitStack() as undo:
            try:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                file = undo.enter_context(io.FileIO(self.path, "a+", opener=private))
                if not try_lock(file.fileno()) or is_claimed(self.path):
                    raise JournalConflict(f"{self}: another writer has this journal open")
                file.seek(0)
                content = file.readall()
            except OSError as error:
                raise JournalError(f"{self}: {error.strerror}") from error
            lines, self._size = split_lines(content, str(self))
            undo.pop_all()
        written = [line for line in lines if line.strip()]
        self._file, self._count, self._last = file, len(written), written[-1] if written else b""
        # The end is mended only at the first append, so a file that fails to replay is left alone.
        self._mend = b"\n" if written and content[self._size - 1 : self._size] != b"\n" else b""
        return lines

    async def append(self, seq: int, record: bytes) -> None:
        self._write(seq, record)
        if self._fsync:
            # A new file is found after a power cut only if its folder was flushed too.
            await flush(self.path, *([self.path.parent] if seq == 0 else []))

    async def close(self) -> None:
        if self._file:
            self._file.close()
            self._file = None

    async def read(self) -> Sequence[bytes]:
        return read_lines(self.path) if self.path.exists() else []

    def child(self, key: str) -> "FileJournal":
        return FileJournal(self._child_path(key), fsync=self._fsync)

    def _child_path(self, key: str) -> Path:
        return Path(f"{self.path}.children") / f"{digest(key)}.jsonl"

    def _write(self, seq: int, record: bytes) -> None:
        if self._file is None:
            raise JournalError(f"{self}: the journal is not open")
        if seq != self._count:
            if (seq, record) == (self._count - 1, self._last):
                return
            raise JournalConflict(f"{self}: record {seq} is not the next one")
        line = record + b"\n"
        try:
            if self._mend is not None:
                self._file.truncate(self._size)
                line = self._mend + line
            done = self._file.write(line)
            while done < len(line):
                done += self._file.write(line[done:])
        except OSError:
            self._mend = self._mend or b""
            raise
        self._count, self._size, self._last, self._mend = seq + 1, self._size + len(line), record, None


def digest(text: str) -> str:
    """Any text as a part of a file's name."""
    return hashlib.sha256(text.encode("utf-8", "surrogatepass")).hexdigest()[:24]


async def flush(*paths: Path) -> None:
    """Put files and folders on the disk, in a thread that sync tools cannot have used up."""

    def sync() -> None:
        for path in paths:
            if sys.platform == "win32" and path.is_dir():
                continue
            descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    if anyio.get_cancelled_exc_class() is asyncio.CancelledError:
        await asyncio.to_thread(sync)
    else:
        await anyio.to_thread.run_sync(sync, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1))


def as_journal(journal: JournalLike | None) -> Journal | None:
    if isinstance(journal, str | os.PathLike):
        return FileJournal(journal)
    if journal is None or isinstance(journal, Journal):
        return journal
    raise BuildError(f"journal is a path or a Journal, not {type(journal).__name__}")


def read_lines(path: str | os.PathLike[str]) -> list[bytes]:
    try:
        return split_lines(Path(path).read_bytes(), os.fspath(path))[0]
    except OSError as error:
        raise JournalError(f"{os.fspath(path)}: {error.strerror}") from error


def split_lines(content: bytes, name: str) -> tuple[list[bytes], int]:
    """A journal's lines without a torn last one, and how many bytes of the file they take."""
    lines = content.removeprefix(codecs.BOM_UTF8).splitlines()
    if not lines or content.endswith((b"\n", b"\r")):
        return lines, len(content)
    last = lines.pop()
    first = next((line for line in (*lines, last) if line.strip()), b"")
    # Only a journal can be torn. Any other file must reach replay whole, to be refused there.
    if _is_json(last) or not last.strip() or not HEADER_PREFIX.startswith(first[: len(HEADER_PREFIX)]):
        return [*lines, last], len(content)
    warnings.warn(f"{name}, line {len(lines) + 1}: dropped a torn last line", ReactorWarning, stacklevel=2)
    return lines, len(content) - len(last)


def _is_json(line: bytes) -> bool:
    try:
        msgspec.json.decode(line, type=msgspec.Raw)
    except (ValueError, RecursionError, msgspec.DecodeError):
        return False
    return True
