import asyncio
import os

import pytest

from tests.strict_server import APIS, StrictServer


@pytest.fixture(autouse=True)
def no_real_provider(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith(("OPENAI_", "ANTHROPIC_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("ANTHROPIC_CONFIG_DIR", str(tmp_path))


@pytest.fixture(params=APIS)
def api(request):
    return request.param


@pytest.fixture
def server():
    with StrictServer("Hello.") as server:
        yield server


@pytest.fixture
async def skip_time(monkeypatch):
    """Moves the loop's clock on when told to. A virtual clock would also jump during real I/O."""
    loop, skipped = asyncio.get_running_loop(), 0
    real_time = loop.time
    monkeypatch.setattr(loop, "time", lambda: real_time() + skipped)

    async def skip(seconds):
        nonlocal skipped
        skipped += seconds
        for _ in range(10):
            await asyncio.sleep(0)

    return skip
