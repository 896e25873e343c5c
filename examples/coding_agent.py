"""A small coding agent, with permissions, a verifier and compaction, set on a project that has a bug.

    python examples/coding_agent.py                                      # offline, with a scripted model
    python examples/coding_agent.py --model anthropic:claude-sonnet-4-5

The project is made in a temporary folder. Its tests run the code that the model writes, with no sandbox.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import anyio

from reactor import Agent, Approval, Limits, Model, ReactorError, Reply, RunContext, ToolCall, ToolError, tool
from reactor.testing import ScriptedModel
from reactor_handlers.compaction import compact_with
from reactor_handlers.hooks import Rule, permissions, stop_loops, trim_results, verifier, wrap_up
from reactor_handlers.models import model_named

TASK = "The tests of this project fail. Fix the code."
BUGGY = """\
def median(values):
    return sorted(values)[len(values) // 2]
"""
TESTS = """\
import unittest

from src.stats import median


class Median(unittest.TestCase):
    def test_odd(self):
        self.assertEqual(median([3, 1, 2]), 2)

    def test_even(self):
        self.assertEqual(median([4, 1, 3, 2]), 2.5)
"""


def resolve_in_project(project: Path, path: str) -> Path:
    file = (project / path).resolve()
    if not file.is_relative_to(project):
        raise ToolError(f"{path} is outside the project.")
    return file


@tool(idempotent=True)
def list_files(ctx: RunContext) -> list[str]:
    """The project's files."""
    return sorted(file.relative_to(ctx.deps).as_posix() for file in ctx.deps.rglob("*") if file.is_file())


@tool(idempotent=True)
def read_file(path: str, ctx: RunContext) -> str:
    """A file's text."""
    return resolve_in_project(ctx.deps, path).read_text(encoding="utf-8")


@tool(idempotent=True, parallel=False)
def write_file(path: str, text: str, ctx: RunContext) -> str:
    """Replace a file's whole text, or make a new file."""
    file = resolve_in_project(ctx.deps, path)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text, encoding="utf-8")
    return f"Wrote {path}."


@verifier(tries=3, timeout=60)
async def tests_pass(reply: Reply, ctx: RunContext) -> str | None:
    command = [sys.executable, "-B", "-m", "unittest", "discover", "-s", "tests"]
    run = await anyio.run_process(command, cwd=ctx.deps, check=False)
    if run.returncode == 0:
        return None
    output = run.stderr.decode(errors="replace")
    return f"The tests fail:\n{output[-2000:]}"


def coding_agent(model: Model, summariser: Model, threshold: int) -> Agent[str]:
    return Agent(
        model,
        instructions="You fix bugs. Read before you write, and change as little as you can.",
        tools=[list_files, read_file, write_file],
        hooks=[
            permissions(
                allow=["list_files", "read_file", Rule("write_file", path="src/*")],
                deny=[Rule("write_file", path="tests/*")],
            ),
            tests_pass,
            stop_loops(),
            trim_results(),
            wrap_up(),
        ],
        compaction=compact_with(summariser, threshold=threshold),
        limits=Limits(max_steps=20),
    )


def offline_agent() -> Agent[str]:
    """Its model claims to be done too soon, then tries to delete the tests, and only then fixes the bug."""
    model = ScriptedModel(
        ToolCall(name="list_files"),
        [
            ToolCall(name="read_file", arguments={"path": path})
            for path in ("src/stats.py", "tests/test_it.py")
        ],
        "The code looks right to me.",
        ToolCall(name="write_file", arguments={"path": "tests/test_it.py", "text": ""}),
        ToolCall(
            name="write_file", arguments={"path": "src/stats.py", "text": "from statistics import median\n"}
        ),
        "Fixed: the median of an even count is now the mean of the middle two.",
    )
    summariser = ScriptedModel(
        "The task is to fix median() in src/stats.py, so that the tests pass.", repeat=True
    )
    return coding_agent(model, summariser, threshold=500)


def ask_at_terminal(approval: Approval) -> bool:
    try:
        answer = input(f"Allow {approval.call.name} {approval.call.arguments!r}? [y/N] ")
    except EOFError:
        return False
    return answer.strip().lower() == "y"


async def main(agent: Agent[str], project: Path) -> None:
    for path, text in {"src/stats.py": BUGGY, "tests/test_it.py": TESTS}.items():
        (project / path).parent.mkdir()
        (project / path).write_text(text, encoding="utf-8")
    async with agent.session(deps=project, approver=ask_at_terminal) as session:
        turn = await session.send(TASK)
        async for update in turn.updates():
            if update.kind == "message" and update.message.text:
                message = update.message
                who = f"{message.name} ({message.status})" if message.role == "tool" else message.role
                print(f"{message.source or who}: {message.text[:80]!r}")
            elif update.kind == "transition" and update.event == "compacted":
                print("(compacted)")
        result = (await turn.result()).check()
    print(f"{result.outcome} in {result.steps} steps")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", metavar="PROVIDER:NAME", help="a real model, in place of the scripted one")
    name = parser.parse_args().model
    try:
        if name:
            model = model_named(name)
            agent = coding_agent(model, summariser=model, threshold=50_000)
        else:
            agent = offline_agent()
        with tempfile.TemporaryDirectory() as folder:
            anyio.run(main, agent, Path(folder).resolve())
    except ReactorError as error:
        sys.exit(str(error))
