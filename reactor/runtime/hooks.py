"""Hooks, what they may return, and which transitions each one sees."""

import dataclasses
import dis
import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, overload

from reactor.core.limits import is_amount
from reactor.errors import BuildError
from reactor.machine.table import Machine
from reactor.machine.types import Route, Transition, name_of
from reactor.suggestions import checks_keywords, did_you_mean

Names = str | Iterable[str] | None
Function = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Replace:
    """Go on with this value in place of what the hook was shown: an event's data, a call, a result."""

    value: Any


@dataclasses.dataclass(frozen=True)
class Deny:
    """Refuse this one event or call. The run goes on."""

    reason: str = "denied by a hook"


@dataclasses.dataclass(frozen=True)
class Ask:
    """Hold a tool call until it is approved."""

    reason: str = "needs approval"


@dataclasses.dataclass(frozen=True)
class Abort:
    """End the turn, or a plain machine's run."""

    reason: str = "aborted by a hook"


Verdict = Deny | Ask | Abort


@dataclasses.dataclass(frozen=True)
class Hook:
    """A function, the point that it runs at, and its filters. Made by `@before`, `@after` and the like."""

    point: str
    function: Function
    timeout: float | None
    filters: dict[str, frozenset[str]] = dataclasses.field(hash=False)
    arity: int = 1
    context_parameter: str | None = None
    waits: bool = True

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return self.function(*args, **keywords)

    def __str__(self) -> str:
        return f"{self.point} hook {name_of(self.function)}"


def context_parameter(signature: inspect.Signature) -> str | None:
    """The parameter by which a tool or hook asks for its `RunContext`: by that type, or an untyped `ctx`."""
    for name, parameter in signature.parameters.items():
        written = parameter.annotation
        if written is parameter.empty:
            if name == "ctx":
                return name
        elif "RunContext" in (written if isinstance(written, str) else str(written)):
            return name
    return None


def make_hook(
    point: str, function: Function | None, timeout: float | None, shown: Sequence[str], **filters: Names
) -> Any:
    """A hook, or a decorator that makes one. Its function takes the last one or more of `shown`."""
    if function is None:
        return lambda function: make_hook(point, function, timeout, shown, **filters)
    if not callable(function):
        raise BuildError(f"@{point} decorates a function, not {function!r}; filters are keywords")
    label = f"{point} hook {name_of(function)}"
    if timeout is not None and not (is_amount(timeout) or timeout == math.inf):
        raise BuildError(f"{label}: timeout is a number of seconds above 0, not {timeout!r}")
    try:
        signature = inspect.signature(function)
    except ValueError:  # A built-in.
        signature = inspect.signature(lambda _: None)
    context = None if point in ("before", "after") else context_parameter(signature)
    parameters = [each for each in signature.parameters.values() if each.name != context]
    arity = max(1, sum(each.default is each.empty and each.kind < each.VAR_POSITIONAL for each in parameters))
    try:
        signature.bind(*shown[-arity:], **({context: None} if context else {}))
    except TypeError:
        raise BuildError(f"{label} must take ({', '.join(shown)})") from None
    wanted = {
        key: frozenset([names] if isinstance(names, str) else names)
        for key, names in filters.items()
        if names is not None
    }
    return Hook(point, function, timeout, wanted, arity, context, _can_wait(function))


def _can_wait(function: Function) -> bool:
    """An `async def` with no `await` in it needs no cancel scope, which costs as much as a whole step."""
    if not (inspect.isfunction(function) and function.__code__.co_flags & inspect.CO_COROUTINE):
        return True
    return any(step.opname == "YIELD_VALUE" for step in dis.Bytecode(function))


F = TypeVar("F", bound=Callable[[Transition[Any]], Any])


@overload
def before(function: F, /, *, source: Names = ..., event: Names = ..., target: Names = ...,
           timeout: float | None = ...) -> Hook: ...  # fmt: skip
@overload
def before(*, source: Names = ..., event: Names = ..., target: Names = ...,
           timeout: float | None = ...) -> Callable[[F], Hook]: ...  # fmt: skip
@checks_keywords
def before(function: F | None = None, /, *, source: Names = None, event: Names = None, target: Names = None,
           timeout: float | None = None) -> Any:  # fmt: skip
    """Decide on a transition before it is taken: return None, `Replace(data)`, `Deny` or `Abort`."""
    return make_hook("before", function, timeout, ["transition"], source=source, event=event, target=target)


@overload
def after(function: F, /, *, source: Names = ..., event: Names = ..., target: Names = ...,
          timeout: float | None = ...) -> Hook: ...  # fmt: skip
@overload
def after(*, source: Names = ..., event: Names = ..., target: Names = ...,
          timeout: float | None = ...) -> Callable[[F], Hook]: ...  # fmt: skip
@checks_keywords
def after(function: F | None = None, /, *, source: Names = None, event: Names = None, target: Names = None,
          timeout: float | None = None) -> Any:  # fmt: skip
    """Observe a transition once it is journalled. An error is logged, and the run goes on."""
    return make_hook("after", function, timeout, ["transition"], source=source, event=event, target=target)


def checked_hooks(hooks: Iterable[Any], points: Sequence[str]) -> tuple[Hook, ...]:
    """The hooks as one flat tuple. A list among them is a set of hooks that work together."""
    if not isinstance(hooks, Iterable):
        raise BuildError(f"hooks is a list of hooks; did you mean hooks=[{name_of(hooks)}]?")
    flat = tuple(hook for each in hooks for hook in (each if isinstance(each, list | tuple) else [each]))
    decorators = ", ".join(f"@{point}" for point in points)
    if wrong := [hook for hook in flat if not isinstance(hook, Hook) or hook.point not in points]:
        names = (hook if isinstance(hook, Hook) else name_of(hook) for hook in wrong)
        advice = f"use one of {decorators}, or call it if it makes a hook"
        raise BuildError(*(f"{name} is not a hook for here; {advice}" for name in names))
    return flat


class TransitionHooks:
    """The hooks of each route, worked out once, so that a hook that matches nothing costs nothing."""

    def __init__(self, machine: Machine[Any], hooks: Sequence[Hook], unseen: Sequence[str] = ()) -> None:
        self.before: dict[Route, tuple[Hook, ...]] = {}
        self.after: dict[Route, tuple[Hook, ...]] = {}
        events = [event for event in machine.events if event not in unseen]
        known = {"source": list(machine.states), "target": list(machine.states), "event": events}
        hooks = [hook for hook in hooks if hook.point in ("before", "after")]
        mistakes = [
            f"{hook}: the table has no {key} '{name}'{did_you_mean(name, known[key])}"
            for hook in hooks
            for key, names in hook.filters.items()
            for name in sorted(names.difference(known[key]), key=str)
        ]
        if mistakes:
            raise BuildError(*mistakes)
        for hook in hooks:
            table = self.before if hook.point == "before" else self.after
            for route in (route for routes in machine.routes.values() for route in routes):
                facts = {
                    "source": machine.lineage(route.source),
                    "event": (route.row.event,),
                    "target": machine.lineage(route.target) if route.row.target else (),
                }
                matches = all(names.intersection(facts[key]) for key, names in hook.filters.items())
                if matches and route.row.event not in unseen:
                    table[route] = (*table.get(route, ()), hook)
        self.deciding = {(route.source, route.row.event) for route in self.before}
