"""Readies the user's agent or machine for the stage: the same table, with its work watched or scripted."""

import asyncio
import contextvars
import dataclasses
import functools
import inspect
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any

import anyio
from msgspec import structs

from reactor.agent import hooks as agent_hooks
from reactor.agent.agent import Agent
from reactor.agent.context import ModelRequest, RunContext
from reactor.agent.pure.events import Approval
from reactor.agent.pure.messages import Reply, ToolCall
from reactor.agent.site import LiveSite
from reactor.agent.tools import Tool
from reactor.core.limits import Limits
from reactor.errors import BuildError
from reactor.machine.parts import Callback, Event, State, Transition, name_of
from reactor.machine.table import Machine
from reactor.runtime.driver import is_async
from reactor.runtime.hooks import Abort, Ask, Deny, Hook, after, before, context_parameter
from reactor.runtime.loop import Loop
from reactor.spelling import did_you_mean
from reactor.testing.scenarios.scenario import Behaviour, Call, ModelLine, Scenario, SlowHook, UserLine
from reactor.testing.simulation import audit
from reactor.testing.simulation.acting import USUAL, Player, act, is_scripted, overlaid, say
from reactor.testing.simulation.stage import Activity, Stage, the_stage
from reactor.testing.simulation.store import Store


def _begin(stage: Stage, kind: str, name: str = "", own_code: bool = True) -> Activity:
    activity = stage.begin(kind, name)
    loop, task = activity.loop, activity.task = stage.running()
    activity.own_code = own_code
    if loop and task:
        activity.token = task.token
        if isinstance(store := loop.journal, Store):
            activity.store, activity.seq, activity.opening = store, len(store.written), store.openings
            store.loop = loop
        if kind in ("tool", "work", "model"):
            activity.deadline = _deadline(loop, task.token)
    return activity


def _deadline(loop: Loop[Any], token: str) -> float | None:
    plan = loop.snapshot.plan
    if (job := plan.jobs.get(token)) is None:
        return None
    covering = (timer for key, timer in plan.timers.items() if loop.driver.covers(key, timer, token, job))
    return min([timer.deadline for timer in covering if timer.event != "stall_timeout"], default=None)


async def _do_job(stage: Stage, activity: Activity, again: bool, function: Any, *args: Any) -> Any:
    audit.job_begins(stage, activity, again)
    result = await stage.perform(activity, function, *args)
    audit.job_returns(stage, activity)
    return result


