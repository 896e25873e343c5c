"""`MCPConnection`: a server's tools, as an agent's."""

import functools
import importlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TextIO

import anyio

from reactor import BuildError, Closed, RunContext, Tool, ToolError, ToolResult
from reactor_handlers.extras import needs_extra
from reactor_handlers.mcp.convert import result_of, safe_names
from reactor_handlers.mcp.link import Link, MCPConnectionError
from reactor_handlers.mcp.transports import Word, is_url, over_http, over_stdio

if TYPE_CHECKING:
    from mcp.types import Tool as Listed


class MCPConnection:
    """A connection to an MCP server, open for the length of an `async with` block.

    Any number of sessions may share it, and any task may close it. If the server dies, calls under way
    get an `error` result and the next call connects again.

    Args:
        server: An `http(s)://` URL; or a command, as one line or a list of words. No shell is involved.
        prefix: Put before each tool's name, to keep two servers' tools apart.
        env: Variables for the command. Of the host's own it gets only a few, such as `PATH` and `HOME`.
        cwd: The command's working folder.
        stderr: A file for the command's standard error, in place of the host's.
        headers: Sent with each HTTP request.
        auth: An `httpx2.Auth`, such as the SDK's OAuth provider.
        connect_timeout: Seconds for the server to answer, and again to list its tools.

    Raises:
        MCPConnectionError: On entering, if the server cannot be started or reached.
    """

    def __init__(
        self,
        server: Word | Sequence[Word],
        *,
        prefix: str = "",
        env: Mapping[str, str] | None = None,
        cwd: Word | None = None,
        stderr: TextIO | None = None,
        headers: Mapping[str, str] | None = None,
        auth: Any = None,
        connect_timeout: float = 30,
    ) -> None:
        if not (isinstance(connect_timeout, int | float) and connect_timeout > 0):
            raise BuildError(f"connect_timeout is a number of seconds above 0, not {connect_timeout!r}")
        if is_url(server):
            if env or cwd or stderr:
                raise BuildError("env, cwd and stderr are for an MCP server that is a command, not a URL")
            self._transport = over_http(str(server), headers, auth)
        else:
            if headers or auth:
                raise BuildError("headers and auth are for an MCP server that is a URL, not a command")
            self._transport = over_stdio(server, env, cwd, stderr)
        self._prefix, self._timeout = prefix, connect_timeout
        self._links: list[Link] = []  # The last is the current one. Those before it may still be closing.
        self._open = False
        self._tools: tuple[Tool, ...] | None = None
        self.instructions = ""
        """What the server says about using its tools, to add to an agent's instructions if you wish."""

    def __repr__(self) -> str:
        return f"<MCPConnection to {self._transport.name}>"

    @property
    def tools(self) -> tuple[Tool, ...]:
        """The tools that the server listed when the block was entered."""
        if self._tools is None:
            raise Closed("an MCP server's tools are known only inside `async with MCPConnection(...)`")
        return self._tools

    async def __aenter__(self) -> Self:
        with needs_extra("mcp"):
            importlib.import_module("mcp")
        if self._open:
            raise BuildError(f"{self!r} is open already; share its tools rather than enter it twice")
        self._open = True
        try:
            listed = await self._list()
        except BaseException:
            await self.__aexit__()
            raise
        names = safe_names(list(listed), self._prefix)
        self._tools = tuple(self._tool(each, names[name]) for name, each in listed.items())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._open = False
        links, self._links = self._links, []
        with anyio.CancelScope(shield=True):
            for link in reversed(links):
                await link.close()

    def _link(self) -> Link:
        if not self._open:
            raise ToolError(f"The connection to the MCP server {self._transport.name} is closed.")
        if not (self._links and self._links[-1].usable):
            self._links = [link for link in self._links if not link.ended]
            self._links.append(Link(self._transport, self._timeout))
        return self._links[-1]

    async def _list(self) -> dict[str, "Listed"]:
        client = await self._link().client()
        self.instructions = client.instructions or ""
        listed: dict[str, Listed] = {}
        if client.server_capabilities.tools is None:
            return listed
        try:
            with anyio.fail_after(self._timeout):
                cursor = None
                while True:
                    page = await client.list_tools(cursor=cursor)
                    listed.update({each.name: each for each in page.tools})
                    if not (cursor := page.next_cursor):
                        return listed
        except Exception as error:
            name, why = self._transport.name, self._transport.reason_of(error)
            raise MCPConnectionError(f"the MCP server {name} did not list its tools: {why}") from None

    def _tool(self, listed: "Listed", name: str) -> Tool:
        hints = listed.annotations
        read_only = bool(hints and hints.read_only_hint)
        return Tool(
            name,
            listed.description or listed.title or "",
            {"type": "object", "properties": {}} | listed.input_schema,
            functools.partial(self._call, listed.name),
            idempotent=read_only or bool(hints and hints.idempotent_hint),
            parallel=read_only,
        )

    async def _call(self, name: str, arguments: dict[str, Any], _: RunContext) -> ToolResult:
        from mcp import ConnectionClosedError, MCPError, SessionNotFoundError

        for last_try in (False, True):
            link = self._link()
            try:
                return result_of(await (await link.client()).call_tool(name, arguments))
            except SessionNotFoundError:  # The server has restarted, and did not take the call.
                link.drop()
                if last_try:
                    break
            except ConnectionClosedError as error:
                raise ToolError(
                    f"The connection to the MCP server {self._transport.name} was lost "
                    f"({self._transport.reason_of(error)}). The call may or may not have taken effect."
                ) from None
            except MCPError as error:
                raise ToolError(
                    f"The MCP server refused the call: {self._transport.reason_of(error)}"
                ) from None
        raise ToolError(f"The MCP server {self._transport.name} keeps losing its session.")
