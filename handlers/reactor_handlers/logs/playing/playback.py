"""`playback` and `what_if`: a recording stands in for the model and the tools, and the live loop runs it."""

import asyncio
import contextlib
import dataclasses
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from reactor import (
    Agent,
    Hook,
    Journal,
    Limits,
    Message,
    ModelRequest,
    Reply,
    Result,
    Tool,
    after_model,
    load,
)
from reactor_handlers.logs.playing.differences import Difference, first_difference
from reactor_handlers.logs.playing.director import Director
from reactor_handlers.logs.playing.fork import has_conversation, recorded_session, write_journal
from reactor_handlers.logs.playing.script import GO_ON, Script
from reactor_handlers.logs.replaying import Log, name_of, replay
from reactor_handlers.logs.report import LogError, SessionReport

_NO_STEP_LIMITS = Limits(max_steps=None, token_budget=None)


@dataclasses.dataclass(frozen=True)
class Playback:
    """A recording, as the live loop ran it.

    Attributes:
        messages: The conversation.
        results: The turns that ended.
        state: Where it stopped: in mid-turn, if the recording does.
        difference: The first place where it parted from the recording, if it did.
    """

    messages: Sequence[Message]
    results: list[Result[str]]
    state: str
    difference: Difference | None


class _RecordingEnds(Exception):
    """Leaves a session's block at once, with its turn suspended."""


async def playback(
    log: Log | SessionReport,
    agent: Agent[Any] | None = None,
    *,
    session: str | None = None,
    hooks: Iterable[Hook | Iterable[Hook]] = (),
    limits: Limits | None = None,
    journal: str | os.PathLike[str] | Journal | None = None,
    deps: Any = None,
) -> Playback:
    """Run a transcript or a journal on the live loop, without waiting as long as it did.

    No model is asked and no tool runs, but hooks do. After a difference, it goes on as well as it can.

    Args:
        log: A file with one session, or a session from `replay(..., steps=True)`.
        agent: Gives the hooks, the limits and the tools' definitions.
        session: Which session, if the file has several.
        hooks: Hooks to run after the agent's.
        limits: In place of the agent's. With neither, steps and tokens have no limit.
        journal: Where to write this run's journal. It must be empty.
        deps: What hooks get as `ctx.deps`.
    """
    recorded = recorded_session(log, session)
    added = [hook for each in hooks for hook in (each if isinstance(each, Iterable) else [each])]
    watched = [name for hook in added if isinstance(hook, Hook) for name in hook.filters.get("tool", ())]
    agent = _with_tools(_cast_for(recorded, agent), watched)
    agent = agent.replace(hooks=[*agent.hooks, *added], limits=limits or agent.limits)
    played, records = await _play(recorded, agent, deps, timed=False)
    if journal is not None:
        await write_journal(journal, records)
    return played


def what_if(agent: Agent[Any], *logs: Log, session: str | None = None, deps: Any = None) -> list[Difference]:
    """Play recordings under today's table, hooks and limits. Returns the first difference in each.

    They take the time that they took, on a virtual clock, so a new timeout shows too.
    `assert not what_if(agent, "journals")` makes a folder a regression suite.

    Raises:
        LogError: A file cannot be read, or none holds a conversation.
    """
    from reactor.testing import VirtualClock  # The test tools are too heavy to import for every replay.

    report = replay(*logs, session=session, steps=True)
    if report.errors:
        raise LogError(report.errors[0])
    named = set(map(name_of, logs))
    sessions = [each for each in report.sessions if has_conversation(each) and not _is_child(each, named)]
    if not sessions:
        raise LogError(f"{', '.join(named)}: only a transcript or an agent's journal can be played")

    async def play(recorded: SessionReport) -> Difference | None:
        played, _ = await _play(recorded, _cast_for(recorded, agent), deps, timed=True)
        return played.difference

    async def play_all() -> list[Difference]:
        return [found for each in sessions if (found := _refusal(each) or await play(each))]

    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return VirtualClock().run(play_all)
    with ThreadPoolExecutor(1) as thread:  # The clock needs a loop of its own.
        return thread.submit(VirtualClock().run, play_all).result()


def _is_child(session: SessionReport, named: set[str]) -> bool:
    """A child's journal was written by another agent than its parent's."""
    folder = Path(session.file).parent
    return folder.suffix == ".children" and not {session.file, str(folder)} & named


def _refusal(session: SessionReport) -> Difference | None:
    if session.valid or session.format != "journal":
        return None
    problem = session.problems[0]
    number = session.steps[problem.step].number
    return Difference(session.file, session.id, problem.where, number, problem.event, problem.message)


async def _play(
    recorded: SessionReport, agent: Agent[Any], deps: Any, timed: bool
) -> tuple[Playback, list[bytes]]:
    import structlog

    script = Script(recorded, timed)
    director = Director(script)
    stand_in = agent.replace(
        model=director.model,
        tools=map(director.stand_in_for, agent.tools),
        hooks=[after_model(director.abort_again), *agent.hooks],
        respond=director.respond if script.respond else None,
        compaction=director.compaction if script.summaries else None,
    )
    live = stand_in.session(
        journal=director.journal,
        id=recorded.id,
        history=recorded.history,
        deps=deps,
        approver=director.approver,
        # The run has the recording's id, so in the host's log it would pass for the real one.
        log=structlog.BoundLogger(structlog.ReturnLogger(), [], {}),
    )
    with contextlib.suppress(_RecordingEnds):
        async with live:
            await director.direct(live)
            raise _RecordingEnds
    saved, today = load(director.journal), replay(director.journal, steps=True).only()
    messages = [message for message in saved.messages if message != GO_ON]
    played = Playback(messages, saved.results, saved.state, first_difference(recorded, today))
    return played, director.journal.records


def _with_tools(agent: Agent[Any], names: Iterable[str]) -> Agent[Any]:
    missing = set(names).difference(each.name for each in agent.tools)
    return agent.replace(tools=[*agent.tools, *map(Tool, sorted(filter(None, missing)))])


def _cast_for(recorded: SessionReport, agent: Agent[Any] | None) -> Agent[Any]:
    """The agent with the recording's tools, unless the journal is its own: a lost tool is a difference."""
    if agent is None:
        agent = Agent(_no_model, instructions=recorded.instructions, limits=_NO_STEP_LIMITS)
    elif recorded.format == "journal":
        return agent
    return _with_tools(agent, recorded.tools)


async def _no_model(request: ModelRequest) -> Reply:
    raise AssertionError("the recording stands in for the model")
