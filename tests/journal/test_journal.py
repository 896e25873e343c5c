import codecs
import dataclasses
import decimal
import math
import multiprocessing
import os
import signal
import warnings

import anyio
import msgspec
import pytest

from reactor import (
    Agent,
    Closed,
    DataError,
    FileJournal,
    JournalConflict,
    JournalError,
    Limits,
    Machine,
    MemoryJournal,
    Reactor,
    ReactorWarning,
    load,
)
from reactor.testing import ScriptedModel
from tests.agents import Crash, call, records, statuses, talk, wait
from tests.backends import Stopwatch, on_each_backend


def chatty(**limits):
    def line(request):
        return "Så ja" if request.messages[-1].role == "tool" else call("wait", seconds=0)

    return Agent(ScriptedModel(line, repeat=True), tools=[wait], limits=Limits(**limits))


@pytest.fixture
async def path(tmp_path):
    await chatty().run("Go", journal=tmp_path / "chat.jsonl")
    return tmp_path / "chat.jsonl"


@on_each_backend
async def test_a_tool_starts_only_after_a_record_names_it(tmp_path):
    async def peek():
        return records(tmp_path / "j")[-1]["start"]

    result = await Agent(ScriptedModel(call("peek", "c"), "Done"), tools=[peek]).run(
        "Go", journal=tmp_path / "j"
    )
    assert result.messages[2].text == '["tool:c"]'


@pytest.mark.parametrize("fsync", [False, True])
async def test_a_session_goes_on_from_its_journal(path, fsync):
    result = await chatty().run("More", journal=FileJournal(path, fsync=fsync))
    assert len(result.messages) == 8 and load(path).messages == result.messages


async def test_a_second_writer_is_refused_but_a_reader_is_not(path):
    async with chatty().session(journal=path) as session:
        with pytest.raises(JournalConflict, match="another writer"):
            await chatty().run("Me too", journal=path)
        assert (load(path).id, load(path).state) == (session.id, "IDLE")


async def test_a_journal_stays_put_when_the_working_folder_changes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with chatty().session(journal=FileJournal("chat.jsonl", fsync=True)) as session:
        monkeypatch.chdir(tmp_path.parent)
        (await (await session.send("Go")).result()).check()
    assert len(load(tmp_path / "chat.jsonl").messages) == 4


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
async def test_a_forked_child_does_not_keep_the_lock(path):
    async with chatty().session(journal=path):
        child = multiprocessing.get_context("fork").Process(target=signal.pause)
        child.start()
    try:
        assert len((await chatty().run("More", journal=path)).messages) == 8
    finally:
        child.kill()
        child.join()


@pytest.mark.exhaustive
async def test_a_cut_at_any_byte_opens_as_a_prefix(path):
    whole, content = load(path).messages, path.read_bytes()
    for size in range(len(content)):
        path.write_bytes(content[:size])
        with warnings.catch_warnings(action="ignore", category=ReactorWarning), pytest.raises(Crash):
            async with chatty().session(journal=path) as session:
                assert session.messages == whole[: len(session.messages)]
                assert len(session.messages) >= (
                    4 if b'"ready_to_respond"' in content[: max(0, size - 150)] else 0
                )
                raise Crash


async def test_a_torn_last_line_is_dropped_with_a_warning(path):
    path.write_bytes(path.read_bytes() + b'{"seq":7,"ti')
    with pytest.warns(ReactorWarning, match="line 8: dropped a torn last line"):
        await chatty().run("More", journal=path)
    assert len(load(path).messages) == 8


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda lines: [*lines[:3], b"{oops", *lines[4:], b'{"se'], "line 4: damaged record"),
        (lambda lines: [*lines[:3], b"\xff\xfe", *lines[4:]], "line 4: damaged record"),
        (lambda lines: lines[:3] + lines[4:], "line 4: expected record 3, found record 4"),
        (lambda lines: [*lines[:4], lines[4].replace(b"call_1_0", b"other"), *lines[5:]], "line 5"),
        (
            lambda lines: [lines[0].replace(b'"reactor":1', b'"reactor":99'), *lines[1:]],
            "line 1: format version 99",
        ),
        (lambda lines: [b"my shopping list"], "line 1: this is not"),
        (lambda lines: [b'{"messages": ['], "line 1: this is not"),
    ],
)
@pytest.mark.filterwarnings("ignore::reactor.ReactorWarning")
async def test_damage_names_the_line_and_leaves_the_file_alone(path, spoil, words):
    path.write_bytes(content := b"\n".join(spoil(path.read_bytes().splitlines())))
    with pytest.raises(JournalError, match=f"chat.jsonl, {words}"):
        await chatty().run("More", journal=path)
    assert path.read_bytes() == content


