"""The coding agent and the plan, build, review graph: offline, and with `--model` on the real SDKs."""

import os
import subprocess
import sys

import pytest

from tests.samples import ROOT
from tests.strict_server import Answer, StrictServer

PLAN, REJECTED = '{"steps": ["Do it."]}', '{"approved": false, "notes": "No."}'


def run(example, *arguments, typed="", **environment):
    return subprocess.run(
        [sys.executable, ROOT / "examples" / example, *arguments],
        env=os.environ | environment,
        input=typed,
        capture_output=True,
        encoding="utf-8",
    )


def test_the_coding_agent_is_sent_back_denied_and_compacted_on_its_way_to_a_fix():
    lines = run("coding_agent.py").stdout.splitlines()
    heads = {line.partition(":")[0] for line in lines}
    assert {"feedback", "write_file (denied)", "(compacted)", "write_file (ok)"} <= heads
    assert lines[-1] == "done in 6 steps"


@pytest.mark.exhaustive
def test_the_coding_agent_takes_a_real_model_and_asks_about_a_file_outside_src():
    writes = [
        ("write_file", {"path": path, "text": "from statistics import median"})
        for path in ("a", "src/stats.py")
    ]
    with StrictServer("Done.", Answer(calls=writes, thinking="Hm."), "Fixed.") as server:
        done = run("coding_agent.py", "--model", "anthropic:test", typed="n\n", **server.environment)
    assert (done.returncode, server.refused) == (0, []), done.stderr
    assert done.stdout.count("[y/N]") == 1 and "write_file (denied)" in done.stdout


def test_the_graph_loops_back_once_and_goes_on_from_its_journal(tmp_path):
    journal = tmp_path / "job.jsonl"
    whole = run("plan_build_review.py", "--journal", journal).stdout.splitlines()
    assert [line.split()[1] for line in whole[:5]] == [
        f"--{event}-->" for event in ("planned", "built", "rejected", "built", "approved")
    ]
    journal.write_bytes(b"".join(journal.read_bytes().splitlines(keepends=True)[:3]))
    assert run("plan_build_review.py", "--journal", journal).stdout.splitlines() == whole[2:]


@pytest.mark.exhaustive
def test_the_graph_takes_a_real_model_and_gives_up_after_three_builds():
    with StrictServer(PLAN, *["pass", REJECTED] * 3) as server:
        done = run("plan_build_review.py", "--model", "openai:test", **server.environment)
    assert (done.returncode, done.stderr.strip()) == (1, "gave up after 3 builds: No.")
    assert (len(server.requests), server.refused) == (7, [])


@pytest.mark.parametrize("example", ["coding_agent.py", "plan_build_review.py"])
def test_a_bad_model_name_is_one_line(example):
    done = run(example, "--model", "opnai:test")
    assert done.returncode == 1 and len(done.stderr.splitlines()) == 1
