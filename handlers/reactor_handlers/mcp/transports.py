"""Where a server is, how to reach it, and what to call it without giving away a secret."""

import contextlib
import itertools
import os
import re
import shlex
import sys
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TextIO
from urllib.parse import parse_qsl, urlsplit

from reactor import BuildError
from reactor_handlers.redaction import without_secrets

Word = str | os.PathLike[str]


class Transport(NamedTuple):
    """`name` leaves out arguments, credentials and paths, since errors that hold it are journalled."""

    name: str
    open: Callable[[], contextlib.AbstractAsyncContextManager[Any]]
    settings: Sequence[tuple[str, object]]  # What the server is given, and may quote back.

    def reason_of(self, error: BaseException) -> str:
        """One line on why the SDK failed."""
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        text = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
        return " ".join(without_secrets(text, self.settings).split()) or type(error).__name__


def is_url(server: object) -> bool:
    return isinstance(server, str) and server.strip().lower().startswith(("http://", "https://"))


def over_http(url: str, headers: Mapping[str, str] | None, auth: Any) -> Transport:
    try:
        parts = urlsplit(url := url.strip())
        host = parts.netloc.rpartition("@")[2]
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

    settings = [*cleaned.items(), *parse_qsl(parts.query), ("password", parts.password)]
    return Transport(host, open_streams, settings)


def over_stdio(
    command: Word | Sequence[Word], env: Mapping[str, str] | None, cwd: Word | None, stderr: TextIO | None
) -> Transport:
    words = _words(command)
    if not words:
        raise BuildError("the MCP server's command is empty")
    if variable := re.match(r"(\w+)=", words[0]):
        raise BuildError(f"no shell runs the MCP server's command; to set {variable[1]}, put `env` before it")
    if re.match(r"\w\w+://|[\w.-]+:\d+(/|$)", words[0]):
        raise BuildError("the MCP server's URL must start with http:// or https://")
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

    # An argument may be `--token=VALUE`, or the value after `--token`.
    arguments = [*(word.partition("=")[::2] for word in words), *itertools.pairwise(words[1:])]
    return Transport(Path(words[0]).name, open_streams, [*(env or {}).items(), *arguments])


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
