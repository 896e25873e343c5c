"""`reactor demo`: runs each scene, and draws a timeline of its journal as it grows."""

import contextlib
import tempfile
from pathlib import Path

import anyio
import click
from rich.console import Console
from rich.live import Live
from rich.text import Text

from reactor import JournalError, ReactorError, load
from reactor.testing import timeline
from reactor_handlers.cli import terminal
from reactor_handlers.demo.scenes import SCENES, Scene


@click.command("demo")
def command() -> None:
    """Watch an agent be interrupted, time out, crash, resume and replay. Offline."""
    console = terminal.console()
    with tempfile.TemporaryDirectory() as folder:
        for number, scene in enumerate(SCENES, 1):
            console.print(f"\n{number}. {scene.__doc__}\n", style="bold")
            anyio.run(_play, scene, Path(folder, f"{scene.__name__}.jsonl"), console)
    console.print("\nNext: `reactor replay FILE` on a log of your own, or `reactor --help`.")


async def _play(scene: Scene, journal: Path, console: Console) -> None:
    """Run one scene, and check that its journal replays to the same conversation."""

    def render_timeline() -> Text:
        return Text.from_ansi(timeline(journal).to_text(min(console.width, 100), color=True))

    async def redraw() -> None:
        while True:
            with contextlib.suppress(JournalError):  # The first record is not written yet.
                live.update(render_timeline(), refresh=True)
            await anyio.sleep(0.05)

    with Live(console=console, auto_refresh=False, transient=True) as live:
        async with anyio.create_task_group() as group:
            if console.is_terminal:
                group.start_soon(redraw)
            result = await scene(journal)
            group.cancel_scope.cancel()
    console.print(render_timeline())
    saved = load(journal)
    if saved.messages != result.messages:
        raise ReactorError(f"the journal of {scene.__name__} replays to another conversation")
    replayed = f"{saved.seq} events to {saved.state} and the same {len(saved.messages)} messages"
    console.print(f"\nOutcome: {result.outcome}. Replayed: {replayed}.", style="green")
