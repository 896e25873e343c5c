"""What OpenAI's two APIs share: the client, and reading its streams."""

import abc
import json
from collections.abc import AsyncGenerator
from typing import Any, ClassVar

from reactor import ModelRequest, Tool
from reactor_handlers.extras import needs_extra
from reactor_handlers.models import failures
from reactor_handlers.models.adapter import Adapter, transport_options
from reactor_handlers.models.schemas import parameters_of, with_items
from reactor_handlers.models.transcript import Json

DONE = "[DONE]"
_LARGEST_EVENT = 128 * 2**20  # One may hold a whole generated image.


class OpenAIAdapter(Adapter):
    """A model behind the `openai` package."""

    _prefix = "OPENAI"
    _serves_without_key: ClassVar[bool] = False

    def _new_client(self, **options: Any) -> Any:
        with needs_extra("openai"):
            import openai
        if not (options["api_key"] or (options["base_url"] and self._serves_without_key)):
            raise self._no_key()
        options["api_key"] = options["api_key"] or "none"
        return openai.AsyncOpenAI(**options, **transport_options(openai))

    @abc.abstractmethod
    def _open(self, client: Any, **arguments: Any) -> Any: ...

    async def _events(self, client: Any, body: Json) -> AsyncGenerator[Any, None]:
        # The SDK would walk the whole history of a body given as arguments, and its own stream hides
        # whether `[DONE]` came, without which a cut reply can pass for a whole one.
        import httpx2

        async with self._open(client, model=self.name, stream=True, extra_body=body, **self._options) as raw:
            async for sent in httpx2.EventSource(raw.http_response, _LARGEST_EVENT):
                if sent.data.startswith(DONE):
                    yield DONE
                elif sent.data:
                    yield _checked(sent.event, sent.data)


def _checked(name: str, text: str) -> Any:
    try:
        event = json.loads(text)
    except ValueError:
        event = {"error": text if name == "error" else f"the stream holds something other than JSON: {text}"}
    if isinstance(event, dict) and (event.get("error") or "error" in (name, event.get("type"))):
        raise failures.reported(event)
    return event


def answer_format(request: ModelRequest) -> Json | None:
    """The schema of a typed answer, if it is of an object: OpenAI takes no other."""
    if request.output_schema and request.output_schema.get("type") == "object":
        return {"name": "answer", "schema": with_items(request.output_schema), "strict": False}
    return None


def function_of(tool: Tool) -> Json:
    parameters = with_items(parameters_of(tool.parameters))
    return {"name": tool.name, "description": tool.description, "parameters": parameters}
