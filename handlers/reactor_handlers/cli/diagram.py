"""`reactor diagram`: draw a table, and a run's path through it."""

import warnings
from pathlib import Path
from typing import Any

import click

from reactor import Agent, BuildError, JournalError, Machine, ReactorWarning, Recording, Row, did_you_mean
from reactor_handlers.logs import replay
from reactor_handlers.machines import draw, find_machine
from reactor_handlers.machines.drawing import FORMATS
from reactor_handlers.machines.finding import refuse_to_overwrite

_SUFFIXES = {
    ".mmd": "mermaid",
    ".mermaid": "mermaid",
    ".dot": "dot",
    ".gv": "dot",
    ".drawio": "drawio",
    ".svg": "svg",
}


@click.command("diagram")
@click.argument("subject", required=False)
@click.option(
    "-f",
    "--format",
    type=click.Choice(list(FORMATS), case_sensitive=False),
    help="By default the output file's suffix tells, or else it is mermaid.",
)
@click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="Write to this file.")
@click.option("--path", "log", metavar="LOG", help="Mark the rows that this run took, and never took.")
@click.option("--session", metavar="ID", help="Which session of the log, if it has several.")
def command(
    subject: str | None, format: Any, output: Path | None, log: str | None, session: str | None
) -> None:
    """Draw a machine as Mermaid, Graphviz DOT, draw.io or SVG.

    SUBJECT is a machine file or MODULE:NAME; by default, the agent's turn table. LOG is anything that
    `reactor replay` reads.
    """
    refuse_to_overwrite(output, subject, log)
    machine = Agent.machine if subject is None else find_machine(subject)
    suffix = output.suffix.lower() if output else ".mmd"
    if format is None and suffix not in _SUFFIXES:
        raise BuildError(f"{output}: without --format, the suffix tells it{did_you_mean(suffix, _SUFFIXES)}")
    format = format or _SUFFIXES[suffix]
    text = draw(machine, format, path=None if log is None else _path(machine, log, session))
    if output:
        output.write_text(text, encoding="utf-8")
    else:
        click.echo(text.encode(), nl=False)  # As bytes: the tools that read this expect UTF-8 everywhere.


def _path(machine: Machine[Any], log: str, session: str | None) -> list[Row]:
    try:
        return [step.route.row for _, step in Recording(log, machine) if step and step.route]
    except JournalError:  # It is another kind of log, or the machine's functions are not at hand.
        pass
    steps = replay(log, session=session, machine=machine, steps=True).only().steps
    rows, misfits = [], []
    for step in (step for step in steps if step.kind in ("transition", "problem")):
        routes = machine.routes.get((step.source, step.event), ())
        if row := next((route.row for route in routes if route.target == step.target), None):
            rows.append(row)
        else:
            misfits.append(
                f"{log}, {step.where}: {machine.name!r} has no row for {step.event!r} in {step.source}"
            )
    if misfits and not rows:
        raise BuildError(misfits[0])
    if misfits:
        warnings.warn(f"{misfits[0]}; events left unmarked: {len(misfits)}", ReactorWarning, stacklevel=1)
    return rows
