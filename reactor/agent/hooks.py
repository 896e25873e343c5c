"""Hooks that run inside a model's or a tool call's own task. Each may also take a `RunContext`."""

from collections.abc import Callable
from typing import Any, overload

from reactor.runtime.hooks import Function, Hook, make_hook

POINTS = ("before", "after", "before_model", "after_model", "before_tool", "after_tool")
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
