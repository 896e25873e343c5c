import contextlib
import subprocess
import sys

import anyio
import pytest

from reactor import Agent, BuildError, Closed, FolderStore, MemoryJournal, ReactorWarning, load
from reactor.testing import ScriptedModel
from reactor_handlers.triggers import Firing, deliver, files, results, schedule
from tests.samples import ROOT


def slow_agent():
    return Agent(ScriptedModel("Noted.", delay=10, repeat=True))


async def each_second(*firings):
    for firing in firings:
        await anyio.sleep(1)
        yield firing


@pytest.mark.parametrize(
    ("policy", "outcomes", "heard"),
    [
        ("queue", ["done", "done"], True),
        ("skip", ["done"], False),
        ("steer", ["done"], True),
        ("interrupt", ["interrupted", "done"], True),
        ("notify", ["done"], True),
    ],
)
async def test_each_overlap_policy_acts_once_on_a_redelivered_firing(clock, policy, outcomes, heard):
    news = Firing("News.", id="1", source="ci")
    async with slow_agent().session(journal=(journal := MemoryJournal())) as session:
        await session.send("Work.")
        await deliver(each_second(news, news), session, when_busy=policy)
    assert [result.outcome for result in load(journal).results] == outcomes
    assert [message.text for message in session.messages if message.source == "ci"] == ["News."] * heard


async def test_notify_starts_no_turn_and_plain_text_never_passes_for_the_user(clock):
    async with slow_agent().session() as session:
        await deliver(each_second("News."), session, when_busy="notify")
    assert [(message.text, message.source) for message in session.messages] == [("News.", "trigger")]


async def test_text_that_is_not_unicode_does_not_stop_the_trigger(clock):
    async with slow_agent().session() as session:
        await deliver(each_second("caf\udce9.csv"), session)
    assert session.messages[0].text == r"caf\udce9.csv"


async def test_a_redelivery_after_a_restart_starts_no_second_turn(clock, tmp_path):
    for _ in range(2):
        async with slow_agent().sessions(tmp_path) as sessions:
            await deliver(each_second(Firing("News.", id="1")), sessions, session="a")
    assert len(load(tmp_path / "a.jsonl").results) == 1


async def test_one_damaged_session_does_not_stop_the_trigger(clock, tmp_path):
    (tmp_path / "bad.jsonl").write_bytes(b"rubbish\n")
    async with slow_agent().sessions(tmp_path) as sessions:
        with pytest.warns(ReactorWarning, match=r"not delivered.*bad\.jsonl"):
            await deliver(each_second(Firing("News.", session="bad"), "News."), sessions, session="good")
    assert len(load(tmp_path / "good.jsonl").results) == 1


async def test_any_error_of_one_sessions_store_is_a_warning_but_a_closed_pool_is_not(clock, tmp_path):
    class Sharded(FolderStore):
        def journal(self, id):
            if id == "bad":
                raise ConnectionError("its shard is down")
            return super().journal(id)

    async with slow_agent().sessions(Sharded(tmp_path)) as sessions:
        with pytest.warns(ReactorWarning, match="its shard is down"):
            await deliver(each_second(Firing("News.", session="bad"), "News."), sessions, session="good")
    assert len(load(tmp_path / "good.jsonl").results) == 1
    with pytest.raises(Closed):
        await deliver(each_second("News."), sessions, session="good")


async def test_two_agents_whose_sessions_share_an_id_are_both_heard(clock):
    async with slow_agent().session() as editor:
        for answer in ("Prices.", "Reviews."):
            async with Agent(ScriptedModel(answer)).session(id="ann") as session:
                await session.send("Look it up.")
            await deliver(results(session), editor)
    assert [message.text for message in editor.messages if message.source] == ["Prices.", "Reviews."]


async def test_a_message_can_be_worded_by_an_async_function(tmp_path):
    async def word(_):
        return "Looked up."

    (tmp_path / "a.csv").touch()
    async with Agent(ScriptedModel("Done.")).session() as session:
        await session.send("Work.")
    for trigger in (schedule(word, every=0.01), files(tmp_path, word, quiet=0.02), results(session, word)):
        async with contextlib.aclosing(aiter(trigger)) as firings:
            assert (await anext(firings)).text == "Looked up."


async def test_mistakes_are_named(clock, tmp_path):
    async with slow_agent().sessions(tmp_path) as sessions:
        with pytest.raises(BuildError, match="pass session="):
            await deliver(each_second("News."), sessions)
        with pytest.raises(BuildError, match="did you mean 'skip'"):
            await deliver(each_second(), sessions, when_busy="skipp")
        with pytest.raises(BuildError, match="async iterable, not list"):
            await deliver(["News."], sessions)
        with pytest.raises(BuildError, match="one open session, not of Sessions"):
            await deliver(results(sessions), sessions, session="a")
        with pytest.raises(BuildError, match="text is a string, not dict"):
            await deliver(each_second({}), sessions, session="a")


async def test_another_agents_results_are_passed_on_once_with_those_that_were_missed(clock):
    drafts, edits = MemoryJournal(), MemoryJournal()
    writer = Agent(ScriptedModel("one", ValueError(), "two", "three"))
    for text in ("Unheard.", "Fails."):
        await writer.run(text, journal=drafts)
    for _ in range(2):
        async with (
            slow_agent().session(journal=edits) as editor,
            anyio.create_task_group() as group,
            writer.session(journal=drafts) as session,
        ):
            group.start_soon(deliver, results(session), editor)
            await session.send("Write.")
    assert [message.text for message in load(edits).messages if message.source] == ["one", "two", "three"]


def test_the_example_notifies_then_interrupts_and_ignores_the_redelivery():
    lines = subprocess.check_output([sys.executable, ROOT / "examples/ci_trigger.py"], text=True).splitlines()
    assert lines[:2] == ["after lint: TOOL_CALL", "after tests: interrupted"]
    assert [line for line in lines if line.startswith("ci")] == [
        "ci: lint failed on 4f2a9c1.",
        "ci: tests failed on 4f2a9c1.",
    ]
