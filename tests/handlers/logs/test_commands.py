import gzip
import json

import pytest
import structlog
from click.testing import CliRunner

from reactor_handlers.cli import main
from tests.handlers.logs.transcripts import TALK, as_text, calls, openai_chat, result, says, user

BROKEN = as_text(
    openai_chat([user(), calls("c1"), result("c1"), calls("c2"), result("c2"), calls("c3"), user()])
)


@pytest.fixture
def reactor(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "good.json").write_text(as_text(openai_chat(TALK)), encoding="utf-8")
    (tmp_path / "broken.json").write_text(BROKEN, encoding="utf-8")
    return lambda line, **options: CliRunner().invoke(main, line.split(), catch_exceptions=False, **options)


@pytest.mark.parametrize(
    ("arguments", "status"),
    [("good.json", 0), ("broken.json", 1), (".", 1), ("good.json absent", 2), ("good.json --session 7", 2)],
)
def test_the_exit_status_says_valid_invalid_or_unreadable(reactor, arguments, status):
    assert (
        reactor(f"replay {arguments}").exit_code == reactor(f"replay --json {arguments}").exit_code == status
    )


def test_an_unreadable_file_is_one_line(reactor):
    assert reactor("replay absent").stderr.startswith("reactor: absent: No such file")
    assert reactor("replay -", input="").output == "reactor: <stdin>: nothing to replay: the file is empty\n"


def test_json_has_the_documented_shape(reactor):
    report = json.loads(reactor("replay - --json", input=gzip.compress(BROKEN.encode())).stdout)
    (session,) = report["sessions"]
    assert (report["format"], report["valid"]) == ("openai-chat", False)
    wanted = {"id": "0", "state": "INVALID", "valid": False, "turns": 2, "tool_calls": 3, "tool_results": 2}
    assert session.items() >= wanted.items()
    assert session["problems"][0].items() >= {
        "where": "message 6", "state": "TOOL_CALL", "event": "user_message", "call_id": "c3",
        "message": "call c3 (search) was never answered",
    }.items()  # fmt: skip


def test_one_session_gets_a_timeline_and_many_a_summary_with_the_worst_first(reactor):
    assert 'search(q="c3")' in reactor("replay -", input=BROKEN).stdout
    summary = reactor("replay good.json broken.json").stdout
    assert summary.index("broken.json") < summary.index("good.json")


def test_until_shows_the_conversation(reactor):
    shown = reactor("replay good.json --until 2").stdout
    assert "found c2" in shown and "found c1" not in shown and "ends in TOOL_CALL" in shown
    (session,) = json.loads(reactor("replay good.json --until 4 --json").stdout)["sessions"]
    assert session["messages"][-1] == {"role": "assistant", "text": "Cold."}


@pytest.mark.parametrize("arguments", ["replay x --until 9", "replay x x", "repair x -o y"])
def test_log_text_stays_text_on_a_terminal(reactor, tmp_path, arguments):
    text = "\x1b]0;x\x07[bold]:smile:"
    log = as_text(openai_chat([user(text), calls(text), says(text)])).replace(
        "search", json.dumps(text)[1:-1]
    )
    (tmp_path / "x").write_text(log, encoding="utf-8")
    shown = reactor(arguments, env={"FORCE_COLOR": "1"}).stdout
    assert "\x1b]" not in shown and "\x07" not in shown and r"\x07[bold]:smile:" in shown


def test_a_large_log_has_a_progress_bar_only_on_a_terminal(reactor):
    log = "user_message\n" + ("." * 2**20 + "\n") * 9
    assert (
        "Reading" in reactor("replay - --json", input=log, env={"FORCE_COLOR": "1", "TERM": "xterm"}).stderr
    )
    assert reactor("replay - --json", input=log, env={"FORCE_COLOR": None}).stderr == ""


def test_a_machine_file_or_object_is_the_table(reactor, tmp_path):
    source = "from reactor import Machine\ndoor = Machine('shut', {('shut', 'open'): 'ajar'})"
    (tmp_path / "doors.py").write_text(source, encoding="utf-8")
    assert "ends in ajar" in reactor("replay - --machine doors.py:door", input="open").stdout


def test_agent_shows_where_a_log_would_differ(reactor, tmp_path):
    source = "from reactor import *\nlax = Agent(print)\nstrict = Agent(print, limits=Limits(max_steps=1))"
    (tmp_path / "agents_today.py").write_text(source, encoding="utf-8")
    assert reactor("replay good.json --agent agents_today.py:lax").exit_code == 0
    done = reactor("replay good.json --agent agents_today.py:strict")
    assert (done.exit_code, "differs at message 4" in done.stdout) == (1, True)


def test_playing_adds_nothing_to_the_hosts_log_or_to_the_json(reactor, tmp_path):
    source = "from reactor import *\nloud = Agent(print, hooks=[before_tool(lambda call: print(call))])"
    (tmp_path / "loud_agents.py").write_text(source, encoding="utf-8")
    structlog.configure(processors=[logged := structlog.testing.LogCapture()])
    try:
        done = reactor("replay good.json --json --agent loud_agents.py:loud")
    finally:
        structlog.reset_defaults()
    assert (json.loads(done.stdout)["differences"], logged.entries) == ([], [])
    assert "search" in done.stderr


def test_html_is_written_but_never_over_a_log(reactor, tmp_path):
    assert reactor("replay broken.json --html page.html").exit_code == 1
    assert "never answered" in (tmp_path / "page.html").read_text(encoding="utf-8")
    assert reactor("replay broken.json --html ./broken.json").exit_code == 2
    assert reactor("replay . --html broken.json").exit_code == 2
    assert (tmp_path / "broken.json").read_text(encoding="utf-8") == BROKEN
    assert reactor("replay . --html page.html").exit_code == 1


def test_repair_writes_a_valid_file_and_says_what_it_changed(reactor):
    assert "message 5: answered call c3 (search)" in reactor("repair broken.json -o fixed.json.gz").stdout
    assert reactor("replay fixed.json.gz").exit_code == 0
    assert len(json.loads(reactor("repair - -o -", input=BROKEN).stdout)["messages"]) == 8


def test_repair_never_overwrites_its_input(reactor, tmp_path):
    (tmp_path / "link.json").hardlink_to(tmp_path / "broken.json")
    assert [reactor(f"repair broken.json -o {name}").exit_code for name in ("broken.json", "link.json")] == [
        2,
        2,
    ]
    assert (tmp_path / "broken.json").read_text(encoding="utf-8") == BROKEN


def test_repair_refuses_what_is_not_a_transcript_and_writes_nothing(reactor, tmp_path):
    assert "only a transcript" in reactor("repair - -o out", input="user_message").stderr
    assert not (tmp_path / "out").exists()
