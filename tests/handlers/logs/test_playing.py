import json
import random

import anyio
import pytest

from reactor import (
    Abort,
    Agent,
    Ask,
    Deny,
    Limits,
    MemoryJournal,
    Replace,
    Reply,
    Summary,
    UserMessage,
    after_model,
    after_tool,
    before,
    before_model,
    before_tool,
    load,
)
from reactor_handlers.logs import LogError, fork, playback, replay, what_if
from tests.handlers.logs.runs import AGENT, record
from tests.handlers.logs.transcripts import (
    FORMATS,
    TALK,
    as_file,
    as_text,
    calls,
    codex,
    counts,
    openai_chat,
    result,
    says,
    user,
)
from tests.needs import public_data


def said(messages):
    return [
        (each.role, each.text, [(call.name, call.arguments) for call in each.tool_calls]) for each in messages
    ]


def said_in_chat(messages):
    """What the file itself says, read without the reader. These files have their results in call order."""
    for each in messages:
        content = each.get("content") or ""
        text = content if isinstance(content, str) else "\n".join(part["text"] for part in content)
        made = [call["function"] for call in each.get("tool_calls") or ()]
        if each["role"] not in ("system", "developer"):
            yield each["role"], text, [(call["name"], json.loads(call["arguments"])) for call in made]


async def test_all_48_public_conversations_play_back_and_their_journals_replay_to_the_same():
    played = 0
    for path in public_data("logs", "openai-chat").iterdir():
        value = json.loads(path.read_text(encoding="utf-8"))
        runs = value if isinstance(value, list) and "traj" in value[0] else [value]
        for session, run in zip(replay(path, steps=True).sessions, runs, strict=True):
            messages = (
                run if isinstance(run, list) else run.get("traj") or run.get("messages") or run["history"]
            )
            live = await playback(session, journal=(journal := MemoryJournal()))
            assert (said(live.messages), live.difference) == (list(said_in_chat(messages)), None)
            again = replay(journal, steps=True).only()
            assert (again.messages, counts(again)) == (live.messages, counts(session))
            played += 1
    assert played == 48


@pytest.mark.parametrize("format", ["anthropic", "claude-code", "codex"])
async def test_the_other_public_logs_play_back(format):
    for session in replay(public_data("logs", format), steps=True).sessions:
        live = await playback(session)
        assert (live.messages, live.difference) == (session.messages, None)


@pytest.mark.parametrize("format", FORMATS)
async def test_any_order_of_messages_plays_back_as_far_as_it_goes(format):
    pieces = [
        [user()],
        [says()],
        [calls("a", "b"), result("b"), result("a")],
        [calls("c")],
        [user("<skill>")],
        [user("<bash-input>")],
    ]
    for seed in range(15):
        rng = random.Random(seed)
        talk = [each for _ in range(6) for each in rng.choice(pieces)]
        session = replay(as_file(FORMATS[format](talk)), steps=True).only()
        live = await playback(session)
        assert (live.messages, live.difference) == (session.messages, None), talk


async def test_playback_runs_the_users_hooks_and_goes_on_after_a_difference():
    no_c2 = before_tool(lambda call: Deny("no") if call.id == "c2" else None, "search", "unused")
    live = await playback(as_file(openai_chat(TALK)), hooks=[no_c2])
    assert [each.status for each in live.messages if each.role == "tool"] == ["ok", "denied", "ok"]
    assert (live.difference.where, live.difference.today) == (
        "message 2",
        "the result of search is denied: 'no'",
    )


async def test_playback_keeps_to_the_users_limits_and_takes_up_the_next_turn():
    talk = [user(), calls("a"), result("a"), says("never"), user(), says("next")]
    live = await playback(as_file(openai_chat(talk)), limits=Limits(max_steps=1))
    assert [(each.outcome, each.text) for each in live.results] == [("max_steps", ""), ("done", "next")]


