import dataclasses

import anyio
import pytest

from reactor import (
    Agent,
    BuildError,
    Closed,
    Image,
    Limits,
    MemoryJournal,
    ModelError,
    Reply,
    ToolCall,
    ToolResult,
    TurnError,
    Usage,
    UserMessage,
    after,
    load,
)
from reactor.testing import ScriptedModel
from tests.agents import Crash, call, statuses, streaming, talk, wait
from tests.backends import Stopwatch, on_each_backend


@on_each_backend
async def test_a_turn_takes_the_five_rows():
    seen = []
    model = ScriptedModel(
        Reply(tool_calls=[call("wait", seconds=1)], usage=Usage(3, 4)), Reply("Hi.", usage=Usage(1))
    )
    agent = Agent(
        model, instructions="Be brief.", tools=[wait], hooks=[after(lambda t: seen.append(t.event))]
    )
    result = (await agent.run("Go")).check()
    assert seen == ["user_message", "tool_needed", "tool_result", "ready_to_respond", "response_sent"]
    assert (result.text, result.steps, result.usage, result.error) == ("Hi.", 2, Usage(4, 4), None)
    assert talk(result.messages) == ["user: Go", "assistant: ", "tool: waited 1", "assistant: Hi."]
    assert [len(request.messages) for request in model.requests] == [1, 3]
    assert model.requests[0].instructions == "Be brief."


@pytest.mark.parametrize(
    ("answer", "words"),
    [("hello", "is str, not a Reply"), (None, "is NoneType"), (Reply(text=3), "Expected `str`")],
)
async def test_a_model_that_returns_no_reply_fails_the_turn_and_says_so(answer, words):
    async def model(request):
        return answer

    result = await Agent(model).run("Go")
    assert result.outcome == "failed" and words in result.error


async def test_check_raises_from_the_models_own_error():
    result = await Agent(ScriptedModel(KeyError("boom"))).run("Go")
    with pytest.raises(TurnError, match="failed") as caught:
        result.check()
    assert isinstance(caught.value.__cause__, KeyError)


@on_each_backend
async def test_passing_failures_are_retried_with_back_off_and_cost_no_step():
    model = ScriptedModel(
        ConnectionError(), TimeoutError(), ModelError("busy", retryable=True, retry_after=7), "Hi"
    )
    watch = Stopwatch()
    result = await Agent(model, limits=Limits(max_steps=1)).run("Go")
    assert (result.outcome, result.steps, watch.elapsed) == ("done", 1, 0.5 + 1 + 7)


@on_each_backend
async def test_retries_run_out():
    model = ScriptedModel(ConnectionError("reset"), repeat=True)
    result = await Agent(model, limits=Limits(model_retries=2)).run("Go")
    assert (result.outcome, result.error, len(model.requests)) == ("failed", "ConnectionError: reset", 3)


@on_each_backend
async def test_a_silent_stream_is_retried_without_its_partial_text():
    watch = Stopwatch()
    result = await Agent(ScriptedModel(streaming("Hal"), "Whole")).run("Go")
    assert (talk(result.messages), watch.elapsed) == (["user: Go", "assistant: Whole"], 300.5)


@on_each_backend
async def test_a_slow_stream_does_not_stall_but_does_time_out_and_keeps_its_text():
    model = ScriptedModel("a b c d e f", word_delay=4)
    result = await Agent(model, limits=Limits(stall_timeout=5, model_timeout=10, model_retries=0)).run("Go")
    assert (result.outcome, result.error, result.text) == ("timeout", "reached model_timeout=10", "a b c ")


@on_each_backend
async def test_turn_timeout_keeps_finished_results():
    model = ScriptedModel([call("wait", seconds=1), call("wait", seconds=9999)], "Done")
    watch = Stopwatch()
    result = await Agent(model, tools=[wait], limits=Limits(turn_timeout=3600, tool_timeout=None)).run("Go")
    assert (result.outcome, statuses(result.messages), watch.elapsed) == ("timeout", ["ok", "unknown"], 3600)


@pytest.mark.parametrize(
    ("limits", "outcome"), [({"max_steps": 2}, "max_steps"), ({"token_budget": 20}, "budget")]
)
@on_each_backend
async def test_a_limit_lets_the_last_tools_finish_and_the_next_message_goes_on(limits, outcome):
    step = Reply(tool_calls=[call("wait", seconds=1)], usage=Usage(5, 5))
    async with Agent(
        ScriptedModel(step, step, "Done"), tools=[wait], limits=Limits(**limits)
    ).session() as session:
        first = await (await session.send("Go")).result()
        second = await (await session.send("Go on")).result()
    assert (first.outcome, first.steps, statuses(first.messages)) == (outcome, 2, ["ok", "ok"])
    assert first.error == "reached {}={}".format(*limits.copy().popitem())
    assert second.messages == [*first.messages, UserMessage("Go on"), Reply("Done")]
    assert second.new_messages == second.messages[-2:]


