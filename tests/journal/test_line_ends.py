import pytest

from reactor import Agent, load
from reactor.testing import ScriptedModel


@pytest.mark.parametrize("last", [True, False])
@pytest.mark.parametrize("end", [b"\r", b"\r\n"])
async def test_a_journal_saved_with_other_line_ends_is_resumed_whole(tmp_path, end, last):
    path, agent = tmp_path / "chat.jsonl", Agent(ScriptedModel("one", "two"))
    await agent.run("First.", journal=path)
    path.write_bytes(end.join(path.read_bytes().splitlines()) + end * last)
    await agent.run("Second.", journal=path)
    assert [result.text for result in load(path).results] == ["one", "two"]
