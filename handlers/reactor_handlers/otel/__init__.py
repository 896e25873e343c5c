"""OpenTelemetry spans for turns, model steps and tool calls. Needs the `otel` extra."""

from reactor_handlers.otel.spans import traced

__all__ = ["traced"]
