"""Reads a Chat Completions stream, in the many dialects that compatible servers have."""

import dataclasses
import json
from collections import defaultdict
from typing import Any

from reactor import Reply, ToolCall, Usage
from reactor_handlers.models import failures
from reactor_handlers.models.blocks import without
from reactor_handlers.models.openai_sdk import DONE
from reactor_handlers.models.streams import join_chunks, parse_object, parse_tool_call, token_count
from reactor_handlers.models.transcript import Json

# Fields that describe a chunk and not the message. A server rejects them if they are sent back.
_CHUNK_FIELDS = ("role", "channel", "index", "token_id", "annotations", "function_call", "audio")
_REASONING_FIELDS = ("reasoning", "reasoning_content", "reasoning_text")


@dataclasses.dataclass
class _PartialCall:
    index: int | None
    id: str = ""
    name: str = ""
    arguments: list[str] = dataclasses.field(default_factory=list)
    extra: Json = dataclasses.field(default_factory=dict)

    def has_complete_arguments(self) -> bool:
        # The last character is tested first, to avoid parsing the arguments again for every chunk.
        if not (self.arguments and self.arguments[-1].rstrip().endswith("}")):
            return False
        return parse_object("".join(self.arguments)) is not None


class ChatReader:
    """Builds one reply. `ChatCompletionsAPI.ask` has it read a stream, and then calls `reply`.

    The reply has at most one block, which holds the server's own fields of the message.
    """

    def __init__(self) -> None:
        self.done = False
        self._refused = False
        self._model: str | None = None
        self._finish_reason: str | None = None
        self._usage: Json | None = None
        self._text: list[str] = []
        self._calls: list[_PartialCall] = []
        self._other_fields: Json = {}

        # Servers stream reasoning in three ways: as text in one of `_REASONING_FIELDS`, as `thinking`
        # parts of the content, or as `reasoning_details`, each of which may come in several pieces.
        self._reasoning: dict[str, list[str]] = defaultdict(list)
        self._thinking: list[str] = []
        self._reasoning_details: list[list[Json]] = []

    def read(self, event: Any) -> str:
        if event == DONE:
            self.done = True
            return ""
        self._model = event.get("model") or self._model
        self._usage = event.get("usage") or self._usage
        text = ""
        for choice in event.get("choices") or ():
            if choice.get("error"):
                raise failures.from_body(choice["error"])
            if choice.get("finish_reason") == "error":
                raise failures.from_body({"code": 500, "message": "the reply failed"})
            if choice.get("index"):
                continue  # Only the first choice is the reply.
            self._finish_reason = choice.get("finish_reason") or self._finish_reason
            text += self._read_delta(choice.get("delta") or {})
        if text:
            self._text.append(text)
        return text

    def reply(self, provider: str, model: str) -> Reply:
        if not self._is_complete():
            raise failures.truncated_stream()
        fields = self._server_fields()
        return Reply(
            text=join_chunks(self._text),
            tool_calls=tuple(map(self._finish_call, self._calls)),
            usage=_usage_of(self._usage) if self._usage else None,
            model=self._model or model,
            provider=provider,
            blocks=(fields,) if fields else (),
            stop_reason="refusal" if self._refused else self._finish_reason,
        )

    def _read_delta(self, delta: Json) -> str:
        text = ""
        for name, value in delta.items():
            if not value or name in _CHUNK_FIELDS:
                continue
            if name == "content":
                text += self._read_content(value)
            elif name == "refusal":
                self._refused = True
                text += self._read_content(value)
            elif name == "tool_calls":
                for piece in value:
                    self._read_call(piece)
            elif name == "reasoning_details":
                for piece in value:
                    self._read_reasoning_detail(piece)
            elif name in _REASONING_FIELDS and isinstance(value, str):
                self._reasoning[name].append(value)
            else:
                self._other_fields[name] = value
        return text

    def _read_content(self, content: str | list[Json]) -> str:
        if isinstance(content, str):
            return content
        text = ""
        for part in content:
            if part.get("type") == "thinking":
                self._thinking += [inner.get("text", "") for inner in part["thinking"]]
            text += part.get("text") or ""
        return text

    def _read_reasoning_detail(self, piece: Json) -> None:
        previous = self._reasoning_details[-1][-1] if self._reasoning_details else {}
        if _continues_detail(piece, previous):
            self._reasoning_details[-1].append(piece)
        else:
            self._reasoning_details.append([piece])

    def _read_call(self, piece: Json) -> None:
        function = piece.get("function") or {}
        name = function.get("name")
        arguments = function.get("arguments")
        call = self._call_continued_by(piece.get("index"), piece.get("id"), name, arguments)
        if call is None:
            call = _PartialCall(piece.get("index"))
            self._calls.append(call)

        call.id = call.id or piece.get("id") or ""
        call.name = call.name or name or ""
        if arguments:
            call.arguments.append(arguments if isinstance(arguments, str) else json.dumps(arguments))
        extra = without(piece, "index", "id", "type") | {"function": without(function, "name", "arguments")}
        call.extra |= {key: value for key, value in extra.items() if value not in (None, {})}

    def _call_continued_by(
        self, index: int | None, call_id: str | None, name: str | None, arguments: Any
    ) -> _PartialCall | None:
        """The call that a piece adds to, or None if the piece starts a new call.

        OpenAI gives each call its own index. Other servers give no index, or one index to all calls, or one
        id to all, and some repeat the name in every piece. So no one field can decide.
        """
        candidates = [call for call in self._calls if index is None or index == call.index]
        if not candidates:
            return None
        with_same_id = [call for call in candidates if call_id and call.id == call_id]
        call = (with_same_id or candidates)[-1]

        if not (name and call.name):  # Only a second name can start a new call.
            return call
        if name != call.name:
            return None
        if call_id and call.id and call_id != call.id:
            return None
        # The name is repeated. That is a second call of the same tool only if the first has all its
        # arguments, and this is more than an empty piece that closes it.
        if call.has_complete_arguments() and (arguments or index is None):
            return None
        return call

    def _is_complete(self) -> bool:
        if self.done:
            return True
        # Some servers never send `[DONE]`, so a finish reason is enough. But some follow `length` with an
        # error, in place of the usage.
        if self._finish_reason == "length":
            return bool(self._usage)
        return bool(self._finish_reason)

    def _finish_call(self, call: _PartialCall) -> ToolCall:
        cut_off = self._finish_reason == "length" and call is self._calls[-1]
        arguments = join_chunks(call.arguments)
        return parse_tool_call(call.id, call.name, arguments, cut_off=cut_off, extra=call.extra or None)

    def _server_fields(self) -> Json:
        fields = self._other_fields | {name: join_chunks(pieces) for name, pieces in self._reasoning.items()}
        if self._reasoning_details:
            fields["reasoning_details"] = [_merged_detail(pieces) for pieces in self._reasoning_details]
        thinking = join_chunks(self._thinking)
        if thinking:  # This is stored only to be read. In a request, the reply's text replaces `content`.
            fields["content"] = [{"type": "thinking", "thinking": [{"type": "text", "text": thinking}]}]
        return fields


def _continues_detail(piece: Json, previous: Json) -> bool:
    """Whether two pieces belong to one reasoning detail. Encrypted data comes whole; a signature ends one."""
    if piece.get("type") != previous.get("type") or piece.get("index") != previous.get("index"):
        return False
    return bool(previous) and "data" not in piece and not previous.get("signature")


def _merged_detail(pieces: list[Json]) -> Json:
    """One reasoning detail: its texts are joined, and each other field has its last non-empty value."""
    detail = dict(pieces[0])
    for piece in pieces:
        detail.update({name: value for name, value in piece.items() if value})
    for name in ("text", "summary"):
        if name in detail:
            detail[name] = join_chunks(piece.get(name) or "" for piece in pieces)
    return detail


def _usage_of(usage: Json) -> Usage:
    return Usage(
        input_tokens=token_count(usage, "prompt_tokens"),
        output_tokens=token_count(usage, "completion_tokens"),
        cache_read_tokens=token_count(usage, "prompt_tokens_details", "cached_tokens"),
        cache_write_tokens=token_count(usage, "prompt_tokens_details", "cache_write_tokens"),
        reasoning_tokens=token_count(usage, "completion_tokens_details", "reasoning_tokens"),
    )
