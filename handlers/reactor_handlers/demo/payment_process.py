"""The process that the demo kills in the middle of a payment."""

import sys
from pathlib import Path

import anyio

from reactor import Agent, ToolCall
from reactor.testing import ScriptedModel
from reactor_handlers.demo.scenes import THINKING_TIME, charge, ledger_of


async def pay(journal: Path) -> None:
    call = ToolCall(name="charge", arguments={"ledger": str(ledger_of(journal))})
    await Agent(ScriptedModel(call, delay=THINKING_TIME), tools=[charge]).run("Pay for it", journal=journal)


if __name__ == "__main__":
    anyio.run(pay, Path(sys.argv[1]))
