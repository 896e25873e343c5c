"""Turns a run's steps into spans: when each job ran, and how long each state lasted.

A span is measured in indexes of steps, so it serves a log that has no times. `lanes.py` gives the spans times
and labels for a `Timeline`, and `reactor_handlers.viewer` does the same for its page.
"""

import dataclasses
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

from reactor.core import tokens


class CallResult(NamedTuple):
    """How a tool call came out."""

    status: str
    text: str = ""


class JobChanges(NamedTuple):
    """What one step did to the jobs: the tokens that it `started` and `ended`, and its `results` by token."""

    started: Sequence[str]
    ended: Sequence[str]
    results: Mapping[str, CallResult]


@dataclasses.dataclass
class JobSpan:
    """One run of a job.

    Attributes:
        token: The job's token.
        first: The index of the step that started it.
        last: The index of the step that ended it. None if it is still running after the last step.
        result: The result of its tool call, if it got one.
    """

    token: str
    first: int
    last: int | None = None
    result: CallResult | None = None

    @property
    def kind(self) -> str:
        return tokens.kind_of(self.token)


class StateSpan(NamedTuple):
    """A stay in a state, from the step that entered it to the step that left it, or else the last step."""

    state: str
    first: int
    last: int


def job_spans(steps: Iterable[JobChanges]) -> list[JobSpan]:
    """The span of every job, in order of starting.

    A log may have gaps, so an end with no start is skipped, and so is a second start of a running job.
    """
    spans: list[JobSpan] = []
    running: dict[str, JobSpan] = {}
    ended: dict[str, JobSpan] = {}
    for index, step in enumerate(steps):
        for token in step.ended:
            if token in running:
                ended[token] = running.pop(token)
                ended[token].last = index
        # A call's result may come some steps after its job has ended, as it does after a timeout.
        for token, result in step.results.items():
            if token in ended and token not in running:
                ended[token].result = result
        for token in step.started:
            if token not in running:
                running[token] = JobSpan(token, index)
                spans.append(running[token])
    return spans


def state_spans(states: Sequence[str], reentries: Container[int] = ()) -> list[StateSpan]:
    """The stays in each state, in order.

    Args:
        states: The state after each step.
        reentries: The indexes of steps that begin a new stay even if the state is the same.
    """
    spans = []
    first = 0
    for index in range(1, len(states)):
        if states[index] != states[first] or index in reentries:
            spans.append(StateSpan(states[first], first, index))
            first = index
    if states:
        spans.append(StateSpan(states[first], first, len(states) - 1))
    return spans
