"""Reads a Messages stream, and the further ones that follow it when the server pauses."""

from collections import defaultdict
from typing import Any

from reactor import ModelError, Reply, ToolCall, Usage
from reactor_handlers.models import failures
from reactor_handlers.models.layout import without
from reactor_handlers.models.reading import count, joined, parsed_object, tool_call
from reactor_handlers.models.transcript import Json

_OUT_OF_TOKENS = ("max_tokens", "model_context_window_exceeded")


class MessagesReader:
    """`content` is the blocks of the messages that have ended, as the API takes them back."""

    def __init__(self) -> None:
        self.done = False
        self.content: list[Json] = []
        self.container: str | None = None
        self._calls: list[ToolCall] = []
        self._usage = Usage()
        self._message: Json = {}
        self._counts: Json = {}
        self._blocks: dict[int, tuple[Json, dict[str, list[Any]]]] = {}

    def read(self, event: Any) -> str:
        kind = event["type"]
        if kind == "content_block_delta":
            delta, (_, pieces) = event["delta"], self._blocks[event["index"]]
            for name, piece in without(delta, "type").items():
                pieces[name].append(piece)
            return delta.get("text") or ""
        if kind == "content_block_start":
            self._blocks[event["index"]] = (block := event["content_block"], defaultdict(list))
            return (block["type"] == "text" and block.get("text")) or ""
        if kind in ("message_start", "message_delta"):
            self._message |= event.get("message") or event["delta"]
            counts = event.get("message", event).get("usage") or {}
            self._counts |= {name: value for name, value in counts.items() if value is not None}
        self.done = kind == "message_stop"
        return ""

    def end_message(self) -> str | None:
        """Take in the message that was read, and return why it stopped."""
        if not self.done:
            raise failures.cut_short()
        stop_reason: str | None = self._message.get("stop_reason")
        if stop_reason == "schema_enforcement_failed":
            raise ModelError("the reply did not fit its schema", retryable=True)
        for number, (block, pieces) in enumerate(self._blocks.values(), 1):
            cut_off = stop_reason in _OUT_OF_TOKENS and number == len(self._blocks)
            if not (block["type"] == "tool_use" and stop_reason == "refusal"):
                self.content.append(self._whole(block, pieces, cut_off))
        self._usage += _usage_of(self._counts)
        self.container = (self._message.get("container") or {}).get("id") or self.container
        self.done, self._blocks, self._counts = False, {}, {}
        return stop_reason

    def _whole(self, block: Json, pieces: dict[str, list[Any]], cut_off: bool) -> Json:
        arguments = joined(pieces.pop("partial_json", ()))
        if block["type"] == "tool_use":
            given = not arguments and block.get("input")
            call = tool_call(block["id"], block["name"], arguments, None, cut_off)
            self._calls.append(ToolCall(call.id, call.name, given) if given else call)
        if arguments:
            block["input"] = parsed_object(arguments) or {}
        if citations := pieces.pop("citation", None):
            block["citations"] = [*(block.get("citations") or ()), *citations]
        for name, added in pieces.items():
            is_text = all(isinstance(piece, str) for piece in added)
            block[name] = joined([block.get(name) or "", *added]) if is_text else added[-1]
        return block

    def reply(self, provider: str, model: str) -> Reply:
        return Reply(
            text="".join(block["text"] for block in self.content if block["type"] == "text"),
            tool_calls=tuple(self._calls),
            usage=self._usage,
            model=self._message.get("model") or model,
            provider=provider,
            blocks=tuple(map(_kept, self.content)),
            stop_reason=self._message.get("stop_reason"),
        )


def _kept(block: Json) -> Json:
    if block["type"] == "text":
        return without(block, "text") | {"length": len(block["text"])}
    return without(block, "id", "name", "input") if block["type"] == "tool_use" else block


def _usage_of(counts: Json) -> Usage:
    read, written = count(counts, "cache_read_input_tokens"), count(counts, "cache_creation_input_tokens")
    return Usage(
        input_tokens=count(counts, "input_tokens") + read + written,
        output_tokens=count(counts, "output_tokens"),
        cache_read_tokens=read,
        cache_write_tokens=written,
        reasoning_tokens=count(counts, "output_tokens_details", "thinking_tokens"),
    )
