"""Turns data into JSON and back, so that a live step sees what replay will."""

import dataclasses
import functools
import sys
from typing import Any

import msgspec

from reactor.errors import DataError, describe

# How deep a value may nest. The decoder's own limit is what is left of Python's stack, so a value close to
# it could be accepted live and then fail in replay, which is called from elsewhere. This is far below that.
MAX_NESTING = 200

_FAILURES = (TypeError, ValueError, OverflowError, RecursionError, msgspec.MsgspecError)


def _from_model(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", by_alias=True)
    if isinstance(value, str):
        return str.__str__(value)
    raise TypeError(f"{type(value).__name__} has no JSON form")


def to_model(kind: Any, value: Any) -> Any:
    """Decodes Pydantic models, which msgspec does not know, without importing Pydantic."""
    if hasattr(kind, "model_validate"):
        return kind.model_validate(value)
    if isinstance(value, kind):
        return value
    raise TypeError(f"{getattr(kind, '__name__', kind)} cannot be read from JSON")


_encode = msgspec.json.Encoder(enc_hook=_from_model).encode


@functools.lru_cache(maxsize=1024)
def _decoder(kind: Any) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(kind, dec_hook=to_model)


def encode(value: Any) -> bytes:
    """The value as one line of JSON. Raises `DataError` if it has no JSON form."""
    try:
        raw = _encode(value)
        if b"\n" in raw:  # Only a `Raw` value can bring a newline.
            return msgspec.json.format(raw, indent=-1)
        return raw
    except _FAILURES as error:
        raise DataError(f"cannot be written as JSON: {describe(error)}") from error


def decode(raw: bytes | msgspec.Raw, kind: Any = Any) -> Any:
    """The JSON as a value of this type. Raises `DataError` if it is not JSON, or does not fit."""
    try:
        return _decoder(kind).decode(raw)
    except _FAILURES as error:
        raise DataError(str(error)) from error


def check_nesting(raw: bytes) -> None:
    """Raise `DataError` if this JSON nests more than `MAX_NESTING` levels deep."""
    if len(raw) <= MAX_NESTING or raw.count(b"[") + raw.count(b"{") <= MAX_NESTING:
        return
    level = [decode(raw)]
    for _ in range(MAX_NESTING):
        inner: list[Any] = []
        for value in level:
            if isinstance(value, dict):
                inner += value.values()
            elif isinstance(value, list):
                inner += value
        level = inner
    if any(isinstance(value, dict | list) for value in level):
        raise DataError(f"it must nest at most {MAX_NESTING} levels deep")


def name_of_type(kind: Any) -> str | None:
    """`module:name`, for a class whose instances are only their fields."""
    is_record = isinstance(kind, type) and (
        dataclasses.is_dataclass(kind)
        or hasattr(kind, "__struct_fields__")
        or hasattr(kind, "model_validate")
    )
    return f"{kind.__module__}:{kind.__qualname__}" if is_record else None


def type_named(name: str | None) -> Any:
    """That class, if the program has imported it already: reading a journal imports nothing."""
    module, _, path = (name or "").partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if name_of_type(found) else None
