import time

import anyio
import msgspec
import pytest

from reactor import (
    Abort,
    Agent,
    Ask,
    BuildError,
    Deny,
    Limits,
    MemoryJournal,
    Replace,
    Reply,
    RunContext,
    after_model,
    after_tool,
    before,
    before_model,
    before_tool,
    load,
)
from reactor.testing import ScriptedModel
from tests.agents import call, statuses, talk, wait
from tests.backends import on_each_backend


async def run(*hooks, script=None, **limits):
    """A turn with one call. Replay, which has no hooks, must give the same conversation."""
    model, journal = ScriptedModel(script or [call("wait", seconds=1), "Done"]), MemoryJournal()
    result = await Agent(model, tools=[wait], hooks=hooks, limits=Limits(**limits)).run("Go", journal=journal)
    saved = load(journal)
    assert (saved.messages, saved.results[0].outcome) == (result.messages, result.outcome)
    return result


def on(event):
    return lambda function, **options: before(function, event=event, **options)


@pytest.mark.parametrize("point", [before_tool, on("tool_needed")])
@on_each_backend
async def test_a_denied_call_gets_the_reason_and_the_turn_goes_on(point):
    result = await run(point(lambda _: Deny("no sudo")))
    assert (result.outcome, result.messages[2].status, result.messages[2].text) == (
        "done",
        "denied",
        "no sudo",
    )


@pytest.mark.parametrize("point", [on("ready_to_respond"), after_model])
@on_each_backend
async def test_a_false_done_goes_back_as_feedback_and_counts_as_a_step(point):
    result = await run(point(lambda _: Deny("tests fail")), script=["Done"] * 2, max_steps=2)
    assert (result.outcome, result.steps) == ("max_steps", 2)
    assert talk(result.messages) == ["user: Go", *["assistant: Done", "user: tests fail"] * 2]
    assert result.messages[2].source == "feedback"


@on_each_backend
async def test_a_denied_message_never_enters():
    result = await run(on("user_message")(lambda t: Deny("off topic")))
    assert (result.outcome, result.error, result.messages, result.steps) == ("denied", "off topic", [], 0)


@pytest.mark.parametrize(
    ("point", "results"),
    [
        (on("user_message"), []),
        (before_model, []),
        (after_model, []),
        (on("tool_needed"), []),
        (before_tool, ["cancelled"]),
        (after_tool, ["ok"]),
        (on("tool_result"), ["ok"]),
        (on("ready_to_respond"), ["ok"]),
    ],
)
@on_each_backend
async def test_abort_anywhere_ends_the_turn(point, results):
    result = await run(point(lambda _: Abort("enough")))
    assert (result.outcome, result.error, statuses(result.messages)) == ("aborted", "enough", results)
    assert result.text == ""


@pytest.mark.parametrize("trouble", [lambda _: 1 / 0, lambda _: anyio.sleep(99), lambda _: "yes"])
@pytest.mark.parametrize(
    ("point", "outcome", "results"),
    [
        (before_tool, "done", ["denied"]),
        (after_tool, "done", ["denied"]),
        (on("user_message"), "failed", []),
        (before_model, "failed", []),
        (after_model, "failed", []),
        (on("ready_to_respond"), "failed", ["ok"]),
        (on("tool_result"), "done", ["ok"]),
    ],
)
async def test_a_deciding_hook_that_goes_wrong_fails_closed(point, outcome, results, trouble, clock):
    result = await run(point(trouble, timeout=3))
    assert (result.outcome, statuses(result.messages)) == (outcome, results)


@on_each_backend
async def test_a_tool_result_cannot_be_denied():
    assert statuses((await run(on("tool_result")(lambda t: Deny()))).messages) == ["ok"]


@pytest.mark.parametrize(
    ("verdicts", "text"),
    [([Ask(), Deny("no")], "no"), ([Deny("no"), Ask()], "no"), ([Deny(), Abort()], "cancelled")],
)
async def test_abort_beats_deny_which_beats_ask(verdicts, text):
    result = await run(*(before_tool(lambda _, said=said: said) for said in verdicts))
    assert text in result.messages[2].text


@on_each_backend
async def test_hooks_replace_a_message_a_call_a_result_and_a_reply():
    result = await run(
        on("user_message")(lambda t: Replace("Run")),
        before_tool(lambda call: Replace(msgspec.structs.replace(call, arguments={"seconds": 2}))),
        before_tool(lambda call: Replace({"seconds": call.arguments["seconds"] * 3})),
        after_tool(lambda call, result: Replace(f"{call.name} {result.text}")),
        on("ready_to_respond")(lambda t: Replace(t.data.text + "!")),
    )
    assert talk(result.messages) == ["user: Run", "assistant: ", "tool: wait waited 6", "assistant: Done!"]


