"""OpenAI's Responses API, used without stored state: each request holds the whole conversation."""

import re
from collections.abc import Sequence
from typing import Any

import msgspec

from reactor import Image, Message, ModelRequest, Reply, Usage
from reactor_handlers.models import failures
from reactor_handlers.models.adapter import instructions_of
from reactor_handlers.models.images import url_of
from reactor_handlers.models.layout import AFRESH, laid_out, without
from reactor_handlers.models.openai_sdk import DONE, OpenAIAdapter, answer_format, function_of
from reactor_handlers.models.reading import count, joined, tool_call
from reactor_handlers.models.transcript import Converted, Ids, Json, result_text, safe_name, user_text

_WITHOUT_REASONING = ("gpt-3", "gpt-4", "chatgpt-")


class OpenAIResponses(OpenAIAdapter):
    """A model on OpenAI's Responses API.

    Args:
        name: The model's name.
        client: An `openai.AsyncOpenAI` of your own, in place of `base_url` and `api_key`.
        base_url: By default `OPENAI_BASE_URL`, or else OpenAI's.
        api_key: By default `OPENAI_API_KEY`.
        settings: Fields for every request, such as `reasoning={"effort": "high"}`. `store` is false.
    """

    _api = "openai-responses"
    # It was sealed for another account, or by another server at this host.
    _stale_thinking = re.compile(r"(?i)encrypted content.* could not be (verified|decrypted)")

    def _open(self, client: Any, **arguments: Any) -> Any:
        return client.responses.with_streaming_response.create(**arguments)

    async def _ask(
        self, client: Any, request: ModelRequest, converted: Converted, thinking_from: int
    ) -> Reply:
        wanted = answer_format(request)
        body = {
            "instructions": instructions_of(request) or None,
            "input": _input_items(converted, thinking_from),
            # A strict tool's optional arguments would become required ones.
            "tools": [{"type": "function", **function_of(tool), "strict": False} for tool in request.tools],
            "text": wanted and {"format": {"type": "json_schema", **wanted}},
            "store": False,
            "include": None if self.name.startswith(_WITHOUT_REASONING) else ["reasoning.encrypted_content"],
        }
        reader = _ResponsesReader()
        await self._read(client, self._with_settings(body, request), reader, request)
        return reader.reply(self.provider, self.name)

    def _convert(self, message: Message, ids: Ids) -> list[Json]:
        if message.role == "user":
            return [
                {"type": "message", "role": "user", "content": _input(user_text(message), message.images)}
            ]
        if message.role == "tool":
            output = _input(result_text(message), message.images)
            return [{"type": "function_call_output", "call_id": ids[0], "output": output}]
        own = self._is_own(message)
        if not (own and self._can_replay(items := _items(message, ids), message)):
            items = _items(Reply(message.text, message.tool_calls), ids)
        return [AFRESH, *items] if own and AFRESH in message.blocks else items

    def _can_replay(self, items: list[Json], reply: Reply) -> bool:
        """A reasoning item and those after it go back all together, or else as bare text and calls."""
        sent = [item.get("id") for item in items]
        came = [block.get("id") for block in reply.blocks if block != AFRESH]
        return sent[: len(came)] == came[: len(sent)] and all(
            item.get("encrypted_content") or item.get("content") or self._settings.get("store")
            for item in items
            if item["type"] == "reasoning"
        )


def _input_items(converted: Converted, thinking_from: int) -> list[Json]:
    """Before `thinking_from`, only text, calls and results, with no ids to tie them to reasoning."""
    plain = ("message", "function_call", "function_call_output")
    earlier = (item for parts in converted[:thinking_from] for item in parts if item["type"] in plain)
    later = (item for parts in converted[thinking_from:] for item in parts if item is not AFRESH)
    return [*(without(item, "id") for item in earlier), *later]


def _input(text: str, images: Sequence[Image]) -> str | list[Json]:
    parts: list[Json] = [{"type": "input_text", "text": text}] if text else []
    parts += [{"type": "input_image", "image_url": url_of(image), "detail": "auto"} for image in images]
    return parts if images else text


def _items(reply: Reply, ids: Ids) -> list[Json]:
    items = []
    for block, filling in laid_out(reply, "message", "function_call"):
        if isinstance(filling, str):
            part = {"type": "output_text", "text": filling, "annotations": block.get("annotations", [])}
            content = [part] if "id" in block else filling
            block = without(block, "annotations") | {"role": "assistant", "content": content}
        elif filling is not None:
            call = reply.tool_calls[filling]
            arguments = msgspec.json.encode(call.arguments).decode()
            block = block | {"call_id": ids[filling], "name": safe_name(call), "arguments": arguments}
        items.append(block)
    while items and items[-1]["type"] == "reasoning":  # It is refused without the item that it led to.
        items.pop()
    return items


class _ResponsesReader:
    def __init__(self) -> None:
        self.done = False
        self._items: list[Json] = []
        self._streamed: list[str] = []
        self._response: Json = {}

    def read(self, event: Any) -> str:
        if event == DONE:
            return ""
        kind = event["type"]
        if kind in ("response.output_text.delta", "response.refusal.delta"):
            self._streamed.append(event["delta"])
            return self._streamed[-1]
        if kind == "response.output_item.done":
            self._items.append(event["item"])
        elif kind == "response.failed":
            raise failures.reported(event["response"].get("error"))
        elif kind in ("response.completed", "response.incomplete"):
            self.done, self._response = True, event["response"]
        return ""

    def reply(self, provider: str, model: str) -> Reply:
        if not self.done:
            raise failures.cut_short()
        response, texts, calls, blocks = self._response, [], [], []
        refused = False
        why_cut = (response.get("incomplete_details") or {}).get("reason")
        items = max(self._items, response.get("output") or [], key=len)  # Servers may leave either short.
        for item in items:
            if item["type"] == "message":
                parts = item.get("content") or ()
                texts.append(joined(part.get("text") or part.get("refusal") or "" for part in parts))
                refused = refused or any(part.get("refusal") for part in parts)
                notes = [note for part in parts for note in part.get("annotations") or ()]
                item = without(item, "content") | {"length": len(texts[-1]), "annotations": notes}
            elif item["type"] == "function_call":
                cut_off = bool(why_cut) and item is items[-1]
                arguments = item.get("arguments") or ""
                calls.append(tool_call(item.get("call_id") or "", item["name"], arguments, None, cut_off))
                item = without(item, "call_id", "name", "arguments")
            blocks.append(item)
        return Reply(
            text="".join(texts) or joined(self._streamed),
            tool_calls=tuple(calls),
            usage=_usage_of(response["usage"]) if response.get("usage") else None,
            model=response.get("model") or model,
            provider=provider,
            blocks=tuple(blocks),
            stop_reason="refusal" if refused else why_cut or response.get("status"),
        )


def _usage_of(usage: Json) -> Usage:
    return Usage(
        input_tokens=count(usage, "input_tokens"),
        output_tokens=count(usage, "output_tokens"),
        cache_read_tokens=count(usage, "input_tokens_details", "cached_tokens"),
        cache_write_tokens=count(usage, "input_tokens_details", "cache_write_tokens"),
        reasoning_tokens=count(usage, "output_tokens_details", "reasoning_tokens"),
    )
