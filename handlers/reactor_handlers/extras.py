"""Turns a missing optional dependency into the command that installs it."""

import contextlib
from collections.abc import Iterator

from reactor import ReactorError


class MissingExtra(ReactorError, ImportError):
    """An optional dependency is not installed."""


@contextlib.contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wrap the imports that an extra provides."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtra(
            f"{error.name} is not installed; run: pip install 'agent-reactor[{extra}]'"
        ) from None
