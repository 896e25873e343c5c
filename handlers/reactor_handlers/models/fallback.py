"""A chain of models: when one fails or goes silent, the next is asked."""

import math

import anyio

from reactor import BuildError, Model, ModelError, ModelRequest, Reply


class Fallback:
    """A model that asks each of several in turn, until one answers. Every step starts with the first.

    It moves on after a `ModelError`, a `ConnectionError` or a `TimeoutError`, and retracts any text that
    the failed model had streamed. If all fail, the step is retried as long as any failure was passing.

    Args:
        models: The models, best first.
        stall_timeout: Seconds of silence after which any but the last is given up on. Keep it under the
            agent's own `stall_timeout`, which would start the chain again. None lifts it.
    """

    def __init__(self, *models: Model, stall_timeout: float | None = 240) -> None:
        if not models or not all(callable(model) for model in models):
            raise BuildError("Fallback takes one or more models, as in Fallback(first, second)")
        if stall_timeout is not None and not (isinstance(stall_timeout, int | float) and stall_timeout > 0):
            raise BuildError(f"Fallback: stall_timeout is a number of seconds above 0, not {stall_timeout!r}")
        self._models, self._stall_timeout = models, stall_timeout or math.inf

    def __repr__(self) -> str:
        return f"Fallback({', '.join(map(repr, self._models))})"

    async def __call__(self, request: ModelRequest) -> Reply:
        failures: list[ModelError] = []
        for number, model in enumerate(self._models, 1):
            patience = self._stall_timeout if number < len(self._models) else math.inf
            try:
                return await _ask(model, request, patience)
            except ModelError as error:
                failures.append(error)
            except (ConnectionError, TimeoutError) as error:
                failures.append(ModelError(f"{type(error).__name__}: {error}", retryable=True))
            request.retract()
            request.stream("")
        waits = [failure.retry_after for failure in failures if failure.retryable]
        raise ModelError(
            "every model failed: " + "; ".join(map(str, failures)),
            retryable=bool(waits),
            retry_after=min(waits, key=lambda wait: wait or 0, default=None),
            overflow=any(failure.overflow for failure in failures),
        )


async def _ask(model: Model, request: ModelRequest, patience: float) -> Reply:
    def stream(text: str) -> None:
        silence.deadline = anyio.current_time() + patience
        request.stream(text)

    with anyio.move_on_after(patience) as silence:
        return await model(request.replace(stream=stream))
    raise ModelError(f"a model was silent for {patience:g} s", retryable=True)
