"""`simulate`: runs a scenario on the real loop, on virtual time, and judges the run."""

import contextvars
import dataclasses
import gc
import inspect
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from reactor.agent.agent import Agent
from reactor.agent.hooks import POINTS
from reactor.agent.pure.messages import Reply
from reactor.agent.spec import AgentSpec
from reactor.core.limits import Limits
from reactor.errors import BuildError, describe
from reactor.journal.memory import MemoryJournal
from reactor.machine.table import Machine
from reactor.machine.types import Event, name_of
from reactor.runtime import instruments
from reactor.runtime.hooks import Hook, checked_hooks
from reactor.runtime.loop import Loop
from reactor.suggestions import checks_keywords, did_you_mean
from reactor.testing.scenarios.files import checked
from reactor.testing.scenarios.scenario import EventLine, Scenario, UserLine
from reactor.testing.simulation import judging
from reactor.testing.simulation.acting import NOTHING_LEFT
from reactor.testing.simulation.agent_part import AgentPart
from reactor.testing.simulation.cast import watched_hooks
from reactor.testing.simulation.event_loop import SimulatedLoop, apart_from_any_loop
from reactor.testing.simulation.hosts import AgentHost, Host, MachineHost
from reactor.testing.simulation.judging import Invariant
from reactor.testing.simulation.machine_part import watched_machine
from reactor.testing.simulation.run import Problem, Run
from reactor.testing.simulation.stage import Stage, current
from reactor.testing.simulation.store import Store

Subject = Agent[Any] | Machine[Any] | Callable[..., Agent[Any] | Machine[Any]] | None
Hooks = Iterable[Hook | Iterable[Hook]]
MOST_TICKS = 500_000  # Of the event loop, in one run, and a thousand more for each line of the script.
_UNSCRIPTED = Scenario()


@checks_keywords
def simulate(
    scenario: Scenario | Mapping[str, Any],
    agent: Subject = None,
    *,
    deps: Callable[[], Any] | None = None,
    hooks: Hooks = (),
    invariants: Iterable[Invariant] = (),
) -> Run:
    """Run a scenario on the real loop, on virtual time. It is a plain call, in async tests too.

    Args:
        scenario: What happens.
        agent: Your `Agent` or `Machine`, or a function that makes one, with `deps` as its argument if it
            takes one. That is called again after each crash. By default, an agent with the scenario's tools.
        deps: Makes the outside world, afresh for each run. It is `ctx.deps`, and outlives crashes.
        hooks: More hooks, such as a plain machine's.
        invariants: Functions of the `Run` that return False, or fail an `assert`, if something is wrong.

    Raises:
        BuildError: The scenario has mistakes, or does not fit the agent or machine.
    """
    scenario = checked(scenario)
    run: Run = apart_from_any_loop(Simulator(agent, deps, hooks, invariants).run, scenario, True)
    return run


async def _no_model(_: object) -> Reply:
    return Reply(NOTHING_LEFT.text)


