"""How long the exhaustive check of the stock agent takes: `python -m tests.benchmarks.check`."""

import time

from reactor.testing import check


def main():
    began = time.perf_counter()
    report = check()
    seconds = time.perf_counter() - began
    report.check()
    print(report.bounds)
    print(f"{report.scheduler_states:,} states of the scheduler")
    print(f"{report.states:,} states and {report.steps:,} steps in {seconds:.1f} s (target: under 60 s)")


if __name__ == "__main__":
    main()
