"""Reactor's values as the attributes of OpenTelemetry's GenAI semantic conventions."""

from collections.abc import Iterable
from typing import Any

import msgspec

from reactor import Message, ModelRequest, Reply, Usage

Attributes = dict[str, Any]


def present(attributes: Attributes) -> Attributes:
    """Those that have a value, since a span refuses None."""
    return {key: value for key, value in attributes.items() if value is not None}


def provider_name(provider: object) -> str | None:
    """The conventions name the API's maker: `openai-chat@localhost` is `openai`."""
    if not isinstance(provider, str):
        return None
    api = provider.partition("@")[0]
    return "openai" if api.startswith("openai") else api


def of_usage(usage: Usage | None) -> Attributes:
    if usage is None:
        return {}
    return {
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cache_read_tokens or None,
        "gen_ai.usage.cache_creation.input_tokens": usage.cache_write_tokens or None,
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens or None,
    }


def of_reply(reply: Reply) -> Attributes:
    return of_usage(reply.usage) | {
        "gen_ai.provider.name": provider_name(reply.provider),
        "gen_ai.response.model": reply.model,
        "gen_ai.response.finish_reasons": [_finish_reason(reply)],
    }


def content_of_request(request: ModelRequest) -> Attributes:
    instructions = [{"type": "text", "content": request.instructions}]
    return {
        "gen_ai.system_instructions": as_text(instructions) if request.instructions else None,
        "gen_ai.input.messages": as_text([_message(message) for message in request.messages]),
    }


def content_of_reply(reply: Reply) -> Attributes:
    return {"gen_ai.output.messages": as_text([_message(reply) | {"finish_reason": _finish_reason(reply)}])}


def as_text(value: object) -> str:
    """Text as it is, and the rest as JSON. Tracing never makes a call fail."""
    try:
        return value if isinstance(value, str) else msgspec.json.encode(value, enc_hook=repr).decode()
    except (TypeError, ValueError, OverflowError, RecursionError):
        return f"<{type(value).__name__}>"


def _finish_reason(reply: Reply) -> str:
    return reply.stop_reason or ("tool_call" if reply.tool_calls else "stop")


def _message(message: Message) -> Attributes:
    return {"role": message.role, "parts": list(_parts(message))}


def _parts(message: Message) -> Iterable[Attributes]:
    if message.role == "tool":
        yield {"type": "tool_call_response", "id": message.call_id, "response": message.text}
    elif message.text:
        yield {"type": "text", "content": message.text}
    for image in message.images:  # Their bytes would swamp a collector.
        yield {"type": "image", "mime_type": image.media_type}
    for call in message.tool_calls or ():
        yield {"type": "tool_call", "id": call.id, "name": call.name, "arguments": call.arguments}
