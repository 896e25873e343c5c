from reactor import ModelRequest, ToolCall
from reactor.testing import ScriptedModel

A, B = ToolCall("a", "get"), ToolCall("b", "get")


async def test_a_sole_list_of_calls_is_one_reply():
    assert (await ScriptedModel([A, B])(ModelRequest())).tool_calls == (A, B)


async def test_any_other_sole_list_is_the_whole_script():
    model = ScriptedModel([A, "Done."])
    assert (await model(ModelRequest())).tool_calls == (A,)
    assert (await model(ModelRequest())).text == "Done."
