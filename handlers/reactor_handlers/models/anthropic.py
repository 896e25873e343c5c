"""Anthropic's Messages API: the requests."""

import re
from collections.abc import AsyncGenerator
from typing import Any

from reactor import Image, Message, ModelError, ModelRequest, Reply
from reactor_handlers.extras import needs_extra
from reactor_handlers.models.adapter import Adapter, instructions_of, transport_options
from reactor_handlers.models.anthropic_stream import MessagesReader
from reactor_handlers.models.images import base64_of
from reactor_handlers.models.layout import AFRESH, laid_out, without
from reactor_handlers.models.schemas import parameters_of
from reactor_handlers.models.transcript import Converted, Ids, Json, result_text, safe_name, user_text

_MAX_TOKENS = 16_384
_MOST_PAUSES = 20
_THINKING = ("thinking", "redacted_thinking")


class Anthropic(Adapter):
    """A model on Anthropic's Messages API.

    Args:
        name: The model's name.
        client: An `anthropic.AsyncAnthropic` of your own, in place of `base_url` and `api_key`.
        base_url: By default `ANTHROPIC_BASE_URL`, or else Anthropic's.
        api_key: By default `ANTHROPIC_API_KEY`, or the SDK's other credentials.
        settings: Fields for every request, such as `thinking={"type": "adaptive"}`. `max_tokens` is
            16,384 more than any thinking budget. `cache_control` is put on the instructions and the last
            message; None turns that off.
    """

    _api = "anthropic"
    _prefix = "ANTHROPIC"
    # Compaction, a hook or new instructions have changed the history that it was signed with.
    _stale_thinking = re.compile(r"^HTTP 400.*Invalid `\w+` in `(redacted_)?thinking` block")

    def _new_client(self, **options: Any) -> Any:
        with needs_extra("anthropic"):
            import anthropic
        try:
            client = anthropic.AsyncAnthropic(**options, **transport_options(anthropic))
        except anthropic.AnthropicError as error:  # With no key, it has looked for a profile.
            raise ModelError(f"{self._no_key()} ({error})") from None
        if not (client.api_key or client.auth_token or client.credentials):
            raise self._no_key()
        return client

    async def _events(self, client: Any, body: Json) -> AsyncGenerator[Any, None]:
        import anthropic

        # As `extra_body`, a setting reaches the server even if the SDK has no argument for it.
        required: Json = {
            "model": self.name,
            "max_tokens": body.get("max_tokens"),
            "messages": [],
            "stream": True,
        }
        create = client.messages.with_streaming_response.create
        async with create(**required, extra_body=body, **self._options) as raw:
            if (kind := raw.headers.get("content-type", "")).startswith(("text/html", "application/json")):
                raise ModelError(f"{self._address} did not answer with a stream (check the base URL): {kind}")
            async for event in await raw.parse(to=anthropic.AsyncStream[object]):
                yield event

    async def _ask(
        self, client: Any, request: ModelRequest, converted: Converted, thinking_from: int
    ) -> Reply:
        """Ask, and ask on for as long as the server pauses in running tools of its own."""
        body, reader = self._body(request, _messages(converted, thinking_from)), MessagesReader()
        resumed: Json = {}
        for _ in range(_MOST_PAUSES):
            await self._read(client, body | resumed, reader, request)
            if reader.end_message() != "pause_turn":
                return reader.reply(self.provider, self.name)
            resumed = {"messages": [*body["messages"], {"role": "assistant", "content": reader.content}]}
            resumed |= {"container": reader.container} if reader.container else {}
        raise ModelError(f"the server paused {_MOST_PAUSES} times in one reply")

    def _body(self, request: ModelRequest, messages: list[Json]) -> Json:
        instructions, schema = instructions_of(request), _enforceable(request.output_schema)
        body: Json = {
            "system": _text(instructions) or None,
            "messages": messages,
            "tools": [
                {"name": t.name, "description": t.description, "input_schema": parameters_of(t.parameters)}
                for t in request.tools
            ],
            "output_config": schema and {"format": {"type": "json_schema", "schema": schema}},
            "max_tokens": _MAX_TOKENS + (self._settings.get("thinking") or {}).get("budget_tokens", 0),
            "cache_control": {"type": "ephemeral"},
        }
        body = self._with_settings(body, request, no_calls={"type": "none"})
        if (mark := body.pop("cache_control", None)) and messages:
            last = messages[-1]
            body["messages"] = [*messages[:-1], last | {"content": _marked(last["content"], mark)}]
            if isinstance(body.get("system"), list):
                body["system"] = _marked(body["system"], mark)
        if body.get("thinking", {}).get("type") == "enabled" and _began_without_thinking(messages):
            del body["thinking"]  # It cannot start in the middle of a turn, such as one that another began.
        return body

    def _convert(self, message: Message, ids: Ids) -> list[Json]:
        if message.role == "user":
            return [{"role": "user", "content": [*map(_image, message.images), *_text(user_text(message))]}]
        if message.role == "tool":
            content = [*_text(result_text(message)), *map(_image, message.images)]
            result: Json = {"type": "tool_result", "tool_use_id": ids[0], "content": content}
            # A result that is flagged may hold only text. The text gives the status in any case.
            result["is_error"] = message.status != "ok" and not message.images
            return [{"role": "user", "content": [result]}]
        reply = message if self._is_own(message) else Reply(message.text, message.tool_calls)
        blocks = _content(reply, ids)
        while blocks and blocks[-1]["type"] in _THINKING:
            blocks.pop()
        parts = [{"role": "assistant", "content": blocks}] if blocks else []
        return [AFRESH, *parts] if AFRESH in reply.blocks else parts


