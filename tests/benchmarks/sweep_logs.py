"""Sweeps every conversation in a folder of logs, and prints the number of runs and of failures.

python -m tests.benchmarks.sweep_logs [FOLDER] [--jobs N] [--every N]

The folder is by default `logs/openai-chat` under $REACTOR_TEST_DATA.
"""

import argparse
import functools
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from reactor.testing import Scenario, sweep
from reactor_handlers.logs import replay


def conversations(folder):
    for session in replay(folder, steps=True).sessions:
        yield f"{Path(session.file).name} {session.id}", Scenario.from_messages(session.messages)


def sweep_one(every, named):
    name, scenario = named
    began = time.process_time()
    report = sweep(scenario, every=every)
    return name, report.runs, report.failed, report.summary, time.process_time() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--every", type=int, default=1, help="try one fault in this many")
    options = parser.parse_args()
    if not (options.folder or os.environ.get("REACTOR_TEST_DATA")):
        parser.error("name a folder, or set REACTOR_TEST_DATA")
    folder = options.folder or Path(os.environ["REACTOR_TEST_DATA"], "logs", "openai-chat")
    rows = []
    with ProcessPoolExecutor(options.jobs) as pool:
        for row in pool.map(functools.partial(sweep_one, options.every), conversations(folder)):
            print(f"{row[0]}: {row[3]}", flush=True)
            rows.append(row)
    runs, failed, seconds = (sum(row[column] for row in rows) for column in (1, 2, 4))
    print(f"{len(rows)} conversations, {runs:,} runs, {failed:,} failed, {seconds:.0f} s of CPU")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
