import signal
import subprocess
import sys
from pathlib import Path

import pytest

from reactor import load
from tests.agents import statuses

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs kill -9")


@pytest.fixture
def run(tmp_path):
    def run(*arguments, killed=False):
        command = [sys.executable, Path(__file__).with_name("victim.py"), tmp_path, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == (-signal.SIGKILL if killed else 0), done.stderr
        return done.stdout

    run.starts = lambda: (tmp_path / "starts").read_text(encoding="utf-8").split()
    run.results = lambda: statuses(load(tmp_path / "journal").messages)
    return run


def test_a_payment_that_was_running_is_not_run_again(run):
    run("a,killer,c", "kill", killed=True)
    run("a,killer,c")
    assert (run.starts(), run.results()) == (["a", "killer", "c"], ["ok", "unknown", "ok"])


def test_an_idempotent_tool_is_run_again(run):
    run("killer", "kill", "idempotent", killed=True)
    run("killer", "idempotent")
    assert (run.starts(), run.results()) == (["killer", "killer"], ["ok"])


@pytest.mark.parametrize("when", ["during", "after"])
@pytest.mark.parametrize("write", [1, 2, 3])
@pytest.mark.exhaustive
def test_a_second_kill_during_recovery_still_leaves_exactly_one_result(run, when, write):
    run("killer", "kill", killed=True)
    run("killer", when, write, killed=True)
    run("killer")
    assert (run.starts(), run.results()) == (["killer"], ["unknown"])


def test_a_full_disk_starts_no_further_tool_and_the_journal_opens_later(run):
    assert "could not be written" in run("a,filler,c", "fill")
    assert run.starts() == ["a", "filler"]
    run("a,filler,c")
    assert (run.starts(), run.results()) == (["a", "filler", "c"], ["ok", "unknown", "ok"])


def test_a_timer_keeps_its_deadline(run):
    run("timer", "kill", 1000, killed=True)
    assert float(run("timer", 1020)) == 10
