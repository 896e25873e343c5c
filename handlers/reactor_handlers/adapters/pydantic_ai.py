"""Marks a Pydantic AI agent's model requests and tool calls in the current tracked turn."""

import dataclasses
from typing import Any

from reactor import Reply, ToolCall, ToolError, ToolResult, TrackedTurn, Usage
from reactor_handlers.adapters.requests import added_instructions
from reactor_handlers.extras import needs_extra

with needs_extra("pydantic-ai"):
    from pydantic import ValidationError
    from pydantic_ai import ModelRetry, RunContext, ToolDefinition
    from pydantic_ai.capabilities import (
        AbstractCapability,
        WrapModelRequestHandler,
        WrapToolExecuteHandler,
        WrapToolValidateHandler,
    )
    from pydantic_ai.exceptions import ToolFailed, ToolFailedError, ToolRetryError
    from pydantic_ai.messages import (
        InstructionPart,
        ModelResponse,
        TextPart,
        ToolCallPart,
        ToolReturn,
        ToolReturnPart,
    )
    from pydantic_ai.models import ModelRequestContext

__all__ = ["Tracking"]


class Tracking(AbstractCapability[Any]):
    """A capability: `Agent(model, capabilities=[Tracking()])`. Run that agent inside `tracker.turn()`."""

    def __init__(self) -> None:
        self._validators: dict[str, WrapToolValidateHandler] = {}

    async def for_run(self, ctx: RunContext[Any]) -> "Tracking":
        return Tracking()

    async def wrap_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, handler: WrapModelRequestHandler
    ) -> ModelResponse:
        turn, parameters = TrackedTurn.current(), request_context.model_request_parameters
        async with turn.model_step() as step:
            if added := added_instructions(turn, step):
                parts = [*(parameters.instruction_parts or ()), InstructionPart(added, dynamic=True)]
                request_context.model_request_parameters = dataclasses.replace(
                    parameters, instruction_parts=parts
                )
            response = await handler(request_context)
            output = _output_call(response, {tool.name for tool in parameters.output_tools})
            step.provide(said := _reply(response, output))
        if step.feedback is not None:
            raise ModelRetry(step.feedback)
        return _as_kept(response, output, said, step.reply)

    async def wrap_tool_validate(
        self,
        ctx: RunContext[Any],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: str | dict[str, Any],
        handler: WrapToolValidateHandler,
    ) -> dict[str, Any]:
        self._validators[call.tool_call_id] = handler  # For arguments that a hook replaces.
        try:
            return await handler(args)
        except (ValidationError, ModelRetry, ToolFailed) as error:
            TrackedTurn.current().skip(_call(call), str(error))
            raise

    async def wrap_tool_execute(
        self,
        ctx: RunContext[Any],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: dict[str, Any],
        handler: WrapToolExecuteHandler,
    ) -> Any:
        validate, asked = self._validators.pop(call.tool_call_id), _call(call)
        value, failure = None, None
        try:
            async with TrackedTurn.current().tool_call(asked) as use:
                try:
                    if use.arguments != asked.arguments:
                        args = await validate(use.arguments)
                    value = await handler(args)
                    text = _text(call, value)
                except (ValidationError, ModelRetry, ToolFailed, ToolRetryError, ToolFailedError) as error:
                    text, failure = str(error), error
                use.provide(ToolResult(text=text, status="error" if failure else "ok"))
        except ToolError as refusal:
            raise ToolFailed(str(refusal)) from None
        if failure:
            raise failure if use.result.text == text else ToolFailed(use.result.text)
        return value if use.result.text == text else use.result.text


def _call(part: ToolCallPart) -> ToolCall:
    return ToolCall(part.tool_call_id, part.tool_name, part.args_as_dict())


def _text(call: ToolCallPart, value: Any) -> str:
    content = value.return_value if isinstance(value, ToolReturn) else value
    return ToolReturnPart(call.tool_name, content, call.tool_call_id).model_response_str()


def _output_call(response: ModelResponse, output_tools: set[str]) -> ToolCallPart | None:
    """A typed answer comes as a call, but to the table it is the answer."""
    calls = response.tool_calls
    return calls[0] if calls and all(call.tool_name in output_tools for call in calls) else None


def _reply(response: ModelResponse, output: ToolCallPart | None) -> Reply:
    used = response.usage
    return Reply(
        output.args_as_json_str() if output else response.text or "",
        () if output else tuple(map(_call, response.tool_calls)),
        Usage(used.input_tokens, used.output_tokens, used.cache_read_tokens, used.cache_write_tokens),
        response.model_name,
        stop_reason=response.finish_reason,
    )


def _as_kept(response: ModelResponse, output: ToolCallPart | None, said: Reply, kept: Reply) -> ModelResponse:
    """The response, with whatever hooks changed in it."""
    parts = list(response.parts)
    if output and kept.text != said.text:
        parts[parts.index(output)] = dataclasses.replace(output, args=kept.text)
    elif kept.text != said.text:
        parts = [part for part in parts if not isinstance(part, TextPart | ToolCallPart)]
        parts += [TextPart(kept.text)] if kept.text else []
        parts += response.tool_calls
    if kept.tool_calls != said.tool_calls:
        parts = [part for part in parts if not isinstance(part, ToolCallPart)]
        parts += [ToolCallPart(call.name, call.arguments, call.id) for call in kept.tool_calls]
    return response if parts == list(response.parts) else dataclasses.replace(response, parts=parts)
