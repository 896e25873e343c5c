"""A tool that passes its ordinary test, and charges without a receipt if Stop is pressed at the wrong moment.

Run it to see the sweep find that moment, and then pass the fixed tool.
"""

import asyncio

from reactor import Agent, RunContext, tool
from reactor.testing import Call, ModelLine, Run, Scenario, ScriptedModel, UserLine, simulate, sweep


class Shop:
    """Stands in for the payment provider and the database. Each call takes a moment, as a real one does."""

    def __init__(self) -> None:
        self.charges: dict[str | None, int] = {}
        self.receipts: dict[str | None, str] = {}

    async def charge(self, key: str | None, cents: int) -> None:
        await asyncio.sleep(1)
        self.charges[key] = cents

    async def save_receipt(self, key: str | None, status: str) -> None:
        await asyncio.sleep(2)
        self.receipts[key] = status


async def checkout(cents: int, ctx: RunContext) -> str:
    """Charge the customer's card."""
    await ctx.deps.charge(ctx.call_id, cents)
    await ctx.deps.save_receipt(ctx.call_id, "paid")
    return "Paid."


# A shield would hold off an interrupt, but not a crash. Writing down the intent first survives both.
@tool(name="checkout", idempotent=True)
async def safe_checkout(cents: int, ctx: RunContext) -> str:
    """Charge the customer's card."""
    await ctx.deps.save_receipt(ctx.call_id, "pending")
    await ctx.deps.charge(ctx.call_id, cents)
    await ctx.deps.save_receipt(ctx.call_id, "paid")
    return "Paid."


def never_charged_without_a_receipt(run: Run) -> bool:
    return run.deps.charges.keys() <= run.deps.receipts.keys()


agent = Agent(ScriptedModel(), tools=[checkout])  # A simulation replaces the model with the scenario.
safe_agent = agent.replace(tools=[safe_checkout])
purchase = Scenario(
    [
        UserLine("Buy the blue one."),
        ModelLine(calls=[Call("checkout", {"cents": 4200})]),
        ModelLine("It is on its way."),
    ]
)

if __name__ == "__main__":
    invariants = [never_charged_without_a_receipt]
    ordinary_run = simulate(purchase, agent, deps=Shop, invariants=invariants)
    print("The ordinary test passes:", ordinary_run.ok, end="\n\n")
    print(sweep(purchase, agent, deps=Shop, invariants=invariants), end="\n\n")
    print("Mended:", sweep(purchase, safe_agent, deps=Shop, invariants=invariants))
