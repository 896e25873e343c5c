"""What every provider's model does alike: keep a client, merge settings, read a stream, report failure."""

import abc
import contextlib
import os
import re
import threading
from collections.abc import AsyncGenerator, Iterator
from typing import Any, ClassVar
from urllib.parse import urlsplit

import anyio
import msgspec
from msgspec.structs import replace

from reactor import BuildError, Message, ModelError, ModelRequest, Reply
from reactor_handlers.models import failures
from reactor_handlers.models.layout import AFRESH, without
from reactor_handlers.models.reading import Reader
from reactor_handlers.models.transcript import Converted, Ids, Json, Transcript
from reactor_handlers.redaction import without_secrets

_SDK_OPTIONS = ("extra_headers", "extra_query", "timeout")
# Keywords that the SDKs take, but that would do harm or nothing as a field of the body.
_NOT_SETTINGS = {
    **dict.fromkeys(("default_headers", "headers"), "use extra_headers="),
    **dict.fromkeys(("http_client", "organization", "project", "auth_token"), "give it to your own client="),
    "default_query": "use extra_query=",
    "max_retries": "use Limits(model_retries=...)",
    "model": "the model's name comes first",
    "stream": "replies are always streamed",
}
_LONGEST_ERROR = 600
_DRAIN_SECONDS = 0.25