@pytest.mark.parametrize(
    "resave",
    [
        lambda b: codecs.BOM_UTF8 + b,
        lambda b: b.replace(b"\n", b"\r\n"),
        lambda b: b.replace(b"\n", b"\n\n"),
        bytes.rstrip,
    ],
)
async def test_a_journal_that_an_editor_has_saved_goes_on(path, resave):
    path.write_bytes(resave(path.read_bytes()))
    await chatty().run("More", journal=path)
    assert len(load(path).messages) == 8


async def test_a_path_that_cannot_be_opened_is_a_clear_error(tmp_path):
    with pytest.raises(JournalError, match=r"directory|denied"):
        await chatty().run("Go", journal=tmp_path)
    with pytest.raises(JournalError, match="No such file"):
        load(tmp_path / "none")


async def test_changing_a_limit_does_not_spoil_history(path):
    await chatty(max_steps=1).run("More", journal=path)
    await chatty(max_steps=9).run("More", journal=path)
    assert [result.outcome for result in load(path).results] == ["done", "max_steps", "done"]


@pytest.mark.exhaustive
async def test_the_journal_grows_linearly_over_ten_thousand_rounds():
    async def instant():
        return "ok"

    agent, journal = Agent(ScriptedModel(call("instant"), repeat=True), tools=[instant]), MemoryJournal()
    await agent.replace(limits=Limits(max_steps=10_000)).run("Go", journal=journal)
    sizes = [len(record) for record in journal.records]
    assert len(sizes) == 2 * 10_000 + 4
    assert sum(sizes[-1000:]) < 1.1 * sum(sizes[1000:2000])


async def test_downtime_does_not_count_against_the_turn(clock):
    agent, journal = (
        Agent(ScriptedModel("Hi", "Hi", delay=5), limits=Limits(turn_timeout=10)),
        MemoryJournal(),
    )
    with anyio.move_on_after(1):
        await agent.run("Go", journal=journal)
    await anyio.sleep(9999)
    async with agent.session(journal=journal) as session:
        assert (await session.turn.result()).outcome == "done"


async def test_queued_messages_outlive_a_crash_in_order(clock):
    agent, journal = Agent(ScriptedModel("Hi", delay=5, repeat=True)), MemoryJournal()
    with anyio.move_on_after(1):
        async with agent.session(journal=journal) as session:
            for text in "abc":
                await session.send(text)
    async with agent.session(journal=journal) as session:
        pass
    assert talk(session.messages)[::2] == ["user: a", "user: b", "user: c"]


class Flaky(MemoryJournal):
    def __init__(self, trouble):
        super().__init__()
        self.trouble = trouble

    async def append(self, seq, record):
        await self.trouble(self, seq, record)


@on_each_backend
async def test_an_append_that_commits_and_loses_its_reply_is_repeated():
    async def lose_first_reply(journal, seq, record):
        first = seq == len(journal.records)
        await MemoryJournal.append(journal, seq, record)
        if first:
            await anyio.sleep_forever()

    journal = Flaky(lose_first_reply)
    assert (await chatty().run("Go", journal=journal)).messages == load(journal).messages


@pytest.mark.parametrize("waiting", [True, False])
@on_each_backend
async def test_a_write_that_finally_fails_cancels_all_work_and_is_raised(waiting):
    async def fail_at_first_result(journal, seq, record):
        if b"tool_result" in record:
            raise OSError("disk full")
        await MemoryJournal.append(journal, seq, record)

    journal, watch = Flaky(fail_at_first_result), Stopwatch()
    agent = Agent(ScriptedModel([call("wait", seconds=1), call("wait", seconds=99)], "Done"), tools=[wait])
    with pytest.raises(JournalError, match="disk full"):
        async with agent.session(journal=journal) as session:
            turn = await session.send("Go")
            await (turn.result() if waiting else anyio.sleep_forever())
    assert watch.elapsed < 2
    async with agent.session(journal=MemoryJournal(journal.records)) as session:
        pass
    assert statuses(session.messages) == ["unknown", "unknown"]


@dataclasses.dataclass(frozen=True)
class Cart:
    total: decimal.Decimal = decimal.Decimal(0)


