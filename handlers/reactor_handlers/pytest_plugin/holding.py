"""Holds `async with` blocks open in tasks of their own, since a block must end in the task that began it."""

import asyncio
import contextlib
from typing import Any, Self, TypeVar

T = TypeVar("T")


class Holder:
    def __init__(self) -> None:
        self._blocks = contextlib.AsyncExitStack()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._blocks.aclose()

    async def hold(self, block: contextlib.AbstractAsyncContextManager[T]) -> T:
        entered: asyncio.Future[T] = asyncio.get_running_loop().create_future()

        async def own() -> None:
            async with block as value:
                entered.set_result(value)
                await asyncio.Event().wait()

        # A block that ended normally would wait for its turn, and a test may well leave one hanging.
        async def cancel() -> None:
            owner.cancel()
            await asyncio.wait([owner])
            if entered.done() and not owner.cancelled():
                owner.result()

        owner = asyncio.create_task(own())
        self._blocks.push_async_callback(cancel)
        either: list[asyncio.Future[Any]] = [entered, owner]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not entered.done():
            owner.result()
        return entered.result()
