"""OpenAI's Chat Completions API, which most other servers speak too: the requests."""

from collections.abc import Sequence
from typing import Any

import msgspec

from reactor import Image, Message, ModelRequest, Reply
from reactor_handlers.models.adapter import instructions_of
from reactor_handlers.models.images import url_of
from reactor_handlers.models.layout import without
from reactor_handlers.models.openai_chat_stream import ChatReader
from reactor_handlers.models.openai_sdk import OpenAIAdapter, answer_format, function_of
from reactor_handlers.models.transcript import Converted, Ids, Json, result_text, safe_name, user_text


class OpenAIChat(OpenAIAdapter):
    """A model on the Chat Completions API: OpenAI's, or that of Ollama, vLLM, llama.cpp or OpenRouter.

    Args:
        name: The model's name on its server.
        client: An `openai.AsyncOpenAI` of your own, in place of `base_url` and `api_key`.
        base_url: By default `OPENAI_BASE_URL`, or else OpenAI's.
        api_key: By default `OPENAI_API_KEY`. With a base URL it is optional.
        settings: Fields for every request, such as `temperature` or `reasoning_effort`.
    """

    _api = "openai-chat"
    _serves_without_key = True

    def _open(self, client: Any, **arguments: Any) -> Any:
        return client.chat.completions.with_streaming_response.create(messages=[], **arguments)

    async def _ask(
        self, client: Any, request: ModelRequest, converted: Converted, thinking_from: int
    ) -> Reply:
        body = {
            "messages": self._messages(request, converted),
            "tools": [{"type": "function", "function": function_of(tool)} for tool in request.tools],
            "stream_options": {"include_usage": True},
            "response_format": self._response_format(request),
        }
        reader = ChatReader()
        await self._read(client, self._with_settings(body, request), reader, request)
        return reader.reply(self.provider, self.name)

    def _response_format(self, request: ModelRequest) -> Json | None:
        # Other servers hold every token to the format, which would leave the model no way to call a tool.
        calls_barred = not request.tools or request.tool_choice == "none"
        if (wanted := answer_format(request)) and (calls_barred or self.provider.endswith("@api.openai.com")):
            return {"type": "json_schema", "json_schema": wanted}
        return None

    def _messages(self, request: ModelRequest, converted: Converted) -> list[Json]:
        instructions = instructions_of(request)
        messages = [{"role": "system", "content": instructions}] if instructions else []
        pictures: list[Json] = []  # Only a user's message can hold a tool's, and it must follow the batch.
        for parts in converted:
            if parts and parts[0]["role"] == "tool":
                messages.append(parts[0])
                pictures += parts[1:]
            else:
                messages += pictures + parts
                pictures = []
        return messages + pictures

    def _convert(self, message: Message, ids: Ids) -> list[Json]:
        if message.role == "user":
            return [_user(user_text(message), message.images)]
        if message.role == "tool":
            result = {"role": "tool", "tool_call_id": ids[0], "content": result_text(message)}
            caption = f"Returned by tool call {ids[0]}, and not sent by the user:"
            return [result, _user(caption, message.images)] if message.images else [result]
        return self._assistant(message, ids) if message.text.strip() or message.tool_calls else []

    def _assistant(self, reply: Reply, ids: Ids) -> list[Json]:
        own = self._is_own(reply)
        fields = {name: value for block in reply.blocks if own for name, value in block.items()}
        message: Json = fields | {"role": "assistant", "content": reply.text or None}
        for call, call_id in zip(reply.tool_calls, ids, strict=True):
            extra = (own and call.extra) or {}
            function = {"name": safe_name(call), "arguments": msgspec.json.encode(call.arguments).decode()}
            sent = {"id": call_id, "type": "function", "function": extra.get("function", {}) | function}
            message.setdefault("tool_calls", []).append(sent | without(extra, *sent))
        return [message]


def _user(text: str, images: Sequence[Image]) -> Json:
    parts: list[Json] = [{"type": "text", "text": text}] if text else []
    parts += [{"type": "image_url", "image_url": {"url": url_of(image)}} for image in images]
    return {"role": "user", "content": parts if images else text}
