"""Holds `async with` blocks open for a test.

A block must end in the task that began it, but pytest-asyncio runs a fixture's set-up and its teardown in
different tasks. So each block gets a task of its own, which enters it and then waits to be cancelled.
"""

import asyncio
import contextlib
from typing import Any, Self, TypeVar

T = TypeVar("T")


class Holder:
    """Owns the tasks of one test's blocks. When its own block ends it cancels them, the latest first."""

    def __init__(self) -> None:
        self._cleanups = contextlib.AsyncExitStack()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._cleanups.aclose()

    async def hold(self, block: contextlib.AbstractAsyncContextManager[T]) -> T:
        """Enter a block, and keep it open until the test ends.

        Args:
            block: Any async context manager.

        Returns:
            What `async with block as value` would bind.
        """
        entered: asyncio.Future[T] = asyncio.get_running_loop().create_future()

        async def stay_in_block() -> None:
            async with block as value:
                entered.set_result(value)
                await asyncio.Event().wait()

        # A session that is left normally waits for its turn to end, and a test may well leave one hanging.
        async def cancel() -> None:
            task.cancel()
            await asyncio.wait([task])
            if entered.done() and not task.cancelled():
                task.result()  # Raises the error that ended the block early.

        task = asyncio.create_task(stay_in_block())
        self._cleanups.push_async_callback(cancel)
        entered_or_failed: list[asyncio.Future[Any]] = [entered, task]
        await asyncio.wait(entered_or_failed, return_when=asyncio.FIRST_COMPLETED)
        if not entered.done():
            task.result()  # Raises the error from entering it.
        return entered.result()
