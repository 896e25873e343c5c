"""The user's machine as a scenario has it play: the same table, with its work watched or scripted."""

import functools
from typing import Any

from msgspec import structs

from reactor.machine.table import Machine
from reactor.machine.types import Callback, Event, State, Transition, name_of
from reactor.testing.scenarios.scenario import Behaviour, Scenario
from reactor.testing.simulation import audit
from reactor.testing.simulation.acting import USUAL, act
from reactor.testing.simulation.cast import begin, call_as_the_loop_would, do_job
from reactor.testing.simulation.stage import the_stage


def watched_machine(machine: Machine[Any], scenario: Scenario) -> Machine[Any]:
    rows = [structs.replace(row, callback=_watched_callback(row.callback)) for row in machine.rows]
    states = [_watched_state(state, scenario.states.get(state.name)) for state in machine.states.values()]
    for initial in machine.lineage(machine.initial):  # Whichever was declared, so that the fingerprint holds.
        made = Machine(
            initial,
            rows,
            states=states,
            name=machine.name,
            context=machine.context_type,
            data=machine.data_types,
        )
        if made.fingerprint == machine.fingerprint:
            break
    return made


def _watched_state(state: State, behaviour: Behaviour | None) -> State:
    again = state.idempotent if behaviour is None or behaviour.idempotent is None else behaviour.idempotent

    async def execute(t: Transition[Any]) -> Any:
        stage = await the_stage()
        own_code = functools.partial(call_as_the_loop_would, state.execute, t) if state.execute else None
        activity = begin(stage, "work", str(state.name), own_code is not None)
        result = await do_job(stage, activity, again, act, behaviour or USUAL, own_code, None)
        scripted_with_data = behaviour and isinstance(behaviour.returns, dict)
        return Event(result.get("event"), result.get("data")) if scripted_with_data else result

    execute.__name__ = name_of(state.execute)
    return structs.replace(
        state,
        execute=execute if state.execute or behaviour else None,
        idempotent=again,
        timeout=(behaviour and behaviour.timeout) or state.timeout,
        on_enter=_watched_callback(state.on_enter),
        on_exit=_watched_callback(state.on_exit),
    )


def _watched_callback(callback: Callback | None) -> Callback | None:
    if callback is None:
        return None

    async def watched(t: Transition[Any]) -> None:
        stage = await the_stage()
        activity = begin(stage, "callback", name_of(callback))
        audit.callback_begins(stage, activity, t)
        await stage.perform(activity, callback, t)

    return watched
