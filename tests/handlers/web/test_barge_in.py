import runpy

from tests.samples import ROOT


async def test_the_agent_remembers_only_what_the_caller_heard(clock, capsys):
    await runpy.run_path(str(ROOT / "examples" / "barge_in.py"))["main"]()
    spoken, remembered = capsys.readouterr().out.split("What the model remembers:")
    heard = "Today we have tomato soup, a mushroom pie,\n"
    assert f"agent:  {heard}" in spoken and f"assistant: {heard}" in remembered
    assert "The pie, then." in remembered
