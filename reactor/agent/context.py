"""What a model, a tool and their hooks are given."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeVar

from reactor.agent.pure.conversation import Conversation
from reactor.agent.pure.events import Approval
from reactor.agent.pure.messages import Message, Reply, ToolCall, ToolResult, Usage
from reactor.core.limits import Limits
from reactor.journal.protocol import Journal
from reactor.machine.types import Event
from reactor.runtime.driver import Work
from reactor.runtime.hooks import Deny

if TYPE_CHECKING:
    from reactor.agent.tools import Tool

T = TypeVar("T")


def _ignore(*_: object) -> None:
    pass


@dataclasses.dataclass(slots=True)
class ModelRequest:
    """One model step.

    Attributes:
        instructions: The system prompt.
        messages: The conversation, as a read-only view.
        tools: The tools, each with `.name`, `.description` and `.parameters`.
        tool_choice: `none` asks for an answer without calls, though the tools stay listed.
        output_schema: The JSON Schema that the final answer must fit, if it is typed.
        stream: Call it with each piece of text as it comes. An empty piece only says "still alive".
        retract: Call it to withdraw the text streamed so far in this step.
    """

    instructions: str = ""
    messages: Sequence[Message] = ()
    tools: Sequence["Tool"] = ()
    tool_choice: Literal["auto", "none"] = "auto"
    output_schema: dict[str, Any] | None = None
    stream: Callable[[str], None] = _ignore
    retract: Callable[[], None] = _ignore

    def replace(self, **changes: Any) -> "ModelRequest":
        """A copy with these attributes changed."""
        return dataclasses.replace(self, **changes)


class Site(Protocol):
    """Where one job runs: what it may read of its session, and tell it before the job ends."""

    @property
    def deps(self) -> Any: ...
    @property
    def conversation(self) -> Conversation: ...
    @property
    def work(self) -> Work: ...
    def stream(self, text: str) -> None: ...
    def retract(self) -> None: ...
    def spend(self, usage: Usage) -> None: ...
    def hold(self, finished: Reply | ToolResult) -> None:
        """Keep this if the turn is stopped before the job ends."""

    async def report(self, event: Event) -> None:
        """Have an event journalled."""

    async def ask(self, approval: Approval) -> str | None:
        """Wait for an approval. Returns the reason if it is refused."""

    async def in_thread(self, function: Callable[[], T]) -> T: ...
    async def wait_until_alone(self) -> None: ...


class Parent(Protocol):
    """The work that a child's session is part of. A tool call's `RunContext` is one."""

    @property
    def deadline(self) -> float | None: ...
    def spend(self, usage: Usage) -> None: ...


class RunContext:
    """The run, as a tool or hook sees it. Ask for it with a parameter of this type."""

    __slots__ = ("_site", "call_id")

    def __init__(self, site: Site, call_id: str | None = None) -> None:
        self._site = site
        self.call_id = call_id
        """The id of the tool call, or None in a model's hooks. It is the same after a crash."""

    def __class_getitem__(cls, _: object) -> type["RunContext"]:
        return cls

    @property
    def deps(self) -> Any:
        """What the session was opened with as `deps=`."""
        return self._site.deps

    @property
    def session_id(self) -> str:
        """The session's id."""
        return self._site.work.session_id

    @property
    def key(self) -> str:
        """This work's name within the session. It is the same after a crash."""
        return self._site.work.key

    @property
    def journal(self) -> Journal | None:
        """Where a child run should journal, so that a resume reopens it. None if the session has none."""
        return self._site.work.journal

    @property
    def deadline(self) -> float | None:
        """When a timeout will cancel this work, on anyio's clock."""
        return self._site.work.deadline

    @property
    def suspended(self) -> bool:
        """Whether the session closed with this work unfinished, as opposed to ending it."""
        return self._site.work.suspended

    @property
    def messages(self) -> Sequence[Message]:
        """The whole conversation so far."""
        return self._site.conversation.messages

    @property
    def turn_messages(self) -> Sequence[Message]:
        """The messages of this turn so far."""
        c = self._site.conversation
        return c.messages.view(c.turn.first if c.turn else len(c.messages))

    @property
    def limits(self) -> Limits:
        """The agent's limits."""
        return self._site.conversation.settings.limits

    @property
    def step(self) -> int:
        """Which model step of the turn this is, from 1."""
        turn = self._site.conversation.turn
        return turn.steps if turn else 0

    @property
    def usage(self) -> Usage:
        """The tokens that the turn has used."""
        turn = self._site.conversation.turn
        return turn.usage if turn else Usage()

    def spend(self, usage: Usage) -> None:
        """Count tokens that this tool call has used. They count even if the call is then cancelled."""
        self._own_call("spend")
        self._site.spend(usage)

    async def ask(self, call: ToolCall, reason: str) -> Deny | None:
        """From a running tool, list a child's call in the session's approvals and wait for the answer."""
        via = self._own_call("ask")
        refusal = await self._site.ask(Approval(f"{via}/{call.id}", call, reason, via))
        return None if refusal is None else Deny(refusal)

    def _own_call(self, action: str) -> str:
        if self.call_id is None:
            raise RuntimeError(f"only a tool call can {action}")
        return self.call_id

    async def _in_thread(self, function: Callable[[], T]) -> T:
        return await self._site.in_thread(function)