def _content(reply: Reply, ids: Ids) -> list[Json]:
    answered = {block.get("tool_use_id") for block in reply.blocks}
    blocks = []
    for block, filling in laid_out(reply, "text", "tool_use"):
        if isinstance(filling, str):
            block = block | {"text": filling}
        elif filling is not None:
            call = reply.tool_calls[filling]
            block = block | {"id": ids[filling], "name": safe_name(call), "input": call.arguments}
        elif block["type"] == "server_tool_use" and block["id"] not in answered and not reply.tool_calls:
            continue  # The reply was cut off before the server ran it.
        blocks.append(block)
    return blocks


def _messages(converted: Converted, thinking_from: int) -> list[Json]:
    """Messages whose roles alternate, from the user's."""
    messages: list[Json] = []
    for index, parts in enumerate(converted):
        if not parts or (message := parts[-1]) is AFRESH:
            continue
        if index < thinking_from and message["role"] == "assistant":
            message = message | {"content": [b for b in message["content"] if b["type"] not in _THINKING]}
        if messages and messages[-1]["role"] == message["role"]:
            messages[-1] = message | {"content": messages[-1]["content"] + message["content"]}
        else:
            messages.append(message)
    if messages and messages[0]["role"] != "user":
        messages.insert(0, {"role": "user", "content": _text("(start of the conversation)")})
    return messages


def _began_without_thinking(messages: list[Json]) -> bool:
    opening = None
    for message in reversed(messages):
        kind = message["content"][0]["type"]
        if message["role"] == "assistant":
            opening = kind
        elif kind != "tool_result":
            break
    return opening is not None and opening not in _THINKING


def _text(text: str) -> list[Json]:
    return [{"type": "text", "text": text}] if text.strip() else []


def _image(image: Image) -> Json:
    if image.url:
        return {"type": "image", "source": {"type": "url", "url": image.url}}
    source = {"type": "base64", "media_type": image.media_type, "data": base64_of(image)}
    return {"type": "image", "source": source}


def _marked(blocks: list[Json], mark: Json) -> list[Json]:
    return [*blocks[:-1], blocks[-1] | {"cache_control": mark}]


def _enforceable(schema: Json | None) -> Json | None:
    """The schema in the subset that the API enforces, unless that subset would bar right answers."""
    from anthropic import transform_schema

    if schema is None or not _is_closed(without(schema, "$defs"), schema.get("$defs", {})):
        return None
    try:
        return transform_schema(schema)
    except (ValueError, TypeError):  # It has a part of any type.
        return None


def _is_closed(node: Any, definitions: Json) -> bool:
    """Whether a schema has no mapping, no tuple and no recursion."""
    if not isinstance(node, dict):
        return not isinstance(node, list) or all(_is_closed(each, definitions) for each in node)
    if isinstance(reference := node.get("$ref"), str):
        name = reference.rpartition("/")[2]
        return name in definitions and _is_closed(definitions[name], without(definitions, name))
    if "prefixItems" in node or (node.get("type") == "object" and "properties" not in node):
        return False
    return _is_closed(list(node.values()), definitions)
