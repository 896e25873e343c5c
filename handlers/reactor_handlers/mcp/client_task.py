"""One connection to a server, held open by a task of its own.

The SDK's client is a stack of task groups. It must be exited by the task that entered it, and its failures
cancel that task. In a task of its own it can be closed from anywhere, and can fail without harming the host.
"""

import asyncio
import contextlib
import contextvars
import math
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import TYPE_CHECKING, Any

import anyio

from reactor import ReactorError
from reactor_handlers.mcp.transports import Transport

if TYPE_CHECKING:
    from mcp import Client


class MCPConnectionError(ReactorError):
    """An MCP server cannot be started or reached."""


class ClientTask:
    """Owns one SDK client, and the task in which it is open. It starts to connect as soon as it is made.

    It never reconnects. Once it is not `usable`, its `MCPConnection` makes another.

    Args:
        transport: How to reach the server.
        timeout: Seconds to connect, and again to disconnect.
    """

    def __init__(self, transport: Transport, timeout: float) -> None:
        self._transport = transport
        self._timeout = timeout
        self._client: Client | None = None
        self._failure_reason = "the connection was closed"
        self._connected_or_failed = anyio.Event()
        self._closing = anyio.Event()
        self._closed = anyio.Event()
        self._scope = anyio.CancelScope(deadline=anyio.current_time() + timeout)
        self._task = _spawn_detached(self._run)  # asyncio itself holds a task only weakly.

    @property
    def usable(self) -> bool:
        """Whether it is connecting or connected."""
        return not self._closing.is_set()

    @property
    def closed(self) -> bool:
        """Whether its task has ended."""
        return self._closed.is_set()

    async def client(self) -> "Client":
        """The SDK's client, once it has connected. Raises `MCPConnectionError` if it could not."""
        await self._connected_or_failed.wait()
        if self._client is None:
            raise MCPConnectionError(
                f"cannot connect to the MCP server {self._transport.name}: {self._failure_reason}"
            )
        return self._client

    def close_nowait(self) -> None:
        """Begin to disconnect. A server that is a subprocess is stopped."""
        self._closing.set()
        if not self._connected_or_failed.is_set():
            self._scope.cancel()

    async def close(self) -> None:
        """Disconnect, and wait for the task to end."""
        self.close_nowait()
        await self._closed.wait()

    async def _run(self) -> None:
        from mcp import Client

        try:
            # Cancel scopes must nest, so one cannot cover only the entry to the client's block. This one
            # covers all of it, and its deadline is lifted for as long as the connection is in use.
            with self._scope:
                async with Client(self._open_streams()) as client:
                    self._client = client
                    self._scope.deadline = math.inf
                    self._connected_or_failed.set()
                    await self._closing.wait()
                    self._scope.deadline = anyio.current_time() + self._timeout
            if self._scope.cancelled_caught:
                self._failure_reason = f"it did not answer within {self._timeout:g} s"
        except Exception as error:
            self._failure_reason = self._transport.describe(error)
        finally:
            self._client = None
            self._closing.set()
            self._connected_or_failed.set()
            self._closed.set()

    @contextlib.asynccontextmanager
    async def _open_streams(self) -> AsyncIterator[Any]:
        async with self._transport.open() as (incoming, outgoing):
            yield _WatchedStream(incoming, on_end=self._closing.set), outgoing


class _WatchedStream:
    """Wraps the server's stream of messages and reports its end, so that no call is sent to a dead server."""

    def __init__(self, stream: Any, on_end: Callable[[], None]) -> None:
        self._stream = stream
        self._on_end = on_end

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    async def __aenter__(self) -> "_WatchedStream":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stream.aclose()

    def __aiter__(self) -> "_WatchedStream":
        return self

    async def __anext__(self) -> Any:
        try:
            return await anext(self._stream)
        except StopAsyncIteration:
            self._on_end()
            raise


def _spawn_detached(body: Callable[[], Coroutine[Any, Any, None]]) -> object:
    """Start a task outside the caller's cancel scopes and context variables, which anyio cannot do."""
    if anyio.get_cancelled_exc_class() is asyncio.CancelledError:
        return asyncio.create_task(body(), name="reactor mcp", context=contextvars.Context())
    import trio

    return trio.lowlevel.spawn_system_task(body, name="reactor mcp")
