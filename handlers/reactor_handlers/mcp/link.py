"""One connection to a server, held by a task of its own.

The SDK's client is a stack of task groups: it must be left by the task that entered it, and its failures
cancel that task. In a task of its own it can be closed from anywhere, and fails without harm to the host.
"""

import asyncio
import contextlib
import contextvars
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import TYPE_CHECKING, Any

import anyio

from reactor import ReactorError
from reactor_handlers.mcp.transports import Transport

if TYPE_CHECKING:
    from mcp import Client


class MCPConnectionError(ReactorError):
    """An MCP server cannot be started or reached."""


class Link:
    """Starts to connect at once. It never reconnects: once it is not `usable`, make another."""

    def __init__(self, transport: Transport, timeout: float) -> None:
        self._transport, self._timeout = transport, timeout
        self._client: Client | None = None
        self._why = "the connection was closed"
        self._settled, self._release, self._ended = anyio.Event(), anyio.Event(), anyio.Event()
        self._connecting = anyio.CancelScope(deadline=anyio.current_time() + timeout)
        self._task = _spawn(self._hold)

    @property
    def usable(self) -> bool:
        return not self._release.is_set()

    @property
    def ended(self) -> bool:
        return self._ended.is_set()

    async def client(self) -> "Client":
        await self._settled.wait()
        if self._client is None:
            raise MCPConnectionError(f"cannot connect to the MCP server {self._transport.name}: {self._why}")
        return self._client

    def drop(self) -> None:
        """Begin to disconnect. A server's process is stopped."""
        self._release.set()
        if not self._settled.is_set():
            self._connecting.cancel()

    async def close(self) -> None:
        self.drop()
        await self._ended.wait()

    async def _hold(self) -> None:
        from mcp import Client

        try:
            with self._connecting:
                async with Client(self._streams()) as self._client:
                    self._connecting.deadline = float("inf")
                    self._settled.set()
                    await self._release.wait()
                    self._connecting.deadline = anyio.current_time() + self._timeout
            if self._connecting.cancelled_caught:
                self._why = f"it did not answer within {self._timeout:g} s"
        except Exception as error:
            self._why = self._transport.reason_of(error)
        finally:
            self._client = None
            for event in (self._release, self._settled, self._ended):
                event.set()

    @contextlib.asynccontextmanager
    async def _streams(self) -> AsyncIterator[Any]:
        async with self._transport.open() as (incoming, outgoing):
            yield _Watched(incoming, self._release.set), outgoing


class _Watched:
    """A stream of messages that tells when it ends, so that no call is spent on a server that has died."""

    def __init__(self, stream: Any, on_end: Callable[[], None]) -> None:
        self._stream, self._on_end = stream, on_end

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    async def __aenter__(self) -> "_Watched":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stream.aclose()

    def __aiter__(self) -> "_Watched":
        return self

    async def __anext__(self) -> Any:
        try:
            return await anext(self._stream)
        except StopAsyncIteration:
            self._on_end()
            raise


def _spawn(body: Callable[[], Coroutine[Any, Any, None]]) -> object:
    """Start a task outside the caller's cancel scopes and trace, which anyio has no way to do."""
    if anyio.get_cancelled_exc_class() is asyncio.CancelledError:
        return asyncio.create_task(body(), name="reactor mcp", context=contextvars.Context())
    import trio

    return trio.lowlevel.spawn_system_task(body, name="reactor mcp")
