import pytest
import structlog
from hypothesis import settings

from reactor.testing import VirtualClock

pytest_plugins = ["pytester"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
async def clock():
    with VirtualClock() as clock:
        yield clock


@pytest.fixture(autouse=True)
def unconfigured_logging():
    """`capture_logs` leaves structlog configured, which would turn Reactor's log on for later tests."""
    yield
    structlog.reset_defaults()


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="Also run the slow, exhaustive tests.")


def pytest_configure(config):
    config.addinivalue_line("markers", "exhaustive: slow, so it runs only with --exhaustive")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("exhaustive") and not config.getoption("exhaustive"):
            item.add_marker(pytest.mark.skip(reason="it is slow; run it with --exhaustive"))
        # One test restarts PostgreSQL, so all that may use it take turns in one process.
        if "postgres" in item.nodeid.lower() or "stores" in item.nodeid:
            item.add_marker(pytest.mark.xdist_group("postgres"))
