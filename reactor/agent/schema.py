"""JSON Schemas from Python types and docstrings."""

import inspect
import re
from typing import Any

import msgspec

_SECTION = re.compile(r"^(?:(?:Args|Arguments|Parameters):\n|Parameters\n-+\n|(?=:param ))", re.MULTILINE)
_ENTRY_FORMS = (
    r"^:param (?:\S+ )?{name}: *(.+(?:\n +.+)*)",  # Sphinx
    r"^( +){name}(?: \(.*?\))?: *(.*(?:\n\1 +.+)*)",  # Google
    r"^{name}(?: :.*)?\n( +.+(?:\n +.+)*)",  # NumPy
)


def schema_of(kind: Any) -> dict[str, Any]:
    """The type's schema, with the type itself at the top rather than behind a reference."""
    nested: dict[str, Any] = {}

    def of_model(model: Any) -> dict[str, Any]:
        if not hasattr(model, "model_json_schema"):
            raise TypeError(f"{getattr(model, '__name__', model)} has no JSON Schema")
        schema: dict[str, Any] = model.model_json_schema()
        nested.update(schema.pop("$defs", {}))
        return schema

    schema = msgspec.json.schema(kind, schema_hook=of_model)
    definitions = nested | schema.pop("$defs", {})
    if reference := schema.get("$ref"):
        name = reference.rpartition("/")[2]
        schema = dict(definitions[name])
        if msgspec.json.encode(reference) not in msgspec.json.encode(definitions):
            del definitions[name]
    return schema | ({"$defs": definitions} if definitions else {})


def read_docstring(function: Any, parameters: list[str]) -> tuple[str, dict[str, str]]:
    """A function's description, and its parameters', in Google, NumPy or Sphinx style."""
    text = inspect.getdoc(getattr(function, "func", function)) or ""
    description, *sections = _SECTION.split(text, maxsplit=1)
    described = {}
    for name in parameters if sections else ():
        for form in _ENTRY_FORMS:
            if entry := re.search(form.replace("{name}", name), sections[0], re.MULTILINE):
                described[name] = " ".join(entry.groups()[-1].split())
                break
    return description.strip(), described
