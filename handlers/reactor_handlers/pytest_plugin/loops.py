"""Runs the plugin's set-up on the event loop of a test, whether pytest-asyncio or anyio's plugin provides it.

Only an async fixture runs on that loop, and each of those plugins must be told of its fixtures in its own
way. pytest-asyncio also ties a fixture to a loop of one scope. So the same fixture is registered once for
anyio and once for each scope, and `holder_for` asks for the one that fits the test.
"""

import contextlib
from collections.abc import AsyncIterator, Callable
from types import ModuleType
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from reactor.testing import VirtualClock
    from reactor_handlers.pytest_plugin.holder import Holder

CLOCK: "pytest.StashKey[VirtualClock]" = pytest.StashKey()
_LOOP_SCOPES = ("function", "class", "module", "package", "session")
_ANYIO_FIXTURE = "_reactor_anyio"


def make_plugin(pytest_asyncio: ModuleType | None) -> ModuleType:
    """A plugin that holds the fixture under each of its names. `pytest_asyncio` is None if not loaded."""
    plugin = ModuleType("reactor_loops")
    setattr(plugin, _ANYIO_FIXTURE, pytest.fixture(_new_fixture_function(), name=_ANYIO_FIXTURE))
    if pytest_asyncio is not None:
        for scope in _LOOP_SCOPES:
            name = _asyncio_fixture_name(scope)
            setattr(
                plugin, name, pytest_asyncio.fixture(_new_fixture_function(), loop_scope=scope, name=name)
            )
    return plugin


def holder_for(request: pytest.FixtureRequest) -> "Holder":
    """Set up the fixture on this test's event loop, and return its `Holder`."""
    marker = request.node.get_closest_marker("asyncio")
    if marker:
        scope = marker.kwargs.get("loop_scope") or request.config.getini("asyncio_default_test_loop_scope")
        name = _asyncio_fixture_name(scope)
    elif "anyio_backend" in request.fixturenames:
        if request.getfixturevalue("anyio_backend_name") != "asyncio":
            pytest.skip("Reactor's virtual_time and hold are for asyncio")
        name = _ANYIO_FIXTURE
    else:
        advice = "mark it `asyncio` (with pytest-asyncio installed) or `anyio`"
        pytest.fail(f"virtual_time and hold need an async test that a plugin runs: {advice}", pytrace=False)
    holder: Holder = request.getfixturevalue(name)
    return holder


def _asyncio_fixture_name(scope: str) -> str:
    return f"_reactor_asyncio_{scope}"


def _new_fixture_function() -> Callable[[pytest.FixtureRequest], AsyncIterator["Holder"]]:
    """A new function each time, because pytest-asyncio stores the loop's scope on the function itself."""

    async def on_the_loop(request: pytest.FixtureRequest) -> AsyncIterator["Holder"]:
        """Install the test's virtual clock, if it has one, around a `Holder`."""
        from reactor_handlers.pytest_plugin.holder import Holder

        with request.node.stash.get(CLOCK, contextlib.nullcontext()):
            async with Holder() as holder:
                yield holder

    return on_the_loop
