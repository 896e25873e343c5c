"""Nothing that is handed out can change a conversation, and whatever is accepted can be replayed."""

import contextlib
import copy
import dataclasses
import functools
import json
import typing

import pytest
import yaml

from reactor import (
    Agent,
    Ask,
    BuildError,
    DataError,
    JournalError,
    Machine,
    MemoryJournal,
    Reactor,
    Recording,
    Replace,
    Reply,
    RunContext,
    Tool,
    ToolCall,
    Usage,
    UserMessage,
    after,
    after_model,
    after_tool,
    before_model,
    before_tool,
    load,
    tool,
)
from reactor.testing import ScriptedModel
from tests.agents import call, statuses


def vandalise(value, seen=None):
    """Change every dict and list that can be reached from a value, wherever that is allowed."""
    if isinstance(value, dict):
        for item in list(value.values()):
            vandalise(item)
        with contextlib.suppress(TypeError):
            value["vandal"] = True
    elif isinstance(value, typing.Sequence) and not isinstance(value, str | bytes):
        for item in list(value):
            vandalise(item)
        with contextlib.suppress(TypeError, AttributeError):
            value.append("vandal")
    elif hasattr(value, "__struct_fields__"):
        for name in value.__struct_fields__:
            vandalise(getattr(value, name))


@pytest.mark.parametrize("arguments", [{}, {"paths": ["a", {"b": [1]}]}])
@pytest.mark.parametrize("asks", [False, True])
async def test_changing_whatever_is_handed_out_changes_nothing(arguments, asks):
    ran_with = []

    async def read(arguments, ctx):
        ran_with.append(copy.deepcopy(arguments))
        vandalise([arguments, ctx.messages, ctx.turn_messages])
        return "read"

    calls = [ToolCall("a", "read", arguments, extra={"k": []}), ToolCall("b", "by_host", arguments)]
    model = ScriptedModel(Reply("", calls, blocks=[{"thought": ["x"]}]), "Done")
    hooks = [
        before_model(lambda request: vandalise(request.messages)),
        after_tool(lambda call, result: vandalise([call, result])),
        after(lambda t: vandalise([t.data, t.context])),
        *[before_tool("read")(lambda call: Ask())] * asks,
    ]
    tools = [Tool("read", run=read, validate=vandalise), Tool("by_host")]
    history, journal = [UserMessage("Hi"), Reply("Hello", blocks=[{"old": []}])], MemoryJournal()
    async with Agent(model, tools=tools, hooks=hooks).session(journal=journal, history=history) as session:
        turn = await session.send("Go")
        async for update in turn.updates():
            approval_id = update.approval.id if update.kind == "approval" else None
            vandalise([update, history, calls if model.requests and approval_id else ()])
            vandalise([session.messages, session.approvals, session.host_calls])
            if approval_id:
                await session.approve(approval_id)
            if session.host_calls:
                await session.provide("b", "by hand")
        vandalise((await turn.result()).messages)
    assert len(ran_with) == 1 and "vandal" not in repr([ran_with, model.requests[-1].messages])
    assert session.messages == load(journal).messages


async def test_the_host_gets_plain_dicts_and_a_model_can_copy_what_it_is_shown():
    model = ScriptedModel(call("work", paths=["a"]), "Done")
    result = await Agent(model, tools=[Tool("work")]).run("Go")
    assert yaml.safe_dump(result.messages[1].tool_calls[0].arguments) == "paths:\n- a\n"

    shown = model.requests[1].messages[1].tool_calls[0].arguments
    with pytest.raises(TypeError, match="read-only"):
        shown["paths"].append("b")
    own = copy.deepcopy(shown)
    own["paths"].append("b")
    assert (json.dumps(shown), own) == ('{"paths": ["a"]}', {"paths": ["a", "b"]})


def nested(levels):
    value = {}
    for _ in range(levels - 1):
        value = {"x": value}
    return value


def load_from_deep_in_a_stack(journal, frames=300):
    return load_from_deep_in_a_stack(journal, frames - 1) if frames else load(journal)


async def echo(arguments, ctx):
    return "ok"


@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.parametrize(("levels", "status"), [(200, "ok"), (201, "error"), (900, "error"), (5000, "error")])
async def test_arguments_that_nest_too_deeply_fail_only_their_call(levels, status, as_text):
    arguments = '{"x":' * (levels - 1) + "{}" + "}" * (levels - 1) if as_text else nested(levels)
    journal, model = MemoryJournal(), ScriptedModel(ToolCall("c", "echo", arguments), "Done")
    result = await Agent(model, tools=[Tool("echo", run=echo)]).run("Go", journal=journal)
    assert (result.outcome, statuses(result.messages)) == ("done", [status])
    assert statuses(load_from_deep_in_a_stack(journal).messages) == [status]


@pytest.mark.parametrize(
    ("reply", "hooks", "outcome", "results"),
    [
        (Reply("Hi", blocks=[nested(201)]), [], "failed", []),
        (ToolCall("c", "echo", extra=nested(201)), [], "failed", []),
        (ToolCall("c", "echo"), [before_tool(lambda call: Replace(nested(201)))], "done", ["denied"]),
    ],
)
async def test_no_other_way_into_a_conversation_takes_deeper_data(reply, hooks, outcome, results):
    journal = MemoryJournal()
    agent = Agent(ScriptedModel(reply, "Done"), tools=[Tool("echo", run=echo)], hooks=hooks)
    result = await agent.run("Go", journal=journal)
    assert (result.outcome, statuses(result.messages)) == (outcome, results)
    assert "at most 200 levels" in (result.error or result.messages[2].text)


