"""Wraps an agent's turns, model and tools in spans."""

import contextlib
import dataclasses
import inspect
import time
from collections.abc import Awaitable, Callable, Generator, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import anyio

from reactor import (
    Agent,
    BuildError,
    Model,
    ModelRequest,
    Reply,
    Result,
    RunContext,
    Summary,
    Tool,
    ToolResult,
    around_turn,
)
from reactor_handlers.extras import needs_extra
from reactor_handlers.otel import conventions
from reactor_handlers.otel.conventions import Attributes, as_text, present

if TYPE_CHECKING:
    from opentelemetry.trace import Span, TracerProvider

T = TypeVar("T")
CLOCK_SLACK = 0.02  # A loop may fire a timer one tick of its clock early.
Compaction = Callable[[ModelRequest, Any], Awaitable[Summary | None]]


def traced(
    agent: Agent[T], *, tracer_provider: "TracerProvider | None" = None, content: bool = False
) -> Agent[T]:
    """An agent like this one, whose turns, model steps and tool calls are spans in the sender's trace.

    Args:
        agent: The agent to trace. Its children are traced only if they are passed through here too.
        tracer_provider: By default the global one.
        content: Also record instructions, messages, arguments, results and the text of errors.
    """
    if not isinstance(agent, Agent):
        raise BuildError(f"traced takes an Agent, not {type(agent).__name__}")
    if any(getattr(hook.function, "__func__", None) is _Tracing.turn for hook in agent.hooks):
        raise BuildError(f"{agent.name} is traced already")
    tracing = _Tracing(agent, tracer_provider, content)
    return agent.replace(
        model=tracing.model(agent.model),
        tools=[tracing.tool(each) for each in agent.tools],
        hooks=[around_turn(tracing.turn), *agent.hooks],
        compaction=agent.compaction and tracing.compaction(agent.compaction),
    )


class _Tracing:
    def __init__(self, agent: Agent[Any], provider: "TracerProvider | None", content: bool) -> None:
        with needs_extra("otel"):
            from opentelemetry import context, trace
        self._trace, self._context, self._content, self._name = trace, context, content, agent.name
        self._tracer = trace.get_tracer("agent-reactor", tracer_provider=provider)
        name = getattr(agent.model, "name", None)
        self._of_model = {
            "gen_ai.request.model": name if isinstance(name, str) else None,
            "gen_ai.provider.name": conventions.provider_name(getattr(agent.model, "provider", None)),
            "gen_ai.output.type": "text" if agent.output is None else "json",
        }

    def turn(self, ctx: RunContext) -> Generator[None, Result[Any] | None, None]:
        known = {"gen_ai.agent.name": self._name, "gen_ai.conversation.id": ctx.session_id}
        self._context.attach(self._context.set_value("reactor.session", ctx.session_id))
        with self._span("invoke_agent", self._name, self._of_model | known) as span:
            result = yield
            if result is None:
                span.set_attribute("reactor.outcome", "suspended")
                return
            ended = {"reactor.outcome": result.outcome, "reactor.steps": result.steps}
            span.set_attributes(present(conventions.of_usage(result.usage) | ended))
            if result.outcome not in ("done", "interrupted"):
                self._fail(span, result.outcome, result.error)

    def model(self, model: Model) -> Model:
        async def step(request: ModelRequest) -> Reply:
            known = self._of_model | {"gen_ai.conversation.id": self._context.get_value("reactor.session")}
            with self._span("chat", known["gen_ai.request.model"], known) as span:
                if self._shows_content(span):
                    span.set_attributes(present(conventions.content_of_request(request)))
                made: Any = model(request)
                reply: Reply = await made if inspect.isawaitable(made) else made
                if isinstance(reply, Reply):  # If not, the loop says so.
                    span.set_attributes(present(conventions.of_reply(reply)))
                    if self._shows_content(span):
                        span.set_attributes(conventions.content_of_reply(reply))
                return reply

        return step

    def tool(self, tool: Tool) -> Tool:
        if (inner := tool.run) is None:
            return tool

        async def run(arguments: dict[str, Any], ctx: RunContext) -> Any:
            known = {
                "gen_ai.tool.name": tool.name,
                "gen_ai.tool.type": "function",
                "gen_ai.tool.call.id": ctx.call_id,
                "gen_ai.conversation.id": ctx.session_id,
            }
            with self._span("execute_tool", tool.name, known, ctx.deadline) as span:
                if self._shows_content(span):
                    span.set_attribute("gen_ai.tool.call.arguments", as_text(arguments))
                result = await inner(arguments, ctx)
                shown = result.text if isinstance(result, ToolResult) else result
                if isinstance(result, ToolResult) and result.status != "ok":
                    self._fail(span, "tool_error", result.text)
                elif self._shows_content(span):
                    span.set_attribute("gen_ai.tool.call.result", as_text(shown))
                return result

        return dataclasses.replace(tool, run=run)

    def compaction(self, compaction: Compaction) -> Compaction:
        async def compact(request: ModelRequest, why: Any) -> Summary | None:
            # It is asked before every step, so only afterwards is it known to have earned a span.
            began, summary, trouble = time.time_ns(), None, None
            try:
                return (summary := await compaction(request, why))
            except BaseException as error:
                trouble = error
                raise
            finally:
                if summary or trouble:
                    usage = conventions.of_usage(getattr(summary, "usage", None))
                    known = present({"reactor.compaction.reason": why} | usage)
                    span = self._tracer.start_span(
                        f"compact {self._name}", attributes=known, start_time=began
                    )
                    if trouble:
                        self._note(span, trouble, None)
                    span.end()

        return compact

    @contextlib.contextmanager
    def _span(
        self, operation: str, subject: str | None, known: Attributes, deadline: float | None = None
    ) -> Iterator["Span"]:
        kinds = self._trace.SpanKind
        with self._tracer.start_as_current_span(
            f"{operation} {subject}" if subject else operation,
            kind=kinds.CLIENT if operation == "chat" else kinds.INTERNAL,
            attributes=present({"gen_ai.operation.name": operation} | known),
            record_exception=False,  # An error's text may quote a message.
            set_status_on_exception=False,
        ) as span:
            try:
                yield span
            except BaseException as error:
                self._note(span, error, deadline)
                raise

    def _note(self, span: "Span", error: BaseException, deadline: float | None) -> None:
        if isinstance(error, Exception):
            self._fail(span, type(error).__qualname__, str(error))
        elif deadline is not None and anyio.current_time() >= deadline - CLOCK_SLACK:
            self._fail(span, "timeout", None)
        else:
            span.set_attribute("reactor.cancelled", True)

    def _fail(self, span: "Span", kind: str, text: str | None) -> None:
        span.set_attribute("error.type", kind)
        span.set_status(self._trace.StatusCode.ERROR, text if self._content else None)

    def _shows_content(self, span: "Span") -> bool:
        return self._content and span.is_recording()
