"""The pytest plugin, as a user's suite meets it."""

import subprocess
import sys

import pytest

PRELUDE = """
import asyncio, pytest, pytest_asyncio
from reactor import Agent, Machine, Reactor, ToolCall
from reactor.testing import ScriptedModel

async def nap(seconds: int) -> str:
    await asyncio.sleep(seconds)
    return "rested"

def agent():
    return Agent(ScriptedModel(ToolCall("c1", "nap", {"seconds": 3600}), "Done."), tools=[nap])
"""
ASYNCIO_ONLY = ("-p", "no:anyio")


@pytest.fixture
def run(pytester):
    def run(tests, *options):
        pytester.makeini("[pytest]\nasyncio_default_fixture_loop_scope = function")
        pytester.makepyfile(PRELUDE + tests)
        others = ("-p", "no:hypothesispytest", "-p", "no:cacheprovider", "-p", "no:timeout")
        return pytester.runpytest_inprocess("--strict-markers", *others, *options)

    return run


@pytest.mark.parametrize(
    ("mark", "fixture", "options"),
    [
        ("pytest.mark.asyncio", "pytest_asyncio.fixture", ASYNCIO_ONLY),
        ("[]", "pytest.fixture", (*ASYNCIO_ONLY, "--asyncio-mode=auto")),
        (
            "pytest.mark.asyncio(loop_scope='module')",
            "pytest_asyncio.fixture(loop_scope='module')",
            ASYNCIO_ONLY,
        ),
        ("pytest.mark.anyio", "pytest.fixture", ("-p", "no:asyncio")),
    ],
)
def test_tests_and_their_fixtures_run_on_virtual_time_and_hold_sessions(run, mark, fixture, options):
    tests = f"""
pytestmark = {mark}

@pytest.fixture
def anyio_backend():
    return "asyncio"

@{fixture}
async def session(hold):
    await asyncio.sleep(1000)
    yield await hold(agent().session())
    await asyncio.sleep(1000)

async def test_by_fixture(session, virtual_time):
    result = await (await session.send("Rest.")).result()
    assert result.messages[2].status == "timeout"
    assert virtual_time.now == 1600

@pytest.mark.virtual_time
async def test_by_marker(session):
    assert (await (await session.send("Rest.")).result()).outcome == "done"

async def test_the_next_test_is_on_real_time():
    # A virtual clock stands still unless every task waits.
    began = asyncio.get_running_loop().time()
    assert any(asyncio.get_running_loop().time() != began for _ in range(1_000_000))
"""
    run(tests, *options).assert_outcomes(passed=3)


def test_a_held_session_is_stopped_rather_than_waited_for(run):
    tests = """
sessions = []

@pytest.mark.asyncio
async def test_leaves_a_turn_running(hold):
    sessions.append(await hold(agent().session()))
    await sessions[0].send("Rest.")
    await asyncio.sleep(0.01)

def test_it_was_interrupted():
    assert sessions[0].messages[-1].status == "unknown"
"""
    run(tests).assert_outcomes(passed=2)


def test_a_held_block_that_fails_to_open_or_fails_later_fails_the_test(run):
    tests = """
pytestmark = [pytest.mark.asyncio, pytest.mark.virtual_time]

async def test_opening(hold, tmp_path):
    (tmp_path / "chat.jsonl").write_text("not a journal\\nat all\\n")
    await hold(agent().session(journal=tmp_path / "chat.jsonl"))

async def test_later(hold):
    async def work(t):
        raise OSError("the pump broke")
    table = Machine.builder().initial("a").state("a", execute=work).on("a", "again", "a").build()
    await hold(Reactor(table))
    await asyncio.sleep(1)
"""
    result = run(tests)

    result.assert_outcomes(passed=1, failed=1, errors=1)
    result.stdout.fnmatch_lines(["*OSError: the pump broke", "*JournalError*chat.jsonl*"])


def test_a_failure_prints_the_timeline_of_a_session_with_no_journal(run):
    tests = """
@pytest.mark.asyncio
@pytest.mark.virtual_time
async def test_fails():
    assert (await agent().run("Rest.")).outcome == "timeout"
"""
    run(tests).stdout.fnmatch_lines(["*- Reactor timeline -*", "*nap*timeout*"])


def test_a_sync_test_runs_its_own_loop_on_the_clock(run):
    tests = """
def test_sync(virtual_time):
    assert virtual_time.run(agent().run, "Rest.").outcome == "done"
    assert virtual_time.now == 600
"""
    run(tests).assert_outcomes(passed=1)


def test_the_rows_that_the_suite_never_took_are_listed(run):
    tests = """
def door():
    rows = {("shut", "open"): "ajar", ("ajar", "close"): "shut", ("shut", "kick"): "ajar"}
    return Machine("shut", rows, name="door")

@pytest.mark.asyncio
@pytest.mark.parametrize("events", [["open"], ["open", "close"]])
async def test_door(events):
    async with Reactor(door()) as reactor:
        for event in events:
            await reactor.send(event)

def test_a_dry_run_does_not_count():
    door().run(["kick"])
"""
    result = run(tests, "--reactor-rows")

    result.stdout.fnmatch_lines(["door: 2 of 3 rows taken", "  never: shut --kick--> ajar"], consecutive=True)


def test_a_test_that_does_not_ask_gets_nothing(run):
    tests = """
@pytest.mark.asyncio
async def test_fails(request):
    assert not [name for name in request.fixturenames if "reactor" in name]
    await Agent(ScriptedModel("Hello.")).run("Hi.")
    raise ValueError("as planned")
"""
    result = run(tests)

    result.stdout.fnmatch_lines(["E*ValueError: as planned"])
    result.stdout.no_fnmatch_line("*Reactor timeline*")
    result.stdout.no_fnmatch_line("*Reactor rows*")


def test_a_suite_that_does_not_use_reactor_never_imports_it(pytester):
    pytester.makepyfile("""
        import sys

        def test_imports():
            assert "reactor_handlers.pytest_plugin" in sys.modules
            assert not {"reactor", "anyio", "msgspec", "pytest_asyncio"} & set(sys.modules)
    """)
    options = ["--disable-plugin-autoload", "-p", "reactor_handlers.pytest_plugin"]
    done = subprocess.run([sys.executable, "-m", "pytest", *options], capture_output=True, text=True)

    assert done.returncode == 0, done.stdout
