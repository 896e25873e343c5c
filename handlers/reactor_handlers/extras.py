"""Turns a missing optional dependency into the command that installs it."""

import contextlib
from collections.abc import Iterator

from reactor import ReactorError


class MissingExtra(ReactorError, ImportError):
    """An optional dependency is not installed."""


@contextlib.contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wrap the imports that an extra provides.

    Args:
        extra: The extra's name, as in `pip install 'agent-reactor[NAME]'`.

    Raises:
        MissingExtra: A module that the block imports is not installed.
    """
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtra(
            f"{error.name} is not installed; run: pip install 'agent-reactor[{extra}]'"
        ) from None