class Simulator:
    """Runs scenarios on one subject. What it makes of that is kept while only the faults change."""

    def __init__(
        self, subject: Subject, deps: Callable[[], Any] | None, hooks: Hooks, invariants: Iterable[Invariant]
    ) -> None:
        if not (deps is None or callable(deps)):
            raise BuildError(f"deps is a function that makes a fresh {type(deps).__name__} for each run")
        if not (subject is None or isinstance(subject, Agent | Machine) or callable(subject)):
            raise BuildError(f"expected an Agent, a Machine or a function that makes one, not {subject!r}")
        self._subject, self._deps = subject or Agent(_no_model), deps
        self._hooks = checked_hooks(hooks, POINTS)
        self._invariants = (invariants,) if callable(invariants) else tuple(invariants)
        for each in self._invariants:
            if not callable(each):
                raise BuildError(f"an invariant is a function of the run, not {type(each).__name__}")
        self._for: tuple[Any, ...] = ()
        self._cast: Any = None
        self._children: dict[str, AgentPart] = {}

    def run(self, scenario: Scenario, strict: bool = False) -> Run:
        """One run. If `strict`, it is held to `expect`, and a part of it that had no effect is a problem."""
        # Nearly all that a run makes dies with it, so collecting between runs is much the cheapest.
        collects = gc.isenabled()
        gc.disable()
        try:
            return self._run(scenario, strict)
        finally:
            if collects:
                gc.enable()

    def first_run(self, scenario: Scenario) -> Run:
        """The run whose points a search aims at. If later runs would not have them, it could find nothing."""
        run = self.run(scenario, strict=True)
        if run.ok:
            again = Simulator(self._subject, self._deps, self._hooks, ()).run(scenario)
            if sorted(map(str, again._stage.activities)) != sorted(map(str, run._stage.activities)):
                how = "a second run went differently; make what holds state in `deps`, or in a function"
                run.problems.append(Problem("Error", f"{how} that returns the agent"))
        return run

    def _run(self, scenario: Scenario, strict: bool) -> Run:
        stage = Stage(scenario)
        store = Store(MemoryJournal(), inline=not stage.aims_at_a_write)
        deps = _called(self._deps) if self._deps else None
        subject = self._make(deps)
        host = (AgentHost if isinstance(subject, Agent) else MachineHost)(stage, store, deps)
        context = contextvars.Context()
        context.run(current.set, stage)
        context.run(instruments.in_context.set, _SimulationInstrument(stage, self._part_for))
        swaps = [
            fault.at for fault in scenario.faults if fault.do == "swap" and not isinstance(fault.at, str)
        ]
        lives: list[SimulatedLoop] = []
        now, ticks = 0.0, MOST_TICKS + 1000 * len(scenario.script)
        try:
            while True:
                self._dress(host, subject, scenario)
                lives.append(life := SimulatedLoop(now, swaps, ticks))
                stage.life, stage.loops = life, []
                life.start(host.live(), context)
                life.run_forever()
                while not (life.dead or host.finished) and life.ticks_left > 0 and host.nudge():
                    life.run_forever()
                if not life.dead:
                    break
                now, ticks, subject = life.now + host.downtime, life.ticks_left, self._make(deps)
            if isinstance(host.error, BuildError):
                raise host.error
            run = judging.judge(host, lives, self._invariants, strict)
        except BaseException:
            _bury(lives)
            raise
        # A crash runs no `finally`. Those of the user's must wait until nobody can look at `deps`.
        if any(activity.own_code and activity.end is None for activity in stage.activities):
            weakref.finalize(run, apart_from_any_loop, _bury, lives).atexit = False
        else:
            _bury(lives)
        return run

    def _make(self, deps: Any) -> Agent[Any] | Machine[Any]:
        subject = self._subject
        if isinstance(subject, Agent | Machine):
            return subject
        parameters = inspect.signature(subject).parameters.values()
        takes_deps = any(each.default is each.empty or self._deps for each in parameters)
        made = _called(subject, deps) if takes_deps else _called(subject)
        if not isinstance(made, Agent | Machine):
            raise BuildError(f"the function returned {type(made).__name__}, not an Agent or a Machine")
        return made

    def _dress(self, host: Host, subject: Agent[Any] | Machine[Any], scenario: Scenario) -> None:
        _check_faults(subject, scenario)
        s = scenario
        wanted = (subject, s.script, s.tools, s.states, s.children, s.hooks, s.limits, s.responds)
        if not self._for or any(new is not old for new, old in zip(wanted, self._for, strict=True)):
            _check_script(subject, scenario)
            _check_names(subject, scenario)
            if isinstance(subject, Agent):
                self._cast = AgentPart(subject, scenario, False, self._hooks)
            else:
                limits = dataclasses.replace(Limits(), **scenario.limits)
                self._cast = (
                    watched_machine(subject, scenario),
                    watched_hooks(self._hooks, s.hooks, limits),
                    limits,
                )
            self._for, self._children = wanted, {}
        if isinstance(host, MachineHost):
            host.machine, host.hooks, host.limits = self._cast
        elif isinstance(host, AgentHost):
            host.part = self._cast

    def _part_for(self, stage: Stage, agent: Any) -> AgentPart:
        """The part that an agent plays, when a session of it is made within the run."""
        owner = getattr(agent.model, "__self__", None)
        if isinstance(owner, AgentPart) and owner.agent is agent:
            return owner
        part = self._children.get(agent.name)
        if part is None or part.original is not agent:
            scripted = stage.scenario.children.get(agent.name, _UNSCRIPTED)
            part = self._children[agent.name] = AgentPart(agent, scripted, True)
        stage.children.append(agent.name)
        return part


