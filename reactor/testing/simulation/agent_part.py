"""The user's agent as a scenario has it play: the same agent, with its work watched or scripted."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import anyio

from reactor.agent import hooks as agent_hooks
from reactor.agent.agent import Agent
from reactor.agent.context import RunContext, context_parameter
from reactor.agent.job_context import LocalJobContext
from reactor.agent.model import ModelRequest
from reactor.agent.pure.events import Approval
from reactor.agent.pure.messages import Reply, ToolCall
from reactor.agent.spec import AgentSpec
from reactor.agent.tools import Tool
from reactor.errors import BuildError
from reactor.machine.types import Transition
from reactor.runtime.hooks import Abort, Ask, Deny, Hook, before
from reactor.runtime.loop import Loop
from reactor.suggestions import did_you_mean, nearest_word
from reactor.testing.scenarios.scenario import Behaviour, Call, ModelLine, Scenario, UserLine
from reactor.testing.scripted import ScriptedModel
from reactor.testing.simulation import audit
from reactor.testing.simulation.acting import USUAL, Player, act, is_scripted, overlaid, say
from reactor.testing.simulation.cast import begin, call_as_the_loop_would, do_job, in_thread, watched_hooks
from reactor.testing.simulation.stage import Activity, Stage, the_stage
from reactor.testing.simulation.store import Store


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
        in_use = dict.fromkeys([*own, *(call.tool for call in self._calls)])
        for name in (name for name in part.tools if name not in in_use):
            # Left alone, a misspelt name would let the real tool run in place of its stand-in.
            others = [other for other in in_use if other not in part.tools]
            if nearest_word(name, others) is not None:
                raise BuildError(
                    f"scenario.tools: the agent has no tool {name!r}{did_you_mean(name, others)}"
                )
        names = dict.fromkeys([*own, *part.tools, *called])
        self.agent = agent.replace(
            model=self._model,
            tools=[self._tool(own.get(name), name, part.tools.get(name, USUAL)) for name in names],
            hooks=[*watched_hooks([*agent.hooks, *more_hooks], part.hooks, limits), *self._verdicts()],
            limits=limits,
            respond=self._respond if agent.respond or part.responds is not None else None,
            compaction=self._compact if agent.compaction else None,
        )
        self.spec = AgentSpec(self.agent, thread_runner=in_thread)

    def misfits(self) -> Iterator[str]:
        """The script's calls that are not meant to fail, and that the agent can only refuse."""
        tools = {each.name: each for each in self.agent.tools}
        for call in (call for call in self._calls if call.fails is None):
            if call.tool not in tools:
                yield f"the agent has no tool {call.tool!r}{did_you_mean(call.tool, tools)}"
            elif validate := tools[call.tool].validate:
                try:
                    validate(call.arguments)
                except Exception as error:
                    yield str(error)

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
        activity = begin(stage, "model", own_code=not self._lines)
        assert activity.loop
        player = self._player(stage, activity.loop)
        audit.request_arrives(stage, activity, request)
        if isinstance(getattr(request.stream, "__self__", None), LocalJobContext):
            request = _overheard(request, activity)
        conversation, own = activity.loop.snapshot.context, self.original.model
        again = player.is_second_try(conversation, activity)
        if not self._lines and isinstance(own, ScriptedModel):
            own = stage.scripted.setdefault(own, own._afresh())
            del own.requests[player.asked if again else len(own.requests) :]
            player.asked, activity.own_code = len(own.requests), not own._is_spent
        if activity.own_code:
            return await do_job(stage, activity, True, own, request)
        line = player.take(conversation, again)
        return await do_job(stage, activity, True, say, line, request, self._stall_timeout)

    def _tool(self, own: Tool | None, name: str, usual: Behaviour) -> Tool:
        traits = {key: getattr(usual, key) for key in ("timeout", "idempotent", "parallel")}
        made = dataclasses.replace(own or Tool(name), **{k: v for k, v in traits.items() if v is not None})
        calls = [overlaid(usual, call) for call in self._calls if call.tool == name and not call.arguments]
        if (validate := made.validate) and calls and all(map(is_scripted, calls)):
            # A call that says how it ends need not make up arguments.
            made = dataclasses.replace(made, validate=lambda arguments: arguments and validate(arguments))
        if own and own.run is None:
            return made

        async def run(arguments: dict[str, Any], ctx: RunContext) -> Any:
            stage = await the_stage()
            activity = begin(stage, "tool", name)
            behaviour = self.behaviour(stage, activity.loop, ctx.call_id, name)
            own_code = functools.partial(own.run, arguments, ctx) if own and own.run else None
            activity.own_code = own_code is not None
            return await do_job(stage, activity, made.idempotent, act, behaviour, own_code, "ok")

        return dataclasses.replace(made, run=run)

    async def _respond(self, text: str, ctx: RunContext) -> None:
        stage, own = await the_stage(), self.original.respond
        if own is None or self._part.responds is not None:
            work = functools.partial(anyio.sleep, self._part.responds or 0)
        else:
            wanted = context_parameter(own)
            work = functools.partial(call_as_the_loop_would, own, text, **({wanted: ctx} if wanted else {}))
        await do_job(stage, begin(stage, "respond", own_code=own is not None), False, work)

    async def _compact(self, request: ModelRequest, why: Any) -> Any:
        stage = await the_stage()
        assert self.original.compaction
        return await stage.perform(begin(stage, "hook", "compaction"), self.original.compaction, request, why)

    async def approve(self, approval: Approval) -> bool:
        """Answers as the script says. If it says nothing, the answer is yes, after a second."""
        stage = await the_stage()
        activity = begin(stage, "approval", own_code=False)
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
            return _verdict(line) if line else None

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
