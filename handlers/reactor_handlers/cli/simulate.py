"""`reactor simulate`: runs a scenario, a transcript or a journal on virtual time."""

import contextlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click

from reactor import BuildError
from reactor_handlers.cli.terminal import console, one_line, printable

_YAML = (".yaml", ".yml")


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--agent", "--machine", "subject", metavar="MODULE:OBJECT",
              help="Your Agent or Machine, a function that makes one, or a machine file.")  # fmt: skip
@click.option("--callbacks", metavar="MODULE", help="The functions that a machine file names.")
@click.option("--deps", metavar="MODULE:OBJECT", help="A function that makes `deps` afresh for each run.")
@click.option("--invariant", "invariants", metavar="MODULE:OBJECT", multiple=True,
              help="A function of the run that must hold. May be repeated.")  # fmt: skip
@click.option("--session", metavar="ID", help="Which conversation, if the log has several.")
@click.option("--interrupt-at", "interrupts", metavar="MOMENT", multiple=True,
              help="Add an interrupt: at 3s, or 'during tool 2'.")  # fmt: skip
@click.option("--crash-at", "crashes", metavar="MOMENT", multiple=True, help="Add a crash and a restart.")
@click.option("--sweep", "sweeping", is_flag=True, help="Run once for each fault at every point.")
@click.option(
    "--explore", "runs", type=click.IntRange(min=1), metavar="N", help="Run N random mixes of faults."
)
@click.option("--seed", type=click.IntRange(min=0), help="The first seed for --explore.  [default: 0]")
@click.option("--save", type=click.Path(dir_okay=False, path_type=Path),
              help="Write the scenario, or the one that failed, as a file.")  # fmt: skip
@click.option("--journal", type=click.Path(dir_okay=False, path_type=Path), help="Write the run's journal.")
@click.option(
    "--svg", type=click.Path(dir_okay=False, path_type=Path), help="Write the timeline as a picture."
)
def command(
    file: Path,
    subject: str | None,
    callbacks: str | None,
    deps: str | None,
    invariants: tuple[str, ...],
    session: str | None,
    interrupts: tuple[str, ...],
    crashes: tuple[str, ...],
    sweeping: bool,
    runs: int | None,
    seed: int | None,
    save: Path | None,
    journal: Path | None,
    svg: Path | None,
) -> None:
    """Run a scenario on virtual time, and draw its timeline.

    FILE is a scenario (.yaml), a journal or a transcript. Exit status 0: no problem was found;
    1: one was; 2: the input cannot be used.
    """
    from reactor.testing import Fault, explore, simulate, sweep
    from reactor_handlers.machines.finding import refuse_to_overwrite

    if sweeping and runs:
        raise click.UsageError("choose one of --sweep and --explore")
    if seed is not None and not runs:
        raise click.UsageError("--seed goes with --explore N")
    for output in (save, journal, svg):
        refuse_to_overwrite(output, file, subject)
    if journal and journal.exists():
        raise BuildError(f"{journal}: it exists already, and a journal is never overwritten")
    added = [Fault("interrupt", at) for at in interrupts] + [Fault("crash", at, takes=1) for at in crashes]
    scenario = _read(file, session).with_faults(*added)
    given = _users_code(subject, callbacks, deps, invariants)
    try:
        if sweeping or runs:
            with _progress("sweeping" if sweeping else "exploring") as progress:
                if runs:
                    report = explore(scenario, **given, runs=runs, seed=seed or 0, progress=progress)
                else:
                    report = sweep(scenario, **given, progress=progress)
            click.echo(printable(report.summary))
            run = report.failures[0] if report.failures else None
        else:
            report, run = None, simulate(scenario, **given)
    except BuildError as error:
        raise BuildError(*(_placed(mistake, file, scenario, added) for mistake in error.mistakes)) from None
    if run is not None:
        click.echo("\n" * (report is not None) + run.timeline.to_text(console().width, color=True) + "\n")
        if report is not None:
            click.echo(printable(f"This scenario reproduces it:\n\n{run.scenario.to_yaml()}"), nl=False)
        else:
            click.echo("\n".join(map(one_line, run.problems)) or "No problems.")
    if save or journal or svg:
        _write(simulate(scenario, **given) if run is None else run, file, save, journal, svg)
    if run is not None and run.problems:
        raise SystemExit(1)


def _read(file: Path, session: str | None) -> Any:
    from reactor.testing import Scenario
    from reactor_handlers.logs import replay

    if file.suffix.lower() in _YAML or _is_json_scenario(file):
        if session is not None:
            raise BuildError(f"{file}: --session picks one conversation of a log, and this is a scenario")
        return Scenario.load(file)
    report = replay(file, session=session, steps=True)
    if len(report.sessions) > 1:
        ids = ", ".join(each.id for each in report.sessions[:5])
        raise BuildError(
            f"{file}: it has {len(report.sessions)} conversations; pick one with --session: {ids}"
        )
    found = report.only()
    if found.format == "journal":
        return Scenario.from_journal(file)
    if not found.messages:
        raise BuildError(f"{file}: it holds no messages to simulate; a scenario's name ends in .yaml")
    return Scenario.from_messages(found.messages)


def _is_json_scenario(file: Path) -> bool:
    with contextlib.suppress(ValueError, RecursionError):
        data = json.loads(file.read_bytes()) if file.suffix.lower() == ".json" else None
        return isinstance(data, dict) and "script" in data
    return False


def _users_code(
    subject: str | None, callbacks: str | None, deps: str | None, invariants: tuple[str, ...]
) -> dict[str, Any]:
    from reactor_handlers.machines import find_machine, find_object

    is_table = subject is not None and Path(subject).suffix.lower() in (*_YAML, ".toml", ".json")
    if callbacks and not is_table:
        raise click.UsageError("--callbacks goes with --machine FILE")
    return {
        "agent": subject and (find_machine(subject, callbacks) if is_table else find_object(subject)),
        "deps": deps and find_object(deps),
        "invariants": [find_object(spec) for spec in invariants],
    }


def _placed(mistake: str, file: Path, scenario: Any, added: list[Any]) -> str:
    """A mistake in the scenario, named by the file or the option that it came from."""
    for index, fault in enumerate(added, len(scenario.faults) - len(added)):
        if mistake.startswith(place := f"scenario.faults[{index}].at"):
            return f"--{fault.do}-at{mistake.removeprefix(place)}"
    return f"{file}: {mistake.removeprefix('scenario.')}" if mistake.startswith("scenario.") else mistake


@contextlib.contextmanager
def _progress(label: str) -> Iterator[Callable[[int, int], None] | None]:
    from rich.progress import MofNCompleteColumn, Progress

    screen = console(stderr=True)
    if not screen.is_terminal:
        yield None
        return
    with Progress(
        *Progress.get_default_columns(), MofNCompleteColumn(), console=screen, transient=True
    ) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def _write(run: Any, file: Path, save: Path | None, journal: Path | None, svg: Path | None) -> None:
    if save:
        save.write_text(run.scenario.to_yaml(), encoding="utf-8")
    if journal:
        journal.write_bytes(b"".join(record + b"\n" for record in run.journal.records))
    if svg:
        title = str(run.problems[0]) if run.problems else file.name
        svg.write_text(run.timeline.to_svg(title), encoding="utf-8")
