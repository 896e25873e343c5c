"""Reads a Responses stream."""

from typing import Any

from reactor import Reply, Usage
from reactor_handlers.models import failures
from reactor_handlers.models.blocks import without
from reactor_handlers.models.openai_sdk import DONE
from reactor_handlers.models.streams import join_chunks, parse_tool_call, token_count
from reactor_handlers.models.transcript import Json


class ResponsesReader:
    """Builds one reply. `ResponsesAPI.ask` has it read a stream, and then calls `reply`."""

    def __init__(self) -> None:
        self.done = False
        self._items: list[Json] = []
        self._streamed_text: list[str] = []
        self._response: Json = {}

    def read(self, event: Any) -> str:
        if event == DONE:
            return ""
        event_type = event["type"]
        if event_type in ("response.output_text.delta", "response.refusal.delta"):
            text: str = event["delta"]
            self._streamed_text.append(text)
            return text
        if event_type == "response.output_item.done":
            self._items.append(event["item"])
        elif event_type == "response.failed":
            raise failures.from_body(event["response"].get("error"))
        elif event_type in ("response.completed", "response.incomplete"):
            self._response = event["response"]
            self.done = True
        return ""

    def reply(self, provider: str, model: str) -> Reply:
        if not self.done:
            raise failures.truncated_stream()
        response = self._response
        incomplete_reason = (response.get("incomplete_details") or {}).get("reason")
        stop_reason = incomplete_reason or response.get("status")
        # Items come one by one, and again in the final response. Some servers leave either list short.
        items = max(self._items, response.get("output") or [], key=len)

        # Text and calls are taken out of their items, which become placeholders (see `blocks.py`).
        texts = []
        calls = []
        blocks = []
        for item in items:
            if item["type"] == "message":
                parts = item.get("content") or ()
                if any(part.get("refusal") for part in parts):
                    stop_reason = "refusal"
                text = join_chunks(part.get("text") or part.get("refusal") or "" for part in parts)
                annotations = [each for part in parts for each in part.get("annotations") or ()]
                texts.append(text)
                blocks.append(without(item, "content") | {"length": len(text), "annotations": annotations})
            elif item["type"] == "function_call":
                cut_off = bool(incomplete_reason) and item is items[-1]
                call_id = item.get("call_id") or ""
                arguments = item.get("arguments") or ""
                calls.append(parse_tool_call(call_id, item["name"], arguments, cut_off=cut_off))
                blocks.append(without(item, "call_id", "name", "arguments"))
            else:
                blocks.append(item)

        return Reply(
            text="".join(texts) or join_chunks(self._streamed_text),
            tool_calls=tuple(calls),
            usage=_usage_of(response["usage"]) if response.get("usage") else None,
            model=response.get("model") or model,
            provider=provider,
            blocks=tuple(blocks),
            stop_reason=stop_reason,
        )


def _usage_of(usage: Json) -> Usage:
    return Usage(
        input_tokens=token_count(usage, "input_tokens"),
        output_tokens=token_count(usage, "output_tokens"),
        cache_read_tokens=token_count(usage, "input_tokens_details", "cached_tokens"),
        cache_write_tokens=token_count(usage, "input_tokens_details", "cache_write_tokens"),
        reasoning_tokens=token_count(usage, "output_tokens_details", "reasoning_tokens"),
    )
