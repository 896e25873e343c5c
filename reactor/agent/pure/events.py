"""The data that the turn table's events carry, beside messages."""

from typing import Literal

from msgspec import Struct

from reactor.agent.pure.messages import Message, Reply, ToolCall, ToolResult, Usage, UserMessage
from reactor.core.limits import Limits

Mode = Literal["queue", "steer", "reject", "note", "kept"]
ANY_TOOL = "*"  # Stands for the tools of a host that does not list them.


class ToolOptions(Struct, frozen=True, omit_defaults=True):
    """What the table needs to know of a tool.

    Attributes:
        timeout: Seconds that a call may take, in place of `Limits.tool_timeout`.
        idempotent: A call that a crash cut off may be started again.
        alone: It is `parallel=False`.
        host: The host runs it.
        hooked: It has `before_tool` hooks.
    """

    timeout: float | None = None
    idempotent: bool = False
    alone: bool = False
    host: bool = False
    hooked: bool = False


class Settings(Struct, frozen=True, omit_defaults=True):
    """The agent as the table sees it. It is journalled, so changing a limit never spoils history."""

    limits: Limits
    tools: dict[str, ToolOptions] = {}
    responds: bool = False

    def options_of(self, name: str) -> ToolOptions | None:
        return self.tools.get(name) or self.tools.get(ANY_TOOL)


class InitialContext(Struct, frozen=True, omit_defaults=True):
    """The initial context, as the journal's first record holds it."""

    settings: Settings
    history: tuple[Message, ...] = ()


class Incoming(Struct, frozen=True, omit_defaults=True):
    """A message to accept.

    `queue` starts a turn of its own. `steer` joins the running turn, or else starts one. `reject` is
    `queue`, but only if nothing else is under way. `note` joins the running turn but never starts or
    prolongs one. `kept` is a message whose turn was stopped before it began.
    """

    message: UserMessage
    mode: Mode = "queue"
    id: str | None = None


class Stop(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """The data of every event that can end a turn: why, and what only the runtime knew.

    Attributes:
        reason: Why, in words.
        text: The text streamed so far.
        reply: A finished reply that was not yet journalled.
        results: Finished results that a hook was holding up.
        unstarted: Calls journalled as started that had not begun.
        usage: Tokens spent and not yet journalled.
        delivered: How many characters of the reply reached the listener.
        passing: A model's failure is transient, and so worth another try. Journals store this name.
        retry_after: Seconds that the provider asked to wait.
        instead_of: The event that a hook aborted or failed on.
        turn: Which turn an interrupt is for. By default, all of them.
        then: The message that interrupts. It stops only the current turn.
    """

    reason: str = ""
    text: str = ""
    reply: Reply | None = None
    results: tuple[ToolResult, ...] = ()
    unstarted: tuple[str, ...] = ()
    usage: Usage | None = None
    delivered: int | None = None
    passing: bool = False
    retry_after: float | None = None
    instead_of: str | None = None
    turn: int | None = None
    then: Incoming | None = None


class Denial(Struct, frozen=True, omit_defaults=True):
    """A hook's `Deny` of `event`, with the reply if it was one."""

    event: str
    reason: str
    reply: Reply | None = None


class Approval(Struct, frozen=True, omit_defaults=True):
    """A call that waits for a yes or no.

    Attributes:
        id: What to pass to `approve` or `deny`.
        call: The call, with the arguments that it would run with.
        reason: Why it needs approval.
        via: For a child agent's call, the id of the parent's call that runs the child.
    """

    id: str
    call: ToolCall
    reason: str
    via: str | None = None


class Answer(Struct, frozen=True, omit_defaults=True):
    """The answer to an approval: a refusal has a reason."""

    id: str
    reason: str | None = None


class Summary(Struct, frozen=True, omit_defaults=True):
    """What a compaction returns.

    Attributes:
        text: What the model sees in place of the summarised messages.
        upto: How many of the request's messages it stands for, from the first.
        usage: The tokens that it cost.
    """

    text: str
    upto: int
    usage: Usage | None = None
