"""Anthropic's Messages API: builds the requests. `anthropic_stream.py` reads the responses."""

import copy
from collections.abc import AsyncGenerator
from typing import Any

from reactor import Image, Message, ModelError, ModelRequest, Reply, Tool, ToolResult
from reactor_handlers.extras import needs_extra
from reactor_handlers.models import failures
from reactor_handlers.models.adapter import Adapter
from reactor_handlers.models.anthropic_stream import MessagesReader
from reactor_handlers.models.api import Attempt, ProviderAPI, system_prompt
from reactor_handlers.models.blocks import THINKING_DROPPED, fill_placeholders, without
from reactor_handlers.models.clients import client_options, missing_key_error
from reactor_handlers.models.images import base64_of
from reactor_handlers.models.schemas import as_plain_object
from reactor_handlers.models.transcript import CallIds, Converted, Json, result_text, safe_name, user_text

_MAX_ANSWER_TOKENS = 16_384
_MAX_PAUSES = 20
_THINKING_TYPES = ("thinking", "redacted_thinking")


class MessagesAPI(ProviderAPI):
    """The Messages format."""

    name = "anthropic"
    package = "anthropic"
    stale_thinking_errors = (failures.ThinkingSignatureError,)

    @classmethod
    def new_client(cls, model: str, base_url: str | None, api_key: str | None) -> Any:
        with needs_extra("anthropic"):
            import anthropic
        try:
            client = anthropic.AsyncAnthropic(base_url=base_url, api_key=api_key, **client_options(anthropic))
        except anthropic.AnthropicError as error:  # With no key, the SDK has tried to load a profile.
            raise ModelError(f"{missing_key_error(model, cls.package)} ({error})") from None
        if not (client.api_key or client.auth_token or client.credentials):
            raise missing_key_error(model, cls.package)
        return client

    def convert(self, message: Message, call_ids: CallIds) -> list[Json]:
        if message.role == "user":
            content = [*map(_image_block, message.images), *_text_blocks(user_text(message))]
            return [{"role": "user", "content": content}]
        if message.role == "tool":
            return [{"role": "user", "content": [_result_block(message, call_ids[0])]}]

        reply = message
        if not self.is_own_reply(reply):
            reply = Reply(reply.text, reply.tool_calls)
        parts: list[Json] = []
        if THINKING_DROPPED in reply.blocks:
            parts.append(THINKING_DROPPED)
        content = _assistant_content(reply, call_ids)
        if content:
            parts.append({"role": "assistant", "content": content})
        return parts

    async def ask(self, attempt: Attempt) -> Reply:
        """Get a reply. The server may pause while it runs its own tools, and is then asked to continue."""
        messages = _alternating_messages(attempt.converted, attempt.thinking_from)
        body = self._body(attempt.request, messages)
        reader = MessagesReader()
        continuation: Json = {}
        for _ in range(_MAX_PAUSES):
            await self.read_stream(attempt, body | continuation, reader)
            stop_reason = reader.end_message()
            if stop_reason != "pause_turn":
                return reader.reply(self.provider, attempt.model)
            continuation = {"messages": [*body["messages"], {"role": "assistant", "content": reader.content}]}
            if reader.container:
                continuation["container"] = reader.container
        raise ModelError(f"the server paused {_MAX_PAUSES} times in one reply")

    async def events(self, attempt: Attempt, body: Json) -> AsyncGenerator[Any, None]:
        import anthropic

        # The SDK requires `max_tokens` and `messages`, but `extra_body` overrides them. Sent that way, a
        # setting reaches the server even if the SDK has no argument for it.
        async with attempt.client.messages.with_streaming_response.create(
            model=attempt.model,
            max_tokens=body.get("max_tokens"),
            messages=[],
            stream=True,
            extra_body=body,
            **self.sdk_options,
        ) as response:
            content_type = response.headers.get("content-type", "")
            if content_type.startswith(("text/html", "application/json")):
                raise failures.not_a_stream(self.address, content_type)
            async for event in await response.parse(to=anthropic.AsyncStream[object]):
                yield event

    def _body(self, request: ModelRequest, messages: list[Json]) -> Json:
        thinking_budget = (self.settings.get("thinking") or {}).get("budget_tokens", 0)
        body: Json = {
            "system": _text_blocks(system_prompt(request)) or None,
            "messages": messages,
            "tools": [_tool_definition(tool) for tool in request.tools],
            "output_config": _output_config(request.output_schema),
            "max_tokens": _MAX_ANSWER_TOKENS + thinking_budget,
            "cache_control": {"type": "ephemeral"},
        }
        body = self.with_settings(body, request, no_tools_choice={"type": "none"})

        # `cache_control` is in the body only so that a setting can change it. It is sent on blocks.
        cache_control = body.pop("cache_control", None)
        if cache_control and messages:
            last = messages[-1]
            content = _with_cache_control(last["content"], cache_control)
            body["messages"] = [*messages[:-1], last | {"content": content}]
            if isinstance(body.get("system"), list):
                body["system"] = _with_cache_control(body["system"], cache_control)

        # The API does not let thinking start in the middle of a turn, such as one that another model began.
        if body.get("thinking", {}).get("type") == "enabled" and _turn_began_without_thinking(messages):
            del body["thinking"]
        return body


