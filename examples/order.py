"""A plain state machine with a journal: an order whose payment times out once, and is tried again."""

import asyncio
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from reactor import Event, Machine, Reactor, Transition, after, load


@dataclass(frozen=True)
class Order:
    tries: int = 0
    receipt: str | None = None


async def charge(t: Transition[Order]) -> Event:
    await asyncio.sleep(3600 if t.context.tries == 0 else 0)  # The bank hangs the first time.
    return Event("charged", "receipt-17")


order = (
    Machine.builder("order", context=Order)
    .initial("new")
    .state("new")
    .state("paying", execute=charge, timeout=0.5)
    .state("paid", final=True)
    .state("cancelled", final=True)
    .on("new", "pay", "paying")
    .on("paying", "charged", "paid", update=lambda t: replace(t.context, receipt=t.data))
    .on("paying", "timeout", "cancelled", guard=lambda t: t.context.tries >= 2)
    .on("paying", "timeout", "paying", update=lambda t: replace(t.context, tries=t.context.tries + 1))
    .on(("new", "paying"), ("interrupt", "failed"), "cancelled")
    .build()
)


@after
def audit(t: Transition[Order]) -> None:
    print(f"{t.source} --{t.event}--> {t.target}")


async def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        journal = Path(folder, "order.jsonl")
        async with Reactor(order, context=Order(), hooks=[audit], journal=journal) as reactor:
            await reactor.send("pay")
            await reactor.wait_for("paid")
        print("replayed:", load(journal, order).context)


if __name__ == "__main__":
    asyncio.run(main())
