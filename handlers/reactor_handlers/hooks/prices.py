"""What tokens cost: by the user's own prices, or by the `genai-prices` library's."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase

from reactor import BuildError, ReactorError, Usage
from reactor_handlers.extras import needs_extra

Pricing = Callable[[str, Usage], float]


@dataclasses.dataclass(frozen=True)
class Price:
    """The price of a million tokens. Cached ones cost as much as other input, unless they have their own."""

    input: float
    output: float
    cache_read: float | None = None
    cache_write: float | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            optional = value is None and name.startswith("cache")
            if not (optional or (isinstance(value, int | float) and 0 <= value < math.inf)):
                raise BuildError(f"Price: {name} is a number, 0 or more, not {value!r}")

    def of(self, usage: Usage) -> float:
        """What these tokens cost."""
        read, written = usage.cache_read_tokens, usage.cache_write_tokens
        return (
            (usage.input_tokens - read - written) * self.input
            + read * (self.input if self.cache_read is None else self.cache_read)
            + written * (self.input if self.cache_write is None else self.cache_write)
            + usage.output_tokens * self.output
        ) / 1e6


def pricing(prices: Price | Mapping[str, Price] | None) -> Pricing:
    if prices is None:
        return _from_library()
    table = {"*": prices} if isinstance(prices, Price) else prices
    if not (isinstance(table, Mapping) and all(isinstance(each, Price) for each in table.values())):
        raise BuildError("prices is a Price, or a dict from model names to Prices")
    patterns = sorted(table, key=len, reverse=True)

    def cost(model: str, usage: Usage) -> float:
        found = model if model in table else next((p for p in patterns if fnmatchcase(model, p)), None)
        if found is None:
            raise _unknown(model)
        return table[found].of(usage)

    return cost


def _from_library() -> Pricing:
    with needs_extra("prices"):
        import genai_prices

    def cost(model: str, usage: Usage) -> float:
        tokens = genai_prices.Usage(
            input_tokens=usage.input_tokens,
            output_tokens=usage.output_tokens,
            cache_read_tokens=usage.cache_read_tokens,
            cache_write_tokens=usage.cache_write_tokens,
        )
        try:
            return float(genai_prices.calc_price(tokens, model).total_price)
        except LookupError:
            raise _unknown(model) from None

    return cost


def _unknown(model: str) -> ReactorError:
    return ReactorError(f"no price is known for the model {model!r}; give one in cost_budget(prices=...)")
