"""A conversation in one API's words. Each message is converted once, and remembered while it lives."""

import hashlib
import html
import re
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from reactor import Message, ToolCall, ToolResult, UserMessage
from reactor_handlers.models.images import with_sendable_images

Json = dict[str, Any]
Ids = tuple[str, ...]
Converted = list[list[Json]]  # The parts that each message converts to.

_is_safe_id = re.compile(r"[A-Za-z0-9_-]{1,40}").fullmatch


class Transcript:
    """Applies `convert` to each message and the ids to send for its calls, or for the call that it answers.

    Ids that the server called `provider` gave go back as they are. Others are made safe for any server.
    """

    def __init__(self, convert: Callable[[Message, Ids], list[Json]], provider: str) -> None:
        self._convert, self._provider = convert, provider
        self._known: dict[int, tuple[Ids, list[Json], object]] = {}

    def of(self, messages: Iterable[Message]) -> Converted:
        """What each message converts to. The parts are shared between requests: never change them."""
        known, converted = self._known, []
        taken: set[str] = set()
        open_calls: dict[str, list[str]] = {}
        for message in messages:
            ids: Ids = ()
            if message.role == "tool":
                waiting = open_calls.get(message.call_id)
                ids = (waiting.pop(0) if waiting else message.call_id,)
            elif message.role == "assistant":
                for call in message.tool_calls:
                    ids += (_free_id(call.id, taken, message.provider == self._provider),)
                    open_calls.setdefault(call.id, []).append(ids[-1])
            entry = known.get(id(message))
            if entry is None or entry[0] != ids:
                parts = self._convert(with_sendable_images(message), ids)
                entry = known[id(message)] = (ids, parts, self._watch(message))
            converted.append(entry[1])
        return converted

    def _watch(self, message: Message) -> object:
        known, key = self._known, id(message)
        return weakref.ref(message, lambda _: known.pop(key, None))


def _free_id(call_id: str, taken: set[str], own: bool) -> str:
    # It depends only on earlier messages, so a request always extends the last, as prompt caches need.
    if call_id in taken or not (_is_safe_id(call_id) or (own and call_id)):
        call_id = "call_" + hashlib.sha256(f"{len(taken)}:{call_id}".encode()).hexdigest()[:24]
    taken.add(call_id)
    return call_id


def safe_name(call: ToolCall) -> str:
    """A model may make up a name that the provider would refuse to be sent back."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", call.name)[:64] or "unnamed"


def user_text(message: UserMessage) -> str:
    """The text to send, which is blank only beside images. News is marked, and cannot end its own mark."""
    if message.source is not None:
        text = re.sub(r"(?i)<(?=\s*/?\s*notice)", "&lt;", message.text)
        return f'<notice source="{html.escape(message.source)}" from_user="false">\n{text}\n</notice>'
    return message.text if message.text.strip() else "" if message.images else "(empty message)"


def result_text(result: ToolResult) -> str:
    """The text to send, which is never blank, and begins with the status unless that is `ok`."""
    text = result.text if result.text.strip() else "(see the image)" if result.images else "(no output)"
    return text if result.status == "ok" else f"[{result.status}] {text}"
