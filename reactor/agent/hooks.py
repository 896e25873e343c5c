"""Hooks that run inside a model's or a tool call's own task. Each may also take a `RunContext`."""

import inspect
from collections.abc import Callable
from typing import Any, overload

from reactor.errors import BuildError
from reactor.machine.types import name_of
from reactor.runtime.hooks import Function, Hook, make_hook

POINTS = ("before", "after", "before_model", "after_model", "before_tool", "after_tool", "around_turn")
Decorator = Callable[[Function], Hook]


def _tool_hook(point: str, shown: list[str], given: tuple[Any, ...], timeout: float | None) -> Any:
    function, names = (given[0], given[1:]) if given and callable(given[0]) else (None, given)
    flat = [name for each in names for name in (each if isinstance(each, list | tuple | set) else [each])]
    return make_hook(point, function, timeout, shown, tool=flat or None)


@overload
def before_tool(function: Function, /, *tools: str, timeout: float | None = ...) -> Hook: ...
@overload
def before_tool(*tools: str, timeout: float | None = ...) -> Decorator: ...
def before_tool(*tools: Any, timeout: float | None = None) -> Any:
    """Decide on a `ToolCall` of these tools, or of any: None, `Replace(call)`, `Deny`, `Ask` or `Abort`."""
    return _tool_hook("before_tool", ["call"], tools, timeout)


@overload
def after_tool(function: Function, /, *tools: str, timeout: float | None = ...) -> Hook: ...
@overload
def after_tool(*tools: str, timeout: float | None = ...) -> Decorator: ...
def after_tool(*tools: Any, timeout: float | None = None) -> Any:
    """See `(call, result)`, or just the result: None, `Replace(result)`, `Deny` to hide it, or `Abort`."""
    return _tool_hook("after_tool", ["call", "result"], tools, timeout)


@overload
def before_model(function: Function, /, *, timeout: float | None = ...) -> Hook: ...
@overload
def before_model(*, timeout: float | None = ...) -> Decorator: ...
def before_model(function: Function | None = None, /, *, timeout: float | None = None) -> Any:
    """See the `ModelRequest`: None, `Replace(request)` for this call only, or `Abort`."""
    return make_hook("before_model", function, timeout, ["request"])


@overload
def after_model(function: Function, /, *, timeout: float | None = ...) -> Hook: ...
@overload
def after_model(*, timeout: float | None = ...) -> Decorator: ...
def after_model(function: Function | None = None, /, *, timeout: float | None = None) -> Any:
    """See `(request, reply)`, or just the reply: None, `Replace(reply)`, `Deny` with feedback, or `Abort`."""
    return make_hook("after_model", function, timeout, ["request", "reply"])


def around_turn(function: Function, /) -> Hook:
    """Observe a whole turn, with a plain generator that takes a `RunContext` and has one `result = yield`.

    It starts when the turn begins or is resumed, in the sender's context variables, and those that it sets
    are seen by the turn's model, tools and their hooks. It is sent the `Result`, or None if the session
    closes first. An error is logged, and the run goes on.
    """
    if not inspect.isgeneratorfunction(function) or len(inspect.signature(function).parameters) != 1:
        raise BuildError(f"around_turn hook {name_of(function)} must be a plain generator that takes (ctx)")
    return Hook("around_turn", function, None, {})
