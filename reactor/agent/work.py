"""An agent's jobs: a model step, a tool call, a compaction, a response. Each returns its closing event."""

import math
from typing import TYPE_CHECKING, Any, Literal

import anyio
from msgspec.structs import replace

from reactor.agent import validation
from reactor.agent.context import ModelRequest, RunContext, Site
from reactor.agent.pure.calls import CUT_OFF, result_for
from reactor.agent.pure.conversation import Call
from reactor.agent.pure.events import Answer, Approval, Denial, Stop, Summary
from reactor.agent.pure.messages import Reply, ToolCall, ToolResult
from reactor.core import Job
from reactor.errors import DataError, ModelError, describe, encodable
from reactor.machine.types import Event
from reactor.runtime.driver import is_async
from reactor.runtime.hooks import Abort, Ask, Deny, Verdict
from reactor.runtime.tasks import is_failure
from reactor.runtime.verdicts import HookFailure, decide, maybe_await

if TYPE_CHECKING:
    from reactor.agent.agent import Agent

Why = Literal["step", "overflow", "request"]
REPLIES = ("tool_needed", "ready_to_respond")


def reason_of(verdict: Verdict) -> str:
    return encodable(str(verdict.reason)) or "denied by a hook"


async def think(agent: "Agent[Any]", site: Site) -> Event:
    """One try at a model step."""
    timeout, overflowed = agent.limits.hook_timeout, False
    if agent.compaction and (summary := await summarise(agent, site, "step")):
        await site.report(Event("compacted", summary))
    while True:
        request = _request(agent, site)
        if hooks := agent._before_model:
            request, verdict = await decide(hooks, (request,), _new_request, timeout, ctx=RunContext(site))
            if verdict:
                return Event("aborted", Stop(reason=reason_of(verdict)))
        try:
            reply = validation.reply(await maybe_await(agent.model(request)))
            break
        except ModelError as error:
            if overflowed or not (error.overflow and agent.compaction):
                raise
            site.retract()
            if not (summary := await summarise(agent, site, "overflow")):
                raise
            overflowed = True
            await site.report(Event("compacted", summary))
    site.hold(reply)
    verdict = None
    if hooks := agent._after_model:

        def changed(old: Reply, value: Any) -> Reply:
            site.hold(new := new_reply(old, value))
            return new

        try:
            reply, verdict = await decide(hooks, (request, reply), changed, timeout, ctx=RunContext(site))
        except HookFailure as failure:
            return Event("failed", Stop(reason=str(failure), instead_of=_event_for(reply)))
    name = _event_for(reply)
    if isinstance(verdict, Abort):
        return Event("aborted", Stop(reason=reason_of(verdict), instead_of=name))
    if verdict:
        return Event("denied", Denial(name, reason_of(verdict), reply))
    if agent.output is not None and not reply.tool_calls:
        try:
            validation.output(reply.text, agent.output)
        except DataError as error:
            why = f"Your answer does not fit the required JSON schema: {error}. Answer again, with JSON only."
            return Event("denied", Denial(name, why, reply))
    return Event(name, reply)


def _event_for(reply: Reply) -> str:
    return "tool_needed" if reply.tool_calls else "ready_to_respond"


def _request(agent: "Agent[Any]", site: Site) -> ModelRequest:
    messages = site.conversation.visible
    return ModelRequest(
        agent.instructions, messages, agent.tools, "auto", agent._output_schema, site.stream, site.retract
    )


def _new_request(_: ModelRequest, value: Any) -> ModelRequest:
    if not isinstance(value, ModelRequest):
        raise TypeError(f"Replace holds {type(value).__name__}; use Replace(request.replace(...))")
    return value


def new_reply(old: Reply, value: Any) -> Reply:
    """A hook's replacement for a reply: another, or just its text. The step cost what it cost."""
    new = validation.reply(replace(old, text=value) if isinstance(value, str) else value, "the new reply")
    return new if new.usage else replace(new, usage=old.usage)


def failure(job: Job | None, error: BaseException) -> Event:
    """The event for a job that raised, or whose result could not be used."""
    if job is None or job.kind in ("respond", "compact"):
        return Event("failed", Stop(reason=describe(error)))
    if job.kind == "model":
        return model_failure(error)
    if job.kind == "approval":
        return Event("refused", Answer(job.subject.id, f"The approver failed: {describe(error)}"))
    return Event("tool_result", call_failure(job.subject.call, error))


def lost(job: Job, error: BaseException) -> Event:
    """The event for a job that was cut off and may not start again."""
    if job.kind == "tool":
        return Event("tool_result", result_for(job.subject.call, "unknown", CUT_OFF))
    return failure(job, error)


