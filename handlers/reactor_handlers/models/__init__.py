"""Real models, on the providers' own SDKs. An SDK is imported only when one of its models is made."""

from reactor_handlers.models.anthropic import Anthropic
from reactor_handlers.models.fallback import Fallback
from reactor_handlers.models.names import model_named
from reactor_handlers.models.openai_chat import OpenAIChat
from reactor_handlers.models.openai_responses import OpenAIResponses

__all__ = ["Anthropic", "Fallback", "OpenAIChat", "OpenAIResponses", "model_named"]
