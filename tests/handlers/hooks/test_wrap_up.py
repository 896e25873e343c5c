from reactor import Agent, Limits, Reply, ToolCall
from reactor.testing import ScriptedModel
from reactor_handlers.hooks import wrap_up


async def look() -> str:
    return "more"


def tireless(request):
    if request.tool_choice == "none":
        return Reply("So far: more.", blocks=({"type": "thinking"},))
    return Reply(tool_calls=[ToolCall(name="look")], blocks=({"type": "thinking"},))


async def test_the_last_step_is_told_to_answer_with_its_tools_still_listed():
    model = ScriptedModel(tireless, repeat=True)
    result = await Agent(model, tools=[look], hooks=[wrap_up("Answer!")], limits=Limits(max_steps=3)).run(
        "go"
    )
    assert (result.outcome, result.steps, result.text) == ("done", 3, "So far: more.")
    assert [request.tool_choice for request in model.requests] == ["auto", "auto", "none"]
    last = model.requests[-1]
    assert (last.messages[-1].text, last.messages[-1].source, len(last.tools)) == ("Answer!", "wrap_up", 1)


async def test_neither_the_prompt_nor_thinking_that_depends_on_it_stays_in_the_conversation():
    model = ScriptedModel(tireless, repeat=True)
    result = await Agent(model, tools=[look], hooks=[wrap_up()], limits=Limits(max_steps=2)).run("go")
    assert [message.role for message in result.messages] == ["user", "assistant", "tool", "assistant"]
    assert result.messages[1].blocks and not result.messages[3].blocks


async def test_a_model_that_calls_a_tool_all_the_same_still_meets_the_limit():
    model = ScriptedModel(ToolCall(name="look"), repeat=True)
    result = await Agent(model, tools=[look], hooks=[wrap_up()], limits=Limits(max_steps=2)).run("go")
    assert (result.outcome, result.steps) == ("max_steps", 2)
