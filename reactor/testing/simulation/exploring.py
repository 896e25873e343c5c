"""`explore`: many faults at once, at random from a seed. A failure is shrunk to the smallest scenario."""

import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from msgspec import structs

from reactor.agent.pure.conversation import Conversation
from reactor.errors import BuildError
from reactor.suggestions import checks_keywords
from reactor.testing.scenarios.files import checked
from reactor.testing.scenarios.moments import Point, read_moment
from reactor.testing.scenarios.scenario import ON_WORK, Fault, FaultKind, ModelLine, Scenario
from reactor.testing.simulation.event_loop import apart_from_any_loop
from reactor.testing.simulation.judging import Invariant
from reactor.testing.simulation.run import Run
from reactor.testing.simulation.simulator import Hooks, Simulator, Subject
from reactor.testing.simulation.sweeping import (
    Faults,
    Progress,
    SearchReport,
    candidates,
    kinds_of,
    with_one_more,
)

T = TypeVar("T")
MOST_FAULTS = 6
MOST_ALONE = 500  # Single faults to try in place of a mix that will shrink no further.
_DELAYS = (0.25, 0.5, 1.0, 2.0, 30.0, 700.0)


@checks_keywords
def explore(
    scenario: Scenario | Mapping[str, Any],
    agent: Subject = None,
    *,
    runs: int = 1000,
    seed: int = 0,
    deps: Callable[[], Any] | None = None,
    hooks: Hooks = (),
    invariants: Iterable[Invariant] = (),
    faults: Iterable[FaultKind] | None = None,
    progress: Progress | None = None,
) -> SearchReport:
    """Run a scenario with one random mix of faults after another. The first failure is shrunk.

    Args:
        scenario: What happens.
        agent: Your `Agent` or `Machine`, or a function that makes one.
        runs: How many seeds to try.
        seed: The first seed. A seed gives the same run, byte for byte, in any process.
        deps: Makes the outside world, afresh for each run.
        hooks: More hooks.
        invariants: What must hold after every run.
        faults: The kinds of fault to mix. By default, all.
        progress: Called with how many seeds have been tried, and how many there are.
    """
    for name, value in (("runs", runs), ("seed", seed)):
        if not isinstance(value, int) or value < 0:
            raise BuildError(f"{name} is a whole number, 0 or more, not {value!r}")
    scenario = checked(scenario)
    arguments = (
        Simulator(agent, deps, hooks, invariants),
        scenario,
        kinds_of(faults),
        range(seed, seed + runs),
        progress,
    )
    report: SearchReport = apart_from_any_loop(_explore, *arguments)
    return report


def _explore(
    simulator: Simulator, scenario: Scenario, kinds: frozenset[str], seeds: range, progress: Progress | None
) -> SearchReport:
    plain = simulator.first_run(scenario)
    if plain.problems:
        return SearchReport(1, 1, [plain])
    base, mixer = with_one_more(plain), _Mixer(plain, kinds)
    for done, seed in enumerate(seeds, 1):
        tried = base.with_faults(*mixer.mix(random.Random(seed)))
        if problems := simulator.run(tried).problems:
            return SearchReport(done, 1, [_shrunk(simulator, tried, problems[0].kind)], seed)
        if progress:
            progress(done, len(seeds))
    return SearchReport(len(seeds))


class _Mixer:
    """Draws faults from those that a sweep would try, then moves some to where only other faults lead."""

    def __init__(self, plain: Run, kinds: frozenset[str]) -> None:
        every = list(candidates(plain, kinds))
        # The loop takes another path for a journal that is written inline, so half the runs leave it so.
        self._pools = _by_kind(every), _by_kind([f for f in every if " write " not in str(f[0].at)] or every)
        self._quarters = int(4 * max(activity.end or 0 for activity in plain._stage.activities)) + 4
        self._kinds, self._is_agent = kinds, isinstance(plain.context, Conversation)

    def mix(self, dice: random.Random) -> list[Fault]:
        pool = dice.choice(self._pools)
        count = dice.randint(1, MOST_FAULTS) if pool else 0
        return [self._varied(f, dice) for _ in range(count) for f in dice.choice(dice.choice(pool))]

    def _varied(self, fault: Fault, dice: random.Random) -> Fault:
        changes: dict[str, Any] = {}
        luck, point = dice.random(), read_moment(fault.at)
        if isinstance(point, Point) and luck < 0.3:  # Into a retry, a recovery or a later turn.
            changes["at"] = str(point._replace(number=point.number + dice.randint(1, 3)))
        elif fault.do not in ON_WORK and luck < 0.5:
            changes["at"] = dice.randrange(self._quarters) / 4
        elif fault.do not in (*ON_WORK, "swap") and luck < 0.55:
            changes["at"] = "during cleanup 1"
        if dice.random() < 0.5:
            if fault.do in ("slow", "crash", "ignore_cancel"):
                changes["takes"] = dice.choice(_DELAYS)
            elif fault.do == "news":
                changes["when_busy"] = "steer"
            elif fault.do == "interrupt" and self._is_agent:
                changes["delivered"] = dice.choice((None, None, 0, 3))
                changes["do"] = dice.choice(sorted(self._kinds & {"interrupt", "interrupt_turn"}))
        return structs.replace(fault, **changes) if changes else fault


