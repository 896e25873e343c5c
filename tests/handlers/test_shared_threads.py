"""A user's sync function starts even while the host has taken all of anyio's shared threads."""

import anyio
import pytest

from reactor import Agent
from reactor.testing import ScriptedModel
from reactor_handlers.children import as_execute
from reactor_handlers.hooks import permissions, verifier
from tests.handlers.children.test_as_execute import around, finish
from tests.handlers.children.test_as_tool import one_round


@pytest.fixture
async def no_shared_thread_is_free():
    limiter = anyio.to_thread.current_default_thread_limiter()
    borrowers = [object() for _ in range(int(limiter.available_tokens))]
    for borrower in borrowers:
        limiter.acquire_on_behalf_of_nowait(borrower)
    yield
    for borrower in borrowers:
        limiter.release_on_behalf_of(borrower)


async def test_a_sync_check_does_not_wait_for_a_shared_thread(no_shared_thread_is_free):
    agent = Agent(ScriptedModel("Done."), hooks=[verifier(lambda reply: True, timeout=20)])
    assert (await agent.run("go")).outcome == "done"


async def test_a_sync_approver_does_not_wait_for_a_shared_thread(no_shared_thread_is_free):
    async def pay() -> str:
        return "paid"

    clerk = Agent(one_round("pay"), tools=[pay], hooks=[permissions()])
    execute = as_execute(clerk, "go", "done", approver=lambda approval: True)
    assert await finish(around(execute, timeout=20)) == ["done", "paid"]
