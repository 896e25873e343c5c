"""Reads text, pictures, arguments, counts and times out of JSON that may have any shape."""

import base64
import datetime
import json
import math
from typing import Any

import msgspec

from reactor import Image, UserMessage

_IMAGES = ("image", "image_url", "input_image")
_THINKING = ("thinking", "redacted_thinking", "reasoning")


def as_text(value: Any) -> str:
    """A string as it is, nothing as empty, and anything else as JSON."""
    if isinstance(value, str):
        return value
    return "" if value is None else json.dumps(value, ensure_ascii=False)


def as_object(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def as_count(value: Any) -> int:
    return value if type(value) is int and 0 < value < 2**53 else 0


def objects_in(value: Any) -> list[dict[str, Any]]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def word(record: dict[str, Any], key: str) -> str:
    """A role or a type, in lower case."""
    value = record.get(key)
    return value.strip().lower() if isinstance(value, str) else ""


def text_in(content: Any) -> str:
    """The text of content that is a string or a list of parts."""
    if not isinstance(content, list):
        return as_text(content)
    return "\n".join(filter(None, map(_text_of_part, content)))


def _text_of_part(part: Any) -> str:
    if not isinstance(part, dict):
        return as_text(part)
    kind = word(part, "type")
    if kind in _IMAGES or kind in _THINKING:
        return ""
    if "text" in part or "refusal" in part:
        return as_text(part.get("text", part.get("refusal")))
    return f"[{kind}]" if kind else as_text(part)


def images_in(content: Any) -> tuple[Image, ...]:
    found = (_image(part) for part in objects_in(content) if word(part, "type") in _IMAGES)
    return tuple(filter(None, found))


def _image(part: dict[str, Any]) -> Image | None:
    source = part.get("source", part.get("image_url"))
    fields = as_object(source)
    url = source if isinstance(source, str) else as_text(fields.get("url"))
    media_type, data = as_text(fields.get("media_type")), as_text(fields.get("data"))
    if url.startswith("data:"):
        media_type, _, data = url.removeprefix("data:").partition(";base64,")
    elif url:
        return Image(url=url)
    try:
        return Image(base64.b64decode(data), media_type or "image/png") if data else None
    except ValueError:
        return None


def user_message(content: Any, source: str | None = None) -> UserMessage:
    return UserMessage(text_in(content), images_in(content), source)


def arguments_in(value: Any) -> dict[str, Any]:
    """A call's arguments. What is not a JSON object, such as a patch, is kept under `input`."""
    if isinstance(value, str):
        try:
            return msgspec.json.decode(value.strip() or "{}", type=dict[str, Any])
        except (ValueError, RecursionError, msgspec.MsgspecError):
            return {"input": value}
    return value if isinstance(value, dict) else {} if value is None else {"input": value}


def as_time(value: Any) -> float | None:
    """Seconds since the epoch. A time with no zone is taken as UTC."""
    try:
        if isinstance(value, str) and not value.replace(".", "", 1).isdigit():
            moment = datetime.datetime.fromisoformat(value)
            return (moment if moment.tzinfo else moment.replace(tzinfo=datetime.UTC)).timestamp()
        seconds = float(value) if isinstance(value, str | int | float) else math.nan
    except (ValueError, OverflowError):
        return None
    if not 0 <= seconds < 1e20:
        return None
    while seconds > 1e11:  # The year 5138: this is in a finer unit.
        seconds /= 1000
    return seconds
