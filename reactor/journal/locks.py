"""One writer for each journal file, for as long as that writer's process lives.

A writer locks the file itself, which takes a descriptor. One with thousands of journals cannot afford that,
so before it closes a file it leaves a claim beside it, which names an anchor: one locked file that stands
for all of its claims. A claim whose anchor is not locked is a dead writer's. Claims are read and written
only under the journal's own lock.
"""

import contextlib
import io
import os
import sys
from pathlib import Path


def private(path: str | os.PathLike[str], flags: int) -> int:
    """An opener for files that only their owner can read."""
    return os.open(path, flags, 0o600)


def try_lock(descriptor: int, *, shared: bool = False) -> bool:
    """Take a lock that lasts until the file is closed or the process dies."""
    try:
        if sys.platform == "win32":
            import msvcrt

            # Windows locks bar readers too, so lock a byte far past any content.
            os.lseek(descriptor, 1 << 40, os.SEEK_SET)
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True


def close_and_unlock(file: io.FileIO) -> None:
    """Closing alone would leave the lock with any child that was forked while the file was open."""
    if sys.platform != "win32":
        import fcntl

        with contextlib.suppress(OSError):
            fcntl.flock(file.fileno(), fcntl.LOCK_UN)
    file.close()


class Anchor:
    """One writer's claims. Its file exists only while there are any."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file: io.FileIO | None = None
        self._claims: dict[Path, Path] = {}

    def claim(self, journal: Path) -> None:
        if journal in self._claims:
            return
        if self._file is None:
            path = self._folder.resolve() / f".{os.urandom(8).hex()}.anchor"
            self._file = io.FileIO(path, "x", opener=private)
            try_lock(self._file.fileno())
        claim = _claim_of(journal)
        with open(claim, "wb", opener=private) as file:
            # Relative, since another process may have the folder mounted elsewhere.
            file.write(os.fsencode(os.path.relpath(self._file.name, claim.parent)))
        self._claims[journal] = claim

    def release(self, journal: Path) -> None:
        if claim := self._claims.pop(journal, None):
            _remove(claim)
        if self._file and not self._claims:
            self._file.close()
            _remove(Path(self._file.name))
            self._file = None


def is_claimed(journal: Path) -> bool:
    """Whether a live writer has a claim on this journal. A dead one's is cleared away."""
    claim = _claim_of(journal)
    if not os.path.exists(claim):
        return False
    with contextlib.suppress(FileNotFoundError):
        anchor = claim.parent / os.fsdecode(claim.read_bytes().replace(b"\0", b""))
        if anchor.suffix == ".anchor":
            with io.FileIO(anchor) as file:
                if not try_lock(file.fileno(), shared=True):
                    return True
            _remove(anchor)
    _remove(claim)
    return False


def _claim_of(journal: Path) -> Path:
    return Path(f"{os.path.realpath(journal)}.claim")


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
