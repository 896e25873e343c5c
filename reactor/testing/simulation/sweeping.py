"""`sweep`: one run for each fault at each point where it could land."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self, get_args

from reactor.agent.pure.conversation import Conversation
from reactor.errors import BuildError
from reactor.suggestions import checks_keywords, did_you_mean
from reactor.testing.scenarios.files import checked
from reactor.testing.scenarios.scenario import EventLine, Expect, Fault, FaultKind, Scenario, UserLine
from reactor.testing.simulation.event_loop import apart_from_any_loop
from reactor.testing.simulation.judging import Invariant
from reactor.testing.simulation.run import Run
from reactor.testing.simulation.simulator import Hooks, Simulator, Subject
from reactor.testing.simulation.stage import JOBS, Activity

Progress = Callable[[int, int], object]
Faults = tuple[Fault, ...]
ONE_MORE = UserLine("Are you still there?")
MOST_KEPT = 50
MOST_WAITS = 20  # Of one piece of work. A tool that polls for ten minutes has nothing new after these.


@dataclasses.dataclass(eq=False, repr=False)
class SearchReport:
    """What `sweep` or `explore` found.

    Attributes:
        runs: How many runs were made.
        failed: How many of them had a problem.
        failures: Those runs, up to 50, and at least one with each kind of problem. Each has its `.scenario`.
        seed: The seed of the run that `explore` found and shrank.
    """

    runs: int = 0
    failed: int = 0
    failures: list[Run] = dataclasses.field(default_factory=list)
    seed: int | None = None

    def __repr__(self) -> str:
        return f"<SearchReport: {self.summary}>"

    def __str__(self) -> str:
        if not self.failures:
            return self.summary
        first = self.failures[0]
        again = f"This scenario reproduces it:\n\n{first.scenario.to_yaml()}"
        return "\n\n".join([self.summary, str(first.timeline), again]).rstrip()

    def __bool__(self) -> bool:
        return self.ok

    @property
    def ok(self) -> bool:
        """Whether no run had a problem. It is the report's truth value too."""
        return not self.failed

    @property
    def summary(self) -> str:
        """The counts, and each kind of problem with the first faults that bring it about."""
        seed = "" if self.seed is None else f" (seed {self.seed})"
        lines = [f"{self.runs:,} {'run' if self.runs == 1 else 'runs'}, {self.failed:,} failed{seed}"]
        by_name: dict[str, list[Run]] = {}
        for run in self.failures:
            for name in dict.fromkeys(problem.kind for problem in run.problems):
                by_name.setdefault(name, []).append(run)
        for name, runs in by_name.items():
            lines.append(str(next(problem for problem in runs[0].problems if problem.kind == name)))
            lines += [
                f"  with {' and '.join(map(str, run.scenario.faults)) or 'no faults'}" for run in runs[:5]
            ]
            lines += ["  and more"] * (len(runs) > 5)
        return "\n".join(lines)

    def check(self) -> Self:
        """This report, if no run failed. Otherwise raises `AssertionError`, with the first failure."""
        __tracebackhide__ = True
        if self.failed:
            raise AssertionError(str(self))
        return self

    def _add(self, run: Run) -> Run:
        self.runs += 1
        if run.problems:
            self.failed += 1
            known = {problem.kind for kept in self.failures for problem in kept.problems}
            if len(self.failures) < MOST_KEPT or any(problem.kind not in known for problem in run.problems):
                self.failures.append(run)
        return run


@checks_keywords
def sweep(
    scenario: Scenario | Mapping[str, Any],
    agent: Subject = None,
    *,
    deps: Callable[[], Any] | None = None,
    hooks: Hooks = (),
    invariants: Iterable[Invariant] = (),
    faults: Iterable[FaultKind] | None = None,
    every: int = 1,
    progress: Progress | None = None,
) -> SearchReport:
    """Run a scenario once for each fault at every point, then send one more message.

    The scenario is first run as it is, and only that run is held to its `expect`. Every run is checked
    against the seven promises and the invariants. The first five arguments are those of `simulate`.

    Args:
        scenario: What happens.
        agent: Your `Agent` or `Machine`, or a function that makes one.
        deps: Makes the outside world, afresh for each run.
        hooks: More hooks.
        invariants: What must hold after every run.
        faults: The kinds of fault to try. By default, all.
        every: Try only one in this many, for a quick share of a long scenario.
        progress: Called with how many have been tried, and how many there are.
    """
    if not isinstance(every, int) or every < 1:
        raise BuildError(f"every is a whole number above 0, not {every!r}")
    scenario = checked(scenario)
    arguments = Simulator(agent, deps, hooks, invariants), scenario, kinds_of(faults), every, progress
    report: SearchReport = apart_from_any_loop(_sweep, *arguments)
    return report


def kinds_of(faults: Iterable[str] | None) -> frozenset[str]:
    known = get_args(FaultKind)
    kinds = frozenset(known if faults is None else [faults] if isinstance(faults, str) else faults)
    if unknown := sorted(kinds.difference(known)):
        raise BuildError(f"there is no fault {unknown[0]!r}{did_you_mean(unknown[0], known)}")
    return kinds


