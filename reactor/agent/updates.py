"""What `session.updates()` yields. Each update encodes as JSON with its `kind`."""

from typing import ClassVar, Literal

from msgspec import Struct

from reactor.agent.pure.conversation import Outcome
from reactor.agent.pure.events import Approval
from reactor.agent.pure.messages import Message, ToolCall, ToolResult, UserMessage


class _Update(Struct, frozen=True, kw_only=True, tag_field="kind"):
    """`cursor` is opaque: pass it as `after=` to go on from here. `turn` is the id of the update's turn."""

    cursor: str = ""
    turn: int | None = None


class TextDelta(_Update, frozen=True, tag="text"):
    """More of the reply's text. A model that does not stream gives all of it at once."""

    kind: ClassVar[Literal["text"]] = "text"
    text: str


class Retraction(_Update, frozen=True, tag="retraction"):
    """This much of the end of the text so far is withdrawn: after a retry, say."""

    kind: ClassVar[Literal["retraction"]] = "retraction"
    text: str


class MessageAdded(_Update, frozen=True, tag="message"):
    """A whole message has entered the conversation."""

    kind: ClassVar[Literal["message"]] = "message"
    message: Message


class ToolCalled(_Update, frozen=True, tag="tool_call"):
    """The model has asked for a tool."""

    kind: ClassVar[Literal["tool_call"]] = "tool_call"
    call: ToolCall


class ToolFinished(_Update, frozen=True, tag="tool_result"):
    """A call has its result. These come in order of finishing; the messages, in call order."""

    kind: ClassVar[Literal["tool_result"]] = "tool_result"
    result: ToolResult


class ApprovalNeeded(_Update, frozen=True, tag="approval"):
    """A call waits for `session.approve` or `session.deny`."""

    kind: ClassVar[Literal["approval"]] = "approval"
    approval: Approval


class ApprovalSettled(_Update, frozen=True, tag="approval_settled"):
    """An approval is no longer waited for."""

    kind: ClassVar[Literal["approval_settled"]] = "approval_settled"
    id: str


class QueueChanged(_Update, frozen=True, tag="queue"):
    """These are now the accepted messages that wait to enter the conversation."""

    kind: ClassVar[Literal["queue"]] = "queue"
    queued: tuple[UserMessage, ...]


class Transitioned(_Update, frozen=True, tag="transition"):
    """The table took a row, at `time` seconds since the epoch."""

    kind: ClassVar[Literal["transition"]] = "transition"
    source: str
    event: str
    target: str
    time: float


class TurnEnded(_Update, frozen=True, tag="turn_ended"):
    """A turn is over."""

    kind: ClassVar[Literal["turn_ended"]] = "turn_ended"
    outcome: Outcome
    error: str | None


class Reset(_Update, frozen=True, tag="reset"):
    """Forget earlier updates: here are the whole messages, the text in flight and what is waited for."""

    kind: ClassVar[Literal["reset"]] = "reset"
    state: str
    messages: tuple[Message, ...]
    text: str
    approvals: tuple[Approval, ...]
    results: tuple[ToolResult, ...] = ()  # Of the last reply's calls, while others of them are open.
    queued: tuple[UserMessage, ...] = ()


Update = (
    TextDelta | Retraction | MessageAdded | ToolCalled | ToolFinished | ApprovalNeeded | ApprovalSettled
    | QueueChanged | Transitioned | TurnEnded | Reset
)  # fmt: skip
