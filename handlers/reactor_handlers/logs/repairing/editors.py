"""How each format's records are changed: a result removed, results added, a call given another id."""

import itertools
import uuid
from collections import defaultdict
from typing import Any

from reactor_handlers.logs.entries import Entry
from reactor_handlers.logs.readers.anthropic import is_result
from reactor_handlers.logs.readers.values import as_object, as_text, objects_in, word
from reactor_handlers.logs.transcript import NO_RESULT, Call

Json = dict[str, Any]


class Editor:
    """Edits a list of records in which each result is a record. Records are known by their `id`."""

    def __init__(self, records: list[Any]) -> None:
        self._records = records
        self._gone: set[int] = set()
        self._after: defaultdict[int, list[Json]] = defaultdict(list)

    def made_up(self, call: Call) -> Json:
        """A result that says that there is none."""
        raise NotImplementedError

    def take(self, result: Entry) -> Json:
        """Remove a result, and return it."""
        self._gone.add(id(result.record.value))
        return dict(result.record.value)

    def add(self, results: list[Json], last: Entry) -> None:
        """Put results after the last part of their reply, or the last of its other results."""
        self._after[id(last.record.value)] += results

    def rename(self, call: Call, result: Json, new_id: str) -> None:
        raise NotImplementedError

    def finish(self) -> list[Any]:
        """The records as they are now."""
        records = []
        for record in self._records:
            records += [] if id(record) in self._gone else [record]
            records += self._after.get(id(record), ())
        return records


class ChatEditor(Editor):
    def __init__(self, records: list[Any]) -> None:
        super().__init__(records)
        self._lists_ids = any("tool_call_ids" in each for each in objects_in(records))

    def made_up(self, call: Call) -> Json:
        if not call.entry.record.value.get("tool_calls"):
            return {"role": "function", "name": call.call.name, "content": NO_RESULT}
        link = {"tool_call_ids": [call.call.id]} if self._lists_ids else {"tool_call_id": call.call.id}
        return {"role": "tool", **link, "content": NO_RESULT}

    def take(self, result: Entry) -> Json:
        message = result.record.value
        ids = message.get("tool_call_ids")
        if not (isinstance(ids, list) and len(ids) > 1) or message.get("tool_call_id"):
            return super().take(result)
        # The message answers other calls too.
        at = max(index for index, each in enumerate(ids) if as_text(each) == result.item.call_id)  # type: ignore[union-attr]
        return {**message, "tool_call_ids": [ids.pop(at)]}


class ResponsesEditor(Editor):
    def made_up(self, call: Call) -> Json:
        kind, call_id = word(call.entry.block, "type"), call.call.id
        output: Json = {"type": f"{kind}_output", "call_id": call_id, "output": NO_RESULT}
        if kind == "local_shell_call":
            return {"type": output["type"], "id": call_id, "output": NO_RESULT}
        if kind == "shell_call":
            output["output"] = [{"stdout": "", "stderr": NO_RESULT, "outcome": {"type": "timeout"}}]
        elif kind == "computer_call":
            output |= {"output": {"type": "computer_screenshot"}, "status": "incomplete"}
        elif kind == "apply_patch_call":
            output["status"] = "failed"
        return output

    def rename(self, call: Call, result: Json, new_id: str) -> None:
        for item in (call.entry.block, result):
            item.pop("id", None)
            item["id" if word(item, "type") == "local_shell_call_output" else "call_id"] = new_id


class CodexEditor(ResponsesEditor):
    def made_up(self, call: Call) -> Json:
        custom = word(call.entry.block, "type") == "custom_tool_call"
        kind = "custom_tool_call_output" if custom else "function_call_output"
        payload = {"type": kind, "call_id": call.call.id, "output": NO_RESULT}
        line = call.entry.record.value
        if "payload" not in line:
            return payload
        return {"timestamp": line.get("timestamp"), "type": "response_item", "payload": payload}


