"""Against meaningless going on: warns a model that repeats itself to no effect, then stops it."""

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from reactor import Abort, BuildError, Deny, Hook, Message, Reply, RunContext, ToolCall, after_model

WARNING = (
    "This call was not run: you keep making the same calls and getting the same results. "
    "Try something else, or answer with what you have. If you repeat it, you will be stopped."
)


class _Step(NamedTuple):
    calls: list[str]
    results: list[tuple[object, ...]]
    warned: bool


def stop_loops(*, repeats: int = 3, longest_cycle: int = 4, ignore: Iterable[str] = ()) -> Hook:
    """Deny, with a warning, a step that goes on with a loop. If the model persists, end the turn `aborted`.

    Calls whose results change are not a loop, so honest polling is left alone.

    Args:
        repeats: How many times in a row the same calls may get the same results.
        longest_cycle: The most steps in a cycle that is looked for: a, b, a, b has two.
        ignore: Tools that may repeat for ever, such as a poll that says only "pending".
    """
    for name, value, least in (("repeats", repeats, 2), ("longest_cycle", longest_cycle, 1)):
        if not (isinstance(value, int) and value >= least):
            raise BuildError(f"stop_loops: {name} is a whole number, {least} or more, not {value!r}")
    ignored = frozenset([ignore] if isinstance(ignore, str) else ignore)
    window = 2 * (repeats + 1) * longest_cycle  # Room for a warning, and a whole loop on either side of it.

    def stop_loops(reply: Reply, ctx: RunContext) -> Deny | Abort | None:
        if all(call.name in ignored for call in reply.tool_calls):
            return None
        calls = sorted(map(_key, reply.tool_calls))
        recent = list(itertools.islice(_latest_first(ctx.turn_messages), window))
        run = [step for step in recent if not step.warned]
        for length in range(1, min(longest_cycle, len(run) // repeats) + 1):
            cycle = run[:length]
            if cycle[-1].calls == calls and run[: length * repeats] == cycle * repeats:
                if any(step.warned and step.calls in [each.calls for each in cycle] for step in recent):
                    names = ", ".join(sorted({call.name for call in reply.tool_calls}))
                    return Abort(f"the model kept calling {names} with the same results, despite a warning")
                return Deny(WARNING)
        return None

    return after_model(stop_loops)


def _key(call: ToolCall) -> str:
    return json.dumps([call.name, call.arguments], sort_keys=True)


def _latest_first(messages: Sequence[Message]) -> Iterator[_Step]:
    """The steps that called tools, back to when the user last spoke."""
    results: dict[str | None, Message] = {}
    for message in reversed(messages):
        if message.role == "user" and message.source is None:
            return
        if message.role == "tool":
            results[message.call_id] = message
        elif message.tool_calls:
            keyed = sorted((_key(call), at) for at, call in enumerate(message.tool_calls))
            answers = [results[message.tool_calls[at].id] for _, at in keyed]
            warned = answers[0].status == "denied" and answers[0].text == WARNING
            yield _Step([key for key, _ in keyed], [(a.status, a.text, a.images) for a in answers], warned)
            results = {}