def keeper():
    return Machine.builder().initial("on").state("on").on("on", "keep", update=lambda t: t.data)


@on_each_backend
async def test_a_live_step_sees_data_as_replay_will():
    journal = MemoryJournal()
    async with Reactor(keeper().build(), journal=journal) as r:
        await r.send("keep", (decimal.Decimal("1.5"), math.nan))
        with pytest.raises(DataError, match="'keep'"):
            await r.send("keep", object())
    assert r.context == load(journal, keeper().build()).context == ["1.5", None]


@on_each_backend
async def test_declared_types_survive_the_journal():
    builder = (
        Machine.builder("cart", context=Cart).initial("on").state("on").event("add", data=decimal.Decimal)
    )
    machine = builder.on("on", "add", update=lambda t: Cart(t.context.total + t.data)).build()
    journal = MemoryJournal()
    for _ in range(2):
        async with Reactor(machine, context=Cart(), journal=journal) as r:
            await r.send("add", decimal.Decimal("0.1"))
    assert r.context == load(journal, machine).context == Cart(decimal.Decimal("0.2"))
    assert (load(journal).state, load(journal).context) == ("on", None)


@on_each_backend
async def test_a_changed_table_is_accepted_only_if_the_history_still_replays():
    journal, rows = MemoryJournal(), {("a", "go"): "b"}
    async with Reactor(Machine("a", rows), journal=journal) as r:
        await r.send("go")
    with pytest.raises(
        JournalError, match=r"line 2: the table leads to c, but the record to b; the table differs"
    ):
        async with Reactor(Machine("a", {("a", "go"): "c"}), journal=journal):
            pass
    async with Reactor(Machine("a", rows | {("b", "back"): "a"}), journal=journal) as r:
        assert await r.send("back") == "a"


@pytest.mark.parametrize(
    ("idempotent", "seconds", "starts", "state"),
    [(True, 9, 2, "busy"), (False, 9, 1, "lost"), (False, 0, 1, "busy")],
)
@on_each_backend
async def test_only_idempotent_work_that_was_cut_off_starts_again_and_no_callback_does(
    idempotent, seconds, starts, state
):
    seen = []

    async def execute(t):
        seen.append(t.work.key)
        await anyio.sleep(seconds)

    builder = Machine.builder().initial("busy").state("lost", final=True).on("busy", "failed", "lost")
    machine = builder.state(
        "busy", execute=execute, idempotent=idempotent, on_enter=lambda t: seen.append("enter")
    ).build()
    journal = MemoryJournal()
    for _ in range(2):
        async with Reactor(machine, journal=journal) as r:
            await anyio.sleep(1)
    assert (seen, r.state) == (["enter", *["busy:0"] * starts], state)


async def test_a_session_is_opened_once():
    async with chatty().session() as session:
        pass
    with pytest.raises(Closed, match="opened before"):
        await session.__aenter__()


async def test_a_context_of_an_undeclared_dataclass_is_rebuilt():
    machine, journal = keeper().build(), MemoryJournal()
    async with Reactor(machine, context=Cart(decimal.Decimal(3)), journal=journal):
        pass
    assert load(journal, machine).context == Cart(decimal.Decimal(3))


async def test_raw_json_with_newlines_stays_one_record(tmp_path):
    async with Reactor(keeper().build(), journal=tmp_path / "j") as r:
        await r.send("keep", msgspec.Raw(b"[\n1\n]"))
    assert load(tmp_path / "j", keeper().build()).context == [1]


async def test_send_nowait_tells_its_caller_of_data_that_cannot_be_stored():
    async with Reactor(keeper().build(), journal=MemoryJournal()) as r:
        with pytest.raises(DataError):
            r.send_nowait("keep", object())
        assert await r.send("keep", 1) == "on"


async def test_cut_off_work_with_no_row_for_failed_is_raised_once_and_its_timer_still_fires(clock):
    builder = Machine.builder().initial("paying").state("new", final=True).on("paying", "timeout", "new")
    machine = builder.state("paying", execute=lambda t: anyio.sleep_forever(), timeout=30).build()
    async with Reactor(machine, journal=(journal := MemoryJournal())):
        pass
    with pytest.raises(Closed, match="cut off by a restart"):
        async with Reactor(machine, journal=journal) as r:
            await r.wait_for()
    async with Reactor(machine, journal=journal) as r:
        assert (await r.wait_for(), clock.now) == ("new", 30)
