"""Models by name, for command lines and configuration files."""

from typing import Any

from reactor import BuildError, did_you_mean
from reactor_handlers.models.anthropic import Anthropic
from reactor_handlers.models.openai_chat import OpenAIChat
from reactor_handlers.models.openai_responses import OpenAIResponses

_PROVIDERS: dict[str, type[OpenAIResponses | OpenAIChat | Anthropic]] = {
    "openai": OpenAIResponses,
    "openai-chat": OpenAIChat,
    "anthropic": Anthropic,
}


def model_named(name: str, **options: Any) -> OpenAIResponses | OpenAIChat | Anthropic:
    """The model for `PROVIDER:NAME`, where the provider is `openai`, `openai-chat` or `anthropic`.

    Args:
        name: Such as `anthropic:claude-sonnet-4-6` or `openai-chat:qwen3:8b`.
        options: Passed to that provider's class.

    Raises:
        BuildError: The name has another form, or the provider is not known.
    """
    provider, _, model = (part.strip() for part in str(name).partition(":"))
    if not model:
        raise BuildError(f"the model {name!r} is not PROVIDER:NAME (providers: {', '.join(_PROVIDERS)})")
    if provider.lower() not in _PROVIDERS:
        raise BuildError(f"no provider {provider!r}{did_you_mean(provider, _PROVIDERS)}")
    return _PROVIDERS[provider.lower()](model, **options)
