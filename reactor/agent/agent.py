"""`Agent`: a model, its tools, hooks and limits. It is a definition; a `Session` runs it."""

import inspect
import os
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any, Generic

from reactor.agent.context import ModelRequest, Parent
from reactor.agent.driver import AgentDriver, Approver
from reactor.agent.hooks import POINTS
from reactor.agent.pool.sessions import Sessions
from reactor.agent.pure.calls import paired
from reactor.agent.pure.events import ANY_TOOL, InitialContext, Settings, Summary, ToolOptions
from reactor.agent.pure.messages import Image, Message, Reply, ToolCall
from reactor.agent.pure.table import TURN_TABLE
from reactor.agent.result import OutputT, Result
from reactor.agent.schema import schema_of
from reactor.agent.session import Session
from reactor.agent.tools import Tool, tool
from reactor.agent.work import Why
from reactor.core.limits import Limits, checked_limits
from reactor.errors import BuildError, describe
from reactor.journal.file import JournalLike, as_journal
from reactor.journal.store import Store
from reactor.machine.types import name_of
from reactor.runtime.hooks import Hook, TransitionHooks, checked_hooks, context_parameter
from reactor.runtime.loop import Loop
from reactor.suggestions import checks_keywords, did_you_mean

Model = Callable[[ModelRequest], Awaitable[Reply]]
Compaction = Callable[[ModelRequest, Why], Awaitable[Summary | None]]

# A simulation sets this, to script and watch every agent opened within it, children included.
# It may change `driver.agent`, and returns the session's id.
stand_in: ContextVar[Callable[[AgentDriver, str | None], str] | None] = ContextVar("stand_in", default=None)


