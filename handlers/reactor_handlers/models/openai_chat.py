"""OpenAI's Chat Completions API, which most other servers speak too: builds the requests.

`openai_chat_stream.py` reads the responses.
"""

from collections.abc import Sequence
from typing import Any

import msgspec

from reactor import Image, Message, ModelRequest, Reply, ToolCall, ToolResult
from reactor_handlers.models.adapter import Adapter
from reactor_handlers.models.api import Attempt, system_prompt
from reactor_handlers.models.blocks import without
from reactor_handlers.models.images import url_of
from reactor_handlers.models.openai_chat_stream import ChatReader
from reactor_handlers.models.openai_sdk import OpenAIAPI, answer_format, function_definition
from reactor_handlers.models.transcript import CallIds, Converted, Json, result_text, safe_name, user_text


class ChatCompletionsAPI(OpenAIAPI):
    """The Chat Completions format."""

    name = "openai-chat"
    allows_keyless_servers = True

    def open_response(self, client: Any, **arguments: Any) -> Any:
        return client.chat.completions.with_streaming_response.create(messages=[], **arguments)

    def convert(self, message: Message, call_ids: CallIds) -> list[Json]:
        if message.role == "user":
            return [_user_message(user_text(message), message.images)]
        if message.role == "tool":
            return _result_messages(message, call_ids[0])
        if not (message.text.strip() or message.tool_calls):
            return []
        return [self._assistant_message(message, call_ids)]

    async def ask(self, attempt: Attempt) -> Reply:
        request = attempt.request
        body = {
            "messages": _all_messages(request, attempt.converted),
            "tools": [{"type": "function", "function": function_definition(tool)} for tool in request.tools],
            "stream_options": {"include_usage": True},
            "response_format": self._response_format(request),
        }
        reader = ChatReader()
        await self.read_stream(attempt, self.with_settings(body, request), reader)
        return reader.reply(self.provider, attempt.model)

    def _response_format(self, request: ModelRequest) -> Json | None:
        json_schema = answer_format(request)
        if json_schema is None:
            return None
        # Other servers hold every token to the format, which would leave the model no way to call a tool.
        may_call_tools = bool(request.tools) and request.tool_choice != "none"
        if may_call_tools and self.host != "api.openai.com":
            return None
        return {"type": "json_schema", "json_schema": json_schema}

    def _assistant_message(self, reply: Reply, call_ids: CallIds) -> Json:
        # A server's own fields, such as its reasoning, go back only to that server.
        is_own = self.is_own_reply(reply)
        message: Json = {}
        if is_own:
            for block in reply.blocks:
                message.update(block)
        message["role"] = "assistant"
        message["content"] = reply.text or None
        for call, call_id in zip(reply.tool_calls, call_ids, strict=True):
            extra = call.extra if is_own else None
            message.setdefault("tool_calls", []).append(_tool_call(call, call_id, extra or {}))
        return message


class OpenAIChat(Adapter):
    """A model on the Chat Completions API: OpenAI's, or that of Ollama, vLLM, llama.cpp or OpenRouter.

    Args:
        name: The model's name on its server.
        client: An `openai.AsyncOpenAI` of your own, in place of `base_url` and `api_key`.
        base_url: By default `OPENAI_BASE_URL`, or else OpenAI's.
        api_key: By default `OPENAI_API_KEY`. With a base URL it is optional.
        settings: Fields for every request, such as `temperature` or `reasoning_effort`.
    """

    _api_type = ChatCompletionsAPI


def _all_messages(request: ModelRequest, converted: Converted) -> list[Json]:
    messages: list[Json] = []
    instructions = system_prompt(request)
    if instructions:
        messages.append({"role": "system", "content": instructions})

    # Nothing may come between the results of one batch of calls, so their images wait until it ends.
    image_messages: list[Json] = []
    for parts in converted:
        if parts and parts[0]["role"] == "tool":
            messages.append(parts[0])
            image_messages += parts[1:]
        else:
            messages += image_messages + parts
            image_messages = []
    return messages + image_messages


def _user_message(text: str, images: Sequence[Image]) -> Json:
    if not images:
        return {"role": "user", "content": text}
    parts: list[Json] = [{"type": "text", "text": text}] if text else []
    parts += [{"type": "image_url", "image_url": {"url": url_of(image)}} for image in images]
    return {"role": "user", "content": parts}


def _result_messages(result: ToolResult, call_id: str) -> list[Json]:
    """A tool's message, and then any images in a user's message, the only kind that can hold them."""
    messages: list[Json] = [{"role": "tool", "tool_call_id": call_id, "content": result_text(result)}]
    if result.images:
        caption = f"Returned by tool call {call_id}, and not sent by the user:"
        messages.append(_user_message(caption, result.images))
    return messages


def _tool_call(call: ToolCall, call_id: str, extra: Json) -> Json:
    function = {"name": safe_name(call), "arguments": msgspec.json.encode(call.arguments).decode()}
    fields = {"id": call_id, "type": "function", "function": extra.get("function", {}) | function}
    return fields | without(extra, *fields)
