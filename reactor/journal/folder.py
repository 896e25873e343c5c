"""A store that is a folder: a journal file for each session, and a mark in `.due/` for each unsettled one."""

import io
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

from reactor.errors import JournalConflict, JournalError
from reactor.journal.file import FileJournal, digest, flush
from reactor.journal.locks import Anchor, close_and_unlock, private

MAX_OPEN_FILES = 128
# Names that mean the same on every file system: no capitals, no dots, none of Windows' devices.
_PLAIN_NAME = re.compile(r"(?!(?:con|prn|aux|nul|com\d|lpt\d)\Z)[a-z0-9_][a-z0-9_-]{0,63}")


class _Mark(msgspec.Struct):
    id: str
    due: float


class FolderStore:
    """A `Store` in a folder. A path given to `agent.sessions` means this.

    However many sessions are open, it holds at most 129 files open, and a second writer is still refused.
    With `fsync=True`, a written record survives a power cut as well as the death of the process.
    """

    def __init__(self, path: str | os.PathLike[str], *, fsync: bool = False) -> None:
        self.path = Path(path).absolute()
        self._fsync = fsync
        self._anchor = Anchor(self.path)
        self._writers: dict[str, _SharingJournal] = {}
        self._with_file: dict[_SharingJournal, None] = {}  # In order of their last use.

    def __str__(self) -> str:
        return str(self.path)

    def journal(self, id: str) -> FileJournal:
        """The session's journal. Its `.path` is `ID.jsonl` if the id is fit for a name, and else a hash."""
        return _SharingJournal(self, self.path / f"{_name_of(id)}.jsonl", id)

    async def due(self) -> Mapping[str, float]:
        """When each unsettled session must next be opened."""
        found = {}
        try:
            (folder := self.path / ".due").mkdir(parents=True, exist_ok=True)
            for path in folder.glob("*.json"):
                try:
                    mark = msgspec.json.decode(path.read_bytes(), type=_Mark)
                except FileNotFoundError:  # Another process has just settled it.
                    continue
                except (ValueError, msgspec.DecodeError):  # A power cut can empty it.
                    mark = _Mark(_id_in(self.path / f"{path.stem}.jsonl"), 0)
                if mark.id:
                    found[mark.id] = mark.due
        except OSError as error:
            raise JournalError(f"{self}: {error.strerror}") from error
        return found

    async def settle(self, id: str, seq: int, until: float | None) -> None:
        """Note that an open session whose last record is `seq` has nothing to do until then."""
        journal = self._writers.get(id)
        if journal and journal._count == seq + 1:
            journal._marked = False
            try:
                self._mark(id, until)
            except OSError as error:
                raise JournalError(f"{self}: {error.strerror}") from error

    def _mark(self, id: str, due: float | None) -> Path:
        path = self.path / ".due" / f"{_name_of(id)}.json"
        if due is None:
            path.unlink(missing_ok=True)
        else:
            path.parent.mkdir(exist_ok=True)
            with open(draft := path.with_suffix(".new"), "wb", opener=private) as file:
                file.write(msgspec.json.encode(_Mark(id, due)))
            draft.replace(path)
        return path

    def _make_room(self) -> None:
        while len(self._with_file) >= MAX_OPEN_FILES:
            next(iter(self._with_file))._park()


class _SharingJournal(FileJournal):
    """A journal that gives up its descriptor when others need one, and keeps a claim on the file instead."""

    def __init__(self, store: FolderStore, path: Path, id: str | None) -> None:
        super().__init__(path, fsync=store._fsync)
        self._store, self._id = store, id  # A child's has no id.
        self._parked = self._marked = False
        self._length = 0  # Of the file, when it was parked.

    async def open(self, start: int = 0) -> Sequence[bytes]:
        try:
            self._store._make_room()
        except OSError as error:
            raise JournalError(f"{self}: {error.strerror}") from error
        lines = await super().open(start)
        self._store._with_file[self], self._marked = None, False
        if self._id is not None:
            self._store._writers[self._id] = self
        return lines

    async def append(self, seq: int, record: bytes) -> None:
        if self._fsync and (mark := self._mark_due()):
            await flush(mark, mark.parent)
        await super().append(seq, record)

    async def close(self) -> None:
        if self._file or self._parked:
            self._store._anchor.release(self.path)
            self._store._with_file.pop(self, None)
            if self._id is not None:
                self._store._writers.pop(self._id, None)
            self._parked = False
        await super().close()

    def child(self, key: str) -> FileJournal:
        return _SharingJournal(self._store, self._child_path(key), None)

    def _write(self, seq: int, record: bytes) -> None:
        if self._parked:
            self._unpark()
        if self._file:
            self._store._with_file.pop(self, None)
            self._store._with_file[self] = None
            if seq == self._count:
                self._mark_due()
        super()._write(seq, record)

    def _mark_due(self) -> Path | None:
        if self._marked or self._id is None or not (self._file or self._parked):
            return None
        mark, self._marked = self._store._mark(self._id, 0), True
        return mark

    def _park(self) -> None:
        assert self._file
        self._store._anchor.claim(self.path)
        self._length = os.fstat(self._file.fileno()).st_size
        close_and_unlock(self._file)
        self._file, self._parked = None, True
        del self._store._with_file[self]

    def _unpark(self) -> None:
        self._store._make_room()
        file = io.FileIO(self.path, "a", opener=lambda path, flags: os.open(path, flags & ~os.O_CREAT))
        if file.tell() != self._length:
            file.close()
            raise JournalConflict(f"{self}: another writer has changed this journal")
        self._file, self._parked = file, False


def _name_of(id: str) -> str:
    if _PLAIN_NAME.fullmatch(id):
        return id
    return f"{re.sub('[^a-z0-9]+', '-', id.lower())[:24].strip('-') or 'id'}+{digest(id)}"


def _id_in(journal: Path) -> str:
    try:
        with journal.open("rb") as file:
            return str(msgspec.json.decode(file.readline())["session"])
    except (OSError, ValueError, LookupError, TypeError, msgspec.DecodeError):
        return ""
