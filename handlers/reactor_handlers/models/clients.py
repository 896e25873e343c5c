"""Where a model's SDK client comes from: the user, or an address and a key."""

import os
import threading
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

from reactor import BuildError, ModelError
from reactor_handlers.models.transcript import Json


class BorrowedClient:
    """A client that the user passed in, and will close."""

    def __init__(self, client: Any, package: str) -> None:
        if not _is_async_client(client, package):
            got = type(client).__name__
            raise BuildError(f"client must be an async client of the {package} package, not {got}")
        self._client = client.with_options(max_retries=0)  # The agent retries, so that each is journalled.

    def get(self, loop: object = None) -> Any:
        return self._client

    async def aclose(self) -> None:
        pass


class _ThreadState(threading.local):
    client: Any = None
    loop: object = None  # None until the client's first request.


class OwnedClients:
    """The clients that one model makes for itself: at most one at a time for each thread.

    A client's connections belong to the event loop that opened them. So a model that is used on another
    loop, as by a second `asyncio.run`, gets a new client.
    """

    def __init__(self, new_client: Callable[[], Any]) -> None:
        self._new_client = new_client
        self._state = _ThreadState()

    def get(self, loop: object = None) -> Any:
        """The client to use on the event loop that `loop` identifies."""
        state = self._state
        if state.client is None or state.loop not in (None, loop):
            state.client = self._new_client()
        state.loop = loop
        return state.client

    async def aclose(self) -> None:
        """Close this thread's client. A later request makes another."""
        client = self._state.client
        self._state.client = None
        if client is not None:
            await client.close()


def resolve_base_url(given: str | None, package: str) -> str | None:
    """The address that was given, or else the environment's. None leaves it to the SDK."""
    _check_is_text("base_url", given)
    variable = f"{package.upper()}_BASE_URL"
    url = given or os.environ.get(variable)
    if url is None:
        return None
    url = url.strip()
    if not _is_http_url(url):
        # The value is not quoted, because it may hold a password.
        origin = "base_url" if given else variable
        raise BuildError(f"{origin} is not an address; it must be a URL like http://localhost:8000")
    return url


def resolve_api_key(given: str | None, package: str) -> str | None:
    """The key that was given, or else the environment's, if there is one."""
    _check_is_text("api_key", given)
    variable = _key_variable(package)
    key = (given or os.environ.get(variable, "")).strip()
    if not (key.isascii() and key.isprintable()):
        origin = "api_key" if given else variable
        raise BuildError(f"{origin} holds a character that no key has; it must be printable ASCII")
    return key or None


def missing_key_error(model: str, package: str) -> ModelError:
    return ModelError(f"{model}: no API key; set {_key_variable(package)}")


def client_options(sdk: Any) -> Json:
    """Options for a new client. The agent retries and times replies, so the client times only connecting."""
    return {
        "max_retries": 0,
        "timeout": sdk.Timeout(None, connect=10),
        "http_client": sdk.DefaultAsyncHttpxClient(),
    }


def _key_variable(package: str) -> str:
    return f"{package.upper()}_API_KEY"


def _check_is_text(name: str, value: object) -> None:
    if not isinstance(value, str | None):
        raise BuildError(f"{name} must be a str: a valid {name} is text, not {type(value).__name__}")


def _is_async_client(client: object, package: str) -> bool:
    # An SDK's clients for Bedrock, Vertex and the like share no public base class to test with `isinstance`.
    is_from_package = any(base.__module__.partition(".")[0] == package for base in type(client).__mro__)
    return is_from_package and hasattr(client, "with_options") and hasattr(client, "__aenter__")


def _is_http_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:  # Reading `port` raises this too, if it is not a number.
        return False
