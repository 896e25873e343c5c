"""'Did you mean' for misspelt names and keyword arguments."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

from reactor.errors import BuildError

F = TypeVar("F", bound=Callable[..., Any])


def did_you_mean(word: object, known: Iterable[str]) -> str:
    """The end of an error message: the nearest known word, or else the choices."""
    import difflib

    by_lower_case = {str(name).lower(): str(name) for name in known}
    if near := difflib.get_close_matches(str(word).lower(), by_lower_case, n=1):
        return f"; did you mean {by_lower_case[near[0]]!r}?"
    return f" (known: {', '.join(by_lower_case.values()) or 'none'})"


def checks_keywords(function: F) -> F:
    """Make a misspelt keyword argument a `BuildError` that names the nearest right one."""
    known = dict.fromkeys(name for name in inspect.signature(function).parameters if name != "self")
    owner = function.__qualname__.removesuffix(".__init__")

    @functools.wraps(function)
    def checked(*args: Any, **keywords: Any) -> Any:
        for word in keywords:
            if word not in known:
                raise BuildError(f"{owner}() has no argument {word!r}{did_you_mean(word, known)}")
        return function(*args, **keywords)

    return cast(F, checked)
