"""`reactor check` and `reactor diagram`."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from reactor import Agent, Reactor
from reactor.testing import Scenario, ScriptedModel, simulate
from reactor_handlers.cli import main
from reactor_handlers.machines import load_machine
from tests.handlers.machines import order

FILE, MODULE = str(order.SAMPLES / "order.yaml"), order.__name__
TIMES = "\N{MULTIPLICATION SIGN}"


@pytest.fixture
def reactor(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: CliRunner().invoke(main, arguments, catch_exceptions=False)


def test_check_takes_the_stock_agent_by_default(reactor):
    done = reactor("check", "--turns", "1", "--calls", "1")

    assert done.exit_code == 0 and done.stderr == ""
    assert done.stdout.startswith(
        "stock agent: nothing found\nBounds: 1 turn, 3 steps a turn, 1 parallel call"
    )


def test_check_walks_the_scheduler_further_with_more_faults(reactor):
    def states(faults):
        done = reactor("check", "--turns", "1", "--steps", "2", "--calls", "1", "--faults", faults, "--json")
        return json.loads(done.stdout)["scheduler_states"]

    assert 0 < states("0") < states("1")


def test_check_needs_none_of_a_files_functions(reactor):
    assert reactor("check", FILE).exit_code == 0


def test_a_finding_is_status_1_and_its_saved_scenario_leads_to_it(reactor):
    Path("m.yaml").write_text("initial: a\ntransitions: [{from: a, event: go, to: b}]", encoding="utf-8")

    done = reactor("check", "m.yaml", "--save", "trace.yaml")

    assert (done.exit_code, done.stderr) == (1, "")
    assert "dead end: state 'b' is not final" in done.stdout and "- event: go" in done.stdout
    with pytest.warns(match="dead end"):
        assert simulate(Scenario.load("trace.yaml"), load_machine("m.yaml")).state == "b"


def test_check_tries_an_invariant_on_a_files_own_functions(reactor):
    done = reactor(
        *("check", FILE, "--callbacks", MODULE, "--context", f"{MODULE}:EMPTY", "--sample", 'add="tea"'),
        *("--invariant", f"{MODULE}:at_most_two", "--json"),
    )

    [finding] = json.loads(done.stdout)["findings"]
    assert (finding["kind"], finding["trace"]) == ("invariant", [{"event": "add", "state": "new"}] * 3)


def test_names_from_a_file_cannot_drive_the_terminal(reactor):
    rows = [{"from": "a", "event": "go", "to": "\x1b[2J\x07"}]
    Path("m.json").write_text(json.dumps({"initial": "a", "transitions": rows}), encoding="utf-8")

    for command in (["check"], ["diagram"], ["diagram", "-f", "dot"], ["diagram", "-f", "svg"]):
        assert "\x07" not in reactor(*command, "m.json").output


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["check", "missing.yaml"], "missing.yaml: No such file"),
        (["check", "--steps", "0"], "steps is a whole number, above 0"),
        (["check", FILE, "--resting", "nwe"], "did you mean 'new'"),
        (["check", FILE, "--sample", "add=tea"], "EVENT=JSON"),
        (["check", "reactor:Limits"], "not a Machine or an Agent"),
        (["diagram", "-o", "table.png"], "without --format, the suffix tells it"),
        (["diagram", FILE, "--path", "missing.jsonl"], "missing.jsonl"),
    ],
)
def test_bad_input_is_one_line_and_status_2(reactor, arguments, words):
    done = reactor(*arguments)

    assert done.exit_code == 2 and words in done.stderr and done.stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("name", "start"),
    [("a.mmd", "stateDiagram"), ("a.gv", "digraph"), ("a.drawio", "<mxfile"), ("a.SVG", "<svg")],
)
def test_the_output_files_suffix_tells_the_format(reactor, name, start):
    assert reactor("diagram", FILE, "-o", name).exit_code == 0
    assert Path(name).read_text(encoding="utf-8").startswith(start)


async def test_a_journals_path_is_marked_on_the_turn_table(reactor):
    await Agent(ScriptedModel("Hello.")).run("Hi.", journal="chat.jsonl")

    drawn = reactor("diagram", "--path", "chat.jsonl").stdout

    assert f"ready_to_respond {TIMES}1" in drawn and f"tool_needed {TIMES}0" in drawn


async def test_a_path_is_marked_from_a_journal_or_names_without_the_files_functions(reactor):
    async with Reactor(order.ORDER, context=[], journal="order.jsonl") as run:
        for event in ("add", "add", "pay"):
            await run.send(event)
        await run.wait_for("packing")
    Path("names.txt").write_text("add\nadd\npay\ncharged\n", encoding="utf-8")

    by_journal, by_names = (reactor("diagram", FILE, "--path", log) for log in ("order.jsonl", "names.txt"))

    assert by_journal.output == by_names.output
    assert f"add {TIMES}2" in by_journal.stdout and f"packed {TIMES}0" in by_journal.stdout


def test_events_that_fit_no_row_are_reported(reactor):
    Path("names.txt").write_text("add\npacked\n", encoding="utf-8")

    assert (
        "line 2: 'order' has no row for 'packed' in new"
        in reactor("diagram", FILE, "--path", "names.txt").stderr
    )


def test_a_machine_file_is_simulated_with_its_functions(reactor):
    script = "script: [{event: add, data: tea}]\ncontext: []"
    Path("s.yaml").write_text(script, encoding="utf-8")

    assert reactor("simulate", "s.yaml", "--machine", FILE, "--callbacks", MODULE).exit_code == 0
    unbound = reactor("simulate", "s.yaml", "--machine", FILE)
    assert unbound.exit_code == 2 and "is not bound to a function" in unbound.stderr


@pytest.mark.parametrize("command", [("check", "--save"), ("diagram", "-f", "dot", "-o")])
def test_the_machine_file_is_never_overwritten(reactor, command):
    text = "initial: a\ntransitions: [{from: a, event: go, to: b}]"
    Path("m.yaml").write_text(text, encoding="utf-8")

    assert reactor(*command, "./m.yaml", "m.yaml").exit_code == 2
    assert Path("m.yaml").read_text(encoding="utf-8") == text
