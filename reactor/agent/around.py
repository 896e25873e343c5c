"""Runs a turn's `around_turn` hooks, in the context variables that the turn's jobs start with."""

from collections.abc import Callable, Generator, Sequence
from contextvars import Context
from typing import Any

from reactor.agent.context import RunContext
from reactor.agent.result import Result
from reactor.runtime.hooks import Hook
from reactor.runtime.tasks import is_error


class AroundTurn:
    """The hooks of one turn, each paused at its `yield`. They only observe, so an error is logged.

    Args:
        number: The turn's number.
        hooks: The hooks, which are run up to their `yield` at once.
        ctx: What they are given.
        variables: The context variables that they run in, and may set.
        warn: Logs a warning.
    """

    def __init__(
        self,
        number: int,
        hooks: Sequence[Hook],
        ctx: RunContext,
        variables: Context,
        warn: Callable[..., None],
    ) -> None:
        self.number = number
        self._variables = variables
        self._warn = warn
        self._paused = [(hook, hook.function(ctx)) for hook in hooks]
        for hook, generator in self._paused:
            self._resume(hook, generator, None)

    def end(self, result: Result[Any] | None) -> None:
        """Send the hooks the turn's result, the last hook first. It is None if the session has closed."""
        while self._paused:
            self._resume(*self._paused.pop(), result)

    def _resume(self, hook: Hook, generator: Generator[None, Any, None], value: Result[Any] | None) -> None:
        try:
            self._variables.run(generator.send, value)
        except StopIteration:
            pass
        except BaseException as error:
            if not is_error(error):
                raise
            self._warn("reactor.hook_failed", hook=str(hook), error=error)
