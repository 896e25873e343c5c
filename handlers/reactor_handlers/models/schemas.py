"""JSON Schemas, in the forms that providers accept.

Every request lists every tool, so one schema that a provider rejects would fail all of them.
"""

from typing import Any

import msgspec

from reactor_handlers.models.blocks import without
from reactor_handlers.models.transcript import Json

_COMBINATORS = ("allOf", "anyOf", "oneOf")
_FORBIDDEN_AT_TOP = (*_COMBINATORS, "not", "enum")
# Keywords whose value is a schema or a list of them, and those whose value maps names to schemas.
_HOLD_SCHEMAS = (*_COMBINATORS, "not", "items", "prefixItems", "additionalProperties")
_HOLD_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")


def as_plain_object(schema: Json) -> Json:
    """A tool's schema as an object with properties. Keywords forbidden at its top move to its description."""
    forbidden = {keyword: schema[keyword] for keyword in _FORBIDDEN_AT_TOP if keyword in schema}
    plain = without(schema, *forbidden)
    plain["type"] = "object"
    plain["properties"] = _properties_of_branches(schema) | schema.get("properties", {})
    if forbidden:
        requirement = f"The arguments must also fit: {msgspec.json.encode(forbidden).decode()}"
        plain["description"] = f"{schema.get('description', '')} {requirement}".lstrip()
    return plain


def _properties_of_branches(schema: Json) -> Json:
    """The properties named in any `allOf`, `anyOf` or `oneOf`. One that they disagree on allows anything."""
    properties: Json = {}
    for combinator in _COMBINATORS:
        for branch in schema.get(combinator, ()):
            if not isinstance(branch, dict):
                continue
            for name, subschema in branch.get("properties", {}).items():
                if name in properties and properties[name] != subschema:
                    properties[name] = {}
                else:
                    properties[name] = subschema
    return properties


def with_array_items(schema: Any) -> Any:
    """A copy in which every array has one schema for its `items`, as OpenAI requires."""
    if isinstance(schema, list):
        return [with_array_items(each) for each in schema]
    if not isinstance(schema, dict):
        return schema

    result = dict(schema)
    for keyword in _HOLD_SCHEMAS:
        if keyword in schema:
            result[keyword] = with_array_items(schema[keyword])
    for keyword in _HOLD_NAMED_SCHEMAS:
        if isinstance(schema.get(keyword), dict):
            result[keyword] = {name: with_array_items(each) for name, each in schema[keyword].items()}

    types = schema.get("type")
    may_be_array = types == "array" or (isinstance(types, list) and "array" in types)
    items = result.get("items")
    if may_be_array and not isinstance(items, dict):
        if isinstance(items, list) and items:  # A tuple, as older drafts write it.
            result["items"] = {"anyOf": items}
        else:
            result["items"] = {}
    return result
