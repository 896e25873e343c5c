import asyncio
import contextvars
import gc
import weakref

import anyio
import pytest
from structlog.testing import capture_logs

from reactor import (
    Agent,
    BuildError,
    Closed,
    DataError,
    FolderStore,
    JournalConflict,
    JournalError,
    Reply,
    load,
)
from reactor.testing import ScriptedModel
from tests.agent.pool.office import send


def answers(folder, id):
    return [result.text for result in load(folder / f"{id}.jsonl").results]


async def test_a_turn_outlives_the_request_that_began_it(office, tmp_path):
    async with office.agent().sessions(tmp_path) as sessions:
        with anyio.move_on_after(1):
            async with sessions.open("a") as session:
                turn = await session.send("work")
                await turn.result()
        assert (await turn.result()).text == "ok"


async def test_requests_at_the_same_time_share_one_session(office, tmp_path):
    async with office.agent().sessions(tmp_path) as sessions:
        await asyncio.gather(*(send(sessions, "a", str(number)) for number in range(20)))
        assert len(sessions) == 1
    assert answers(tmp_path, "a") == [str(number) for number in range(20)]


async def test_an_idle_session_is_evicted_and_comes_back_whole(office, tmp_path):
    async with office.agent().sessions(tmp_path, idle_timeout=5) as sessions:
        async with sessions.open("a") as session:
            await session.send("work")
        evicted = weakref.ref(session)
        del session
        await anyio.sleep(14)
        assert "a" in sessions
        await anyio.sleep(2)
        gc.collect()
        assert "a" not in sessions and evicted() is None
        assert await sessions.store.due() == {}
        async with sessions.open("a") as session:
            assert (session.id, len(session.messages)) == ("a", 4)


async def test_a_session_in_use_is_never_evicted(office, tmp_path):
    async with office.agent().sessions(tmp_path, idle_timeout=5) as sessions:
        await send(sessions, "a", "hello")
        await anyio.sleep(4)
        async with sessions.open("a") as session:
            await anyio.sleep(100)
            assert (await (await session.send("again")).result()).text == "again"


@pytest.mark.parametrize("spins", range(12))
async def test_a_request_that_meets_an_eviction_gets_a_live_session(office, tmp_path, spins):
    class Slow(FolderStore):
        async def settle(self, id, seq, until):
            await anyio.lowlevel.checkpoint()
            await super().settle(id, seq, until)

    async with office.agent().sessions(Slow(tmp_path), idle_timeout=0) as sessions:
        await (await send(sessions, "a", "one")).result()
        for _ in range(spins):
            await anyio.lowlevel.checkpoint()
        await send(sessions, "a", "two")
    assert answers(tmp_path, "a") == ["one", "two"]


async def test_an_evicted_sessions_approval_still_times_out(office, tmp_path):
    async with office.agent(approval_timeout=1000).sessions(tmp_path) as sessions:
        await send(sessions, "a", "pay")
        await anyio.sleep(999)
        assert "a" not in sessions and answers(tmp_path, "a") == []
        await anyio.sleep(2)
        assert answers(tmp_path, "a") == ["denied"]


async def test_waiting_for_a_result_keeps_the_session_through_a_long_approval(office, tmp_path):
    async with office.agent(approval_timeout=1000).sessions(tmp_path) as sessions:
        assert (await (await send(sessions, "a", "pay")).result()).text == "denied"


async def test_a_host_calls_timeout_is_not_put_off_by_eviction(office, tmp_path):
    async with office.agent(tool_timeout=500).sessions(tmp_path) as sessions:
        await send(sessions, "a", "sign")
        await anyio.sleep(501)
        assert answers(tmp_path, "a") == ["timeout"]


async def test_a_normal_end_waits_for_running_and_queued_turns(office, tmp_path):
    before = asyncio.all_tasks()
    async with office.agent().sessions(tmp_path) as sessions:
        await send(sessions, "a", "work")
        await send(sessions, "a", "work")
        await send(sessions, "b", "pay")
    assert (office.clock.now, answers(tmp_path, "a")) == (20, ["ok", "ok"])
    assert asyncio.all_tasks() == before
    with pytest.raises(Closed):
        await send(sessions, "a", "late")