async def test_a_step_that_the_recording_cannot_answer_fails_its_turn():
    picky = before(event="ready_to_respond")(lambda t: Deny("again") if t.data.text == "Cold." else None)
    live = await playback(as_file(openai_chat(TALK)), hooks=[picky])
    assert [each.outcome for each in live.results] == ["failed", "done"]


async def speak(text):
    await anyio.sleep(4)


async def summarise(request, why):
    return Summary("wait 1", 2) if len(request.messages) == 5 and not request.messages[0].source else None


ASK = before_tool(lambda call: Ask("sure?"))
RUNS = {
    "plain": ({}, ["wait 3 1 2", "think 2"], {}),
    "interrupted": ({}, ["wait 1 9", "think 9", "think 1"], {"stop_after": 2}),
    "one-at-a-time": ({"limits": Limits(max_parallel_tools=1)}, ["wait 1 9 1"], {"stop_after": 2}),
    "tool-timeout": ({"limits": Limits(tool_timeout=2)}, ["wait 1 9"], {}),
    "model-timeout": ({"limits": Limits(model_timeout=2)}, ["think 9", "think 1"], {}),
    "stall": ({"limits": Limits(stall_timeout=2)}, ["think 9"], {}),
    "turn-timeout": ({"limits": Limits(turn_timeout=5)}, ["loop 2", "think 1"], {}),
    "retries": ({}, ["fail", "think 1"], {}),
    "stopped-in-back-off": ({}, ["fail", "think 0"], {"stop_after": 1}),
    "max-steps": ({"limits": Limits(max_steps=3)}, ["loop 1", "think 1"], {}),
    "denied": ({"hooks": [before_tool(lambda call: Deny("no"))]}, ["wait 1"], {}),
    "approved": ({"hooks": [ASK]}, ["wait 1 2"], {"approver": lambda approval: approval.id == "c"}),
    "unanswered": ({"hooks": [ASK], "limits": Limits(approval_timeout=5)}, ["wait 1"], {}),
    "abort-reply": (
        {"hooks": [after_model(lambda reply: Abort("no") if reply.tool_calls else None)]},
        ["wait 1", "hi"],
        {},
    ),
    "abort-result": (
        {"hooks": [after_tool(lambda result: Abort("no") if "1" in result.text else None)]},
        ["wait 1 2", "hi"],
        {},
    ),
    "abort-request": (
        {"hooks": [before_model(lambda r: Abort("no") if len(r.messages) == 3 else None)]},
        ["wait 1", "hi"],
        {},
    ),
    "denied-message": (
        {"hooks": [before(event="user_message")(lambda t: Deny("no") if t.data.text == "hi" else None)]},
        ["hi", "wait 1"],
        {},
    ),
    "speech": ({"respond": speak}, ["think 1", "think 1"], {"stop_after": 2}),
    "compaction": ({"compaction": summarise}, ["wait 1", "think 1"], {}),
    "history": ({}, ["wait 1"], {"history": [UserMessage("hi"), Reply("Hello.")]}),
}


@pytest.mark.parametrize("run", RUNS)
async def test_a_journal_does_not_differ_under_the_agent_that_wrote_it(clock, run):
    changes, prompts, options = RUNS[run]
    agent = AGENT.replace(**changes)
    assert what_if(agent, await record(*prompts, agent=agent, **options)) == []


async def test_busy_sessions_do_not_differ_under_the_agent_that_wrote_them(clock, rounds=25):
    agent = AGENT.replace(limits=Limits(tool_timeout=4, max_steps=4))
    for seed in range(rounds):
        rng, journal = random.Random(seed), MemoryJournal()
        async with agent.session(journal=journal) as session:
            for _ in range(6):
                prompt = rng.choice(["wait 1 3", "wait 5", "think 2", "fail", "loop 1"])
                turn = await session.send(prompt, when_busy=rng.choice(["queue", "steer", "interrupt"]))
                await anyio.sleep(rng.random() * 3)
                if rng.random() < 0.3:
                    rng.choice([turn, session]).interrupt()
                elif rng.random() < 0.3:
                    await session.notify("news", wake=rng.random() < 0.5)
        assert what_if(agent, journal) == [], seed
        assert (await playback(journal, agent)).messages == list(load(journal).messages), seed


