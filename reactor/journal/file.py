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
from reactor.journal.locks import close_and_unlock, is_claimed, private, try_lock
from reactor.journal.protocol import Journal
from reactor.journal.records import HEADER_PREFIX

JournalLike = str | os.PathLike[str] | Journal


class FileJournal:
    """A `Journal` in a file that only its owner can read. A path given as `journal=` means this.

    A written record survives the death of the process. With `fsync=True` it survives a power cut too.
    """

    def __init__(self, path: str | os.PathLike[str], *, fsync: bool = False) -> None:
        self.path = Path(path).absolute()  # A tool may change the working folder.
        self._name = os.fspath(path)
        self._fsync = fsync
        # Without fsync, a hop to a thread would cost more than a whole tool round.
        self.append_nowait = None if fsync else self._write
        self._file: io.FileIO | None = None
        self._count = self._size = 0
        self._last = b""
        self._mend: bytes | None = None
        self._bookmark = 0, 0, b""  # A record's number, offset and bytes, so that later reads begin there.

    def __str__(self) -> str:
        return self._name

    async def open(self, start: int = 0) -> Sequence[bytes]:
        with contextlib.ExitStack() as undo:
            try:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                file = undo.enter_context(io.FileIO(self.path, "a+", opener=private))
                if not try_lock(file.fileno()) or is_claimed(self.path):
                    raise JournalConflict(f"{self}: another writer has this journal open")
                lines, self._count, self._size, self._last = self._scan(file, start)
                file.seek(max(self._size - 1, 0))
                unended = self._count and file.read(1) != b"\n"
            except OSError as error:
                raise JournalError(f"{self}: {error.strerror}") from error
            undo.pop_all()
        # The end is mended only at the first append, so a file that fails to replay is left alone.
        self._file, self._mend = file, b"\n" if unended else b""
        return lines

    async def append(self, seq: int, record: bytes) -> None:
        self._write(seq, record)
        if self._fsync:
            # A new file is found after a power cut only if its folder was flushed too.
            await flush(self.path, *([self.path.parent] if seq == 0 else []))

    async def close(self) -> None:
        if self._file:
            close_and_unlock(self._file)
            self._file = None

    async def read(self, start: int = 0) -> Sequence[bytes]:
        try:
            with io.FileIO(self.path) as file:
                return self._scan(file, start)[0]
        except FileNotFoundError:
            return []
        except OSError as error:
            raise JournalError(f"{self}: {error.strerror}") from error

    def child(self, key: str) -> "FileJournal":
        return FileJournal(self._child_path(key), fsync=self._fsync)

    def _child_path(self, key: str) -> Path:
        return Path(f"{self.path}.children") / f"{digest(key)}.jsonl"

    def _scan(self, file: io.FileIO, start: int) -> tuple[list[bytes], int, int, bytes]:
        """The lines from record `start` on; and the whole file's count of records, size and last record."""
        skipped, offset, marked = self._bookmark
        file.seek(offset)
        if skipped > start or file.read(len(marked)) != marked:
            skipped = offset = 0
        file.seek(offset)
        content = file.readall()
        lines, size = split_lines(content, str(self), skipped)
        records = [line for line in lines if line.strip()]
        # From the top, blank lines are kept, so that an error names the right line.
        if start and (lines := records[start - skipped :]):
            at = size
            for record in reversed(lines):
                at = content.rindex(record, 0, at)
            self._bookmark = start, offset + at, lines[0]
        return lines, skipped + len(records), offset + size, records[-1] if records else b""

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


def split_lines(content: bytes, name: str, skipped: int = 0) -> tuple[list[bytes], int]:
    """A journal's lines without a torn last one, and how many bytes of the file they take."""
    lines = content.removeprefix(codecs.BOM_UTF8).splitlines()
    if not lines or content.endswith((b"\n", b"\r")):
        return lines, len(content)
    last = lines.pop()
    first = next((line for line in (*lines, last) if line.strip()), b"")
    # Only a journal can be torn. Any other file must reach replay whole, to be refused there.
    is_journal = skipped or HEADER_PREFIX.startswith(first[: len(HEADER_PREFIX)])
    if _is_json(last) or not last.strip() or not is_journal:
        return [*lines, last], len(content)
    number = skipped + len(lines) + 1
    warnings.warn(f"{name}, line {number}: dropped a torn last line", ReactorWarning, stacklevel=2)
    return lines, len(content) - len(last)


def _is_json(line: bytes) -> bool:
    try:
        msgspec.json.decode(line, type=msgspec.Raw)
    except (ValueError, RecursionError, msgspec.DecodeError):
        return False
    return True
