"""The time since 1970, as the running event loop tells it.

An event loop's own clock starts anywhere, but journals and schedules need calendar time. Normally the
system clock gives the offset between the two. A virtual clock registers an offset of its own here, so that
everything on its event loop shares one calendar.
"""

import asyncio
import time
import weakref

_offsets: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, float] = weakref.WeakKeyDictionary()


def set_offset(loop: asyncio.AbstractEventLoop, offset: float | None) -> float | None:
    """Declare that `loop.time() + offset` is the time since 1970. Returns the earlier offset, to restore.

    With None, the loop goes back to the system clock.
    """
    earlier = _offsets.pop(loop, None)
    if offset is not None:
        _offsets[loop] = offset
    return earlier


def offset_of(loop: asyncio.AbstractEventLoop) -> float:
    """What to add to `loop.time()` for the time since 1970."""
    if loop in _offsets:
        return _offsets[loop]
    return time.time() - loop.time()


def now() -> float:
    """Seconds since 1970: a virtual clock's, if one is running."""
    try:
        loop = asyncio.get_running_loop()
    except RuntimeError:
        return time.time()
    return loop.time() + offset_of(loop)
