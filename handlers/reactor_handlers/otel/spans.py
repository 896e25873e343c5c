"""Wraps an agent's turns, model and tools in spans."""

import contextlib
import dataclasses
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
from reactor.calling import maybe_await
from reactor_handlers.extras import needs_extra
from reactor_handlers.otel import conventions
from reactor_handlers.otel.conventions import Attributes, as_text, without_none

if TYPE_CHECKING:
    from opentelemetry.trace import Span, TracerProvider

T = TypeVar("T")
CLOCK_TOLERANCE = 0.02  # A loop may fire a timer one tick of its clock early.
Compaction = Callable[[ModelRequest, Any], Awaitable[Summary | None]]


def traced(
    agent: Agent[T], *, tracer_provider: "TracerProvider | None" = None, content: bool = False
) -> Agent[T]:
    """An agent like this one, whose turns, model steps and tool calls are spans in the sender's trace.

    Args:
        agent: The agent to trace. Its children are traced only if `traced` is called on them too.
        tracer_provider: By default the global one.
        content: Also record instructions, messages, arguments, results and the text of errors.
    """
    if not isinstance(agent, Agent):
        raise BuildError(f"agent must be an Agent, got {type(agent).__name__}")
    if any(getattr(hook.function, "__func__", None) is _Tracing.turn for hook in agent.hooks):
        raise BuildError(f"{agent.name} is traced already")
    tracing = _Tracing(agent, tracer_provider, content)
    compaction = agent.compaction
    if compaction:
        compaction = tracing.compaction(compaction)
    return agent.replace(
        model=tracing.model(agent.model),
        tools=[tracing.tool(each) for each in agent.tools],
        hooks=[around_turn(tracing.turn), *agent.hooks],
        compaction=compaction,
    )


class _Tracing:
    """Owns one agent's tracer, and makes the wrappers that `traced` puts around the agent's parts.

    The turn's span is current while the turn's jobs start, so their spans become its children.
    """

    def __init__(self, agent: Agent[Any], provider: "TracerProvider | None", content: bool) -> None:
        with needs_extra("otel"):
            from opentelemetry import context, trace
        self._trace = trace
        self._context = context
        self._content = content
        self._name = agent.name
        self._tracer = trace.get_tracer("agent-reactor", tracer_provider=provider)
        name = getattr(agent.model, "name", None)
        self._model_attributes = {
            "gen_ai.request.model": name if isinstance(name, str) else None,
            "gen_ai.provider.name": conventions.provider_name(getattr(agent.model, "provider", None)),
            "gen_ai.output.type": "text" if agent.output is None else "json",
        }

    def turn(self, ctx: RunContext) -> Generator[None, Result[Any] | None, None]:
        """The `around_turn` hook. It is sent the turn's result, or None if the turn is suspended."""
        attributes = {"gen_ai.agent.name": self._name, "gen_ai.conversation.id": ctx.session_id}
        # A model is not given a `RunContext`, so its wrapper reads the session's id from here.
        self._context.attach(self._context.set_value("reactor.session", ctx.session_id))
        with self._span("invoke_agent", self._name, self._model_attributes | attributes) as span:
            result = yield
            if result is None:
                span.set_attribute("reactor.outcome", "suspended")
                return
            ended = {"reactor.outcome": result.outcome, "reactor.steps": result.steps}
            span.set_attributes(without_none(conventions.usage_attributes(result.usage) | ended))
            if result.outcome not in ("done", "interrupted"):
                self._set_error(span, result.outcome, result.error)

    def model(self, model: Model) -> Model:
        async def step(request: ModelRequest) -> Reply:
            attributes = self._model_attributes | {
                "gen_ai.conversation.id": self._context.get_value("reactor.session")
            }
            with self._span("chat", attributes["gen_ai.request.model"], attributes) as span:
                if self._records_content(span):
                    span.set_attributes(without_none(conventions.request_content(request)))
                reply: Reply = await maybe_await(model(request))
                if isinstance(reply, Reply):  # The agent itself reports any other value as an error.
                    span.set_attributes(without_none(conventions.reply_attributes(reply)))
                    if self._records_content(span):
                        span.set_attributes(conventions.reply_content(reply))
                return reply

        return step

    def tool(self, tool: Tool) -> Tool:
        inner = tool.run
        if inner is None:  # The application runs this tool itself.
            return tool

        async def run(arguments: dict[str, Any], ctx: RunContext) -> Any:
            attributes = {
                "gen_ai.tool.name": tool.name,
                "gen_ai.tool.type": "function",
                "gen_ai.tool.call.id": ctx.call_id,
                "gen_ai.conversation.id": ctx.session_id,
            }
            with self._span("execute_tool", tool.name, attributes, ctx.deadline) as span:
                if self._records_content(span):
                    span.set_attribute("gen_ai.tool.call.arguments", as_text(arguments))
                result = await inner(arguments, ctx)
                shown = result.text if isinstance(result, ToolResult) else result
                if isinstance(result, ToolResult) and result.status != "ok":
                    self._set_error(span, "tool_error", result.text)
                elif self._records_content(span):
                    span.set_attribute("gen_ai.tool.call.result", as_text(shown))
                return result

        return dataclasses.replace(tool, run=run)

    def compaction(self, compaction: Compaction) -> Compaction:
        async def compact(request: ModelRequest, reason: Any) -> Summary | None:
            # This is called before every step, and usually does nothing. So the span is made afterwards,
            # with the earlier start time, and only if there was a summary or an error.
            start_time = time.time_ns()
            try:
                summary = await compaction(request, reason)
            except BaseException as error:
                span = self._compaction_span(reason, start_time, None)
                self._record_exception(span, error, None)
                span.end()
                raise
            if summary:
                self._compaction_span(reason, start_time, summary).end()
            return summary

        return compact

    def _compaction_span(self, reason: Any, start_time: int, summary: Summary | None) -> "Span":
        usage = conventions.usage_attributes(getattr(summary, "usage", None))
        attributes = without_none({"reactor.compaction.reason": reason} | usage)
        return self._tracer.start_span(f"compact {self._name}", attributes=attributes, start_time=start_time)

    @contextlib.contextmanager
    def _span(
        self, operation: str, subject: str | None, attributes: Attributes, deadline: float | None = None
    ) -> Iterator["Span"]:
        kinds = self._trace.SpanKind
        with self._tracer.start_as_current_span(
            f"{operation} {subject}" if subject else operation,
            kind=kinds.CLIENT if operation == "chat" else kinds.INTERNAL,
            attributes=without_none({"gen_ai.operation.name": operation} | attributes),
            record_exception=False,  # An error's text may quote a message.
            set_status_on_exception=False,
        ) as span:
            try:
                yield span
            except BaseException as error:
                self._record_exception(span, error, deadline)
                raise

    def _record_exception(self, span: "Span", error: BaseException, deadline: float | None) -> None:
        """Mark a span as failed or cancelled. A cancellation at the deadline counts as a timeout."""
        if isinstance(error, Exception):
            self._set_error(span, type(error).__qualname__, str(error))
        elif deadline is not None and anyio.current_time() >= deadline - CLOCK_TOLERANCE:
            self._set_error(span, "timeout", None)
        else:
            span.set_attribute("reactor.cancelled", True)

    def _set_error(self, span: "Span", kind: str, text: str | None) -> None:
        span.set_attribute("error.type", kind)
        span.set_status(self._trace.StatusCode.ERROR, text if self._content else None)

    def _records_content(self, span: "Span") -> bool:
        return self._content and span.is_recording()
