"""The step: the one place where an event changes a run."""

from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from reactor.core.snapshot import NO_PLAN, Job, Kind, Plan, PlannedMachine, Snapshot, Step, Timer
from reactor.errors import EventDeclined
from reactor.machine.table import Machine
from reactor.machine.types import TIMEOUT, C, Event, Route, Row, State, Transition

START = "start"


def begin(machine: Machine[C], context: Any, time: float) -> Step[C]:
    """Enter the initial state."""
    state = machine.initial
    enters = tuple(machine.states[name] for name in reversed(machine.lineage(state)))
    on_enter = tuple(entered.on_enter for entered in enters if entered.on_enter)
    route = Route(Row(state, START, state), state, state, (), enters, on_enter)
    if isinstance(machine, PlannedMachine):
        context = machine.seed(context)
    transition = Transition(state, START, None, state, context, time)
    if isinstance(machine, PlannedMachine):
        plan = machine.plan(state, context)
    else:
        plan = _enter(NO_PLAN, enters, transition, 0)
    snapshot = Snapshot(state, context, plan, 0, time)
    return Step(snapshot, Event(START), "transition", route, transition, tuple(plan.jobs))


def is_stale(snapshot: Snapshot[Any], event: Event) -> bool:
    """Whether the event comes from work or a timer that is no longer live."""
    token = event.token
    return token is not None and token not in snapshot.plan.jobs and token not in snapshot.plan.timers


def resolve(
    machine: Machine[C], snapshot: Snapshot[C], event: Event, time: float
) -> tuple[Route, Transition[C]] | None:
    """The row that would take the event, if there is one."""
    if snapshot.aborted is not None:
        return None
    timer = None if event.token is None else snapshot.plan.timers.get(event.token)
    return machine.find(snapshot.state, event, snapshot.context, time, timer.owner if timer else None)


def foresee(machine: Machine[C], snapshot: Snapshot[C], event: Event, time: float) -> set[str] | None:
    """If the event would leave the state, the jobs that would outlive it. It runs no update."""
    found = None if is_stale(snapshot, event) else resolve(machine, snapshot, event, time)
    if not (found and found[0].row.target):
        return None
    ended = {None, *(state.name for state in found[0].exits)}
    return {token for token, job in snapshot.plan.jobs.items() if job.owner not in ended}


def step(machine: Machine[C], snapshot: Snapshot[C], event: Event, time: float) -> Step[C]:
    """Take one event. The old snapshot is never changed, so a step that raises never happened.

    Raises:
        EventDeclined: No row takes it.
    """
    if is_stale(snapshot, event):
        return skip(snapshot, event, time, "stale")
    route, transition = advance(machine, snapshot, event, time)
    seq, old = snapshot.seq + 1, snapshot.plan
    if isinstance(machine, PlannedMachine):
        plan = machine.plan(route.target, transition.context)
    elif machine.states[route.target].final:
        plan = NO_PLAN
    else:
        plan = _enter(_retire(old, event.token, route.exits), route.enters, transition, seq)
    after = Snapshot(route.target, transition.context, plan, seq, time, snapshot.transitions + 1)
    if plan is old:
        return Step(after, event, "transition", route, transition)
    start = tuple([token for token in plan.jobs if token not in old.jobs])
    cancel = tuple([token for token in old.jobs if token not in plan.jobs])
    return Step(after, event, "transition", route, transition, start, cancel)


def advance(
    machine: Machine[C], snapshot: Snapshot[C], event: Event, time: float
) -> tuple[Route, Transition[C]]:
    """The row taken and its transition, holding the new context: a step without its effects."""
    found = resolve(machine, snapshot, event, time)
    if found is None:
        raise EventDeclined(snapshot.state, event.name, machine.expected(snapshot.state))
    route, transition = found
    update = route.row.update
    context = update(transition) if update else snapshot.context
    if context is None and snapshot.context is not None:
        raise TypeError(f"row {route.row}: its update returned None; it must return the next context")
    if isinstance(machine, PlannedMachine):
        context = machine.settle(route.target, context, time)
    if context is snapshot.context:
        return found
    return route, Transition(route.source, route.row.event, event.data, route.target, context, time)


def skip(snapshot: Snapshot[C], event: Event, time: float, kind: Kind = "ignored") -> Step[C]:
    """Record an event that takes no row. The work or timer that it came from is over."""
    plan = _retire(snapshot.plan, event.token, ()) if kind == "ignored" else snapshot.plan
    cancel = tuple(token for token in snapshot.plan.jobs if token not in plan.jobs)
    return Step(replace(snapshot, plan=plan, seq=snapshot.seq + 1, time=time), event, kind, cancel=cancel)


def halt(snapshot: Snapshot[C], event: Event, time: float) -> Step[C]:
    """End the run where it stands. The event's data is the reason."""
    after = replace(snapshot, plan=NO_PLAN, seq=snapshot.seq + 1, time=time, aborted=str(event.data))
    return Step(after, event, "aborted", cancel=tuple(snapshot.plan.jobs))


def _retire(plan: Plan, token: str | None, exits: Iterable[State]) -> Plan:
    if not plan.jobs and not plan.timers:
        return plan
    left = {state.name for state in exits}
    return Plan(
        {key: job for key, job in plan.jobs.items() if key != token and job.owner not in left},
        {key: timer for key, timer in plan.timers.items() if key != token and timer.owner not in left},
    )


def _enter(plan: Plan, enters: Iterable[State], transition: Transition[Any], seq: int) -> Plan:
    for state in enters:
        if state.execute:
            job = Job("execute", transition, state.idempotent, state.name)
            plan = Plan({**plan.jobs, f"{state.name}:{seq}": job}, plan.timers)
        if state.timeout is not None:
            timer = Timer(transition.time + state.timeout, TIMEOUT, None, state.name)
            plan = Plan(plan.jobs, {**plan.timers, f"{state.name}:{seq}/timeout": timer})
    return plan
