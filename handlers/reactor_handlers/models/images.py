"""Pictures, in forms that the providers take. One that they refuse would fail every later request."""

import base64
import re

from msgspec.structs import replace

from reactor import Image, Message

_KINDS = re.compile(rb"(?s)(?P<png>\x89PNG)|(?P<jpeg>\xff\xd8\xff)|(?P<gif>GIF8)|(?P<webp>RIFF....WEBP)")
_LEFT_OUT = "[An image is left out: it is not a PNG, JPEG, GIF or WebP.]"


def with_sendable_images(message: Message) -> Message:
    """Each picture has the media type that its bytes say. One of any other kind becomes a note."""
    if not message.images:
        return message
    images, lines = [], [message.text] if message.text else []
    for image in message.images:
        if image.url:
            images.append(image)
        elif kind := _KINDS.match(image.data):
            images.append(Image(image.data, f"image/{kind.lastgroup}"))
        else:
            lines.append(_LEFT_OUT)
    return replace(message, text="\n".join(lines), images=tuple(images))


def base64_of(image: Image) -> str:
    return base64.b64encode(image.data).decode()


def url_of(image: Image) -> str:
    return image.url or f"data:{image.media_type};base64,{base64_of(image)}"
