"""Keeps keys out of errors. Servers quote a wrong key back, and errors are journalled and logged."""

import re
from collections.abc import Iterable

_SECRET_NAME = re.compile("key|auth|token|secret|password|cookie", re.IGNORECASE)
_KEY_SHAPE = re.compile(r"\bsk-[\w*-]{6,}")  # Also one that the server has partly masked.
_SCHEME = re.compile(r"^(bearer|basic|token) ", re.IGNORECASE)
_SHORTEST = 6  # Less than this is a placeholder, and hiding it would garble ordinary words.


def without_secrets(text: str, settings: Iterable[tuple[str, object]]) -> str:
    """The text with the value hidden of each setting whose name is that of a credential."""
    secrets = {
        _SCHEME.sub("", value).strip()
        for name, value in settings
        if isinstance(value, str) and _SECRET_NAME.search(name)
    }
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST:
            text = text.replace(secret, "[hidden]")
    return _KEY_SHAPE.sub("[hidden]", text)
