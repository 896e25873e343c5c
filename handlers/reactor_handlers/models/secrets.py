"""Keeps keys out of errors. Servers quote a wrong key back, and errors are journalled and logged."""

import re
from collections.abc import Mapping
from typing import Any

_SECRET_NAME = re.compile("key|auth|token|secret", re.IGNORECASE)
_KEY_SHAPE = re.compile(r"\bsk-[\w*-]{6,}")  # Also one that the server has partly masked.
_SHORTEST = 6  # Less than this is a placeholder, and hiding it would garble ordinary words.


def without_secrets(text: str, client: Any, options: Mapping[str, Any]) -> str:
    """The text with every credential of the client, and of a request's own options, hidden."""
    named = [
        *((name, getattr(client, name, None)) for name in ("api_key", "auth_token")),
        ("secret", client.base_url.password),
        *client.base_url.params.items(),
        *client.default_headers.items(),
        *client.default_query.items(),
        *options.get("extra_headers", {}).items(),
        *options.get("extra_query", {}).items(),
    ]
    secrets = {
        value.removeprefix("Bearer ").strip()
        for name, value in named
        if isinstance(value, str) and _SECRET_NAME.search(name)
    }
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST:
            text = text.replace(secret, "[hidden]")
    return _KEY_SHAPE.sub("[hidden]", text)