async def test_start_up_resumes_unfinished_turns_and_opens_nothing_else(office, tmp_path):
    async with office.agent().sessions(tmp_path, shutdown_timeout=3) as sessions:
        await send(sessions, "finished", "hello")
        await send(sessions, "cut", "work")
        await send(sessions, "cut", "queued")
    assert office.clock.now == 3
    async with office.agent().sessions(tmp_path) as sessions:
        assert "finished" not in sessions
    assert answers(tmp_path, "cut") == ["unknown", "queued"]
    assert len(office.started) == 1


async def test_a_timer_keeps_its_deadline_across_a_restart(office, tmp_path):
    agent = office.agent(approval_timeout=30)
    async with agent.sessions(tmp_path) as sessions:
        await send(sessions, "a", "pay")
    await anyio.sleep(20)
    async with agent.sessions(tmp_path) as sessions:
        await anyio.sleep(9)
        assert "a" not in sessions
        await anyio.sleep(2)
        assert answers(tmp_path, "a") == ["denied"]


async def test_an_error_leaves_the_block_at_once_as_itself_and_suspends_the_turns(office, tmp_path):
    before = asyncio.all_tasks()
    with pytest.raises(KeyError):
        async with office.agent().sessions(tmp_path) as sessions:
            await send(sessions, "a", "work")
            await anyio.sleep(1)
            raise KeyError
    assert (office.clock.now, load(tmp_path / "a.jsonl").state) == (1, "TOOL_CALL")
    assert asyncio.all_tasks() == before


async def test_a_damaged_journal_touches_no_other_session(office, tmp_path):
    async with office.agent().sessions(tmp_path, shutdown_timeout=1) as sessions:
        await send(sessions, "bad", "work")
        await send(sessions, "good", "work")
    damaged = (tmp_path / "bad.jsonl").read_bytes().replace(b'"seq":2', b"oops")
    (tmp_path / "bad.jsonl").write_bytes(damaged)
    with capture_logs() as logs:
        async with office.agent().sessions(tmp_path) as sessions:
            with pytest.raises(JournalError, match=r"bad\.jsonl, line 3"):
                await send(sessions, "bad", "hello")
    assert answers(tmp_path, "good") == ["unknown"]
    assert (tmp_path / "bad.jsonl").read_bytes() == damaged
    assert {line["session"] for line in logs if line["event"] == "reactor.session_failed"} == {"bad"}


async def test_a_session_whose_write_failed_is_resumed_once_the_store_is_back(office, tmp_path):
    class Full(FolderStore):
        def journal(self, id):
            journal = super().journal(id)

            def write(seq, record, write=journal.append_nowait):
                if id == "a" and 5 < office.clock.now < 20:
                    raise OSError("no space left")
                write(seq, record)

            journal.append_nowait = write
            return journal

    async with office.agent().sessions(Full(tmp_path)) as sessions:
        await send(sessions, "a", "work")
        await send(sessions, "b", "work")
        await anyio.sleep(40)
    assert (answers(tmp_path, "a"), answers(tmp_path, "b")) == (["unknown"], ["ok"])
    assert len(office.started) == 2


async def test_a_second_pool_is_kept_out_and_takes_over_what_the_first_leaves(office, tmp_path):
    stop = anyio.Event()

    async def old_release():
        async with office.agent().sessions(tmp_path, shutdown_timeout=0) as sessions:
            await send(sessions, "a", "work")
            await stop.wait()

    old = asyncio.create_task(old_release())
    await anyio.sleep(1)
    async with office.agent().sessions(tmp_path) as sessions:
        with pytest.raises(JournalConflict):
            await send(sessions, "a", "hello")
        stop.set()
        await old
        await anyio.sleep(5)
        assert answers(tmp_path, "a") == ["unknown"]


