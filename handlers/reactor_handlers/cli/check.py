"""`reactor check`: walk every ordering of events, and say what can go wrong."""

import json
import warnings
from collections.abc import Callable
from typing import Any

import click

from reactor import Agent, BuildError, Event, Limits, ReactorWarning
from reactor.testing import Bounds, CheckReport, check
from reactor_handlers.cli.terminal import console, printable
from reactor_handlers.machines import find_machine, find_object
from reactor_handlers.machines.finding import is_machine_file, refuse_to_overwrite

_BOUNDS = {
    "turns": "Messages that an agent is sent.",
    "steps": "Model steps in a turn.",
    "calls": "Tool calls in one reply.",
    "retries": "Further tries at a model step.",
    "crashes": "Crashes in an agent's run.",
    "events": "Events in a run of a machine's own guards.",
    "states": "States to visit before giving up.",
}


def _bound_options(command: Callable[..., None]) -> Callable[..., None]:
    for name, text in reversed(_BOUNDS.items()):
        command = click.option(f"--{name}", default=getattr(Bounds(), name), show_default=True, help=text)(
            command
        )
    return command


@click.command("check")
@click.argument("subject", required=False)
@_bound_options
@click.option("--invariant", "invariants", multiple=True, metavar="MODULE:NAME", help="Must always hold.")
@click.option("--resting", multiple=True, metavar="STATE", help="A state that is meant to wait for ever.")
@click.option("--callbacks", metavar="MODULE", help="The functions that a machine file names.")
@click.option("--context", metavar="MODULE:NAME", help="A machine's initial context.")
@click.option("--sample", "samples", multiple=True, metavar="EVENT=JSON", help="Data to try an event with.")
@click.option("--max-transitions", type=int, help="The limit that a machine runs under.")
@click.option(
    "--save", type=click.Path(dir_okay=False), help="Write the shortest failing trace as a scenario."
)
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
def command(
    subject: str | None,
    invariants: tuple[str, ...],
    resting: tuple[str, ...],
    callbacks: str | None,
    context: str | None,
    samples: tuple[str, ...],
    max_transitions: int | None,
    save: str | None,
    as_json: bool,
    **bounds: int,
) -> None:
    """Check an agent or a machine in every ordering of events.

    SUBJECT is a machine file or MODULE:NAME; by default, the stock agent. Exit status: 0 if nothing is
    found, 1 if something is, 2 if the subject cannot be read.
    """
    refuse_to_overwrite(save, subject)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ReactorWarning)  # The report says the same, with traces.
        found = None if subject is None else _find(subject, callbacks)
    rules, screen = [find_object(spec) for spec in invariants], console(stderr=True)
    with screen.status("Checking") as status:
        report = check(
            found,
            bounds=Bounds(**bounds),
            invariants=rules,
            resting=resting,
            context=None if context is None else find_object(context),
            events=map(_sample, samples),
            limits=None if max_transitions is None else Limits(max_transitions=max_transitions),
            progress=lambda done, known: status.update(
                f"Checking: {done:,} of {known:,} states found so far"
            ),
        )
    click.echo(json.dumps(_as_json(report), indent=2) if as_json else printable(report))
    if save and (scenario := next((each.scenario for each in report.findings if each.scenario), None)):
        with open(save, "w", encoding="utf-8") as file:
            file.write(scenario.to_yaml())
    click.get_current_context().exit(0 if report.ok else 1)


def _find(subject: str, callbacks: str | None) -> Any:
    found = None if is_machine_file(subject) else find_object(subject)
    return found if isinstance(found, Agent) else find_machine(subject, callbacks)


def _sample(written: str) -> Event:
    name, _, data = written.partition("=")
    try:
        return Event(name, json.loads(data))
    except ValueError:
        raise BuildError(f"--sample is EVENT=JSON, as in pay=3 or 'add=\"tea\"', not {written!r}") from None


def _as_json(report: CheckReport) -> dict[str, Any]:
    findings = [
        {
            "kind": finding.kind,
            "message": finding.message,
            "trace": [{"event": step.event.name, "state": step.snapshot.state} for step in finding.trace],
            "scenario": finding.scenario and finding.scenario.to_yaml(),
        }
        for finding in report.findings
    ]
    return {"ok": report.ok, **vars(report), "findings": findings, "untaken": list(map(str, report.untaken))}
