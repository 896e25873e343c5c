from xml.etree import ElementTree

from reactor import Agent, Machine, MemoryJournal, Reactor
from reactor.testing import Call, Fault, ModelLine, Scenario, ScriptedModel, UserLine, simulate, timeline

BOTH = Scenario([UserLine("Go."), ModelLine(calls=[Call("get", takes=1), Call("get", takes=9)])])


def test_the_text_has_a_lane_for_the_model_and_each_call():
    drawn = timeline(simulate(BOTH.with_faults(Fault("interrupt", 3))).journal)
    assert drawn.to_text(51).splitlines()[:6] == [
        "         0s           1s            2s           3s",
        "outside  ▼                                       ✕",
        "model    █████████████",
        "get                   ██████████████",
        "get                   ▒▒▒▒▒▒▒▒▒▒▒▒▒▒▒▒▒▒▒▒▒▒▒▒▒▒▒",
        "turns                                            ◆",
    ]
    assert [(span.start, span.end, span.status) for span in drawn.spans[1:]] == [
        (1, 2, "ok"),
        (1, 3, "unknown"),
    ]


def test_a_long_timeout_leaves_room_for_the_rest():
    lanes = str(simulate(BOTH.with_faults(Fault("hang", "before tool 2"))).timeline).splitlines()
    assert "████" in lanes[2] and "≈" in lanes[4]


async def test_a_journal_of_real_time_starts_at_zero(tmp_path, clock):
    await Agent(ScriptedModel("Hello.", delay=2)).run("Hi.", journal=tmp_path / "chat.jsonl")
    [span] = timeline(tmp_path / "chat.jsonl").spans
    assert (span.lane, span.start, round(span.end, 3), span.note) == ("model", 0, 2, "Hello.")


async def test_a_plain_machine_has_a_lane_for_each_state():
    async with Reactor(
        Machine("shut", {("shut", "open"): "ajar"}), journal=(journal := MemoryJournal())
    ) as door:
        await door.send("open")
    assert [span.lane for span in timeline(journal).spans] == ["shut", "ajar"]
    assert "open → ajar" in str(timeline(journal))


def test_other_peoples_text_stays_text():
    nasty = "</text><script>\x1b[2J\x00\u202e&"
    drawn = simulate(Scenario([UserLine(nasty), ModelLine(nasty, [Call(nasty)])])).timeline
    assert all(line.isprintable() for line in str(drawn).splitlines())
    picture = ElementTree.fromstring(drawn.to_svg(nasty))
    assert not [each for each in picture.iter() if "script" in each.tag]
    assert any("<script>" in (each.text or "") for each in picture.iter())


def test_a_long_run_is_told_in_part():
    rounds = [ModelLine(calls=[Call("get")])] * 45
    text = simulate(Scenario([UserLine("Go."), *rounds])).timeline.to_text(80, most=10)
    assert "83 more" in text and max(map(len, text.splitlines())) <= 80
