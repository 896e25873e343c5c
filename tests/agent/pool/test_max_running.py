import random

import anyio
import pytest

from reactor import Recording, load
from reactor.testing.promises import broken_promises
from tests.agent.pool.office import send


async def test_messages_past_the_cap_are_accepted_at_once_and_run_in_order(office, tmp_path):
    async with office.agent().sessions(tmp_path, max_running=2) as sessions:
        for id in "abcde":
            await send(sessions, id, "work")
        assert office.clock.now == 0
    assert [(id, time) for id, time in sorted(office.started)] == [
        ("a", 0),
        ("b", 0),
        ("c", 10),
        ("d", 10),
        ("e", 20),
    ]


async def test_a_session_with_many_turns_does_not_starve_another(office, tmp_path):
    async with office.agent().sessions(tmp_path, max_running=1) as sessions:
        for id in "aab":
            await send(sessions, id, "work")
    assert [id for id, _ in office.started] == ["a", "b", "a"]


async def test_the_wait_for_a_slot_counts_against_no_timeout(office, tmp_path):
    async with office.agent(turn_timeout=11).sessions(tmp_path, max_running=1) as sessions:
        turns = [await send(sessions, id, "work") for id in "abc"]
        assert [(await turn.result()).outcome for turn in turns] == ["done"] * 3


async def test_a_waiting_turn_can_be_interrupted_and_gives_up_its_place(office, tmp_path):
    async with office.agent().sessions(tmp_path, max_running=1) as sessions:
        _, second, _ = [await send(sessions, id, "work") for id in "abc"]
        second.interrupt()
        assert ((await second.result()).outcome, office.clock.now) == ("interrupted", 0)
    assert office.started == [("a", 0), ("c", 10)]


async def test_a_wait_for_approval_frees_the_slot_and_the_approved_call_waits_for_one(office, tmp_path):
    async with office.agent(turn_timeout=11).sessions(tmp_path, max_running=1) as sessions:
        paying = await send(sessions, "a", "pay")
        await send(sessions, "b", "work")
        await anyio.sleep(1)
        async with sessions.open("a") as session:
            await session.approve(session.approvals[0].id)
        assert office.clock.now == 1
        assert (await paying.result()).text == "ok"
    assert office.started == [("b", 0), ("a", 10)]


async def test_a_wait_for_the_host_frees_the_slot_and_the_model_then_waits_untimed(office, tmp_path):
    async with office.agent(model_timeout=2, model_retries=0).sessions(tmp_path, max_running=1) as sessions:
        signing = await send(sessions, "a", "sign")
        await send(sessions, "b", "work")
        await anyio.sleep(1)
        async with sessions.open("a") as session:
            await session.provide(session.host_calls[0].id, "signed")
        assert ((await signing.result()).outcome, office.clock.now) == ("done", 10)


@pytest.mark.parametrize(("timeout", "status", "end"), [(11, "ok", 41), (4, "timeout", 17)])
async def test_resumed_turns_keep_to_the_cap_and_to_their_timeouts(office, tmp_path, timeout, status, end):
    agent = office.agent(tool_timeout=timeout)
    async with agent.sessions(tmp_path, shutdown_timeout=1) as sessions:
        for id in "abcd":
            await send(sessions, id, "look")
    office.peak = 0
    async with agent.sessions(tmp_path, max_running=1, shutdown_timeout=None):
        pass
    assert (office.peak, office.clock.now) == (1, end)
    assert [load(tmp_path / f"{id}.jsonl").results[0].text for id in "abcd"] == [status] * 4


@pytest.mark.parametrize("seed", range(8))
async def test_no_mix_of_events_passes_the_cap_or_loses_a_slot(office, tmp_path, seed):
    chance, sent = random.Random(seed), dict.fromkeys("abcdef", 0)
    agent = office.agent(approval_timeout=15, tool_timeout=15)
    for _ in range(3):
        async with agent.sessions(tmp_path, max_running=2, idle_timeout=1, shutdown_timeout=0) as sessions:
            for _ in range(40):
                await anyio.sleep(chance.choice([0, 0, 1, 5]))
                async with sessions.open(id := chance.choice("abcdef")) as session:
                    if session.approvals and chance.random() < 0.7:
                        await session.approve(session.approvals[0].id)
                    elif chance.random() < 0.2:
                        session.interrupt()
                    else:
                        text = chance.choice(["work", "pay", "look", "sign", "hello"])
                        await session.send(text, when_busy=chance.choice(["queue", "steer", "interrupt"]))
                        sent[id] += 1
    async with agent.sessions(tmp_path, max_running=2) as sessions:
        await anyio.sleep(3000)
        assert (len(sessions), office.peak) == (0, 2)
    for id, count in sent.items():
        assert broken_promises(Recording(tmp_path / f"{id}.jsonl")) == []
        assert sum(message.role == "user" for message in load(tmp_path / f"{id}.jsonl").messages) == count
