"""The turn table's context: everything about a session that outlives a crash."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from reactor.agent.pure.events import Answer, Approval, Mode, Settings, ToolOptions
from reactor.agent.pure.messages import Message, ToolCall, ToolResult, Usage, UserMessage
from reactor.agent.pure.shared_list import SharedList
from reactor.machine.types import Transition

Outcome = Literal["done", "interrupted", "timeout", "max_steps", "budget", "denied", "aborted", "failed"]
Phase = Literal["waiting", "checking", "running", "refused", "done"]


class Accepted(Struct, frozen=True):
    """A message that is journalled but not yet in the conversation. Its turn is known by `number`."""

    number: int
    message: UserMessage
    mode: Mode


class Call(Struct, frozen=True):
    """One call of the open batch.

    It is `checking` while its hooks run or it waits to be alone, and `refused` once it has a result that
    it did not run for, until that result's event. `asks` pairs each open approval with when it was asked.
    """

    call: ToolCall
    options: ToolOptions
    phase: Phase = "waiting"
    since: float = 0.0
    cleared: bool = False
    result: ToolResult | None = None
    asks: tuple[tuple[Approval, float], ...] = ()
    answers: tuple[Answer, ...] = ()


class TurnState(Struct, frozen=True):
    """The running turn. `numbers` are its own message's and those that steered it."""

    numbers: tuple[int, ...]
    first: int
    began: float  # Moved forward by pauses and downtime.
    steps: int = 0
    usage: Usage = Usage()
    paused: bool = False
    model_token: str | None = None  # The token of the model call in flight.
    asked_at: float = 0.0
    retries: int = 0
    retry_at: float | None = None
    outcome: Outcome = "done"
    error: str | None = None


class TurnResult(Struct, frozen=True):
    """A turn that is over. Its messages are `first` up to `stop`."""

    numbers: tuple[int, ...]
    outcome: Outcome
    error: str | None
    first: int
    stop: int
    steps: int = 0
    usage: Usage = Usage()


class Conversation(Struct, frozen=True):
    """What an agent's transition hooks see as `.context`: `.messages`, `.usage` and `.turn.steps`."""

    settings: Settings
    messages: SharedList[Message]
    accepted: SharedList[int]  # Message numbers, found by the sender's id.
    endings: SharedList[TurnResult]  # Found by message number.
    inbox: tuple[Accepted, ...] = ()
    turn: TurnState | None = None
    calls: tuple[Call, ...] = ()
    usage: Usage = Usage()
    time: float = 0.0  # Of the last transition.
    serial: int = 0  # Makes tokens unique.
    compacting_since: float | None = None
    summary: UserMessage | None = None
    summarised: int = 0

    @property
    def visible(self) -> Sequence[Message]:
        """The messages that the model sees."""
        return self.messages.view(self.summarised, (self.summary,)) if self.summary else self.messages

    @property
    def running(self) -> TurnState:
        if self.turn is None:
            raise ValueError("no turn is running")
        return self.turn

    @property
    def queued(self) -> tuple[UserMessage, ...]:
        """The accepted messages that have not yet entered the conversation."""
        return tuple(entry.message for entry in self.inbox)

    @property
    def approvals(self) -> list[Approval]:
        """The calls that wait for a yes or no."""
        return [approval for call in self.calls for approval, _ in call.asks]

    @property
    def host_calls(self) -> list[ToolCall]:
        """The calls that wait for the host to provide their result."""
        return [call.call for call in self.calls if call.phase == "running" and call.options.host]


TurnTransition = Transition[Conversation]