async def _call(function: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    """Call a function where the loop would: a sync one in a thread."""
    if is_async(function):
        return await function(*args, **keywords)
    result = await _in_thread(functools.partial(function, *args, **keywords))
    return await result if hasattr(result, "__await__") else result


def _in_thread(function: Callable[[], Any]) -> Awaitable[Any]:
    return asyncio.get_running_loop().run_in_executor(None, contextvars.copy_context().run, function)


class _Context(RunContext):
    """Runs a sync tool's thread in step with the simulation."""

    __slots__ = ()

    async def _in_thread(self, function: Callable[[], Any]) -> Any:
        return await _in_thread(function)


def watched_hooks(hooks: Sequence[Hook], added: Sequence[SlowHook], limits: Limits) -> list[Hook]:
    return [
        *(_watched_hook(hook, limits, True) for hook in hooks),
        *(_watched_hook(_slow_hook(hook), limits, False) for hook in added),
    ]


def _watched_hook(hook: Hook, limits: Limits, own_code: bool) -> Hook:
    async def watched(*args: Any, **keywords: Any) -> Any:
        stage = await the_stage()
        activity = _begin(stage, "hook", watched.__name__, own_code)
        if seconds := hook.timeout or limits.hook_timeout:
            activity.deadline = activity.start + seconds
        return await stage.perform(activity, functools.partial(hook.function, *args, **keywords))

    watched.__name__ = name_of(hook.function)
    return dataclasses.replace(hook, function=watched)


def _slow_hook(hook: SlowHook) -> Hook:
    async def wait(_: Any) -> None:
        await anyio.sleep(hook.takes)

    wait.__name__ = f"slow_{hook.point}"
    if hook.point in ("before", "after"):
        return (before if hook.point == "before" else after)(wait, event=hook.event)
    made: Hook = getattr(agent_hooks, hook.point)(wait)
    return made


class AgentPart:
    """An agent as a scenario, or the part of one that is about a child, has it play."""

    def __init__(self, agent: Agent[Any], part: Scenario, is_child: bool, more_hooks: Sequence[Hook] = ()):
        self.original, self._part, self._is_child = agent, part, is_child
        self._lines = [line for line in part.script if isinstance(line, ModelLine)]
        self._calls = [call for line in self._lines for call in line.calls]
        limits = dataclasses.replace(agent.limits, **part.limits) if part.limits else agent.limits
        self._stall_timeout = limits.stall_timeout
        own = {each.name: each for each in agent.tools}
        # With the user's own tools, a call of some other tool is the model's mistake, unless it is scripted.
        called = [call.tool for call in self._calls if call.tool and (not own or is_scripted(call))]
        names = dict.fromkeys([*own, *part.tools, *called])
        self.agent = agent.replace(
            model=self._model,
            tools=[self._tool(own.get(name), name, part.tools.get(name, USUAL)) for name in names],
            hooks=[*watched_hooks([*agent.hooks, *more_hooks], part.hooks, limits), *self._verdicts()],
            limits=limits,
            respond=self._respond if agent.respond or part.responds is not None else None,
            compaction=self._compact if agent.compaction else None,
        )

    def _player(self, stage: Stage, loop: Loop[Any]) -> Player:
        key = loop.journal if isinstance(loop.journal, Store) else loop
        if key not in stage.players:
            stage.players[key] = Player(self._part, self._is_child)
            if isinstance(key, Store):
                key.name = self.original.name
        player: Player = stage.players[key]
        return player

    def scripted_call(self, stage: Stage, loop: Loop[Any] | None, call_id: str | None) -> Call | None:
        return self._player(stage, loop).call(loop.snapshot.context, call_id) if loop else None

    def behaviour(self, stage: Stage, loop: Loop[Any] | None, call_id: str | None, name: str) -> Behaviour:
        return overlaid(self._part.tools.get(name, USUAL), self.scripted_call(stage, loop, call_id))

    async def _model(self, request: ModelRequest) -> Any:
        stage = await the_stage()
        activity = _begin(stage, "model", own_code=not self._lines)
        assert activity.loop
        player = self._player(stage, activity.loop)
        audit.request_arrives(stage, activity, request)
        if isinstance(getattr(request.stream, "__self__", None), LiveSite):
            request = _overheard(request, activity)
        if not self._lines:
            return await _do_job(stage, activity, True, self.original.model, request)
        line = player.take(activity.loop.snapshot.context, activity)
        return await _do_job(stage, activity, True, say, line, request, self._stall_timeout)

    def _tool(self, own: Tool | None, name: str, usual: Behaviour) -> Tool:
        traits = {key: getattr(usual, key) for key in ("timeout", "idempotent", "parallel")}
        made = dataclasses.replace(own or Tool(name), **{k: v for k, v in traits.items() if v is not None})
        if own and own.run is None:
            return made

        async def run(arguments: dict[str, Any], ctx: RunContext) -> Any:
            stage = await the_stage()
            activity = _begin(stage, "tool", name)
            behaviour = self.behaviour(stage, activity.loop, ctx.call_id, name)
            own_code = (
                functools.partial(own.run, arguments, _Context(ctx._site, ctx.call_id))
                if own and own.run
                else None
            )
            activity.own_code = own_code is not None
            return await _do_job(stage, activity, made.idempotent, act, behaviour, own_code, "ok")

        return dataclasses.replace(made, run=run)

    async def _respond(self, text: str, ctx: RunContext) -> None:
        stage, own = await the_stage(), self.original.respond
        if own is None or self._part.responds is not None:
            work = functools.partial(anyio.sleep, self._part.responds or 0)
        else:
            wanted = context_parameter(inspect.signature(own))
            work = functools.partial(_call, own, text, **({wanted: ctx} if wanted else {}))
        await _do_job(stage, _begin(stage, "respond", own_code=own is not None), False, work)

    async def _compact(self, request: ModelRequest, why: Any) -> Any:
        stage = await the_stage()
        assert self.original.compaction
        return await stage.perform(
            _begin(stage, "hook", "compaction"), self.original.compaction, request, why
        )

    async def approve(self, approval: Approval) -> bool:
        """Answers as the script says. If it says nothing, the answer is yes, after a second."""
        stage = await the_stage()
        activity = _begin(stage, "approval", own_code=False)
        # A child's call has the path to it before its id.
        call = stage.asked.get((approval.call.name, approval.id.rpartition("/")[2])) or Call("")
        await stage.perform(
            activity, anyio.sleep, float("inf") if call.approval == "never" else call.approval_takes
        )
        return call.approval != "deny"

    def _verdicts(self) -> Iterator[Hook]:
        """Hooks that deny, abort and ask where the script says so."""

        async def scripted_call(call: ToolCall) -> Deny | Abort | Ask | None:
            stage = await the_stage()
            line = self.scripted_call(stage, stage.running()[0], call.id)
            if line and line.approval and not _verdict(line):
                stage.asked[call.name, call.id.rpartition("/")[2]] = line
                return Ask()
            return line and _verdict(line)

        async def scripted_reply(_: Reply) -> Deny | Abort | None:
            stage = await the_stage()
            loop = stage.running()[0]
            return _verdict(self._player(stage, loop).line) if loop else None

        def scripted_message(t: Transition[Any]) -> Deny | None:
            return Deny(denied[t.data.text]) if t.data.text in denied else None

        users = [line for line in self._part.script if isinstance(line, UserLine)]
        if tools := {call.tool for call in self._calls if call.approval or _verdict(call)}:
            yield agent_hooks.before_tool(scripted_call, *tools)
        if any(map(_verdict, self._lines)):
            yield agent_hooks.after_model(scripted_reply)
        if denied := {line.text: line.denied for line in users if line.denied is not None}:
            yield before(scripted_message, event=("user_message", "notice"))


def _verdict(line: Call | ModelLine) -> Deny | Abort | None:
    if line.aborted is not None:
        return Abort(line.aborted)
    return None if line.denied is None else Deny(line.denied)


def _overheard(request: ModelRequest, activity: Activity) -> ModelRequest:
    """The request, noting in the activity what is streamed before it is cancelled."""
    heard: list[str] = []
    activity.streamed, task = heard, activity.task

    def stream(text: str) -> None:
        request.stream(text)
        if task and not task.cancelled:
            heard.append(text)

    def retract() -> None:
        request.retract()
        if task and not task.cancelled:
            heard.clear()

    return request.replace(stream=stream, retract=retract)


def watched_machine(machine: Machine[Any], scenario: Scenario) -> Machine[Any]:
    if unknown := [name for name in scenario.states if name not in machine.states]:
        hint = did_you_mean(unknown[0], machine.states)
        raise BuildError(f"scenario.states: the table has no state {unknown[0]!r}{hint}")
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
        own_code = functools.partial(_call, state.execute, t) if state.execute else None
        activity = _begin(stage, "work", str(state.name), own_code is not None)
        result = await _do_job(stage, activity, again, act, behaviour or USUAL, own_code, None)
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
        activity = _begin(stage, "callback", name_of(callback))
        audit.callback_begins(stage, activity, t)
        await stage.perform(activity, callback, t)

    return watched
