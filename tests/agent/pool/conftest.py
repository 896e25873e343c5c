import pytest

from tests.agent.pool.office import Office


@pytest.fixture
def office(clock):
    return Office(clock)