@on_each_backend
async def test_the_host_runs_even_if_model_and_tools_never_wait():
    async def instant() -> str:
        return "ok"

    agent = Agent(ScriptedModel(call("instant"), repeat=True), tools=[instant], limits=Limits(max_steps=None))
    async with agent.session() as session:
        turn = await session.send("Go")
        for _ in range(20):
            await anyio.lowlevel.checkpoint()
        session.interrupt()
        assert (await turn.result()).outcome == "interrupted"


@on_each_backend
async def test_a_block_that_ends_normally_waits_for_queued_turns():
    async with Agent(ScriptedModel("One", "Two", delay=5)).session() as session:
        await session.send("1")
        await session.send("2")
    assert talk(session.messages) == ["user: 1", "assistant: One", "user: 2", "assistant: Two"]


@pytest.mark.parametrize("journalled", [False, True])
@on_each_backend
async def test_a_block_that_ends_by_error_interrupts_the_turn_or_with_a_journal_suspends_it(journalled):
    agent, journal = Agent(ScriptedModel(streaming("Hal"), "Whole")), MemoryJournal() if journalled else None
    with pytest.raises(Crash):
        async with agent.session(journal=journal) as session:
            turn = await session.send("Go")
            await anyio.sleep(1)
            raise Crash
    if not journalled:
        assert ((await turn.result()).outcome, session.messages[-1].text) == ("interrupted", "Hal")
        return
    with pytest.raises(Closed):
        await turn.result()
    async with agent.session(journal=journal) as session:
        result = await session.turn.result()
    assert (result.outcome, result.steps, talk(result.messages)) == (
        "done",
        1,
        ["user: Go", "assistant: Whole"],
    )


async def test_history_starts_the_conversation_and_its_open_calls_are_closed():
    history, journal = [UserMessage("Pay"), Reply(tool_calls=[ToolCall("c1", "pay")])], MemoryJournal()
    result = await Agent(ScriptedModel("Unsure")).run("Did you?", history=history, journal=journal)
    assert [message.role for message in result.messages] == ["user", "assistant", "tool", "user", "assistant"]
    assert statuses(result.messages) == ["unknown"]
    assert load(journal).messages == result.messages


@pytest.mark.parametrize(
    ("history", "words"), [([{"role": "user"}], "is dict"), ([ToolResult("c9")], "'c9'")]
)
def test_bad_history_names_the_message(history, words):
    with pytest.raises(BuildError, match=rf"history\[0\].*{words}"):
        Agent(ScriptedModel()).session(history=history)


async def test_images_and_opaque_blocks_come_back_unchanged_from_the_journal():
    reply, journal = (
        Reply("A cat", provider="p", blocks=({"thinking": "hm", "signature": "x"}, "b")),
        MemoryJournal(),
    )
    await Agent(ScriptedModel(reply)).run("What is it?", images=[Image(b"\x89PNG")], journal=journal)
    assert load(journal).messages == [UserMessage("What is it?", (Image(b"\x89PNG"),)), reply]


async def test_a_model_cannot_change_the_conversation():
    def vandal(request):
        request.messages[0] = None

    result = await Agent(ScriptedModel(vandal)).run("Go")
    assert (result.outcome, talk(result.messages)) == ("failed", ["user: Go"])


@dataclasses.dataclass
class Verdict:
    score: int


async def test_a_typed_answer_that_does_not_fit_goes_back_to_the_model():
    model = ScriptedModel('{"score": "high"}', '```json\n{"score": 9}\n```')
    result = await Agent(model, output=Verdict).run("Rate it")
    assert (result.output, result.steps) == (Verdict(9), 2)
    assert "$.score" in model.requests[1].messages[-1].text
    assert model.requests[0].output_schema["required"] == ["score"]


async def test_bad_typed_answers_end_at_max_steps():
    result = await Agent(ScriptedModel("no", repeat=True), output=Verdict, limits=Limits(max_steps=3)).run(
        "Rate it"
    )
    assert (result.outcome, result.output, result.steps) == ("max_steps", None, 3)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda m: Agent(m, instruction="x"), "did you mean 'instructions'"),
        (lambda m: Agent("gpt"), "async callable"),
        (lambda m: Agent(m, tools=wait), r"did you mean tools=\[wait\]"),
        (lambda m: Agent(m, tools=[wait, wait]), "two tools are named 'wait'"),
        (lambda m: Agent(m, limits={"max_steps": 1}), "Limits"),
        (lambda m: Agent(m).session(jornal="x"), "did you mean 'journal'"),
        (lambda m: Agent(m).session(journal=3), "a path or a Journal"),
    ],
)
def test_a_wrong_argument_fails_when_the_thing_is_built(make, words):
    with pytest.raises(BuildError, match=words):
        make(ScriptedModel())


async def test_history_keeps_its_results_in_call_order_and_its_ids_stay_its_own(clock):
    asked = Reply(tool_calls=[ToolCall("a", "wait"), ToolCall("b", "wait")])
    history = [UserMessage("Go"), asked, ToolResult("b", "second"), ToolResult("a", "first")]
    agent = Agent(ScriptedModel(call("wait", "a", seconds=1), "Done"), tools=[wait])
    result = await agent.run("Again", history=history)
    assert [message.text for message in result.messages[2:4]] == ["first", "second"]
    assert result.messages[-2].call_id not in ("a", "b")
