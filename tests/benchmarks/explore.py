"""Explores three-round scenarios on one core, and prints how many ran each second.

python -m tests.benchmarks.explore [--seeds N]

Each run has from one to six faults, one more message after them, and every check. The plain scenario
gets all the seeds, and each of the two heavier ones a tenth as many.
"""

import argparse
import sys
import time

from reactor.testing import explore
from tests.testing.three_rounds import SCENARIOS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=100_000)
    seeds, failed = parser.parse_args().seeds, False
    for name, scenario in SCENARIOS.items():
        began = time.process_time()
        report = explore(scenario, runs=seeds if name == "plain" else seeds // 10)
        print(
            f"{name}: {report.runs / (time.process_time() - began):.0f} a second of CPU; {report}", flush=True
        )
        failed = failed or not report.ok
    return failed


if __name__ == "__main__":
    sys.exit(main())
