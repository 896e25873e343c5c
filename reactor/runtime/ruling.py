"""What the `before` hooks make of an event: the event to take in the end."""

from collections.abc import Callable, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from reactor.machine.types import Event, Transition
from reactor.runtime.driver import Driver
from reactor.runtime.hooks import Abort, Hook
from reactor.runtime.verdicts import HookFailure, OnWait, decide

_Shown = Transition[Any]  # An inner function's annotations are evaluated at every call of the outer.


class Ruling(Struct, frozen=True):
    """If `refused`, `event` is the refusal. `then` is an abort that follows an event that can't be denied."""

    event: Event
    replaced: bool = False
    refused: bool = False
    then: Event | None = None
    failure: HookFailure | None = None


async def rule(
    driver: Driver[Any],
    hooks: Sequence[Hook],
    event: Event,
    transition: Transition[Any],
    timeout: float | None,
    as_replayed: Callable[[Event], tuple[Event, bytes]],
    on_wait: OnWait | None = None,
) -> Ruling:
    def with_data(transition: _Shown, value: Any) -> _Shown:
        data = driver.replacement(Event(event.name, transition.data), value)
        return replace(transition, data=as_replayed(Event(event.name, data))[0].data)

    deniable = driver.deniable(event)
    try:
        shown, verdict = await decide(hooks, (transition,), with_data, timeout, on_wait)
    except HookFailure as failure:
        return Ruling(driver.hook_failed(event, failure) if deniable else event, failure=failure)
    if not deniable:
        aborts = isinstance(verdict, Abort)
        then = replace(driver.refusal(event, verdict), token=None) if verdict and aborts else None
        return Ruling(event, then=then)
    if shown is not transition:
        event = replace(event, data=shown.data)
    if verdict is None:
        return Ruling(event, replaced=shown is not transition)
    return Ruling(driver.refusal(event, verdict), refused=True)
