"""MCP's tool names and results, in forms that every provider accepts."""

import base64
import hashlib
import json
import re
from typing import TYPE_CHECKING

from reactor import Image, ToolResult

if TYPE_CHECKING:
    from mcp.types import CallToolResult, ContentBlock

LONGEST_NAME = 64
_PICTURES = ("image/png", "image/jpeg", "image/gif", "image/webp")


def safe_names(names: list[str], prefix: str) -> dict[str, str]:
    """A distinct name for each. MCP allows dots, slashes and lengths that providers refuse."""
    plain = {name: re.sub(r"[^A-Za-z0-9_-]", "_", prefix + name) for name in names}
    taken = list(plain.values())
    for name, safe in plain.items():
        clashes = safe != prefix + name and taken.count(safe) > 1
        if clashes or not 0 < len(safe) <= LONGEST_NAME:
            plain[name] = f"{safe[: LONGEST_NAME - 9]}_{hashlib.sha256(name.encode()).hexdigest()[:8]}"
    return plain


def result_of(answer: "CallToolResult") -> ToolResult:
    parts = [_part(block) for block in answer.content]
    texts = [part for part in parts if isinstance(part, str) and part]
    images = tuple(part for part in parts if isinstance(part, Image))
    if not texts and answer.structured_content is not None:
        texts = [json.dumps(answer.structured_content, ensure_ascii=False)]
    if answer.is_error:
        return ToolResult(text="\n".join(texts) or "The tool failed.", status="error", images=images)
    return ToolResult(text="\n".join(texts) or ("" if images else "(no output)"), images=images)


def _part(block: "ContentBlock") -> str | Image:
    if block.type == "text":
        return block.text
    if block.type == "resource_link":
        return f"[resource {block.name}: {block.uri}]"
    if block.type != "resource":
        return _binary(block.data, block.mime_type, block.type)
    resource = block.resource
    if hasattr(resource, "text"):
        return f"[resource {resource.uri}]\n{resource.text}"
    return _binary(resource.blob, resource.mime_type, f"resource {resource.uri}")


def _binary(encoded: str, media_type: str | None, what: str) -> str | Image:
    """A picture that a provider would refuse stays out: it would spoil every later request."""
    if media_type in _PICTURES:
        try:
            if data := base64.b64decode("".join(encoded.split()), validate=True):
                return Image(data, media_type)
        except ValueError:
            pass
    return f"[{what} ({media_type or 'unknown type'}) cannot be shown]"