class Anthropic(Adapter):
    """A model on Anthropic's Messages API.

    Args:
        name: The model's name.
        client: An `anthropic.AsyncAnthropic` of your own, in place of `base_url` and `api_key`.
        base_url: By default `ANTHROPIC_BASE_URL`, or else Anthropic's.
        api_key: By default `ANTHROPIC_API_KEY`, or the SDK's other credentials.
        settings: Fields for every request, such as `thinking={"type": "adaptive"}`. By default `max_tokens`
            is 16,384 more than any thinking budget. `cache_control` is put on the instructions and the last
            message; None turns that off.
    """

    _api_type = MessagesAPI


# Messages


def _assistant_content(reply: Reply, call_ids: CallIds) -> list[Json]:
    answered_ids = {block.get("tool_use_id") for block in reply.blocks}
    content = []
    for block, text, call_index in fill_placeholders(reply, "text", "tool_use"):
        if text is not None:
            block = block | {"text": text}
        elif call_index is not None:
            call = reply.tool_calls[call_index]
            block = block | {"id": call_ids[call_index], "name": safe_name(call), "input": call.arguments}
        elif block["type"] == "server_tool_use" and block["id"] not in answered_ids and not reply.tool_calls:
            continue  # The reply was cut off before the server ran its tool.
        content.append(block)
    while content and content[-1]["type"] in _THINKING_TYPES:  # A message may not end with thinking.
        content.pop()
    return content


def _alternating_messages(converted: Converted, thinking_from: int) -> list[Json]:
    """The messages as the API requires them: the user's is first, and neighbours of one role are merged."""
    messages: list[Json] = []
    for index, parts in enumerate(converted):
        if not parts or parts[-1] is THINKING_DROPPED:
            continue
        message = parts[-1]
        if index < thinking_from and message["role"] == "assistant":
            content = [block for block in message["content"] if block["type"] not in _THINKING_TYPES]
            message = message | {"content": content}
        if messages and messages[-1]["role"] == message["role"]:
            messages[-1] = message | {"content": messages[-1]["content"] + message["content"]}
        else:
            messages.append(message)
    if messages and messages[0]["role"] != "user":
        messages.insert(0, {"role": "user", "content": _text_blocks("(start of the conversation)")})
    return messages


def _turn_began_without_thinking(messages: list[Json]) -> bool:
    """Whether the user's last message has been followed by a reply that does not open with thinking."""
    opening_type = None
    for message in reversed(messages):
        first_type = message["content"][0]["type"]
        if message["role"] == "assistant":
            opening_type = first_type
        elif first_type != "tool_result":
            break
    return opening_type is not None and opening_type not in _THINKING_TYPES


# Blocks


def _text_blocks(text: str) -> list[Json]:
    """One text block, or none for blank text, which the API rejects."""
    if not text.strip():
        return []
    return [{"type": "text", "text": text}]


def _image_block(image: Image) -> Json:
    if image.url:
        return {"type": "image", "source": {"type": "url", "url": image.url}}
    source = {"type": "base64", "media_type": image.media_type, "data": base64_of(image)}
    return {"type": "image", "source": source}


def _result_block(result: ToolResult, call_id: str) -> Json:
    return {
        "type": "tool_result",
        "tool_use_id": call_id,
        "content": [*_text_blocks(result_text(result)), *map(_image_block, result.images)],
        # A result that is flagged as an error may hold only text. The text gives the status in any case.
        "is_error": result.status != "ok" and not result.images,
    }


def _with_cache_control(blocks: list[Json], cache_control: Json) -> list[Json]:
    return [*blocks[:-1], blocks[-1] | {"cache_control": cache_control}]


# Schemas


def _tool_definition(tool: Tool) -> Json:
    schema = as_plain_object(tool.parameters)
    return {"name": tool.name, "description": tool.description, "input_schema": schema}


def _output_config(schema: Json | None) -> Json | None:
    """Have the API enforce a typed answer, unless its subset of JSON Schema would forbid right answers."""
    from anthropic import transform_schema

    if schema is None or not _is_enforceable(without(schema, "$defs"), schema.get("$defs", {})):
        return None
    try:
        enforced = transform_schema(copy.deepcopy(schema))
    except (ValueError, TypeError):  # Some part of the schema allows any type.
        return None
    return {"format": {"type": "json_schema", "schema": enforced}}


def _is_enforceable(node: Any, definitions: Json) -> bool:
    """Whether a schema has no mapping, no tuple and no recursion."""
    if isinstance(node, list):
        return all(_is_enforceable(item, definitions) for item in node)
    if not isinstance(node, dict):
        return True
    reference = node.get("$ref")
    if isinstance(reference, str):
        # A definition is hidden while its own body is checked, so a recursive reference is not found.
        name = reference.rpartition("/")[2]
        return name in definitions and _is_enforceable(definitions[name], without(definitions, name))
    is_tuple = "prefixItems" in node
    is_mapping = node.get("type") == "object" and "properties" not in node
    if is_tuple or is_mapping:
        return False
    return _is_enforceable(list(node.values()), definitions)
