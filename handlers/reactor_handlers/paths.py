"""Compares paths, so that a command can refuse to write over its own input."""

import os


def is_same_file(one: str | os.PathLike[str], other: str | os.PathLike[str]) -> bool:
    """Whether both paths exist and lead to the same file, directly or through links."""
    return os.path.exists(one) and os.path.exists(other) and os.path.samefile(one, other)