def with_one_more(plain: Run) -> Scenario:
    """The scenario to add faults to: nothing is expected of it, and an agent gets one more message."""
    scenario = plain.scenario.replace(expect=Expect())
    is_agent = isinstance(plain.context, Conversation)
    return scenario.replace(script=(*scenario.script, ONE_MORE)) if is_agent else scenario


def _sweep(
    simulator: Simulator, scenario: Scenario, kinds: frozenset[str], every: int, progress: Progress | None
) -> SearchReport:
    report = SearchReport()
    plain = report._add(simulator.first_run(scenario))
    if plain.problems:
        return report
    base, planned = with_one_more(plain), list(candidates(plain, kinds))[::every]
    usual_ties = len(plain._ties)
    usual_cleanups = sum(activity.kind == "cleanup" for activity in plain._stage.activities)
    for done, faults in enumerate(planned, 1):
        run = report._add(simulator.run(base.with_faults(*faults)))
        further: list[Faults] = []
        # A first fault opens places that the plain run lacks: a clean-up, or a tie with a timeout.
        cleanups = [activity for activity in run._stage.activities if activity.kind == "cleanup"]
        for cleanup in cleanups[usual_cleanups:] if faults[-1].do in ("interrupt", "hang") else ():
            further += [(fault,) for at in _during(cleanup) for fault in _from_outside(plain, at, kinds)]
        if "swap" in kinds and faults[-1].do == "slow" and len(run._ties) > usual_ties:
            further += [(Fault("swap", tie),) for tie in run._ties if tie not in plain._ties][:1]
        del run
        for more in further:
            report._add(simulator.run(base.with_faults(*faults, *more)))
        if progress:
            progress(done, len(planned))
    report.failures.sort(key=_obscurity)
    return report


def _obscurity(run: Run) -> tuple[int, bool, bool]:
    """Of the ways to one bug, a single fault in the middle of some work is the easiest to picture."""
    at = str(run.scenario.faults[-1].at)
    return len(run.scenario.faults), " write " in at, not at.startswith("during")


def candidates(plain: Run, kinds: frozenset[str]) -> Iterator[Faults]:
    """Each way to disturb this run."""
    for activity in plain._stage.activities:
        for at in _points(activity):
            yield from ((fault,) for fault in _from_outside(plain, at, kinds))
        for faults in _on_work(activity):
            if all(fault.do in kinds for fault in faults):
                yield faults
    if "swap" in kinds:
        yield from ((Fault("swap", tie),) for tie in dict.fromkeys(plain._ties))


def _points(activity: Activity) -> list[str]:
    if activity.kind == "write":  # During it the record is not yet there. After it is between two events.
        return [activity.point("during"), activity.point("after")]
    if activity.kind == "cleanup":
        return _during(activity)
    return [activity.point("before"), *_during(activity), activity.point("end of"), activity.point("after")]


def _during(activity: Activity) -> list[str]:
    return [activity.point("during", wait + 1) for wait in range(min(len(activity.waits), MOST_WAITS))]


def _from_outside(plain: Run, at: str, kinds: frozenset[str]) -> list[Fault]:
    faults = [Fault("interrupt", at), Fault("crash", at, takes=1.0)]
    if isinstance(plain.context, Conversation):
        faults += [Fault("message", at, when_busy=how) for how in ("queue", "steer", "interrupt")]
        faults.append(Fault("news", at))
    else:  # The same event again, as from a double click.
        events = {line.event: line for line in plain.scenario.script if isinstance(line, EventLine)}
        faults += [Fault("event", at, line.event, data=line.data) for line in events.values()]
    return [fault for fault in faults if fault.do in kinds]


def _on_work(activity: Activity) -> Iterator[Faults]:
    before, end = activity.point("before"), activity.point("end of")
    if activity.kind == "write":
        yield from [(Fault("fail", before),), (Fault("fail", end),), (Fault("hang", before),)]
        yield (Fault("slow", before, takes=1.0),)
    if activity.kind not in (*JOBS, "hook", "approval"):
        return
    yield from [(Fault("fail", before),), (Fault("fail", end),)]
    if activity.kind == "hook" and not activity.waits:
        return
    yield (Fault("hang", before),)
    # A sleep stands for a call to the outside, which may fail, or outlast the timeout.
    for at, (_, wakes) in zip(_during(activity), activity.waits, strict=False):
        if wakes is not None:
            yield (Fault("fail", at),)
            if activity.deadline or activity.kind == "model":
                yield (Fault("slow", at, takes=round((activity.deadline or 1e6) - activity.start + 1, 6)),)
    if activity.deadline and activity.end is not None and (left := activity.deadline - activity.end) > 0:
        yield (Fault("slow", end, takes=round(left, 6)),)  # It ends at the very instant of its timeout.
    if activity.kind in JOBS and activity.waits:
        yield Fault("ignore_cancel", before), Fault("interrupt", activity.point("during"))
