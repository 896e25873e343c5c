"""The pytest plugin: virtual time, the `hold` fixture, timelines of failed tests, and row coverage.

pytest loads it for every suite, so it does not import Reactor until a test asks for one of those.
"""

import inspect
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any

import pytest

from reactor_handlers.pytest_plugin import loops

if TYPE_CHECKING:
    from reactor.testing import VirtualClock, Watch

__all__: list[str] = []

_RUNS_SHOWN = 3
_WATCH: "pytest.StashKey[Watch]" = pytest.StashKey()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("reactor").addoption(
        "--reactor-rows",
        action="store_true",
        help="report which rows of each transition table the tests took",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "virtual_time: run this async test on Reactor's virtual clock")
    config.pluginmanager.register(loops.make_plugin(sys.modules.get("pytest_asyncio")), "reactor-loops")
    if config.getoption("reactor_rows"):
        from reactor_handlers.pytest_plugin.rows import RowCoverage

        config.pluginmanager.register(RowCoverage(), "reactor-rows")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    """Give the virtual clock to a test that asks for it, by the marker or by the fixture."""
    names: list[str] = getattr(item, "fixturenames", [])
    if "virtual_time" in names or item.get_closest_marker("virtual_time"):
        # It is set up first and so torn down last, which puts the test's other fixtures on it too.
        names[:] = ["_reactor_clock", *(name for name in names if name != "_reactor_clock")]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Any:
    """Add the timelines of a failed test's latest runs to its report."""
    report: pytest.TestReport = yield
    if report.failed and _WATCH in item.stash:
        from reactor import ReactorError
        from reactor.testing import timeline

        for lines in item.stash[_WATCH].journals():
            try:
                report.sections.append(("Reactor timeline", str(timeline(lines))))
            except ReactorError as error:
                report.sections.append(("Reactor timeline", f"It cannot be drawn: {error}"))
    if report.when == "teardown" and _WATCH in item.stash:
        del item.stash[_WATCH]
    return report


@pytest.fixture
def _reactor_watch(request: pytest.FixtureRequest) -> Iterator[None]:
    """Record the test's latest runs, in case it fails."""
    from reactor.testing import Watch

    with Watch(keep=_RUNS_SHOWN) as watch:
        request.node.stash[_WATCH] = watch
        yield


@pytest.fixture
def _reactor_clock(request: pytest.FixtureRequest, _reactor_watch: None) -> "VirtualClock":
    """The test's clock. For an async test, it is installed on the test's event loop."""
    from reactor.testing import VirtualClock

    clock = VirtualClock()
    request.node.stash[loops.CLOCK] = clock
    if inspect.iscoroutinefunction(request.function):
        loops.holder_for(request)  # Setting up that fixture installs the clock.
    return clock


@pytest.fixture
def virtual_time(_reactor_clock: "VirtualClock") -> "VirtualClock":
    """The `VirtualClock` that an async test and its fixtures run on. A sync test calls its `run(main)`."""
    return _reactor_clock


@pytest.fixture
def hold(
    request: pytest.FixtureRequest, _reactor_watch: None
) -> Callable[[AbstractAsyncContextManager[Any]], Awaitable[Any]]:
    """`session = await hold(agent.session())` keeps it open until the test ends, even from a fixture."""
    return loops.holder_for(request).hold
