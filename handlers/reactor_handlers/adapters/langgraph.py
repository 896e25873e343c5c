"""Marks a LangGraph agent's model calls and tool calls in the current tracked turn."""

import dataclasses
import json
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from reactor import Reply, ToolCall, ToolError, ToolResult, TrackedTurn, Usage
from reactor_handlers.adapters.requests import added_instructions
from reactor_handlers.extras import needs_extra

with needs_extra("langgraph"):
    from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse
    from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage
    from langchain_core.runnables import Runnable
    from langgraph.prebuilt.tool_node import ToolCallRequest
    from langgraph.types import Command

__all__ = ["Tracking"]

_Outcome = ToolMessage | Command[Any]


class Tracking(AgentMiddleware[Any, Any, Any]):
    """Middleware: `create_agent(model, tools, middleware=[Tracking()])`. Run it inside `tracker.turn()`.

    A graph of your own uses `ask` in its model node, and `ToolNode(tools, awrap_tool_call=...)`.
    """

    async def ask(self, model: Runnable[Any, Any], messages: Sequence[BaseMessage]) -> list[BaseMessage]:
        """Call a chat model as a tracked step. Returns the messages to add to the graph's state."""

        async def request(instructions: str, added: list[BaseMessage]) -> ModelResponse[Any]:
            first = [SystemMessage(instructions)] if instructions else []
            return ModelResponse([await model.ainvoke([*first, *messages, *added])])

        return (await _answer(request)).result

    async def awrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]],
    ) -> ModelResponse[Any]:
        async def again(instructions: str, added: list[Any]) -> ModelResponse[Any]:
            changed = request.override(messages=[*request.messages, *added]) if added else request
            if instructions:
                whole = "\n\n".join(filter(None, [request.system_prompt, instructions]))
                changed = changed.override(system_message=SystemMessage(whole))
            return await handler(changed)

        return await _answer(again)

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[_Outcome]]
    ) -> _Outcome:
        asked = request.tool_call
        call = ToolCall(asked["id"] or "", asked["name"], asked["args"])
        try:
            async with TrackedTurn.current().tool_call(call) as use:
                outcome = await handler(request.override(tool_call={**asked, "args": use.arguments}))
                message = _tool_message(outcome, call)
                failed = message is not None and message.status == "error"
                text = str(message.text) if message else ""
                use.provide(ToolResult(text=text, status="error" if failed else "ok"))
        except ToolError as refusal:
            return ToolMessage(str(refusal), tool_call_id=call.id, name=call.name, status="error")
        if message and use.result.text != text:
            message.content = use.result.text
        return outcome


async def _answer(
    request: Callable[[str, list[BaseMessage]], Awaitable[ModelResponse[Any]]],
) -> ModelResponse[Any]:
    """Take steps until one gives a reply that hooks let stand. The table's limits end the loop."""
    turn = TrackedTurn.current()
    added: list[BaseMessage] = []
    while True:
        try:
            async with turn.model_step() as step:
                response = await request(added_instructions(turn, step), added)
                message = next(each for each in response.result if isinstance(each, AIMessage))
                typed = response.structured_response is not None and bool(message.tool_calls)
                step.provide(said := _reply(message, typed))
        except TimeoutError:
            continue
        if step.reply.text != said.text or step.reply.tool_calls != said.tool_calls:
            calls = [{"id": c.id, "name": c.name, "args": c.arguments} for c in step.reply.tool_calls]
            kept = AIMessage(
                step.reply.text, tool_calls=calls, id=message.id, usage_metadata=message.usage_metadata
            )
            response = ModelResponse([kept])
        added += response.result
        if step.feedback is None:
            return dataclasses.replace(response, result=added)
        added.append(HumanMessage(step.feedback))


def _reply(message: AIMessage, typed: bool) -> Reply:
    """A typed answer comes as a call, but to the table it is the answer."""
    used = message.usage_metadata
    usage = Usage(used["input_tokens"], used["output_tokens"]) if used else None
    if typed:
        return Reply(json.dumps(message.tool_calls[0]["args"]), usage=usage)
    calls = tuple(ToolCall(call["id"] or "", call["name"], call["args"]) for call in message.tool_calls)
    return Reply(str(message.text), calls, usage, message.response_metadata.get("model_name"))


def _tool_message(outcome: object, call: ToolCall) -> ToolMessage | None:
    """The call's answer, which a tool may put inside a command, or a list of them."""
    if isinstance(outcome, ToolMessage):
        return outcome if outcome.tool_call_id == call.id else None
    if isinstance(outcome, Command):
        return _tool_message(outcome.update, call)
    parts = outcome.values() if isinstance(outcome, dict) else outcome if isinstance(outcome, list) else ()
    return next(filter(None, (_tool_message(part, call) for part in parts)), None)