def model_failure(error: BaseException) -> Event:
    """The event for a model step that raised. Lost connections and overloads are passing."""
    if isinstance(error, HookFailure):
        return Event("failed", Stop(reason=str(error)))
    if isinstance(error, ModelError):
        wait = error.retry_after
        wait = float(wait) if isinstance(wait, int | float) and 0 <= wait < math.inf else None
        return Event(
            "model_failed", Stop(reason=describe(error), passing=bool(error.retryable), retry_after=wait)
        )
    status = getattr(error, "status_code", None)
    passing = isinstance(status, int) and (status in (408, 409, 429) or status >= 500)
    passing = passing or isinstance(error, ConnectionError | TimeoutError)
    return Event("model_failed", Stop(reason=describe(error), passing=passing))


async def summarise(agent: "Agent[Any]", site: Site, why: Why) -> Summary | None:
    assert agent.compaction
    request = _request(agent, site).replace(stream=lambda _: site.stream(""), retract=lambda: None)
    summary = await agent.compaction(request, why)
    return None if summary is None else validation.as_replayed(summary, Summary, "the compaction's result")


async def respond(agent: "Agent[Any]", site: Site) -> Event:
    function, text = agent.respond, site.conversation.messages[-1].text
    assert function
    keywords = {agent._respond_context: RunContext(site)} if agent._respond_context else {}
    if is_async(function):
        await function(text, **keywords)
    else:
        await maybe_await(await site.in_thread(lambda: function(text, **keywords)))
    return Event("response_sent")


async def check_call(agent: "Agent[Any]", site: Site, state: Call) -> Event:
    """Decide whether a call may start. If it may, the event is `tool_started`, with its final arguments."""
    call, tool = state.call, agent._tools[agent._name_for(state.call)]
    if tool.validate:
        tool.validate(call.arguments)
    if (hooks := agent._before_tool.get(tool.name)) and not state.cleared:
        # A hook gets a copy: changing it in place must not change what the journal has already said.
        call = validation.changed_call(call, call.arguments)
        try:
            call, verdict = await decide(
                hooks,
                (call,),
                validation.changed_call,
                agent.limits.hook_timeout,
                ctx=RunContext(site, call.id),
            )
        except HookFailure as failure:
            return Event("tool_result", result_for(call, "denied", encodable(str(failure))))
        if isinstance(verdict, Abort):
            return Event("aborted", Stop(reason=reason_of(verdict)))
        if isinstance(verdict, Ask):
            return Event("approval_needed", Approval(call.id, call, reason_of(verdict)))
        if verdict:
            return Event("tool_result", result_for(call, "denied", reason_of(verdict)))
    if not tool.parallel:
        with anyio.move_on_after(tool.timeout or agent.limits.tool_timeout) as waiting:
            await site.wait_until_alone()
        if waiting.cancelled_caught:
            why = "This call never started: it must run alone, and a cancelled call is still running."
            return Event("tool_result", result_for(call, "cancelled", why))
    return Event("tool_started", call)


async def run_call(agent: "Agent[Any]", site: Site, call: ToolCall) -> Event | None:
    """Run a call that the journal names as started. None means that the host is to provide the result."""
    tool = agent._tools[agent._name_for(call)]
    if tool.run is None:
        if tool.validate:
            tool.validate(call.arguments)
        return None
    try:
        result = validation.result(call, await tool.run(call.arguments, RunContext(site, call.id)))
    except BaseException as error:
        if not is_failure(error):
            raise
        result = call_failure(call, error)
    return await review_result(agent, site, call, result)


def call_failure(call: ToolCall, error: BaseException) -> ToolResult:
    return result_for(call, "error", describe(error) or type(error).__name__)


async def review_result(agent: "Agent[Any]", site: Site, call: ToolCall, result: ToolResult) -> Event:
    """Show a result to the `after_tool` hooks."""
    if not (hooks := agent._after_tool.get(agent._name_for(call))):
        return Event("tool_result", result)

    def changed(old: ToolResult, value: Any) -> ToolResult:
        new = validation.result(call, value)
        return new if isinstance(value, ToolResult) else replace(new, status=old.status)

    # One at a time, so that what is held for an interrupt is always what the hooks so far have allowed.
    site.hold(result)
    ctx, withheld = RunContext(site, call.id), None
    for hook in hooks:
        try:
            result, verdict = await decide(
                [hook], (call, result), changed, agent.limits.hook_timeout, ctx=ctx
            )
        except HookFailure as failure:
            verdict = Deny(str(failure))
        if isinstance(verdict, Abort):
            return Event("aborted", Stop(reason=reason_of(verdict)))
        if verdict and not withheld:
            withheld = result_for(
                call, "denied", f"The tool ran, but its result is withheld: {reason_of(verdict)}"
            )
        site.hold(withheld or result)
    return Event("tool_result", withheld or result)
