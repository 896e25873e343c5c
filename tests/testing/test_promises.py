"""The promises, judged on journals of real sessions."""

import anyio
import pytest

from reactor import FIVE_ROWS, Agent, MemoryJournal, Reactor, Recording, ToolCall, load
from reactor.agent.pure import calls
from reactor.testing import ScriptedModel
from reactor.testing.promises import broken_promises


async def nap(seconds: int) -> str:
    await anyio.sleep(seconds)
    return "rested"


async def interrupted_at(seconds):
    batch = [ToolCall("a", "nap", {"seconds": 1}), ToolCall("b", "nap", {"seconds": 2})]
    model = ScriptedModel(batch, "All is well.", "Yes.", "No.", delay=1, word_delay=0.4)
    async with Agent(model, tools=[nap]).session(journal=(journal := MemoryJournal())) as session:
        for how in ("queue", "queue", "steer"):
            await session.send(how, when_busy=how)
        await anyio.sleep(seconds)
        session.interrupt()
    return journal


@pytest.mark.parametrize("seconds", [0, 0.5, 1.5, 2.5, 4.5, 9])
async def test_a_real_session_breaks_no_promise(clock, seconds):
    journal = await interrupted_at(seconds)

    assert broken_promises(Recording(journal), load(journal).snapshot) == []


async def test_a_breach_names_its_promise_and_record(clock, monkeypatch):
    monkeypatch.setattr(calls, "CUT_OFF", calls.NEVER_STARTED)
    journal = await interrupted_at(2.5)

    [broken] = broken_promises(Recording(journal))

    assert broken.promise == "Once" and b'"interrupt"' in journal.records[broken.seq]


async def test_a_journal_that_lacks_what_the_run_saw_is_not_replayable(clock):
    journal = await interrupted_at(9)

    [broken] = broken_promises(Recording(journal.records[:-1]), load(journal).snapshot)

    assert broken.promise == "Replayable"


async def test_a_plain_machine_makes_no_such_promises():
    async with Reactor(FIVE_ROWS, journal=(journal := MemoryJournal())):
        pass

    with pytest.raises(TypeError, match="plain machine"):
        broken_promises(Recording(journal))
