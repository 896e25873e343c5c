import pytest
from hypothesis import settings

from reactor.testing import VirtualClock

pytest_plugins = ["pytester"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
async def clock():
    with VirtualClock() as clock:
        yield clock
