"""What more than one provider refuses in a schema or a picture."""

import base64
import re

_STARTS = {
    "image/png": b"\x89PNG",
    "image/jpeg": b"\xff\xd8\xff",
    "image/gif": b"GIF8",
    "image/webp": b"RIFF",
}


def parameter_faults(schema):
    if schema.get("type") != "object" or schema.keys() & {"oneOf", "anyOf", "allOf"}:
        yield "a tool's schema must have type object, and no oneOf, anyOf or allOf at the top level"


def array_faults(node):
    if isinstance(node, dict) and node.get("type") == "array" and not isinstance(node.get("items"), dict):
        yield "array schema missing items"
    for inner in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from array_faults(inner)


def image_faults(media_type, encoded):
    if media_type not in _STARTS or not base64.b64decode(encoded).startswith(_STARTS[media_type]):
        yield f"the image is not of a supported type, or does not match {media_type}"


def image_url_faults(url):
    if inline := re.fullmatch(r"data:(.*?);base64,(.*)", url):
        yield from image_faults(*inline.groups())
