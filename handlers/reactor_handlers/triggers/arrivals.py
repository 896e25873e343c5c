"""Files arriving in a folder."""

import contextlib
import hashlib
import math
import os
import stat
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable
from pathlib import Path

import anyio

from reactor import BuildError
from reactor_handlers.extras import needs_extra
from reactor_handlers.triggers.firing import Firing, Said, awaited, completed

Stamp = tuple[int, int]


def files(
    folder: str | os.PathLike[str],
    message: Callable[[Path], Said] = lambda path: f"A file has arrived: {path}",
    *,
    pattern: str = "*",
    quiet: float = 1,
) -> AsyncIterator[Firing]:
    """Fire for each file in a folder or below it, then for each that arrives. It needs the `triggers` extra.

    A session takes the same name with the same content only once. Links and hidden files are passed over.

    Args:
        folder: It must exist.
        message: A function of the file's path that returns text, a `Firing` or None.
        pattern: Which names count, such as `*.csv`, in any letter case.
        quiet: Seconds for which a file must stay unchanged, so that one still being copied is left alone.
    """
    with needs_extra("triggers"):
        import watchfiles  # noqa: F401

    if not (root := Path(folder).resolve()).is_dir():
        raise BuildError(f"{os.fspath(folder)}: there is no such folder to watch")
    if not (isinstance(quiet, int | float) and 0 < quiet < math.inf):
        raise BuildError(f"quiet is a number of seconds, above 0, not {quiet!r}")
    if not (isinstance(pattern, str) and pattern):
        raise BuildError(f"pattern is text such as '*.csv', not {pattern!r}")
    if not callable(message):
        raise BuildError(f"message is a function of the file's path, not {type(message).__name__}")
    return _firings(root, message, pattern.lower(), quiet)


async def _firings(
    root: Path, message: Callable[[Path], Said], pattern: str, quiet: float
) -> AsyncIterator[Firing]:
    while True:
        async with contextlib.aclosing(_watch(root, message, pattern, quiet)) as firings:
            async for firing in firings:
                yield firing
        while not await anyio.Path(root).is_dir():
            await anyio.sleep(quiet)


async def _watch(
    root: Path, message: Callable[[Path], Said], pattern: str, quiet: float
) -> AsyncGenerator[Firing, None]:
    """Ends if the folder is removed or renamed, since a watch does not pass to one made in its place."""
    from watchfiles import Change, awatch

    def wanted(path: Path) -> bool:
        name = Path(str(path.relative_to(root)).lower())
        return name.match(pattern) and not any(part.startswith(".") for part in name.parts)

    settling: dict[Path, tuple[Stamp | None, float]] = {}
    # Listed only once the watch has begun, so that no file falls between the two.
    unlisted = [root]
    watch = awatch(root, watch_filter=None, rust_timeout=math.ceil(quiet * 500), yield_on_timeout=True)
    async with contextlib.aclosing(watch):
        async for changes in watch:
            if (Change.deleted, str(root)) in changes:
                return
            changed, unlisted = [*unlisted, *(Path(path) for _, path in changes)], []
            for path in filter(wanted, await anyio.to_thread.run_sync(_files_at, changed)):
                settling.setdefault(path, (None, 0))
            for path, (before, since) in sorted(settling.items()):
                if (stamp := _stamp(path)) is None:
                    del settling[path]
                elif stamp != before:
                    settling[path] = stamp, anyio.current_time()
                elif anyio.current_time() - since >= quiet:
                    digest = await anyio.to_thread.run_sync(_digest, path)
                    if digest and _stamp(path) == stamp:
                        del settling[path]
                        if (said := await awaited(message(path))) is not None:
                            name = os.fsencode(path.relative_to(root)).decode("utf-8", "backslashreplace")
                            yield completed(said, id=f"file:{name}:{digest}", source="files")


def _files_at(paths: Iterable[Path]) -> list[Path]:
    """A folder that is moved in comes as one change, so each is looked into."""
    found = []
    for path in paths:
        found.append(path)
        if not path.is_symlink():
            found += [Path(parent, name) for parent, _, names in os.walk(path) for name in names]
    return found


def _stamp(path: Path) -> Stamp | None:
    try:
        status = path.lstat()
    except OSError:
        return None
    return (status.st_size, status.st_mtime_ns) if stat.S_ISREG(status.st_mode) else None


def _digest(path: Path) -> str | None:
    """None while it cannot be read, as on Windows until its writer has closed it."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:32]
    except OSError:
        return None
