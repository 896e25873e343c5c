"""Says where a coroutine waits."""

import os
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

_LIBRARIES = ("asyncio", "anyio", "contextlib", "reactor", "reactor_handlers", "pytest_asyncio")


def frames_of(steps: Any) -> Iterator[tuple[FrameType, bool]]:
    """Its frames, outermost first, and whether each is the user's own."""
    while frame := getattr(steps, "cr_frame", None):
        yield frame, frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES
        steps = steps.cr_await


def own_wait(frames: Iterable[tuple[FrameType, bool]]) -> tuple[str, str]:
    """The innermost function of the user's own, if any, and the call and the line that it waits in."""
    who = place = called = ""
    for frame, is_own in frames:
        code = frame.f_code
        if is_own:
            who, place, called = (
                code.co_name,
                f" at {os.path.basename(code.co_filename)}:{frame.f_lineno}",
                "",
            )
        elif place and not called:
            called = f" for {code.co_qualname}"
    return who, called + place