async def test_a_journal_with_a_crash_in_it_does_not_differ(clock):
    journal = MemoryJournal((await record("wait 1 9")).records[:5])
    await anyio.sleep(3600)
    await record("think 1", journal=journal)
    assert (load(journal).messages[3].status, what_if(AGENT, journal)) == ("unknown", [])


@pytest.mark.parametrize(
    ("changes", "where", "today"),
    [
        ({"hooks": [before_tool(lambda call: Deny("no"))]}, "line 5", "the result of wait is denied: 'no'"),
        ({"hooks": [ASK]}, "line 4", "waits for approval (sure?)"),
        ({"hooks": [before_tool(lambda call: Replace({"seconds": 1}))]}, "line 4", '{"seconds": 1}'),
        ({"limits": Limits(tool_timeout=10)}, "line 5", "the result of wait is timeout"),
        ({"limits": Limits(max_steps=1)}, "line 6", "the turn ends max_steps"),
        ({"limits": Limits(token_budget=5)}, "line 6", "the turn ends budget"),
        ({"tools": []}, "line 5", "No tool is named 'wait'"),
    ],
)
async def test_what_if_shows_the_first_place_where_todays_agent_differs(clock, changes, where, today):
    (difference,) = what_if(AGENT.replace(**changes), await record("wait 30", "wait 30"))
    assert (difference.where, today in difference.today) == (where, True), difference


@pytest.mark.parametrize(
    "run", ["tool-timeout", "model-timeout", "turn-timeout", "max-steps", "denied", "approved"]
)
async def test_what_if_shows_a_limit_or_hook_that_was_taken_away(clock, run):
    changes, prompts, options = RUNS[run]
    assert len(what_if(AGENT, await record(*prompts, agent=AGENT.replace(**changes), **options))) == 1


def test_what_if_tries_a_timeout_on_another_harnesss_log():
    assert what_if(Agent(AGENT.model, limits=Limits(tool_timeout=4)), as_file(codex(TALK))) == []
    assert len(what_if(Agent(AGENT.model, limits=Limits(tool_timeout=1)), as_file(codex(TALK)))) == 1


def test_what_if_never_passes_for_lack_of_anything_to_play(tmp_path):
    (tmp_path / "names").write_text("user_message", encoding="utf-8")
    with pytest.raises(LogError, match="can be played"):
        what_if(AGENT, tmp_path)


async def test_a_fork_goes_on_from_any_record_and_leaves_the_original_alone(clock, tmp_path):
    path = await record("wait 1 2", "think 1", journal=tmp_path / "run.jsonl", id="old")
    original = path.read_bytes()
    for seq in range(original.count(b"\n")):
        then = replay(path, until=seq, steps=True).only().messages
        async with fork(AGENT, path, until=seq, journal=tmp_path / f"{seq}.jsonl") as session:
            assert (await (await session.send("hi")).result()).outcome == "done"
        saved = load(tmp_path / f"{seq}.jsonl")
        assert (list(saved.messages[: len(then)]), saved.id != "old") == (then, True)
    with pytest.raises(LogError, match="not empty"):
        async with fork(AGENT, path, until=1, journal=path):
            pass
    assert path.read_bytes() == original


async def test_a_fork_of_a_transcript_keeps_the_results_that_had_come(tmp_path):
    (path := tmp_path / "chat.json").write_text(as_text(openai_chat(TALK)), encoding="utf-8")
    async with fork(AGENT, path, until=2) as session:
        assert [message.status for message in session.messages] == [None, None, "unknown", "ok"]
