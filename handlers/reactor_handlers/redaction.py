"""Keeps keys out of errors. Servers quote a wrong key back, and errors are journalled and logged."""

import re
from collections.abc import Iterable

_SECRET_NAME = re.compile("key|auth|token|secret|password|cookie", re.IGNORECASE)
_KEY_SHAPE = re.compile(r"\bsk-[\w*-]{6,}")  # Also one that the server has partly masked.
_SCHEME = re.compile(r"^(bearer|basic|token) ", re.IGNORECASE)
_SHORTEST_SECRET = 6  # A shorter value is a placeholder, and hiding it would garble ordinary words.


def without_secrets(text: str, settings: Iterable[tuple[str, object]]) -> str:
    """Replace credentials, and anything shaped like an API key, with `[hidden]`.

    Args:
        text: An error's message.
        settings: (name, value) pairs, such as headers. A value is hidden if its name suggests a credential.
    """
    secrets = {
        _SCHEME.sub("", value).strip()
        for name, value in settings
        if isinstance(value, str) and _SECRET_NAME.search(name)
    }
    # Longest first, in case one secret contains another.
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "[hidden]")
    return _KEY_SHAPE.sub("[hidden]", text)
