"""Turns data into JSON and back, so that a live step sees what replay will."""

import functools
from typing import Any

import msgspec

from reactor.errors import DataError, describe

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
    try:
        return _encode(value)
    except _FAILURES as error:
        raise DataError(f"cannot be written as JSON: {describe(error)}") from error


def decode(raw: bytes | msgspec.Raw, kind: Any = Any) -> Any:
    try:
        return _decoder(kind).decode(raw)
    except _FAILURES as error:
        raise DataError(str(error)) from error
