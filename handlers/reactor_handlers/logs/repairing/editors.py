"""How each format's records are changed: a result removed, results added, a call given another id."""

import itertools
import uuid
from collections import defaultdict
from typing import Any

from reactor import ToolResult
from reactor_handlers.logs.entries import Entry
from reactor_handlers.logs.readers.anthropic import is_result
from reactor_handlers.logs.readers.values import as_object, as_text, lower_field, objects_in
from reactor_handlers.logs.transcript import NO_RESULT, RecordedCall

Json = dict[str, Any]

# The fields in which a Claude Code line names its parent.
_LINKS = ("parentUuid", "logicalParentUuid")


class Editor:
    """Edits one part's records for `repair.py`. In this base class, each result is a record of its own.

    Removals and additions are noted, and take effect in `finish`. Records are dicts, and two may be equal, so
    they are tracked by `id()`.
    """

    def __init__(self, records: list[Any]) -> None:
        self._records = records
        self._removed: set[int] = set()
        self._added_after: defaultdict[int, list[Json]] = defaultdict(list)

    def placeholder_result(self, call: RecordedCall) -> Json:
        """A result for a call that has none, which says that its outcome is unknown."""
        raise NotImplementedError

    def remove_result(self, result: Entry) -> Json:
        """Remove a result, and return it."""
        self._removed.add(id(result.record.value))
        return dict(result.record.value)

    def add_results(self, results: list[Json], last: Entry) -> None:
        """Put results after the last part of their reply, or the last of its other results."""
        self._added_after[id(last.record.value)] += results

    def rename_call(self, call: RecordedCall, result: Json, new_id: str) -> None:
        """Change the id in a call and in its result. Only the formats that need unique ids have this."""
        raise NotImplementedError

    def finish(self) -> list[Any]:
        """The records as they are now."""
        records = []
        for record in self._records:
            if id(record) not in self._removed:
                records.append(record)
            records += self._added_after.get(id(record), ())
        return records


class ChatEditor(Editor):
    """OpenAI Chat. A new result takes the form that the transcript already uses."""

    def __init__(self, records: list[Any]) -> None:
        super().__init__(records)
        self._uses_id_lists = any("tool_call_ids" in each for each in objects_in(records))

    def placeholder_result(self, call: RecordedCall) -> Json:
        if not call.entry.record.value.get("tool_calls"):
            return {"role": "function", "name": call.call.name, "content": NO_RESULT}
        link = {"tool_call_ids": [call.call.id]} if self._uses_id_lists else {"tool_call_id": call.call.id}
        return {"role": "tool", **link, "content": NO_RESULT}

    def remove_result(self, result: Entry) -> Json:
        message = result.record.value
        ids = message.get("tool_call_ids")
        if not (isinstance(ids, list) and len(ids) > 1) or message.get("tool_call_id"):
            return super().remove_result(result)
        # The message answers other calls too.
        assert isinstance(result.item, ToolResult)
        at = max(index for index, each in enumerate(ids) if as_text(each) == result.item.call_id)
        return {**message, "tool_call_ids": [ids.pop(at)]}


class ResponsesEditor(Editor):
    """OpenAI Responses. Each type of call has its own type of output."""

    def placeholder_result(self, call: RecordedCall) -> Json:
        kind = lower_field(call.entry.block, "type")
        call_id = call.call.id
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

    def rename_call(self, call: RecordedCall, result: Json, new_id: str) -> None:
        for item in (call.entry.block, result):
            item.pop("id", None)
            if lower_field(item, "type") == "local_shell_call_output":
                item["id"] = new_id
            else:
                item["call_id"] = new_id


class CodexEditor(ResponsesEditor):
    """Codex rollouts. Each item is wrapped in a line, except in early ones."""

    def placeholder_result(self, call: RecordedCall) -> Json:
        custom = lower_field(call.entry.block, "type") == "custom_tool_call"
        kind = "custom_tool_call_output" if custom else "function_call_output"
        payload = {"type": kind, "call_id": call.call.id, "output": NO_RESULT}
        line = call.entry.record.value
        if "payload" not in line:
            return payload
        return {"timestamp": line.get("timestamp"), "type": "response_item", "payload": payload}


