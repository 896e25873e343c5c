"""Finds where a suspended coroutine waits, for deadlock reports and timelines."""

import os
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

_LIBRARIES = ("asyncio", "anyio", "contextlib", "reactor", "reactor_handlers", "pytest_asyncio")


class WaitLocation(NamedTuple):
    """Where the user's code waits.

    Attributes:
        function: The name of the user's innermost function.
        description: The library call that it awaits, if any, and its line: `for Event.wait at shop.py:12`.
    """

    function: str
    description: str


def find_wait(coroutine: Any) -> WaitLocation | None:
    """Where a coroutine waits, or None if none of the user's code is in its chain of awaits."""
    user_frame = None
    library_frame = None  # The one that `user_frame` awaits.
    for frame in _frames_of(coroutine):
        if _is_user_code(frame):
            user_frame = frame
            library_frame = None
        elif library_frame is None:
            library_frame = frame
    if user_frame is None:
        return None

    description = f"at {os.path.basename(user_frame.f_code.co_filename)}:{user_frame.f_lineno}"
    if library_frame is not None:
        description = f"for {library_frame.f_code.co_qualname} {description}"
    return WaitLocation(user_frame.f_code.co_name, description)


def user_functions(coroutine: Any) -> list[str]:
    """The names of the user's functions in a coroutine's chain of awaits, outermost first."""
    return [frame.f_code.co_name for frame in _frames_of(coroutine) if _is_user_code(frame)]


def _frames_of(coroutine: Any) -> Iterator[FrameType]:
    while getattr(coroutine, "cr_frame", None):
        yield coroutine.cr_frame
        coroutine = coroutine.cr_await


def _is_user_code(frame: FrameType) -> bool:
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    return package not in _LIBRARIES