class AnthropicEditor(Editor):
    """Here a result is a block, at the front of the user message that follows its reply."""

    def __init__(self, records: list[Any]) -> None:
        super().__init__(records)
        self._next = {id(record): after for record, after in itertools.pairwise(records)}
        self._thinned: list[Json] = []

    def made_up(self, call: Call) -> Json:
        return {"type": "tool_result", "tool_use_id": call.call.id, "content": NO_RESULT, "is_error": True}

    def take(self, result: Entry) -> Json:
        record = result.record.value
        content = self._message(record)["content"]
        content[:] = [block for block in content if block is not result.block]
        self._thinned.append(record)
        return dict(result.block)

    def add(self, results: list[Json], last: Entry) -> None:
        record = last.record.value
        message = record if last.block else as_object(self._next.get(id(record)))
        content = message.get("content")
        if word(message, "role") != "user" or not isinstance(content, list | str):
            return super().add([{"role": "user", "content": results}], last)
        if isinstance(content, str):
            content = [{"type": "text", "text": content}] if content else []
        at = next((index for index, block in enumerate(content) if not is_result(block)), len(content))
        message["content"] = [*content[:at], *results, *content[at:]]
        return None

    def rename(self, call: Call, result: Json, new_id: str) -> None:
        blocks = objects_in(call.entry.record.value["content"])
        calls = [each for each in blocks if word(each, "type") == "tool_use"]
        block = [each for each in calls if as_text(each.get("id")) == call.call.id][-1]
        block["id"] = result["tool_use_id"] = new_id

    def finish(self) -> list[Any]:
        self._gone.update(id(record) for record in self._thinned if not self._message(record)["content"])
        return super().finish()

    def _message(self, record: Json) -> Json:
        return record


class ClaudeCodeEditor(AnthropicEditor):
    """Lines are linked, so whatever hung from a changed place is hung from what is there now."""

    _SHARED = ("isSidechain", "agentId", "userType", "cwd", "sessionId", "session_id", "version", "gitBranch",
               "parent_tool_use_id", "timestamp")  # fmt: skip

    def __init__(self, records: list[Any]) -> None:
        super().__init__(records)
        self._heirs: dict[str, Any] = {}
        self._known = {as_text(line.get("uuid")) for line in objects_in(records)}

    def add(self, results: list[Json], last: Entry) -> None:
        anchor = last.record.value
        line = {key: anchor[key] for key in self._SHARED if key in anchor}
        line |= {"type": "user", "message": {"role": "user", "content": results}}
        if parent := as_text(anchor.get("uuid")):
            made = str(uuid.uuid5(uuid.NAMESPACE_OID, ascii((parent, results))))
            line = {"parentUuid": parent, **line, "uuid": made}
            self._heirs[parent] = made
            # If the result's own line was lost, the next line still names it as its parent.
            following = self._next.get(id(anchor))
            while following is not None and "uuid" not in as_object(following):
                following = self._next.get(id(following))
            lost = as_text(as_object(following).get("parentUuid"))
            if lost and lost not in self._known:
                self._heirs[lost] = made
        self._after[id(anchor)].append(line)

    def finish(self) -> list[Any]:
        lines = objects_in(self._records)
        # A line may be written twice. Its copy was not read, and must not bring a result back.
        thinned = {as_text(line.get("uuid")): line for line in self._thinned if line.get("uuid")}
        self._gone.update(
            id(line) for line in lines if thinned.get(as_text(line.get("uuid")), line) is not line
        )
        records = super().finish()
        for line in lines:
            line.update(
                {
                    key: self._heirs[as_text(line[key])]
                    for key in _LINKS
                    if as_text(line.get(key)) in self._heirs
                }
            )
        removed = {
            as_text(line.get("uuid")): line.get("parentUuid") for line in lines if id(line) in self._gone
        }
        for name in ("", *(as_text(line.get("uuid")) for line in objects_in(records))):
            removed.pop(name, None)
        for line in objects_in(records):
            for key in _LINKS:
                for _ in removed:  # Bounded, since damaged links may form a ring.
                    if as_text(line.get(key)) not in removed:
                        break
                    line[key] = removed[as_text(line[key])]
        return records

    def _message(self, record: Json) -> Json:
        return as_object(record.get("message"))


_LINKS = ("parentUuid", "logicalParentUuid")
EDITORS: dict[str, type[Editor]] = {
    "openai-chat": ChatEditor,
    "openai-responses": ResponsesEditor,
    "codex": CodexEditor,
    "anthropic": AnthropicEditor,
    "claude-code": ClaudeCodeEditor,
}
