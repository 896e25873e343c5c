import asyncio
import contextlib
import hmac
from datetime import UTC, datetime, timedelta

import anyio
import httpx
import pytest
import standardwebhooks
from starlette.applications import Starlette
from starlette.routing import Route

from reactor import Agent, BuildError, Limits, ReactorWarning, load
from reactor.testing import ScriptedModel
from reactor_handlers.triggers import Firing, Webhook, deliver

SECRET = "whsec_c2VjcmV0IGZvciB0ZXN0cw=="
BODY = b'{"session": "a"}'


def signed(body, secret=SECRET):
    return {"X-Hub-Signature-256": f"sha256={hmac.new(secret.encode(), body, 'sha256').hexdigest()}"}


async def by_session(body, headers):
    return Firing("News.", session=body["session"]) if body else None


def client_of(webhook):
    app = Starlette(routes=[Route("/", webhook)])
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://app")


@pytest.fixture
def serving(clock, tmp_path):
    @contextlib.asynccontextmanager
    async def serve(message=by_session, session="a", **options):
        async def post(body, headers=None):
            headers = signed(body) if headers is None else headers
            return (await client.post("/", content=body, headers=headers)).status_code

        webhook = Webhook(SECRET, message, **options)
        agent = Agent(ScriptedModel("Noted.", delay=5, repeat=True), limits=Limits(max_queued=2))
        async with agent.sessions(tmp_path) as sessions:
            delivering = asyncio.create_task(deliver(webhook, sessions, session=session))
            async with client_of(webhook) as client:
                yield post
            assert delivering.cancel()

    return serve


async def test_a_delivery_is_journalled_before_it_is_answered(serving, tmp_path):
    async with serving(None) as post:
        assert await post(BODY) == 202
        assert b"message_accepted" in (tmp_path / "a.jsonl").read_bytes()
    message = load(tmp_path / "a.jsonl").messages[0]
    assert (message.text, message.source) == (BODY.decode(), "webhook")


async def test_redeliveries_start_no_second_turn_whatever_their_unsigned_headers(serving, tmp_path):
    for _ in range(2):
        async with serving() as post:
            posts = [post(BODY, signed(BODY) | {"X-GitHub-Delivery": str(number)}) for number in range(5)]
            assert await asyncio.gather(*posts) == [202] * 5
    assert len(load(tmp_path / "a.jsonl").results) == 1


@pytest.mark.parametrize(
    "headers",
    [
        {},
        signed(BODY, "other"),
        signed(BODY + b" "),
        *({"X-Hub-Signature-256": v} for v in ("sha256=", b"\xe9")),
    ],
)
async def test_a_bad_signature_is_refused_before_the_hosts_code_sees_the_body(serving, headers):
    seen = []
    async with serving(lambda *given: seen.append(given)) as post:
        assert await post(BODY, headers) == 401
    assert seen == []


async def test_a_body_past_the_limit_is_refused_without_reading_the_rest(serving):
    sent = []

    async def endless():
        while True:
            sent.append(10)
            yield b" " * 10

    async with serving(max_body=100) as post:
        assert [await post(BODY.ljust(size)) for size in (100, 101)] == [202, 413]
        assert (await post(endless(), {"Content-Length": "9" * 5000}), sum(sent)) == (413, 0)
        assert (await post(endless(), {}), sum(sent)) == (413, 110)


async def test_a_body_that_trickles_is_given_up_on(serving):
    async def trickle():
        while True:
            yield b" "
            await anyio.sleep(1)

    async with serving() as post:
        assert await post(trickle(), {}) == 408


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"", 400),
        (b"a=1", 400),
        (b"\xff", 400),
        (b"[" * 100_000, 400),
        (b"{}", 200),
        (b"\xef\xbb\xbf" + BODY, 202),
    ],
    ids=["empty", "form", "binary", "deep", "ignored", "bom"],
)
async def test_a_signed_body_is_answered_for_what_it_is(serving, body, status):
    async with serving() as post:
        assert await post(body) == status


async def test_a_message_that_is_not_journalled_is_never_answered_as_accepted(serving, tmp_path):
    (tmp_path / "bad.jsonl").write_bytes(b"rubbish\n")
    async with serving() as post:
        with pytest.warns(ReactorWarning):
            assert [await post(b'{"session": "%s"}' % id) for id in (b"bad", b"", b"good")] == [503, 422, 202]


async def test_one_sessions_full_queue_holds_up_no_other(serving, clock):
    async with serving() as post:
        with pytest.warns(ReactorWarning, match="queue of session 'a' is full"):
            statuses = [await post(b'{"session": "a", "n": %d}' % n) for n in range(4)]
        assert (statuses, await post(b'{"session": "b"}'), clock.now) == ([202, 202, 202, 503], 202, 0)


async def test_a_delivery_that_names_no_session_does_not_stop_the_trigger(serving):
    async with serving(session=None) as post:
        with pytest.warns(ReactorWarning, match="give each Firing a session"):
            assert [await post(body) for body in (b'{"session": null}', BODY)] == [422, 202]


async def test_with_nobody_delivering_the_sender_is_told_to_try_again(clock):
    async with client_of(Webhook(SECRET)) as client:
        assert (await client.post("/", content=BODY, headers=signed(BODY))).status_code == 503
        assert (await client.get("/")).status_code == 405


async def test_standard_webhooks_are_told_apart_by_their_signed_id_and_refused_when_old(serving, tmp_path):
    def headers(id, minutes_ago=0):
        time = datetime.now(UTC) - timedelta(minutes=minutes_ago)
        signature = standardwebhooks.Webhook(SECRET).sign(id, time, BODY)
        return {
            "webhook-id": id,
            "webhook-timestamp": str(int(time.timestamp())),
            "webhook-signature": signature,
        }

    async with serving(scheme="standard") as post:
        assert [await post(BODY, each) for each in (headers("1"), headers("1", 1), headers("2"))] == [202] * 3
        for bad in (headers("3", 10), headers("3") | {"webhook-id": "4"}, signed(BODY)):
            assert await post(BODY, bad) == 401
    assert len(load(tmp_path / "a.jsonl").results) == 2


@pytest.mark.parametrize(("secret", "scheme"), [("", "github"), (None, "github"), ("whsec_", "standard")])
def test_there_is_no_webhook_without_a_secret(secret, scheme):
    with pytest.raises(BuildError, match="secret"):
        Webhook(secret, scheme=scheme)
