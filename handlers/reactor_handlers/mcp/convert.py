"""MCP's tool names and results, in forms that every provider accepts."""

import base64
import hashlib
import json
import re
from typing import TYPE_CHECKING

from reactor import Image, ToolResult

if TYPE_CHECKING:
    from mcp.types import CallToolResult, ContentBlock

_MAX_NAME_CHARS = 64
_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")


def safe_names(names: list[str], prefix: str) -> dict[str, str]:
    """For each name, a distinct one that providers accept. MCP allows dots and lengths that they reject."""
    cleaned = {name: re.sub(r"[^A-Za-z0-9_-]", "_", prefix + name) for name in names}
    all_cleaned = list(cleaned.values())
    result = {}
    for name, safe in cleaned.items():
        # Of two names that clash, one that needed no change is kept.
        clashes = safe != prefix + name and all_cleaned.count(safe) > 1
        if clashes or not 0 < len(safe) <= _MAX_NAME_CHARS:
            suffix = "_" + hashlib.sha256(name.encode()).hexdigest()[:8]
            safe = safe[: _MAX_NAME_CHARS - len(suffix)] + suffix
        result[name] = safe
    return result


def result_of(response: "CallToolResult") -> ToolResult:
    """A server's result as a tool's. Its structured content is used only if it has no text."""
    parts = [_text_or_image(block) for block in response.content]
    images = tuple(part for part in parts if isinstance(part, Image))
    text = "\n".join(part for part in parts if isinstance(part, str) and part)
    if not text and response.structured_content is not None:
        text = json.dumps(response.structured_content, ensure_ascii=False)
    if response.is_error:
        return ToolResult(text=text or "The tool failed.", status="error", images=images)
    if not text and not images:
        text = "(no output)"
    return ToolResult(text=text, images=images)


def _text_or_image(block: "ContentBlock") -> str | Image:
    if block.type == "text":
        return block.text
    if block.type == "resource_link":
        return f"[resource {block.name}: {block.uri}]"
    if block.type == "resource":
        resource = block.resource
        if hasattr(resource, "text"):
            return f"[resource {resource.uri}]\n{resource.text}"
        return _image_or_note(resource.blob, resource.mime_type, f"resource {resource.uri}")
    return _image_or_note(block.data, block.mime_type, block.type)


def _image_or_note(encoded: str, media_type: str | None, label: str) -> str | Image:
    """Binary content as an image, or as a note if a provider would reject it in every later request."""
    note = f"[{label} ({media_type or 'unknown type'}) cannot be shown]"
    if media_type not in _IMAGE_TYPES:
        return note
    try:
        data = base64.b64decode("".join(encoded.split()), validate=True)
        return Image(data, media_type) if data else note
    except ValueError:
        return note
