"""JSON Schemas, in forms that the providers take. One tool that they refuse would fail every request."""

from typing import Any

import msgspec

from reactor_handlers.models.layout import without
from reactor_handlers.models.transcript import Json

_COMBINATORS = ("allOf", "anyOf", "oneOf")
_NOT_AT_THE_TOP = (*_COMBINATORS, "not", "enum")
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_NESTED = (*_COMBINATORS, "not", "items", "prefixItems", "additionalProperties")


def parameters_of(schema: Json) -> Json:
    """A tool's schema as a plain object. What may not stand at its top is stated in its description."""
    moved = {name: schema[name] for name in _NOT_AT_THE_TOP if name in schema}
    branches = [each for name in _COMBINATORS for each in schema.get(name, ()) if isinstance(each, dict)]
    properties: Json = {}
    for branch in branches:
        for name, inner in branch.get("properties", {}).items():
            properties[name] = inner if properties.get(name, inner) == inner else {}
    plain = without(schema, *moved) | {"type": "object"}
    plain["properties"] = properties | schema.get("properties", {})
    if moved:
        demand = f"The arguments must also fit: {msgspec.json.encode(moved).decode()}"
        plain["description"] = f"{schema.get('description', '')} {demand}".lstrip()
    return plain


def with_items(schema: Any) -> Any:
    """The schema with a schema for the `items` of every array, without which OpenAI refuses it."""
    if not isinstance(schema, dict):
        return [with_items(each) for each in schema] if isinstance(schema, list) else schema
    whole = schema | {name: with_items(schema[name]) for name in _NESTED if name in schema}
    for name in _BY_NAME:
        if isinstance(schema.get(name), dict):
            whole[name] = {key: with_items(inner) for key, inner in schema[name].items()}
    kinds, items = schema.get("type"), whole.get("items")
    if "array" in (kinds if isinstance(kinds, list) else [kinds]) and not isinstance(items, dict):
        whole["items"] = {"anyOf": items} if isinstance(items, list) and items else {}
    return whole
