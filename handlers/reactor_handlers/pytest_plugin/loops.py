"""Gets onto the event loop that a test runs on, whether pytest-asyncio or anyio's plugin provides it."""

import contextlib
from collections.abc import AsyncIterator
from types import ModuleType
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from reactor.testing import VirtualClock
    from reactor_handlers.pytest_plugin.holding import Holder

CLOCK: "pytest.StashKey[VirtualClock]" = pytest.StashKey()
_LOOP_SCOPES = ("function", "class", "module", "package", "session")


def fixtures(pytest_asyncio: ModuleType | None) -> ModuleType:
    """A plugin with the one async fixture, once for each loop that a test may ask for."""

    def make() -> object:
        async def on_the_loop(request: pytest.FixtureRequest) -> AsyncIterator["Holder"]:
            from reactor_handlers.pytest_plugin.holding import Holder

            with request.node.stash.get(CLOCK, contextlib.nullcontext()):
                async with Holder() as holder:
                    yield holder

        return on_the_loop

    plugin = ModuleType("reactor_loops")
    vars(plugin)["_reactor_anyio"] = pytest.fixture(make(), name="_reactor_anyio")  # type: ignore[call-overload]
    for scope in _LOOP_SCOPES if pytest_asyncio else ():
        name = f"_reactor_asyncio_{scope}"
        vars(plugin)[name] = vars(pytest_asyncio)["fixture"](make(), loop_scope=scope, name=name)
    return plugin


def holder_for(request: pytest.FixtureRequest) -> "Holder":
    if marker := request.node.get_closest_marker("asyncio"):
        scope = marker.kwargs.get("loop_scope") or request.config.getini("asyncio_default_test_loop_scope")
        name = f"_reactor_asyncio_{scope}"
    elif "anyio_backend" in request.fixturenames:
        if request.getfixturevalue("anyio_backend_name") != "asyncio":
            pytest.skip("Reactor's virtual_time and hold are for asyncio")
        name = "_reactor_anyio"
    else:
        how = "mark it `asyncio` (with pytest-asyncio installed) or `anyio`"
        pytest.fail(f"virtual_time and hold need an async test that a plugin runs: {how}", pytrace=False)
    holder: Holder = request.getfixturevalue(name)
    return holder