class Adapter(abc.ABC):
    """A model behind an official SDK.

    Attributes:
        name: The model that is asked for.
        provider: `API@host`, as in its replies.
    """

    _api: ClassVar[str]
    _prefix: ClassVar[str]  # Of the SDK's environment variables.
    _stale_thinking: ClassVar[re.Pattern[str] | None] = None  # How the API refuses thinking that it gave.

    def __init__(
        self,
        name: str,
        *,
        client: Any = None,
        base_url: str | None = None,
        api_key: str | None = None,
        **settings: Any,
    ) -> None:
        if not (isinstance(name, str) and name.strip()):
            raise BuildError(f"{type(self).__name__} takes the model's name first, not {type(name).__name__}")
        for setting in settings.keys() & _NOT_SETTINGS:
            raise BuildError(f"{type(self).__name__} takes no {setting}=; {_NOT_SETTINGS[setting]}")
        self.name = name
        self._options = {key: settings[key] for key in _SDK_OPTIONS if settings.get(key) is not None}
        self._settings = without(settings, "extra_body", *_SDK_OPTIONS) | (settings.get("extra_body") or {})
        self._given = None if client is None else self._borrowed(client, base_url or api_key)
        self._own = threading.local()
        if client is None:
            self._base_url, self._api_key = self._checked(base_url, api_key)
        url = self._client().base_url
        self._address = f"{url.scheme}://{url.netloc.decode()}"
        self.provider = f"{self._api}@{url.host}"
        self._transcript = Transcript(self._convert, self.provider)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    async def __call__(self, request: ModelRequest) -> Reply:
        client = self._client(anyio.lowlevel.current_token())
        try:
            reply = await self._reply(client, request)
            if request.output_schema is not None and reply.stop_reason in ("refusal", "content_filter"):
                # The agent would ask again until `max_steps`, as for any answer that does not fit.
                raise ModelError(f"it refused, so there is no typed answer. {reply.text}")
            return reply
        except ModelError as error:
            failure = error
        # Raised out here, it has no link to the SDK's exception, which may hold the key.
        why = " ".join(without_secrets(str(failure), self._sent_with(client)).split())
        raise ModelError(
            f"{self.name}: {why[:_LONGEST_ERROR]}",
            retryable=failure.retryable,
            retry_after=failure.retry_after,
            overflow=failure.overflow,
        )

    async def aclose(self) -> None:
        """Close the connections that are kept for reuse. A client that was passed in is left open."""
        if client := vars(self._own).pop("client", None):
            await client.close()

    # What each API supplies

    @abc.abstractmethod
    def _new_client(self, **options: Any) -> Any: ...
    @abc.abstractmethod
    def _convert(self, message: Message, ids: Ids) -> list[Json]: ...
    @abc.abstractmethod
    async def _ask(
        self, client: Any, request: ModelRequest, converted: Converted, thinking_from: int
    ) -> Reply: ...
    @abc.abstractmethod
    def _events(self, client: Any, body: Json) -> AsyncGenerator[Any, None]: ...

    # The client

    def _borrowed(self, client: Any, address_or_key: str | None) -> Any:
        if address_or_key:
            raise BuildError("give either client=, or base_url= and api_key=")
        family = {f"{kind.__module__.partition('.')[0]}.{kind.__name__}" for kind in type(client).__mro__}
        if f"{self._prefix.lower()}.AsyncAPIClient" not in family:
            sdk = self._prefix.lower()
            raise BuildError(f"client is an async client of the {sdk} package, not {type(client).__name__}")
        return client.with_options(max_retries=0)  # Every retry is the agent's, and so an event.

    def _checked(self, base_url: str | None, api_key: str | None) -> tuple[str | None, str | None]:
        for place, given in (("base_url", base_url), ("api_key", api_key)):
            if not isinstance(given, str | None):
                raise BuildError(f"{place} is text, not {type(given).__name__}")
        url_variable, key_variable = f"{self._prefix}_BASE_URL", f"{self._prefix}_API_KEY"
        url = base_url or os.environ.get(url_variable)
        key = (api_key or os.environ.get(key_variable, "")).strip()
        if url is not None and not _is_web_address(url := url.strip()):
            place = "base_url" if base_url else url_variable
            raise BuildError(f"{place} is not an address like http://localhost:8000")
        if not (key.isascii() and key.isprintable()):
            raise BuildError(f"{'api_key' if api_key else key_variable} holds a character that no key has")
        return url, key or None

    def _no_key(self) -> ModelError:
        return ModelError(f"{self.name}: no API key; set {self._prefix}_API_KEY")

    def _client(self, loop: object = None) -> Any:
        """Connections belong to one event loop, so a model that is used on another makes a new client."""
        if self._given is not None:
            return self._given
        own = self._own
        if not hasattr(own, "client") or own.loop not in (None, loop):
            own.client = self._new_client(base_url=self._base_url, api_key=self._api_key, max_retries=0)
        own.loop = loop
        return own.client

    def _sent_with(self, client: Any) -> Iterator[tuple[str, object]]:
        """All that goes with a request and may be a credential, by name."""
        yield from ((name, getattr(client, name, None)) for name in ("api_key", "auth_token"))
        yield "password", client.base_url.password
        extras = (self._options.get(name, {}) for name in ("extra_headers", "extra_query"))
        for fields in (client.base_url.params, client.default_headers, client.default_query, *extras):
            yield from fields.items()

    # One request

    async def _reply(self, client: Any, request: ModelRequest) -> Reply:
        """Ask and, if the earlier thinking is refused, ask once more without it."""
        converted = self._transcript.of(request.messages)
        afresh = (at for at, parts in enumerate(converted) if parts and parts[0] is AFRESH)
        try:
            return await self._ask(client, request, converted, max(afresh, default=0))
        except ModelError as error:
            if not (self._stale_thinking and self._stale_thinking.search(str(error))):
                raise
        request.retract()
        reply = await self._ask(client, request, converted, len(converted))
        return replace(reply, blocks=(AFRESH, *reply.blocks))

    def _is_own(self, reply: Reply) -> bool:
        """Whether a reply's opaque parts mean anything to this server."""
        return reply.provider in (self.provider, self._api)

    def _with_settings(self, body: Json, request: ModelRequest, no_calls: Any = "none") -> Json:
        """The body with the user's settings merged in. A setting of None takes a field out."""
        for name, setting in self._settings.items():
            ours = body.get(name)
            mergeable = isinstance(ours, dict) and isinstance(setting, dict) and "type" not in setting
            if isinstance(ours, list) and isinstance(setting, list | tuple):
                setting = [*ours, *(item for item in setting if item not in ours)]
            body[name] = (ours or {}) | setting if mergeable else setting
        if not body.get("tools"):
            body = without(body, "tools", "tool_choice", "parallel_tool_calls")
        elif request.tool_choice == "none":
            body["tool_choice"] = no_calls
        return {name: value for name, value in body.items() if value is not None}

    async def _read(self, client: Any, body: Json, reader: Reader, request: ModelRequest) -> None:
        try:
            async with contextlib.aclosing(self._events(client, body)) as events:
                async for event in events:
                    request.stream(self._text_of(event, reader))
                    if reader.done:
                        break
                # Only a response that is read to its end leaves its connection fit for the next request.
                with anyio.move_on_after(_DRAIN_SECONDS), contextlib.suppress(Exception):
                    async for _ in events:
                        pass
        except ModelError:
            raise
        except Exception as error:
            raise failures.raised(error, self._address) from None

    def _text_of(self, event: Any, reader: Reader) -> str:
        try:
            return reader.read(event)
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            raise ModelError(f"the stream is not in the {self._api} format ({error!r})") from None


def instructions_of(request: ModelRequest) -> str:
    """The system prompt. It states a typed answer's schema, since many servers ignore the field for that."""
    if request.output_schema is None:
        return request.instructions
    schema = msgspec.json.encode(request.output_schema).decode()
    demand = f"Give your final answer as JSON alone, fitting this JSON Schema: {schema}"
    return f"{request.instructions}\n\n{demand}".lstrip()


def transport_options(sdk: Any) -> Json:
    """The agent's limits time a reply, so the client times only the connecting."""
    return {"timeout": sdk.Timeout(None, connect=10), "http_client": sdk.DefaultAsyncHttpxClient()}


def _is_web_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
