"""Where a server is, how to reach it, and what to call it without giving away a secret."""

import contextlib
import os
import shlex
import sys
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TextIO
from urllib.parse import urlsplit

from reactor import BuildError

Word = str | os.PathLike[str]


class Transport(NamedTuple):
    """`name` leaves out arguments, credentials and paths, since errors that hold it are journalled."""

    name: str
    open: Callable[[], contextlib.AbstractAsyncContextManager[Any]]


def is_url(server: object) -> bool:
    return isinstance(server, str) and server.strip().lower().startswith(("http://", "https://"))


def over_http(url: str, headers: Mapping[str, str] | None, auth: Any) -> Transport:
    try:
        host = urlsplit(url := url.strip()).netloc.rpartition("@")[2]
    except ValueError:
        host = ""
    if not host:
        raise BuildError("the MCP server's URL has no valid host")
    for name, value in (headers or {}).items():
        if not (isinstance(value, str) and value.isascii() and value.strip().isprintable()):
            raise BuildError(f"MCP server {host}: the header {name!r} must be one line of ASCII text")
    cleaned = {name: value.strip() for name, value in (headers or {}).items()}

    @contextlib.asynccontextmanager
    async def open_streams() -> AsyncIterator[Any]:
        import httpx2
        from mcp.client.streamable_http import streamable_http_client

        refusals: list[int] = []

        async def note_refusal(response: httpx2.Response) -> None:
            refusals[:] = [response.status_code] if response.status_code in (401, 403) else []

        try:
            async with (
                # A call's own timeout bounds the wait for its result.
                httpx2.AsyncClient(
                    headers=cleaned,
                    auth=auth,
                    timeout=httpx2.Timeout(30, read=None),
                    event_hooks={"response": [note_refusal]},
                ) as http,
                streamable_http_client(url, http_client=http, keep_open_on_network_error=True) as streams,
            ):
                yield streams
        except Exception:
            if refusals:  # The SDK's own error leaves the status out.
                raise PermissionError(f"it refused the credentials (HTTP {refusals[0]})") from None
            raise

    return Transport(host, open_streams)


def over_stdio(
    command: Word | Sequence[Word], env: Mapping[str, str] | None, cwd: Word | None, stderr: TextIO | None
) -> Transport:
    words = _words(command)
    if not words:
        raise BuildError("the MCP server's command is empty")
    if cwd is not None and not Path(cwd).is_dir():
        raise BuildError(f"the MCP server's cwd, {os.fspath(cwd)}, is not a folder")
    for name, value in (env or {}).items():
        if not isinstance(value, str):  # The SDK's own error would quote it.
            raise BuildError(f"the MCP server's variable {name} is {type(value).__name__}, not text")

    def open_streams() -> contextlib.AbstractAsyncContextManager[Any]:
        from mcp import StdioServerParameters, stdio_client

        parameters = StdioServerParameters(
            command=words[0], args=words[1:], env=dict(env or {}), cwd=None if cwd is None else Path(cwd)
        )
        # A notebook's `sys.stderr` has no descriptor to hand to a process.
        return stdio_client(parameters, stderr or sys.__stderr__ or sys.stderr)

    return Transport(Path(words[0]).name, open_streams)


def _words(command: Word | Sequence[Word]) -> list[str]:
    if isinstance(command, os.PathLike):
        return [os.fspath(command)]
    if isinstance(command, list | tuple):
        return [os.fspath(word) for word in command]
    if not isinstance(command, str):
        raise BuildError(f"an MCP server is a URL, a command line or a list, not {type(command).__name__}")
    lexer = shlex.shlex(command, posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    if sys.platform == "win32":
        lexer.escape = ""
    try:
        return list(lexer)
    except ValueError as error:
        raise BuildError(f"the MCP server's command cannot be split into words: {error}") from None
