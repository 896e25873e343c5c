import gc
import hashlib
import os
import subprocess
import sys
import weakref

import pytest

from reactor.testing import Call, ModelLine, Scenario, UserLine, explore, simulate, sweep
from tests.samples import ROOT
from tests.testing.three_rounds import PLAIN, SCENARIOS


def digest(seed):
    """Of every journal of thirty seeds."""
    whole = hashlib.sha256()
    journalled = [lambda run: whole.update(b"\n".join(run.journal.records))]
    for scenario in SCENARIOS.values():
        explore(scenario, runs=10, seed=seed, invariants=journalled).check()
    return whole.hexdigest()


@pytest.mark.parametrize("name", SCENARIOS)
@pytest.mark.exhaustive
def test_a_share_of_the_seeds_pass(name):
    assert explore(SCENARIOS[name], runs=200).check().runs == 200


def test_a_seed_gives_the_same_journal_in_another_process():
    code = "from tests.testing.simulation.test_explore import digest; print(digest(7))"
    environment = os.environ | {"PYTHONHASHSEED": "12345"}
    other = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, env=environment, text=True)
    assert other.strip() == digest(7) != digest(8)


def test_no_run_is_kept_alive_after_its_crash():
    class World:
        pass

    worlds = weakref.WeakSet()
    sweep(PLAIN, deps=World, faults=["crash"], invariants=[lambda run: worlds.add(run.deps)]).check()
    for _ in range(3):  # Each collection frees what a weak table of anyio's held for the one before.
        gc.collect()
    assert not worlds


def at_most_one_unknown(run):
    return sum(message.status == "unknown" for message in run.messages) < 2


def test_it_finds_what_takes_two_faults_and_shrinks_it_to_a_file(tmp_path):
    rules = [at_most_one_unknown]
    assert sweep(PLAIN, invariants=rules, faults=["crash", "interrupt"]).ok
    report = explore(PLAIN, invariants=rules, runs=3000, faults=["crash", "slow", "news"])
    [run] = report.failures
    assert [fault.do for fault in run.scenario.faults] == ["crash", "crash"]
    assert len(run.scenario.script) == 3
    (tmp_path / "found.yaml").write_text(str(report).partition("reproduces it:")[2], encoding="utf-8")
    again = simulate(Scenario.load(tmp_path / "found.yaml"), invariants=rules)
    assert (again.problems, again.journal.records) == (run.problems, run.journal.records)
    alone = explore(PLAIN, invariants=rules, runs=1, seed=report.seed, faults=["crash", "slow", "news"])
    assert alone.failures[0].scenario == run.scenario


def test_shrinking_does_not_blame_a_script_that_it_cut_itself():
    def is_booked(run):
        return any(message.role == "tool" and message.name == "book" for message in run.messages)

    [run] = explore(PLAIN, invariants=[is_booked]).failures
    assert len(run.scenario.faults) == 1
    assert simulate(run.scenario.replace(faults=()), invariants=[is_booked]).ok


@pytest.mark.parametrize("seed", range(0, 60, 10))
def test_a_mix_is_shrunk_to_one_fault_where_one_will_do(seed):
    def paid(run):
        return not any(
            each.role == "tool" and each.name == "pay" and each.status == "unknown" for each in run.messages
        )

    calls = [Call("look", takes=0), Call("pay", approval="approve")]
    scenario = Scenario([UserLine("Go."), ModelLine(calls=calls)])
    [run] = explore(
        scenario, invariants=[paid], seed=seed, faults=["slow", "ignore_cancel", "interrupt"]
    ).failures
    assert len(run.scenario.faults) == 1
