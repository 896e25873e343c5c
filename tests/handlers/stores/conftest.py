import secrets

import pytest

from reactor import FolderStore
from reactor_handlers.stores import PostgresStore, SQLiteStore
from tests.needs import need


@pytest.fixture
def conninfo():
    return need("REACTOR_TEST_POSTGRES", "a PostgreSQL server")


@pytest.fixture
def prefix():
    return f"test_{secrets.token_hex(6)}"


@pytest.fixture
def make(request, tmp_path, prefix):
    """Makes stores of the kind that the test names, all over the same data."""
    kind, _, option = request.param.partition("+")
    if kind == "postgres":
        conninfo = request.getfixturevalue("conninfo")
        return lambda: PostgresStore(conninfo, prefix=prefix)
    store = {"folder": FolderStore, "sqlite": SQLiteStore}[kind]
    return lambda: store(tmp_path / "new" / "store", fsync=option == "fsync")
