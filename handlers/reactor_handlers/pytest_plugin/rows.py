"""`--reactor-rows`: which rows of each table the suite took."""

from typing import Any

import pytest

from reactor.testing import Watch
from reactor_handlers.cli.terminal import one_line


class RowCoverage:
    """A pytest plugin that adds up the rows which each test took, and lists the rest after the last test.

    A test's rows are attached to its report, because under pytest-xdist only reports reach the process that
    prints the summary.
    """

    def __init__(self) -> None:
        self._watch = Watch()
        # The indexes of the rows taken, by the table's name and the text of its rows.
        self._tables: dict[tuple[str, tuple[str, ...]], set[int]] = {}

    def pytest_sessionstart(self) -> None:
        self._watch.__enter__()

    def pytest_sessionfinish(self) -> None:
        self._watch.__exit__()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Any:
        report = yield
        if report.when == "teardown":
            taken = self._watch.take_rows()
            report.reactor_rows = [
                (str(machine.name), list(map(str, machine.rows)), indexes)
                for machine, indexes in taken.items()
            ]
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        for name, rows, taken in getattr(report, "reactor_rows", ()):
            self._tables.setdefault((name, tuple(rows)), set()).update(taken)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        terminalreporter.section("Reactor rows")
        if not self._tables:
            terminalreporter.line("No test ran a machine or an agent.")
        for (name, rows), taken in sorted(self._tables.items(), key=lambda table: table[0]):
            terminalreporter.line(f"{one_line(name)}: {len(taken)} of {len(rows)} rows taken", bold=True)
            for index, row in enumerate(rows):
                if index not in taken:
                    terminalreporter.line(f"  never: {one_line(row)}")