class AnthropicEditor(Editor):
    """Anthropic Messages. A result is a block, at the front of the user message that follows its reply."""

    def __init__(self, records: list[Any]) -> None:
        super().__init__(records)
        self._next = {id(record): after for record, after in itertools.pairwise(records)}
        self._lost_a_result: list[Json] = []

    def placeholder_result(self, call: RecordedCall) -> Json:
        return {"type": "tool_result", "tool_use_id": call.call.id, "content": NO_RESULT, "is_error": True}

    def remove_result(self, result: Entry) -> Json:
        record = result.record.value
        content = self._message(record)["content"]
        content[:] = [block for block in content if block is not result.block]
        self._lost_a_result.append(record)
        return dict(result.block)

    def add_results(self, results: list[Json], last: Entry) -> None:
        record = last.record.value
        # If `last` is a result, the new ones join its message. If it is the reply, they go in the next.
        message = record if last.block else as_object(self._next.get(id(record)))
        content = message.get("content")
        if lower_field(message, "role") != "user" or not isinstance(content, list | str):
            super().add_results([{"role": "user", "content": results}], last)
            return
        if isinstance(content, str):
            content = [{"type": "text", "text": content}] if content else []
        at = next((index for index, block in enumerate(content) if not is_result(block)), len(content))
        message["content"] = [*content[:at], *results, *content[at:]]

    def rename_call(self, call: RecordedCall, result: Json, new_id: str) -> None:
        blocks = objects_in(call.entry.record.value["content"])
        calls = [each for each in blocks if lower_field(each, "type") == "tool_use"]
        block = [each for each in calls if as_text(each.get("id")) == call.call.id][-1]
        block["id"] = result["tool_use_id"] = new_id

    def finish(self) -> list[Any]:
        for record in self._lost_a_result:
            if not self._message(record)["content"]:
                self._removed.add(id(record))
        return super().finish()

    def _message(self, record: Json) -> Json:
        return record


class ClaudeCodeEditor(AnthropicEditor):
    """Claude Code sessions. Each line names its parent, so adding or removing one affects its children."""

    # What a new line copies from the line before it.
    _COPIED_FIELDS = (
        "isSidechain", "agentId", "userType", "cwd", "sessionId", "session_id", "version", "gitBranch",
        "parent_tool_use_id", "timestamp",
    )  # fmt: skip

    def __init__(self, records: list[Any]) -> None:
        super().__init__(records)
        # From a parent's uuid to that of the added line, which takes over its children.
        self._new_parents: dict[str, str] = {}
        self._uuids = {as_text(line.get("uuid")) for line in objects_in(records)}

    def add_results(self, results: list[Json], last: Entry) -> None:
        previous = last.record.value
        line = {key: previous[key] for key in self._COPIED_FIELDS if key in previous}
        line |= {"type": "user", "message": {"role": "user", "content": results}}
        parent = as_text(previous.get("uuid"))
        if parent:
            # Not random, so that the same input always gives the same output.
            new_uuid = str(uuid.uuid5(uuid.NAMESPACE_OID, ascii((parent, results))))
            line = {"parentUuid": parent, **line, "uuid": new_uuid}
            self._new_parents[parent] = new_uuid
            # If the result's own line was lost, the next line still names it as its parent.
            next_parent = as_text(self._next_linked_line(previous).get("parentUuid"))
            if next_parent and next_parent not in self._uuids:
                self._new_parents[next_parent] = new_uuid
        self._added_after[id(previous)].append(line)

    def finish(self) -> list[Any]:
        old_lines = objects_in(self._records)
        self._remove_repeats_of_edited_lines(old_lines)
        records = super().finish()
        for line in old_lines:
            for key in _LINKS:
                parent = as_text(line.get(key))
                if parent in self._new_parents:
                    line[key] = self._new_parents[parent]
        self._link_past_removed_lines(old_lines, objects_in(records))
        return records

    def _next_linked_line(self, line: Json) -> Json:
        """The next line that has a uuid, or an empty dict."""
        following = self._next.get(id(line))
        while following is not None and "uuid" not in as_object(following):
            following = self._next.get(id(following))
        return as_object(following)

    def _remove_repeats_of_edited_lines(self, lines: list[Json]) -> None:
        """A line may be written twice. Its repeat was not read, and must not bring a removed result back."""
        edited = {as_text(line.get("uuid")): line for line in self._lost_a_result if line.get("uuid")}
        for line in lines:
            original = edited.get(as_text(line.get("uuid")))
            if original is not None and original is not line:
                self._removed.add(id(line))

    def _link_past_removed_lines(self, old_lines: list[Json], new_lines: list[Json]) -> None:
        """Give each child of a removed line its nearest ancestor that is still there."""
        remaining = {as_text(line.get("uuid")) for line in new_lines}
        parent_of_removed = {}
        for line in old_lines:
            line_uuid = as_text(line.get("uuid"))
            if id(line) in self._removed and line_uuid and line_uuid not in remaining:
                parent_of_removed[line_uuid] = line.get("parentUuid")
        for line in new_lines:
            for key in _LINKS:
                for _ in range(len(parent_of_removed)):  # Bounded, since damaged links may form a cycle.
                    parent = as_text(line.get(key))
                    if parent not in parent_of_removed:
                        break
                    line[key] = parent_of_removed[parent]

    def _message(self, record: Json) -> Json:
        return as_object(record.get("message"))


EDITORS: dict[str, type[Editor]] = {
    "openai-chat": ChatEditor,
    "openai-responses": ResponsesEditor,
    "codex": CodexEditor,
    "anthropic": AnthropicEditor,
    "claude-code": ClaudeCodeEditor,
}
