"""A tool round against the `tasks` floor, in a way that a machine's changing speed does not disturb.

The floor and Reactor take turns in one process, some tens of milliseconds each. Each such set gives a ratio.
"""

import asyncio
import gc
import statistics
import time

from tests.benchmarks.agents import AGENTS

ROUNDS, SETS = 100, 150
TARGETS = {"reactor": 2, "reactor-journal": 2.5}


async def add(a: int, b: int) -> int:
    """Add two integers."""
    return a + b


async def seconds_for_a_turn(contender):
    turn = AGENTS[contender](add, ROUNDS)
    gc.collect()
    start = time.process_time()
    assert await turn() == "done"
    return time.process_time() - start


async def main():
    ratios = {contender: [] for contender in TARGETS}
    for _ in range(SETS):
        floor = await seconds_for_a_turn("tasks")
        for contender in TARGETS:
            ratios[contender].append(await seconds_for_a_turn(contender) / floor)
    for contender, target in TARGETS.items():
        low, median, high = statistics.quantiles(ratios[contender])
        verdict = "met" if median <= target else "missed"
        print(f"{contender}: {median:.2f}x (quartiles {low:.2f} to {high:.2f}); target {target}x, {verdict}")


if __name__ == "__main__":
    asyncio.run(main())
