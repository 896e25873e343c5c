"""Runs a turn's `around_turn` hooks, in the context variables that the turn's jobs start with."""

from collections.abc import Callable, Generator, Sequence
from contextvars import Context
from typing import Any

from reactor.agent.context import RunContext
from reactor.agent.result import Result
from reactor.runtime.hooks import Hook


class Around:
    """The hooks of one turn, each paused at its `yield`. They only observe, so an error is logged."""

    def __init__(
        self, turn: int, hooks: Sequence[Hook], ctx: RunContext, context: Context, warn: Callable[..., None]
    ) -> None:
        self.turn, self._context, self._warn = turn, context, warn
        self._paused = [(hook, hook.function(ctx)) for hook in hooks]
        for hook, steps in self._paused:
            self._resume(hook, steps, None)

    def end(self, result: Result[Any] | None) -> None:
        while self._paused:
            self._resume(*self._paused.pop(), result)

    def _resume(self, hook: Hook, steps: Generator[None, Any, None], value: Result[Any] | None) -> None:
        try:
            self._context.run(steps.send, value)
        except StopIteration:
            pass
        except Exception as error:
            self._warn("reactor.hook_failed", hook=str(hook), error=error)
