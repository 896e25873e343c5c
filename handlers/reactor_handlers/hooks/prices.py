"""What tokens cost: by the user's own prices, or by the `genai-prices` library's."""

import dataclasses
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase

from reactor import BuildError, ReactorError, Usage
from reactor.core.limits import is_amount
from reactor_handlers.extras import needs_extra

CostFunction = Callable[[str, Usage], float]  # From a model's name and its usage to their cost.


@dataclasses.dataclass(frozen=True)
class Price:
    """The price of a million tokens.

    Attributes:
        input: For input tokens that are not cached.
        output: For output tokens, which include reasoning.
        cache_read: For input tokens read from the provider's cache. By default, the same as `input`.
        cache_write: For input tokens written to that cache. By default, the same as `input`.
    """

    input: float
    output: float
    cache_read: float | None = None
    cache_write: float | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is None and name in ("cache_read", "cache_write"):
                continue
            if not (is_amount(value, zero=True) or isinstance(value, bool)):
                raise BuildError(f"Price: {name} must be a number, 0 or more, got {value!r}")

    def of(self, usage: Usage) -> float:
        """What some tokens cost at this price.

        Args:
            usage: The tokens.
        """
        read_price = self.input if self.cache_read is None else self.cache_read
        write_price = self.input if self.cache_write is None else self.cache_write
        uncached_tokens = usage.input_tokens - usage.cache_read_tokens - usage.cache_write_tokens
        return (
            uncached_tokens * self.input
            + usage.cache_read_tokens * read_price
            + usage.cache_write_tokens * write_price
            + usage.output_tokens * self.output
        ) / 1e6


def cost_function(prices: Price | Mapping[str, Price] | None) -> CostFunction:
    """Price usage by `cost_budget`'s `prices`. An exact name wins, and then the longest pattern."""
    if prices is None:
        return _library_cost_function()
    table = {"*": prices} if isinstance(prices, Price) else prices
    requirement = "prices must be a Price, or a dict from model names to Prices"
    if not isinstance(table, Mapping):
        raise BuildError(f"{requirement}, got {type(table).__name__}")
    for name, price in table.items():
        if not isinstance(price, Price):
            raise BuildError(f"{requirement}, got {type(price).__name__} for {name!r}")
    patterns = sorted(table, key=len, reverse=True)

    def cost(model: str, usage: Usage) -> float:
        if model in table:
            return table[model].of(usage)
        for pattern in patterns:
            if fnmatchcase(model, pattern):
                return table[pattern].of(usage)
        raise _no_price_error(model)

    return cost


def _library_cost_function() -> CostFunction:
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
            raise _no_price_error(model) from None

    return cost


def _no_price_error(model: str) -> ReactorError:
    return ReactorError(f"no price is known for the model {model!r}; give one in cost_budget(prices=...)")
