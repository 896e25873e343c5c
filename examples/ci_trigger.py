"""A failed CI status reaches an agent in the middle of its turn, by a signed webhook.

A failed lint only notifies it. Failed tests interrupt it. The script plays the CI server too, in process:

    pip install 'agent-reactor[triggers]' httpx
    python examples/ci_trigger.py
"""

import hmac
import json
import secrets
import tempfile

import anyio
import httpx

from reactor import Agent, Reply, ToolCall
from reactor_handlers.triggers import Firing, Webhook, deliver

SECRET = secrets.token_bytes(32)


def on_status(status, headers):
    """Turns GitHub's `status` event into a message for the session that works on that branch."""
    if status.get("state") != "failure" or not status.get("branches"):
        return None
    return Firing(
        f"{status['context']} failed on {status['sha'][:7]}.",
        source="ci",
        session=status["branches"][0]["name"],
        when_busy="notify" if status["context"] == "lint" else "interrupt",
    )


async def report_failure(webhook, context):
    """Play the CI server: post a signed status that says this check failed."""
    status = {"state": "failure", "context": context, "sha": "4f2a9c1d", "branches": [{"name": "main"}]}
    body = json.dumps(status).encode()
    headers = {"X-Hub-Signature-256": f"sha256={hmac.digest(SECRET, body, 'sha256').hex()}"}
    async with httpx.AsyncClient(transport=httpx.ASGITransport(webhook), base_url="http://app") as client:
        response = await client.post("/", content=body, headers=headers)
        response.raise_for_status()


async def main(folder):
    deploying = anyio.Event()

    async def deploy() -> str:
        """Roll the branch out."""
        deploying.set()
        await anyio.sleep(600)
        return "deployed"

    async def model(request):  # Stands in for a real one.
        if request.messages[-1].source == "ci":
            return Reply("I have stopped the deploy, and will look at the failures.")
        return Reply(tool_calls=[ToolCall(name="deploy")])

    webhook = Webhook(SECRET, on_status)  # In a server: app.add_route("/ci", webhook)
    async with Agent(model, tools=[deploy]).sessions(folder) as sessions, anyio.create_task_group() as group:
        group.start_soon(deliver, webhook, sessions)
        async with sessions.open("main") as session:
            turn = await session.send("Deploy main.")
            await deploying.wait()

            await report_failure(webhook, "lint")
            print("after lint:", session.state)
            await report_failure(webhook, "tests")
            result = await turn.result()
            print("after tests:", result.outcome)
            await report_failure(webhook, "tests")  # A redelivery changes nothing.

            await session.wait_until_idle()
            for message in session.messages:
                print(f"{message.source or message.role}: {message.text or message.tool_calls[0].name}")
        group.cancel_scope.cancel()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        anyio.run(main, scratch)