@on_each_backend
async def test_after_model_may_turn_calls_into_an_answer():
    assert talk((await run(after_model(lambda reply: Replace(Reply("No"))))).messages)[1:] == [
        "assistant: No"
    ]


async def test_a_before_model_replace_holds_for_that_call_only(clock):
    @before_model
    def first_only(request, ctx: RunContext):
        return Replace(request.replace(instructions=ctx.deps)) if ctx.step == 1 else None

    model = ScriptedModel(call("wait", seconds=1), "Done")
    await Agent(model, instructions="plain", tools=[wait], hooks=[first_only]).run("Go", deps="special")
    assert [request.instructions for request in model.requests] == ["special", "plain"]


@on_each_backend
async def test_a_calls_hooks_run_in_its_own_task():
    tasks = []

    async def here():
        tasks.append(anyio.get_current_task().id)

    hooks = [before_tool(lambda _: here()), after_tool(lambda _: here())]
    await Agent(ScriptedModel(call("here"), "Done"), tools=[here], hooks=hooks).run("Go")
    assert len(tasks) == 3 and len(set(tasks)) == 1


@on_each_backend
async def test_time_in_a_hook_is_not_charged_to_the_model_or_the_tool():
    hooks = [
        point(lambda _: anyio.sleep(50))
        for point in (after_model, before_tool, after_tool, on("tool_needed"))
    ]
    result = await run(*hooks, model_timeout=5, stall_timeout=5, tool_timeout=5)
    assert (result.outcome, statuses(result.messages)) == ("done", ["ok"])


async def test_bad_arguments_are_an_error_before_any_hook_trips_on_them():
    result = await run(
        before_tool(lambda call: call.arguments["seconds"] and None), script=[call("wait"), "Oh"]
    )
    assert statuses(result.messages) == ["error"]


def test_a_filter_for_a_tool_that_the_agent_lacks_fails_when_built():
    with pytest.raises(BuildError, match="no tool 'wiat'; did you mean 'wait'"):
        Agent(ScriptedModel(), tools=[wait], hooks=[before_tool("wiat")(lambda call: None)])


@pytest.mark.parametrize("aborted_by", [on("tool_started"), before_tool])
@on_each_backend
async def test_nothing_runs_while_a_hook_waits_on_an_abort(aborted_by):
    ran = []

    async def pay(to: str):
        await anyio.sleep(1)
        ran.append(to)

    def abort_second(seen):
        return Abort() if getattr(seen, "data", seen).arguments["to"] == "b" else None

    hooks = [before_tool(lambda _: None), aborted_by(abort_second), on("aborted")(lambda t: anyio.sleep(5))]
    model = ScriptedModel([call("pay", to="a"), call("pay", to="b")], "Done")
    result = await Agent(model, tools=[pay], hooks=hooks).run("Go")
    assert (result.outcome, ran, statuses(result.messages)[1]) == ("aborted", [], "cancelled")


@pytest.mark.parametrize("then", [lambda _: anyio.sleep(50), lambda _: Abort()])
@pytest.mark.parametrize(
    ("point", "verdict"),
    [
        (on("ready_to_respond"), Replace("***")),
        (after_model, Replace("***")),
        (after_tool, Replace("***")),
        (after_tool, Deny()),
    ],
)
async def test_what_one_hook_took_out_stays_out_when_the_next_ends_the_turn(point, verdict, then, clock):
    script = [call("wait", seconds=1), "Done"] if point is after_tool else ["I waited"]
    result = await run(point(lambda _: verdict), point(then), script=script, turn_timeout=10)
    assert result.outcome != "done" and "waited" not in repr(result.messages)


async def test_a_sync_hook_that_overruns_fails_closed():
    assert statuses((await run(before_tool(lambda _: time.sleep(0.002), timeout=0.001))).messages) == [
        "denied"
    ]


async def test_a_hook_cannot_replace_a_typed_answer_with_one_that_does_not_fit():
    hook = on("ready_to_respond")(lambda t: Replace("[]"))
    assert (await Agent(ScriptedModel("1"), output=int, hooks=[hook]).run("Go")).outcome == "failed"


@pytest.mark.parametrize("point", [before, before_model])
@on_each_backend
async def test_a_failed_test_assertion_in_a_hook_leaves_the_block(point):
    with pytest.raises(pytest.fail.Exception):
        await run(point(lambda _: pytest.fail("no")))