async def test_a_turn_sees_its_senders_context_and_not_the_first_openers(tmp_path):
    user = contextvars.ContextVar("user", default="nobody")

    async def model(request):
        return Reply(user.get())

    async def request(name):
        if name:
            user.set(name)
        return (await (await send(sessions, "a", "Who?")).result()).text

    async with Agent(model).sessions(tmp_path) as sessions:
        assert [await asyncio.create_task(request(name)) for name in ("one", None)] == ["one", "nobody"]


@pytest.mark.parametrize("id", ["", None, 7, "x" * 513, "\ud800"])
async def test_a_bad_id_is_refused(office, tmp_path, id):
    async with office.agent().sessions(tmp_path) as sessions:
        with pytest.raises(DataError, match="a session's id"):
            await send(sessions, id, "hello")


@pytest.mark.parametrize(
    "options",
    [
        {"max_running": 0},
        {"max_running": 1.5},
        {"idle_timeout": -1},
        {"store": 3},
        {"store": "postgresql://x"},
    ],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(BuildError, match=next(iter(options))):
        Agent(ScriptedModel()).sessions(**{"store": "folder"} | options)


async def test_a_file_in_place_of_the_folder_is_a_clear_error(office, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(JournalError, match="file: "):
        await office.agent().sessions(tmp_path / "file").__aenter__()


def test_a_pool_can_be_entered_again_on_another_event_loop(tmp_path):
    sessions = Agent(ScriptedModel("one", "two")).sessions(tmp_path, max_running=1)

    async def lifespan():
        async with sessions:
            with pytest.raises(RuntimeError, match="open already"):
                await sessions.__aenter__()
            await send(sessions, "a", "hello")

    for _ in range(2):
        anyio.run(lifespan)
    assert answers(tmp_path, "a") == ["one", "two"]


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_the_pool_caps_evicts_suspends_and_resumes_on_each_backend(backend, tmp_path):
    async def main():
        store = FolderStore(tmp_path, fsync=True)
        with pytest.raises(KeyError):
            async with Agent(ScriptedModel("no", delay=60)).sessions(store, max_running=1) as sessions:
                await send(sessions, "a", "hello")
                await send(sessions, "b", "hello")
                raise KeyError
        agent = Agent(ScriptedModel("yes", repeat=True))
        async with agent.sessions(store, max_running=1, idle_timeout=0) as sessions:
            while len(sessions):
                await anyio.sleep(0.001)

    anyio.run(main, backend=backend)
    assert answers(tmp_path, "a") == answers(tmp_path, "b") == ["yes"]


async def test_a_missing_session_can_be_refused_without_being_created(office, tmp_path):
    async with office.agent().sessions(tmp_path, idle_timeout=1) as sessions:
        with pytest.raises(LookupError, match="no session 'a'"):
            await sessions.open("a", when_missing="raise").__aenter__()
        with pytest.raises(BuildError, match="did you mean 'raise'"):
            await sessions.open("a", when_missing="rase").__aenter__()
        assert (len(sessions), list(tmp_path.glob("a*"))) == (0, [])
        await send(sessions, "a", "Hi.")
        await anyio.sleep(5)
        assert "a" not in sessions
        async with sessions.open("a", when_missing="raise") as session:
            assert session.messages[0].text == "Hi."


async def test_a_wait_for_a_missing_session_ends_when_it_is_made_or_the_pool_closes(office, tmp_path):
    async def watch(id):
        async with sessions.open(id, when_missing="wait") as session:
            return session.id, office.clock.now

    async with office.agent().sessions(tmp_path) as sessions:
        made, given_up, never = (asyncio.create_task(watch(id)) for id in "aab")
        await anyio.sleep(5)
        given_up.cancel()
        await send(sessions, "a", "Hi.")
        assert await made == ("a", 5)
    with pytest.raises(Closed):
        await never
    assert not list(tmp_path.glob("b*"))