async def test_a_history_a_context_and_an_events_data_have_the_same_limit():
    with pytest.raises(BuildError, match=r"history\[0\].*at most 200 levels"):
        Agent(ScriptedModel()).session(journal=MemoryJournal(), history=[Reply(blocks=[nested(201)])])
    machine = Machine("a", {("a", "go"): "a"})
    with pytest.raises(DataError, match=r"the context.*at most 200 levels"):
        async with Reactor(machine, context=nested(201), journal=MemoryJournal()):
            pass
    async with Reactor(machine, journal=MemoryJournal()) as r:
        await r.send("go", nested(200))
        with pytest.raises(DataError, match="at most 200 levels"):
            await r.send("go", nested(201))


async def test_an_earlier_journal_with_deeper_data_still_opens():
    journal, model = MemoryJournal(), ScriptedModel(call("echo", x="deep"), "Done")
    await Agent(model, tools=[Tool("echo", run=echo)]).run("Go", journal=journal)
    lines = [line.replace(b'"deep"', b"[" * 600 + b"]" * 600) for line in journal.records]
    assert lines != journal.records and statuses(load(lines).messages) == ["ok"]


@pytest.mark.parametrize(
    ("usage", "status", "tokens"),
    [(Usage(2.25), "ok", 3), (Usage("3"), "error", 0), (Usage(float("nan")), "error", 0), (7, "error", 0)],
)
async def test_what_a_tool_spends_is_checked_where_it_enters(usage, status, tokens):
    async def search(ctx: RunContext) -> str:
        ctx.spend(usage)
        return "found"

    journal = MemoryJournal()
    result = await Agent(ScriptedModel(call("search"), "Done"), tools=[search]).run("Go", journal=journal)
    assert (result.outcome, statuses(result.messages)) == ("done", [status])
    assert load(journal).results[0].usage == result.usage == Usage(tokens)


async def test_load_a_recording_and_a_resume_all_refuse_a_result_of_work_that_never_started():
    journal, agent = (
        MemoryJournal(),
        Agent(ScriptedModel(call("echo"), "Done"), tools=[Tool("echo", run=echo)]),
    )
    await agent.run("Go", journal=journal)
    damaged = MemoryJournal(line.replace(b'"token":"tool:', b'"token":"tool:9') for line in journal.records)
    for read in (load, lambda journal: list(Recording(journal))):
        with pytest.raises(JournalError, match=r"line 5.*not running"):
            read(damaged)
    with pytest.raises(JournalError, match=r"line 5.*not running"):
        await agent.run("Again", journal=damaged)


# What a tool's signature says is found from its types and its source, not guessed from their text.


@dataclasses.dataclass
class DryRunContext:
    enabled: bool


@pytest.mark.parametrize(
    "annotation",
    [
        RunContext,
        RunContext[int],
        RunContext | None,
        typing.Annotated[RunContext, "the run"],
        "RunContext[OnlyForTypeCheckers]",
        "reactor.RunContext | None",
    ],
)
def test_the_run_context_is_found_by_its_type(annotation):
    def deploy(run, options: DryRunContext) -> str:
        return "deployed"

    deploy.__annotations__["run"] = annotation
    assert list(tool(deploy).parameters["properties"]) == ["options"]


def without_source(code):
    names = {}
    exec(compile(code, "<no source>", "exec"), names)
    return names["f"]


def test_who_runs_a_tool_depends_neither_on_decorators_nor_on_having_its_source():
    def confirm(question: str) -> str:
        """Ask the user."""

    wrapped = functools.wraps(confirm)(lambda **keywords: confirm(**keywords))
    stubs = ["def f(q: str) -> str: ...", 'async def f(q: str) -> str:\n  "Ask."', "def f() -> str:\n  ..."]
    bodies = [
        "def f(q: str) -> str: return q",
        "def f() -> int: return 0",
        'def f() -> str:\n "A"\n return "A"',
    ]
    assert all(tool(each).run is None for each in (confirm, wrapped, *map(without_source, stubs)))
    assert all(tool(without_source(code)).run for code in bodies)

    unclear = without_source("def f(text: str) -> None: ...")
    with pytest.raises(BuildError, match=r"tool\(host=True\)"):
        tool(unclear)
    assert tool(unclear, host=True).run is None and tool(unclear, host=False).run


async def test_a_model_that_changes_its_output_schema_changes_no_later_request():
    seen = []

    async def model(request):
        seen.append(request.output_schema.pop("items"))
        return Reply("[1]")

    agent = Agent(model, output=list[int])
    await agent.run("Go")
    await agent.run("Go")
    assert seen == [{"type": "integer"}] * 2


async def test_a_reply_that_a_hook_changes_in_place_is_checked_again():
    @after_model
    def spoils(reply):
        reply.blocks[0]["signature"] = object()

    model = ScriptedModel(Reply("Hi", blocks=[{"signature": "x"}]))
    result = await Agent(model, hooks=[spoils]).run("Go", journal=MemoryJournal())
    assert (result.outcome, "object has no JSON form" in result.error) == ("failed", True)
    assert [message.role for message in result.messages] == ["user"]
