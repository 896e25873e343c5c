"""`files`: a trigger that fires for each file that arrives in a folder.

The operating system reports a file as soon as it is created, which may be long before it is complete. So a
reported file is *pending* until its size and modification time have stayed the same for `quiet` seconds.
Then its content is hashed. The hash goes into the firing's id, which is how a session ignores the files that
it has had before when the trigger lists them again after a restart.
"""

import contextlib
import hashlib
import math
import os
import stat
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import anyio

from reactor import BuildError
from reactor.calling import maybe_await
from reactor.core.limits import is_amount
from reactor_handlers.extras import needs_extra
from reactor_handlers.triggers.firing import Firing, MessageResult, with_defaults


class _Version(NamedTuple):
    """What changes when a file is written to."""

    size: int
    modified_ns: int


# For each pending file, its latest version and the time at which that version was first seen.
_Pending = dict[Path, tuple[_Version | None, float]]


def files(
    folder: str | os.PathLike[str],
    message: Callable[[Path], MessageResult] = lambda path: f"A file has arrived: {path}",
    *,
    pattern: str = "*",
    quiet: float = 1,
) -> AsyncIterator[Firing]:
    """Fire for each file in a folder or below it, then for each that arrives. It needs the `triggers` extra.

    A session takes the same name with the same content only once. Links and hidden files are ignored.

    Args:
        folder: It must exist.
        message: A function of the file's path that returns text, a `Firing` or None.
        pattern: Which names count, such as `*.csv`, in any letter case.
        quiet: Seconds for which a file must stay unchanged, so that one still being copied is left alone.
    """
    with needs_extra("triggers"):
        import watchfiles  # noqa: F401

    root = Path(folder).resolve()
    if not root.is_dir():
        raise BuildError(f"{os.fspath(folder)}: there is no such folder to watch")
    if not (is_amount(quiet) or quiet is True):
        raise BuildError(f"quiet must be a number of seconds above 0, got {quiet!r}")
    if not (isinstance(pattern, str) and pattern):
        raise BuildError(f"pattern must be text such as '*.csv', got {pattern!r}")
    if not callable(message):
        raise BuildError(f"message must be a function of the file's path, got {type(message).__name__}")
    return _firings(root, message, pattern.lower(), quiet)


async def _firings(
    root: Path, message: Callable[[Path], MessageResult], pattern: str, quiet: float
) -> AsyncIterator[Firing]:
    """Watch the folder forever. If it disappears, wait for it to come back."""
    while True:
        async with contextlib.aclosing(_watch(root, message, pattern, quiet)) as firings:
            async for firing in firings:
                yield firing
        while not await anyio.Path(root).is_dir():
            await anyio.sleep(quiet)


async def _watch(
    root: Path, message: Callable[[Path], MessageResult], pattern: str, quiet: float
) -> AsyncGenerator[Firing, None]:
    """Watch until the folder is removed or renamed. A new folder in its place needs a new watch."""
    from watchfiles import Change, awatch

    def wanted(path: Path) -> bool:
        name = Path(str(path.relative_to(root)).lower())
        return name.match(pattern) and not any(part.startswith(".") for part in name.parts)

    pending: _Pending = {}
    has_listed_root = False
    # The watch yields even when nothing changes, twice in each quiet period, so pending files are rechecked.
    poll_ms = math.ceil(quiet * 500)
    watch = awatch(root, watch_filter=None, rust_timeout=poll_ms, yield_on_timeout=True)
    async with contextlib.aclosing(watch):
        async for changes in watch:
            if (Change.deleted, str(root)) in changes:
                return
            changed = [Path(path) for _, path in changes]
            if not has_listed_root:
                # Existing files are listed only once the watch has begun, so that none is missed by both.
                changed.append(root)
                has_listed_root = True
            for path in await anyio.to_thread.run_sync(_with_contents, changed):
                if wanted(path):
                    pending.setdefault(path, (None, 0))

            for path in sorted(pending):
                digest = await _digest_if_complete(path, pending, quiet)
                if digest is None:
                    continue
                content = await maybe_await(message(path))
                if content is not None:
                    name = os.fsencode(path.relative_to(root)).decode("utf-8", "backslashreplace")
                    yield with_defaults(content, id=f"file:{name}:{digest}", source="files")


async def _digest_if_complete(path: Path, pending: _Pending, quiet: float) -> str | None:
    """Recheck a pending file, and update `pending`. Returns its hash if it has stopped changing."""
    last_version, unchanged_since = pending[path]
    version = _version_of(path)
    if version is None:
        del pending[path]
        return None
    if version != last_version:
        pending[path] = (version, anyio.current_time())
        return None
    if anyio.current_time() - unchanged_since < quiet:
        return None

    digest = await anyio.to_thread.run_sync(_digest, path)
    if digest is None or _version_of(path) != version:  # It may have changed while it was being read.
        return None
    del pending[path]
    return digest


def _with_contents(paths: Iterable[Path]) -> list[Path]:
    """The paths, and every file below them. A folder that is moved in is reported as a single change."""
    found = []
    for path in paths:
        found.append(path)
        if not path.is_symlink():
            found += [Path(parent, name) for parent, _, names in os.walk(path) for name in names]
    return found


def _version_of(path: Path) -> _Version | None:
    """The file's current version, or None if it is gone or is not a regular file."""
    try:
        status = path.lstat()
    except OSError:
        return None
    if not stat.S_ISREG(status.st_mode):
        return None
    return _Version(status.st_size, status.st_mtime_ns)


def _digest(path: Path) -> str | None:
    """A hash of the content, or None if it cannot be read, as on Windows until its writer has closed it."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:32]
    except OSError:
        return None
