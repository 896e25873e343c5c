"""An explicit graph of three agents: plan, build, review, and back to build at most twice.

    python examples/plan_build_review.py                                 # offline, with scripted models
    python examples/plan_build_review.py --model openai:gpt-5 --journal job.jsonl

With a journal, a run that was killed goes on where it was, inside the agent that was at work.
"""

import argparse
import sys
from dataclasses import dataclass, field, replace

import anyio

from reactor import Agent, Event, Machine, Model, Reactor, ReactorError, Result, Transition, Usage, after
from reactor.testing import ScriptedModel
from reactor_handlers.children import as_execute
from reactor_handlers.models import model_named

TASK = "Write a Python function slug(title) that turns a title into a URL slug."
MAX_BUILDS = 3


@dataclass(frozen=True)
class Plan:
    steps: list[str]


@dataclass(frozen=True)
class Review:
    approved: bool
    notes: str


@dataclass(frozen=True)
class Report:
    """The data of an agent's event: what it said, and what that cost."""

    text: str
    usage: Usage


@dataclass(frozen=True)
class Job:
    task: str
    plan: str = ""
    code: str = ""
    notes: str = ""
    builds: int = 0
    usage: Usage = field(default_factory=Usage)


def planned(result: Result[Plan]) -> Event:
    return Event("planned", Report("\n".join(result.output.steps), result.usage))


def built(result: Result[str]) -> Event:
    return Event("built", Report(result.text, result.usage))


def reviewed(result: Result[Review]) -> Event:
    review = result.output
    return Event("approved" if review.approved else "rejected", Report(review.notes, result.usage))


def keep_plan(t: Transition[Job]) -> Job:
    return replace(t.context, plan=t.data.text, usage=t.context.usage + t.data.usage)


def keep_code(t: Transition[Job]) -> Job:
    return replace(
        t.context, code=t.data.text, builds=t.context.builds + 1, usage=t.context.usage + t.data.usage
    )


def keep_notes(t: Transition[Job]) -> Job:
    return replace(t.context, notes=t.data.text, usage=t.context.usage + t.data.usage)


def keep_reason(t: Transition[Job]) -> Job:
    return replace(t.context, notes=t.data or t.event)


def may_build_again(t: Transition[Job]) -> bool:
    return t.context.builds < MAX_BUILDS


def prompt(t: Transition[Job]) -> str:
    job = t.context
    parts = {"Task": job.task, "Plan": job.plan, "Code": job.code, "Last review": job.notes}
    return "\n\n".join(f"{title}:\n{text}" for title, text in parts.items() if text)


def graph(plan_model: Model, build_model: Model, review_model: Model) -> Machine[Job]:
    planner = Agent(plan_model, name="planner", instructions="Plan the task in a few steps.", output=Plan)
    builder = Agent(
        build_model, name="builder", instructions="Follow the plan and the review. Give only code."
    )
    reviewer = Agent(review_model, name="reviewer", instructions="Approve only correct code.", output=Review)
    return (
        Machine.builder("plan-build-review", context=Job)
        .initial("working")
        .state("working", timeout=1800)
        .state("plan", parent="working", execute=as_execute(planner, prompt, planned), idempotent=True)
        .state("build", parent="working", execute=as_execute(builder, prompt, built), idempotent=True)
        .state("review", parent="working", execute=as_execute(reviewer, prompt, reviewed), idempotent=True)
        .state("done", final=True)
        .state("gave_up", final=True)
        .on("plan", "planned", "build", update=keep_plan)
        .on("build", "built", "review", update=keep_code)
        .on("review", "approved", "done", update=keep_notes)
        .on("review", "rejected", "build", guard=may_build_again, update=keep_notes)
        .on("review", "rejected", "gave_up", update=keep_notes)
        .on("working", ("failed", "timeout", "interrupt"), "gave_up", update=keep_reason)
        .event(("planned", "built", "approved", "rejected"), data=Report)
        .build()
    )


def offline_graph() -> Machine[Job]:
    """Its models answer from the prompt alone, so that a resumed run gets the same answers."""
    first = 'def slug(title):\n    return "-".join(title.lower().split())'
    second = 'import re\n\ndef slug(title):\n    return "-".join(re.findall(r"\\w+", title.lower()))'

    def build(request):
        return second if "Last review" in request.messages[0].text else first

    def review(request):
        if second in request.messages[0].text:
            return '{"approved": true, "notes": "Correct."}'
        return '{"approved": false, "notes": "Punctuation stays in the slug."}'

    plan = '{"steps": ["Lower the case.", "Join the words with hyphens."]}'
    return graph(
        ScriptedModel(plan, repeat=True),
        ScriptedModel(build, repeat=True),
        ScriptedModel(review, repeat=True),
    )


@after
def show(t: Transition[Job]) -> None:
    print(f"{t.source} --{t.event}--> {t.target}")


async def main(machine: Machine[Job], task: str, journal: str | None) -> None:
    async with Reactor(machine, context=Job(task), hooks=[show], journal=journal) as run:
        state = await run.wait_for()
    job = run.context
    if state != "done":
        raise ReactorError(f"gave up after {job.builds} builds: {job.notes}")
    print(f"\n{job.code}\n\ndone after {job.builds} builds and {job.usage.total_tokens} tokens")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--model", metavar="PROVIDER:NAME", help="a real model, in place of the scripted ones"
    )
    parser.add_argument("--task", default=TASK, help="what a real model is to build")
    parser.add_argument("--journal", metavar="FILE", help="keep the run here; one that exists is resumed")
    options = parser.parse_args()
    try:
        if options.model:
            model = model_named(options.model)
            machine = graph(model, model, model)
        else:
            machine = offline_graph()
        anyio.run(main, machine, options.task, options.journal)
    except ReactorError as error:
        sys.exit(str(error))
