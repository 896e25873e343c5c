"""The manual's walk through the source names the functions that really run."""

import re
import sys
from pathlib import Path

from reactor import Agent
from reactor.testing import ScriptedModel
from tests.agents import call
from tests.samples import ROOT


async def test_every_function_named_between_send_and_a_tool_result_runs(tmp_path):
    async def weather() -> str:
        return "Cold."

    ran = set()

    def note(frame, *_):
        code = frame.f_code
        ran.update([code.co_qualname, f"{Path(code.co_filename).stem}.{code.co_qualname}"])

    agent = Agent(ScriptedModel(call("weather"), "Done."), tools=[weather])
    sys.setprofile(note)
    try:
        await agent.run("Go", journal=tmp_path / "chat.jsonl")
    finally:
        sys.setprofile(None)

    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    section = page[page.index("## One message") : page.index("For Stop, start at")]
    named = set(re.findall(r"`(\w+\.\w+)`", section))
    assert len(named) > 25 and named - ran == set()
