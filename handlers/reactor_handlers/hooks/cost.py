"""Ends a turn that has cost too much."""

import math
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from reactor import (
    Abort,
    BuildError,
    Hook,
    Message,
    ModelRequest,
    ReactorError,
    RunContext,
    Usage,
    before_model,
)
from reactor_handlers.hooks.prices import Price, Pricing, pricing

REMEMBERED_SESSIONS = 4096


class _Bill(NamedTuple):
    """The cost of a turn's first `length` messages, the last of which is `last`."""

    length: int = 0
    last: Message | None = None
    cost: float = 0
    usage: Usage = Usage()
    model: str = ""


def cost_budget(limit: float, prices: Price | Mapping[str, Price] | None = None) -> Hook:
    """End the turn `aborted`, before its next model step, once it has cost `limit`.

    A reply with no usage, or from a model with no price, ends the turn `failed`: it is never taken as free.

    Args:
        limit: The budget for one turn, in the prices' currency.
        prices: One `Price`, or one for each `Reply.model`, whose name may hold wildcards. By default they
            come from the `genai-prices` library (the `prices` extra), in US dollars.
    """
    if not (isinstance(limit, int | float) and 0 < limit < math.inf):
        raise BuildError(f"cost_budget: limit is a number above 0, not {limit!r}")
    price = pricing(prices)
    # Only a cache, which spares a step from pricing the whole turn again.
    bills: OrderedDict[str, _Bill] = OrderedDict()

    def cost_budget(_: ModelRequest, ctx: RunContext) -> Abort | None:
        bill = _extended(bills.pop(ctx.session_id, _Bill()), ctx.turn_messages, price)
        bills[ctx.session_id] = bill
        if len(bills) > REMEMBERED_SESSIONS:
            bills.popitem(last=False)
        cost, in_no_message = bill.cost, ctx.usage - bill.usage
        if in_no_message.total_tokens and bill.usage.total_tokens:  # A compaction's tokens.
            cost += price(bill.model, in_no_message)
        return Abort(f"reached cost_budget={limit:g}, having spent {cost:.4g}") if cost >= limit else None

    return before_model(cost_budget)


def _extended(bill: _Bill, messages: Sequence[Message], price: Pricing) -> _Bill:
    if not (0 < bill.length <= len(messages) and messages[bill.length - 1] is bill.last):
        bill = _Bill()
    cost, usage, model = bill.cost, bill.usage, bill.model
    for message in messages[bill.length :]:
        if message.role == "assistant":
            if message.usage is None:
                raise ReactorError("the model reported no usage, so its cost is not known")
            model = message.model or ""
        if message.usage:
            cost, usage = cost + price(model, message.usage), usage + message.usage
    return _Bill(len(messages), messages[-1], cost, usage, model)