class Agent(Generic[OutputT]):
    """An agent. One can serve any number of sessions at once.

    Args:
        model: Any async callable from a `ModelRequest` to a `Reply`.
        instructions: The system prompt.
        tools: Typed functions, or `Tool`s.
        hooks: Hooks of every kind, run in this order.
        limits: The backstops.
        output: The type of the final answer. One that does not fit goes back to the model.
        respond: Delivers the final text, by speech or a socket, say. An interrupt cuts it short.
        compaction: Called with the request and why (`step`, `overflow` or `request`) to shorten what the
            model sees. It returns a `Summary`, or None to leave things be.
        name: What traces and parent agents call it.
    """

    machine = TURN_TABLE
    """The turn table."""

    @checks_keywords
    def __init__(
        self,
        model: Model,
        *,
        instructions: str = "",
        tools: Iterable[Tool | Callable[..., Any]] = (),
        hooks: Iterable[Hook | Iterable[Hook]] = (),
        limits: Limits | None = None,
        output: type[OutputT] | None = None,
        respond: Callable[..., Any] | None = None,
        compaction: Compaction | None = None,
        name: str = "agent",
    ) -> None:
        if not callable(model):
            raise BuildError(
                f"model is an async callable from a request to a Reply, not {type(model).__name__}"
            )
        if not isinstance(instructions, str | None):
            raise BuildError("instructions is text; to vary it by step, use a before_model hook")
        if not isinstance(tools, Iterable):
            raise BuildError(f"tools is a list of functions; did you mean tools=[{name_of(tools)}]?")
        self.model, self.instructions, self.name = model, instructions or "", name
        self.tools = tuple(each if isinstance(each, Tool) else tool(each) for each in tools)
        self.hooks, self.limits = checked_hooks(hooks, POINTS), checked_limits(limits)
        self.output, self.respond, self.compaction = output, respond, compaction
        self._tools = {each.name: each for each in self.tools}
        if mistakes := self._mistakes():
            raise BuildError(*mistakes)
        try:
            self._output_schema = None if output is None else schema_of(output)
        except Exception as error:
            raise BuildError(f"output is a type that a model cannot send ({describe(error)})") from None
        self._respond_context = respond and context_parameter(inspect.signature(respond))
        self._transition_hooks = TransitionHooks(self.machine, self.hooks, AgentDriver.unseen)
        self._before_model, self._after_model = self._hooks_at("before_model"), self._hooks_at("after_model")
        self._around_turn = self._hooks_at("around_turn")
        self._before_tool = {name: self._hooks_at("before_tool", name) for name in self._tools}
        self._after_tool = {name: self._hooks_at("after_tool", name) for name in self._tools}
        traits = {
            t.name: ToolOptions(
                t.timeout, t.idempotent, not t.parallel, t.run is None, bool(self._before_tool[t.name])
            )
            for t in self.tools
        }
        self._settings = Settings(self.limits, traits, respond is not None)

    def __repr__(self) -> str:
        return f"<Agent {self.name!r} with tools {list(self._tools)}>"

    def replace(self, **changes: Any) -> "Agent[Any]":
        """An agent like this one, with some of its arguments changed."""
        names = (
            "model",
            "instructions",
            "tools",
            "hooks",
            "limits",
            "output",
            "respond",
            "compaction",
            "name",
        )
        return type(self)(**{name: getattr(self, name) for name in names} | changes)

    @checks_keywords
    def session(
        self,
        *,
        journal: JournalLike | None = None,
        deps: Any = None,
        history: Iterable[Message] = (),
        id: str | None = None,
        approver: Approver | None = None,
        log: Any = None,
        log_data: bool = False,
        parent: Parent | None = None,
    ) -> Session[OutputT]:
        """A conversation, to open with `async with`.

        Args:
            journal: A path or a `Journal`. One that exists is resumed, and has its own id and history.
            deps: Anything that tools and hooks need, as `ctx.deps`.
            history: Messages to start from. A call with no result is given an `unknown` one.
            id: The session's name in its journal and log. By default a random one.
            approver: Called with each `Approval`. True approves; False or `Deny(reason)` does not.
            log: A structlog logger. By default the host's, if it has configured structlog.
            log_data: Put message text and arguments in the log too.
            parent: The `ctx` of the tool call that this session is part of. Its deadline bounds
                `ctx.deadline` here, and it is charged the session's tokens as they are spent.
        """
        driver = AgentDriver(self, deps, approver, True, parent)
        return self._session(driver, journal, history, id, log, log_data)

    @checks_keywords
    def sessions(
        self,
        store: Store | str | os.PathLike[str],
        *,
        max_running: int | None = None,
        idle_timeout: float | None = 60,
        shutdown_timeout: float | None = 30,
        deps: Any = None,
        approver: Approver | None = None,
        log: Any = None,
        log_data: bool = False,
    ) -> Sessions[OutputT]:
        """A pool of conversations, to open with `async with`. It resumes those that were left unfinished.

        Args:
            store: A `Store`, or the path of a folder.
            max_running: Turns that run at once. Further messages are accepted, and wait in order.
            idle_timeout: Seconds that an unused session stays in memory. None keeps it.
            shutdown_timeout: Seconds that a normal end of the block waits for turns, before it suspends them.
            deps: As for `session`, and shared by all. So are `approver`, `log` and `log_data`.
        """
        return Sessions(
            self,
            store,
            max_running=max_running,
            idle_timeout=idle_timeout,
            shutdown_timeout=shutdown_timeout,
            deps=deps,
            approver=approver,
            log=log,
            log_data=log_data,
        )

    @checks_keywords
    async def run(
        self,
        text: str,
        *,
        images: Iterable[Image] = (),
        journal: JournalLike | None = None,
        deps: Any = None,
        history: Iterable[Message] = (),
        id: str | None = None,
        approver: Approver | None = None,
        log: Any = None,
        log_data: bool = False,
    ) -> Result[OutputT]:
        """One turn, in a session of its own. With no `approver`, a call that needs approval is denied."""
        driver = AgentDriver(self, deps, approver, False)
        async with self._session(driver, journal, history, id, log, log_data) as session:
            return await (await session.send(text, images=images)).result()

    def _session(
        self,
        driver: AgentDriver,
        journal: JournalLike | None,
        history: Iterable[Message],
        id: str | None,
        log: Any,
        log_data: bool,
    ) -> Session[OutputT]:
        if enlist := stand_in.get():
            id = enlist(driver, id)
        agent = driver.agent
        hooks, limits = agent._transition_hooks, agent.limits
        loop = Loop(agent.machine, driver, hooks, limits, as_journal(journal), log, log_data)
        return Session(loop, driver, id, InitialContext(agent._settings, _checked_history(history)))

    def _name_for(self, call: ToolCall) -> str:
        """The name under which the call's tool and its hooks are kept."""
        return call.name if call.name in self._tools or ANY_TOOL not in self._tools else ANY_TOOL

    def _hooks_at(self, point: str, tool: str = "") -> tuple[Hook, ...]:
        return tuple(h for h in self.hooks if h.point == point and tool in h.filters.get("tool", [tool]))

    def _mistakes(self) -> list[str]:
        repeated = [name for name, count in Counter(each.name for each in self.tools).items() if count > 1]
        mistakes = [f"two tools are named {name!r}; use tool(name=...) for one" for name in repeated]
        for hook in self.hooks:
            for name in sorted(hook.filters.get("tool", frozenset()).difference(self._tools), key=str):
                mistakes.append(f"{hook}: the agent has no tool {name!r}{did_you_mean(name, self._tools)}")
        for role in ("respond", "compaction"):
            if (given := getattr(self, role)) is not None and not callable(given):
                mistakes.append(f"{role} is a function, not {type(given).__name__}")
        return mistakes


def _checked_history(history: Iterable[Message]) -> tuple[Message, ...]:
    messages: Sequence[Message] = tuple(history)
    for index, message in enumerate(messages):
        if not isinstance(message, Message):
            kinds = "a UserMessage, Reply or ToolResult"
            raise BuildError(f"history[{index}] is {type(message).__name__}, not {kinds}")
    try:
        return tuple(paired(messages))
    except ValueError as error:
        raise BuildError(str(error)) from None