class _SimulationInstrument(instruments.Instrument):
    """Scripts and watches every agent that is opened within a simulated run, children included."""

    mutes_log = True  # A sweep's thousands of runs would drown the host's real ones.

    def __init__(self, stage: Stage, part_for: Callable[[Stage, Any], AgentPart]) -> None:
        self._stage = stage
        self._part_for = part_for

    def session_created(self, spec: AgentSpec, id: str | None) -> tuple[AgentSpec, str]:
        part = self._part_for(self._stage, spec.agent)
        return part.spec, id or f"{spec.agent.name}-{len(self._stage.children)}"

    def run_opened(self, loop: Loop[Any], context: Any, lines: Sequence[bytes]) -> None:
        self._stage.loops.append(loop)


def _called(maker: Callable[..., Any], *args: Any) -> Any:
    try:
        return maker(*args)
    except BuildError:
        raise
    except Exception as error:
        raise BuildError(f"{name_of(maker)} could not be called: {describe(error)}") from error


def _bury(lives: list[SimulatedLoop]) -> None:
    for life in lives:
        life.bury()


def _check_script(subject: Agent[Any] | Machine[Any], scenario: Scenario) -> None:
    for index, line in enumerate(scenario.script):
        place = f"scenario.script[{index}]"
        if isinstance(subject, Agent) == isinstance(line, EventLine):
            fits = (
                "a plain machine, and none was given"
                if isinstance(line, EventLine)
                else "an agent, not a machine"
            )
            raise BuildError(f"{place}: this line is for {fits}")
    unfit = ("states", "context", "until") if isinstance(subject, Agent) else ("tools", "responds")
    for key in unfit:
        if getattr(scenario, key) != getattr(_UNSCRIPTED, key):
            whose = "a plain machine" if isinstance(subject, Agent) else "an agent"
            raise BuildError(f"scenario.{key}: this key is for {whose}")
    speaks = any(isinstance(line, UserLine) for line in scenario.script)
    if isinstance(subject, Agent) and not (
        speaks or any(f.do in ("message", "news") for f in scenario.faults)
    ):
        raise BuildError("scenario.script: nothing starts a turn; begin it with a `user` line")


def _check_names(subject: Agent[Any] | Machine[Any], scenario: Scenario) -> None:
    table = subject.machine if isinstance(subject, Agent) else subject
    events = {f"hooks[{at}]": hook.event for at, hook in enumerate(scenario.hooks)}
    for at, line in enumerate(scenario.script):
        events[f"script[{at}]"] = line.event if isinstance(line, EventLine) else None
    for name, behaviour in scenario.states.items():
        _check_name("states", "state", name, table.states)
        ending = behaviour.returns
        events[f"states.{name}.returns"] = ending.get("event", "") if isinstance(ending, dict) else ending
    for place, event in events.items():
        _check_name(place, "event", event.name if isinstance(event, Event) else event, table.events)
    _check_name("expect.state", "state", scenario.expect.state, table.states)


def _check_name(place: str, what: str, name: object, known: Collection[str]) -> None:
    if name is not None and str(name) not in known:
        raise BuildError(f"scenario.{place}: the table has no {what} {name!r}{did_you_mean(name, known)}")


def _check_faults(subject: Agent[Any] | Machine[Any], scenario: Scenario) -> None:
    is_agent = isinstance(subject, Agent)
    unfit = ("event",) if is_agent else ("interrupt_turn", "message", "news", "compact")
    for index, fault in enumerate(scenario.faults):
        if fault.do in unfit:
            whose = "a plain machine" if is_agent else "an agent"
            raise BuildError(f"scenario.faults[{index}]: {fault.do!r} is for {whose}")
        if isinstance(subject, Machine) and fault.do == "event":
            _check_name(f"faults[{index}]", "event", fault.text, subject.events)
