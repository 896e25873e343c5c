"""Runs Reactor, the floors and the peers on the same work, and writes the tables and chart in the docs."""

import argparse
import json
import math
import os
import platform
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from rich.progress import track

from tests.benchmarks.chart import bar_chart

ROOT = Path(__file__).parents[2]
PEER_AGENTS = ["burr", "langgraph", "langgraph-saver", "openai-agents", "pydantic-ai"]
PEER_MACHINES = ["transitions", "python-statemachine"]
PACKAGES = [
    "apache-burr",
    "langgraph",
    "openai-agents",
    "pydantic-ai-slim",
    *PEER_MACHINES,
    "anyio",
    "msgspec",
]
COLUMNS = {
    "μs a tool round": ("rounds", 100, ["bare", "tasks", "reactor", "reactor-journal", *PEER_AGENTS]),
    "μs an event": ("events", 20_000, ["bare", "queue", "reactor", *PEER_MACHINES]),
    "KB a live session": ("sessions", 1000, ["tasks", "reactor", *PEER_AGENTS]),
    "ms to import": ("imports", 3, ["base", "reactor", "burr", "langgraph", "openai-agents", "pydantic-ai"]),
}
ALONE = [
    *((work, "reactor-journal", n) for work in ("round_at", "journal_size") for n in (500, 10_000)),
    *((work, "reactor", n) for work in ("stream_time", "stream_memory") for n in (100_000, 1_000_000)),
    ("interrupts", "reactor", 1000),
]


def measure(processes):
    """The best figure of each case. Whole passes are repeated, so that a noisy minute hits everyone alike."""
    cases = [(work, name, n) for work, n, names in COLUMNS.values() for name in names] + ALONE
    best = {}
    for case in track(cases * processes, "Measuring"):
        command = [sys.executable, "-m", "tests.benchmarks.measure", *map(str, case)]
        samples = json.loads(subprocess.check_output(command, cwd=ROOT))["samples"]
        best[case] = min([best.get(case, math.inf), *samples])
    return best


def targets(best):
    of = {case[:2]: figure for case, figure in best.items()}

    def growth(work, name, small, large):
        return best[work, name, large] / best[work, name, small]

    lightest = min(of["sessions", peer] for peer in PEER_AGENTS)
    ratios = [
        ("a tool round, against the `tasks` floor", of["rounds", "reactor"] / of["rounds", "tasks"], 2),
        ("the same, with a file journal", of["rounds", "reactor-journal"] / of["rounds", "tasks"], 2.5),
        ("round 10,000 against round 500: time", growth("round_at", "reactor-journal", 500, 10_000), 1.25),
        ("the same: journal bytes a round", growth("journal_size", "reactor-journal", 500, 10_000), 1.1),
        ("an event with async hooks, against `queue`", of["events", "reactor"] / of["events", "queue"], 3),
        ("a live session, against the lightest peer's", of["sessions", "reactor"] / lightest, 1),
        ("`import reactor`, against its dependencies", of["imports", "reactor"] / of["imports", "base"], 1.5),
        ("a 1 MB stream against 100 KB: time a chunk", growth("stream_time", "reactor", 10**5, 10**6), 1.25),
        ("the same: memory a chunk", growth("stream_memory", "reactor", 10**5, 10**6), 1.25),
    ]
    amounts = [
        ("memory for a live session", of["sessions", "reactor"], 25, " KB"),
        ("interrupt to IDLE among 1,000 sessions, p99", of["interrupts", "reactor"], 5, " ms"),
    ]
    for what, figure, limit, unit in [*((*row, "x") for row in ratios), *amounts]:
        yield [what, f"{figure:.2f}{unit}", f"{limit:g}{unit}", "met" if figure <= limit else "**missed**"]


def table(head, rows):
    rule = ["---", *["--:"] * (len(head) - 1)]
    return "\n".join("| " + " | ".join(row) + " |" for row in (head, rule, *rows))


def report(best):
    def cell(name, work, n, _):
        figure = best.get((work, name, n))
        return "" if figure is None else f"{figure:,.{0 if figure >= 100 else 1}f}"

    names = dict.fromkeys(name for _, _, names in COLUMNS.values() for name in names)
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text(encoding="utf-8"))
    return "\n\n".join(
        [
            table(["", *COLUMNS], [[name, *(cell(name, *c) for c in COLUMNS.values())] for name in names]),
            table(["Reactor", "measured", "target", ""], targets(best)),
            f"Measured on CPython {platform.python_version()}, asyncio, {platform.system()}, "
            f"{os.cpu_count()} cores ({cpu[1] if cpu else platform.machine()}), with "
            + ", ".join(f"{name} {version(name)}" for name in PACKAGES)
            + ".",
        ]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=3, help="processes to take the best of")
    best = measure(parser.parse_args().processes)
    print(text := report(best))
    page = ROOT / "docs" / "performance.md"
    head, start, rest = page.read_text(encoding="utf-8").partition("<!-- measured -->\n")
    page.write_text(f"{head}{start}\n{text}\n\n{rest[rest.index('<!-- end -->') :]}", encoding="utf-8")
    work, n, names = COLUMNS["μs a tool round"]
    chart = bar_chart("μs a tool round (less is better)", {name: best[work, name, n] for name in names[1:]})
    (ROOT / "docs" / "images" / "rounds.svg").write_text(chart, encoding="utf-8")


if __name__ == "__main__":
    main()
