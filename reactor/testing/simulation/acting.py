"""Does what a scenario says that the model and the tools do."""

import asyncio
import contextlib
import math
from collections.abc import Awaitable, Callable
from typing import Any

import anyio
from msgspec import structs

from reactor.agent.model import ModelRequest
from reactor.agent.pure.conversation import Conversation
from reactor.agent.pure.messages import Reply, ToolCall
from reactor.errors import ModelError, ToolError
from reactor.testing.scenarios.scenario import Behaviour, Call, ModelLine, Scenario, UserLine
from reactor.testing.simulation.stage import Activity

NOTHING_LEFT = ModelLine("Done.")
USUAL = Behaviour()


def id_of_line(index: int) -> str:
    """The id that a line of the script is sent with, so that sending it again after a crash is safe."""
    return f"line-{index + 1}"


class Player:
    """One session's place in its script. Each try at a model step takes the next model line."""

    def __init__(self, part: Scenario, is_child: bool) -> None:
        self._lines = [line for line in part.script if isinstance(line, ModelLine) or not is_child]
        self._next = self._before = 0
        self._try: Activity | None = None
        self.line = NOTHING_LEFT
        self.asked = 0  # For a `ScriptedModel`: the requests that it had had before the last try.

    def is_second_try(self, conversation: Conversation, activity: Activity) -> bool:
        """Whether a crash or a fault spoiled the try before this one, which is therefore made again."""
        last, self._try = self._try, activity
        return bool(
            last and (last.token == activity.token or (last.spoiled and conversation.running.retries))
        )

    def take(self, conversation: Conversation, again: bool) -> ModelLine:
        if again:
            self._next = self._before
        for index in range(self._next, len(self._lines)):
            if isinstance(self._lines[index], UserLine):
                number = conversation.accepted.find(id_of_line(index))
                if number is None or any(entry.number == number for entry in conversation.inbox):
                    break
                self._next = index + 1
        self._before = self._next
        line = self._lines[self._next] if self._next < len(self._lines) else None
        self._next += isinstance(line, ModelLine)
        self.line = line if isinstance(line, ModelLine) else NOTHING_LEFT
        return self.line

    def call(self, conversation: Conversation, call_id: str | None) -> Call | None:
        """What the script says of a call of the open batch."""
        for state, scripted in zip(conversation.calls, self.line.calls, strict=False):
            if state.call.id == call_id and state.call.name == scripted.tool:
                return scripted
        return None


async def say(line: ModelLine, request: ModelRequest, stall_timeout: float | None) -> Reply:
    middle = (len(line.text) + 1) // 2
    pieces = [line.text[:middle], line.text[middle:]] if line.text else [""]
    # A step that takes long is alive all the while. Only one that hangs is silent.
    beats = min(int(line.takes / len(pieces) / (stall_timeout or math.inf)), 1000) + 1
    for piece in pieces:
        for beat in range(1, beats + 1):
            await asyncio.sleep(line.takes / len(pieces) / beats)
            request.stream(piece if beat == beats else "")
    if line.hangs:
        await anyio.sleep_forever()
    if line.fails is not None:
        raise ModelError(line.fails, retryable=line.retryable)
    return Reply(line.text, tuple([ToolCall(c.id, c.tool, c.arguments) for c in line.calls]), line.usage)


def overlaid(usual: Behaviour, call: Call | None) -> Behaviour:
    """What a tool does in one call."""
    if call is None or usual is USUAL:
        return call or usual
    names = ("takes", "cleanup", *(("returns", "fails", "hangs") if is_scripted(call) else ()))
    changes = {name: getattr(call, name) for name in names if getattr(call, name) is not None}
    if is_scripted(call):
        changes = {"returns": None, "fails": None, **changes}
    return structs.replace(usual, ignores_cancel=usual.ignores_cancel or call.ignores_cancel, **changes)


def is_scripted(behaviour: Behaviour) -> bool:
    return behaviour.returns is not None or behaviour.fails is not None or behaviour.hangs


def act(
    behaviour: Behaviour, own_code: Callable[[], Awaitable[Any]] | None, otherwise: Any
) -> Awaitable[Any]:
    """Do as the behaviour says. Where it gives no ending, run the user's own code, if there is any."""
    if is_scripted(behaviour):
        own_code = None
    if own_code and not (behaviour.takes or behaviour.ignores_cancel or behaviour.cleanup):
        return own_code()
    return _act(behaviour, own_code, otherwise)


async def _act(behaviour: Behaviour, own_code: Callable[[], Awaitable[Any]] | None, otherwise: Any) -> Any:
    takes = (0 if own_code else 1) if behaviour.takes is None else behaviour.takes
    try:
        with anyio.CancelScope(shield=True) if behaviour.ignores_cancel else contextlib.nullcontext():
            await asyncio.sleep(math.inf if behaviour.hangs else takes)
            if behaviour.fails is not None:
                raise ToolError(behaviour.fails)
            if own_code:
                return await own_code()
            return otherwise if behaviour.returns is None else behaviour.returns
    except asyncio.CancelledError:
        if behaviour.cleanup:
            await asyncio.sleep(behaviour.cleanup)
        raise
