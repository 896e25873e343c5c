"""Reads a Chat Completions stream, in the many dialects that compatible servers have."""

import dataclasses
import json
from collections import defaultdict
from typing import Any

from reactor import Reply, Usage
from reactor_handlers.models import failures
from reactor_handlers.models.layout import without
from reactor_handlers.models.openai_sdk import DONE
from reactor_handlers.models.reading import count, joined, parsed_object, tool_call
from reactor_handlers.models.transcript import Json

# Fields that describe a chunk and not the message. A server refuses them if they are sent back.
_OF_THE_CHUNK = ("role", "channel", "index", "token_id", "annotations", "function_call", "audio")
_REASONING = ("reasoning", "reasoning_content", "reasoning_text")


@dataclasses.dataclass
class _Call:
    index: int | None
    id: str = ""
    name: str = ""
    arguments: list[str] = dataclasses.field(default_factory=list)
    extra: Json = dataclasses.field(default_factory=dict)


class ChatReader:
    """The reply has at most one block: the server's own fields of the message, such as its reasoning."""

    def __init__(self) -> None:
        self.done = False
        self._refused = False
        self._model: str | None = None
        self._finish_reason: str | None = None
        self._usage: Json | None = None
        self._text: list[str] = []
        self._calls: list[_Call] = []
        self._fields: Json = {}
        self._reasoning: dict[str, list[str]] = defaultdict(list)
        self._thinking: list[str] = []
        self._details: list[list[Json]] = []

    def read(self, event: Any) -> str:
        if event == DONE:
            self.done = True
            return ""
        self._model = event.get("model") or self._model
        self._usage = event.get("usage") or self._usage
        text = ""
        for choice in event.get("choices") or ():
            if choice.get("error") or choice.get("finish_reason") == "error":
                raise failures.reported(choice.get("error") or {"code": 500, "message": "the reply failed"})
            if not choice.get("index"):
                self._finish_reason = choice.get("finish_reason") or self._finish_reason
                text += self._read_delta(choice.get("delta") or {})
        if text:
            self._text.append(text)
        return text

    def _read_delta(self, delta: Json) -> str:
        text = ""
        for name, value in delta.items():
            if not value or name in _OF_THE_CHUNK:
                continue
            if name in ("content", "refusal"):
                self._refused = self._refused or name == "refusal"
                text += value if isinstance(value, str) else "".join(map(self._read_part, value))
            elif name == "tool_calls":
                for piece in value:
                    self._read_call(piece)
            elif name == "reasoning_details":
                for piece in value:
                    self._read_detail(piece)
            elif name in _REASONING and isinstance(value, str):
                self._reasoning[name].append(value)
            else:
                self._fields[name] = value
        return text

    def _read_part(self, part: Json) -> str:
        if part.get("type") == "thinking":
            self._thinking += [inner.get("text", "") for inner in part["thinking"]]
        return part.get("text") or ""

    def _read_detail(self, piece: Json) -> None:
        last = self._details[-1][-1] if self._details else {}
        goes_on = all(piece.get(key) == last.get(key) for key in ("type", "index"))
        if last and goes_on and not ("data" in piece or last.get("signature")):
            self._details[-1].append(piece)
        else:
            self._details.append([piece])

    def _read_call(self, piece: Json) -> None:
        function = piece.get("function") or {}
        name, arguments = function.get("name"), function.get("arguments")
        call = self._continued(piece.get("index"), piece.get("id"), name, arguments)
        if call is None:
            self._calls.append(call := _Call(piece.get("index")))
        call.id, call.name = call.id or piece.get("id") or "", call.name or name or ""
        if arguments:
            call.arguments.append(arguments if isinstance(arguments, str) else json.dumps(arguments))
        extra = without(piece, "index", "id", "type") | {"function": without(function, "name", "arguments")}
        call.extra |= {key: value for key, value in extra.items() if value not in (None, {})}

    def _continued(self, index: int | None, id: str | None, name: str | None, arguments: Any) -> _Call | None:
        """The call that a piece adds to. Servers may give no index, one index to all, or one id to all."""
        calls = [call for call in self._calls if index in (None, call.index)]
        call = next((call for call in reversed(calls) if id and call.id == id), calls[-1] if calls else None)
        if call is None or not (name and call.name):
            return call
        if name != call.name or (id and call.id and id != call.id):
            return None
        may_be_whole = "".join(call.arguments[-1:]).rstrip().endswith("}")
        is_whole = may_be_whole and parsed_object("".join(call.arguments)) is not None
        return None if is_whole and (arguments or index is None) else call

    def reply(self, provider: str, model: str) -> Reply:
        out_of_tokens = self._finish_reason == "length"
        # Some servers never send `[DONE]`, and some send an error after `length`, where the usage would be.
        if not (self.done or (self._finish_reason and (self._usage or not out_of_tokens))):
            raise failures.cut_short()
        calls = tuple(
            tool_call(c.id, c.name, joined(c.arguments), c.extra, out_of_tokens and c is self._calls[-1])
            for c in self._calls
        )
        fields = self._fields | {name: joined(pieces) for name, pieces in self._reasoning.items()}
        if self._details:
            fields["reasoning_details"] = [_whole_detail(pieces) for pieces in self._details]
        if thinking := joined(self._thinking):  # Kept to be read. The text takes its place in a request.
            fields["content"] = [{"type": "thinking", "thinking": [{"type": "text", "text": thinking}]}]
        return Reply(
            text=joined(self._text),
            tool_calls=calls,
            usage=_usage_of(self._usage) if self._usage else None,
            model=self._model or model,
            provider=provider,
            blocks=(fields,) if fields else (),
            stop_reason="refusal" if self._refused else self._finish_reason,
        )


def _whole_detail(pieces: list[Json]) -> Json:
    whole = pieces[0] | {name: value for piece in pieces for name, value in piece.items() if value}
    for name in whole.keys() & {"text", "summary"}:
        whole[name] = joined(piece.get(name) or "" for piece in pieces)
    return whole


def _usage_of(usage: Json) -> Usage:
    return Usage(
        input_tokens=count(usage, "prompt_tokens"),
        output_tokens=count(usage, "completion_tokens"),
        cache_read_tokens=count(usage, "prompt_tokens_details", "cached_tokens"),
        cache_write_tokens=count(usage, "prompt_tokens_details", "cache_write_tokens"),
        reasoning_tokens=count(usage, "completion_tokens_details", "reasoning_tokens"),
    )