def _by_kind(choices: list[Faults]) -> list[list[Faults]]:
    groups: dict[str, list[Faults]] = {}
    for faults in choices:
        groups.setdefault(faults[0].do, []).append(faults)
    return list(groups.values())


def _shrunk(simulator: Simulator, scenario: Scenario, name: str) -> Run:
    """Take the first simpler scenario that still has this problem, until there is none."""

    def has_the_problem(tried: Scenario) -> bool:
        try:
            return any(problem.kind == name for problem in simulator.run(tried).problems)
        except BuildError:
            return False

    def is_still_the_faults(tried: Scenario) -> bool:
        """Cutting the script can break an invariant by itself, which would be another problem."""
        cut = tried.script is not scenario.script
        return has_the_problem(tried) and not (cut and has_the_problem(tried.replace(faults=())))

    def with_one_other_fault() -> Iterator[Scenario]:
        """One fault may only hold the door open for another, which would do alone at another point."""
        if len(scenario.faults) > 1:
            bare, kinds = scenario.replace(faults=()), frozenset(fault.do for fault in scenario.faults)
            alone = (faults for faults in candidates(simulator.run(bare), kinds) if len(faults) == 1)
            yield from (bare.with_faults(*faults) for faults in itertools.islice(alone, MOST_ALONE))

    while simpler := next(
        filter(is_still_the_faults, itertools.chain(_simpler(scenario), with_one_other_fault())), None
    ):
        scenario = simpler
    return simulator.run(scenario)


def _simpler(scenario: Scenario) -> Iterator[Scenario]:
    faults, script = scenario.faults, scenario.script
    for at in range(len(faults)):
        yield scenario.replace(faults=_with(faults, at))
    for at, fault in enumerate(faults):
        for plainer in _plainer(fault):
            yield scenario.replace(faults=_with(faults, at, plainer))
    for at in range(len(scenario.hooks)):
        yield scenario.replace(hooks=_with(scenario.hooks, at))
    # What scripts a tool or a child stays: without it, the real one would run.
    for name in scenario.limits:
        yield scenario.replace(limits={key: value for key, value in scenario.limits.items() if key != name})
    for shorter in _shorter(script):
        yield scenario.replace(script=shorter)
        # The points after a line that is cut now come sooner.
        for at, fault in enumerate(faults):
            for sooner in _sooner(fault):
                yield scenario.replace(script=shorter, faults=_with(faults, at, sooner))


def _shorter(script: Sequence[Any]) -> Iterator[tuple[Any, ...]]:
    model_lines = sum(isinstance(line, ModelLine) for line in script)
    for at, line in reversed(list(enumerate(script))):
        if not isinstance(line, ModelLine) or model_lines > 1:  # With none, the agent's own model would run.
            yield _with(script, at)
        if isinstance(line, ModelLine) and len(line.calls) > 1:
            for call in range(len(line.calls)):
                yield _with(script, at, structs.replace(line, calls=_with(line.calls, call)))


def _plainer(fault: Fault) -> Iterator[Fault]:
    if fault.delivered is not None:
        yield structs.replace(fault, delivered=None)
    if fault.do == "interrupt_turn":
        yield structs.replace(fault, do="interrupt")
    if fault.when_busy != "queue":
        yield structs.replace(fault, when_busy="queue")
    if fault.takes > 1:
        yield structs.replace(fault, takes=1.0)
    yield from _sooner(fault)


def _sooner(fault: Fault) -> Iterator[Fault]:
    moment = read_moment(fault.at)
    if isinstance(moment, Point):
        for number in range(moment.number - 1, max(moment.number - 5, 0), -1):
            yield structs.replace(fault, at=str(moment._replace(number=number)))
    else:
        yield from (structs.replace(fault, at=moment - less) for less in (1, 2, 3, 4) if less <= moment)


def _with(items: Sequence[T], at: int, *instead: T) -> tuple[T, ...]:
    return (*items[:at], *instead, *items[at + 1 :])
