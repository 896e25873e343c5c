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
