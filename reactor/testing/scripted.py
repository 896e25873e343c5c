"""A model that does what a test tells it to."""

import copy
import inspect
import re
from collections.abc import Callable
from typing import Any

import anyio

from reactor import ModelError, ModelRequest, Reply, ToolCall

Line = str | Reply | ToolCall | list[ToolCall] | BaseException | Callable[[ModelRequest], Any]


class ScriptedModel:
    """Answers each request with the next line of its script, and keeps the requests in `.requests`.

    A line is text (streamed a word at a time), a `Reply`, a `ToolCall` or a list of them, an exception to
    raise, or a function of the request that returns one of those. The script may be given as one list,
    though a list of nothing but calls is always one reply.

    Args:
        script: The lines.
        delay: Seconds before each answer begins.
        word_delay: Seconds after each streamed word.
        repeat: Start again at the end of the script, rather than fail.
    """

    def __init__(
        self, *script: Line | list[Line], delay: float = 0, word_delay: float = 0, repeat: bool = False
    ) -> None:
        only = script[0] if len(script) == 1 else None
        whole = isinstance(only, list) and not (only and all(isinstance(line, ToolCall) for line in only))
        self._script: list[Any] = list(script[0] if whole else script)  # type: ignore[arg-type]
        self._delay, self._word_delay, self._repeat = delay, word_delay, repeat
        self.requests: list[ModelRequest] = []

    def _afresh(self) -> "ScriptedModel":
        """A copy at the start of its script."""
        fresh = copy.copy(self)
        fresh.requests = []
        return fresh

    @property
    def _is_spent(self) -> bool:
        return len(self.requests) >= len(self._script) and not (self._repeat and self._script)

    async def __call__(self, request: ModelRequest) -> Reply:
        index, spent = len(self.requests), self._is_spent
        self.requests.append(request)
        if spent:
            raise ModelError(f"the script has {len(self._script)} lines, and this is request {index + 1}")
        line = self._script[index % len(self._script)]
        if self._delay:
            await anyio.sleep(self._delay)
        if callable(line):
            line = line(request)
            line = await line if inspect.isawaitable(line) else line
        if isinstance(line, BaseException):
            raise line
        if isinstance(line, ToolCall | list):
            return Reply(tool_calls=tuple(line) if isinstance(line, list) else (line,))
        reply: Reply = Reply(line) if isinstance(line, str) else line
        for word in re.findall(r"\s*\S+\s*|\s+", reply.text) if isinstance(reply, Reply) else ():
            request.stream(word)
            if self._word_delay:
                await anyio.sleep(self._word_delay)
        return reply
