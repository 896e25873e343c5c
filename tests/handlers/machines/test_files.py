"""Machines from YAML, TOML and JSON."""

import sys
from pathlib import Path

import pytest

from reactor import Agent, BuildError, Reactor, ReactorWarning
from reactor_handlers.machines import find_machine, find_object, load_machine
from tests.handlers.machines import order
from tests.handlers.machines.order import ORDER, SAMPLES

FORMATS = ("yaml", "toml", "json")
ROWS = "transitions: [{from: a, event: go, to: a}]\n"


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write(name, content):
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return name

    return write


def mistakes(path, callbacks=None):
    with pytest.raises(BuildError) as raised:
        load_machine(path, callbacks)
    return list(raised.value.mistakes)


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize(
    "save",
    [
        str.encode,
        lambda text: text.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("initial", "Initial").replace("from", "FROM").encode(),
    ],
    ids=["clean", "windows", "utf-16", "capitals"],
)
def test_each_format_gives_the_table_that_python_builds_however_it_was_saved(write, suffix, save):
    text = (SAMPLES / f"order.{suffix}").read_text(encoding="utf-8")

    loaded = load_machine(write(f"order.{suffix}", save(text)), order)

    assert (loaded.name, loaded.initial, loaded.rows) == ("order", "new", ORDER.rows)
    assert list(loaded.states.values()) == list(ORDER.states.values())


async def test_a_loaded_machine_runs_its_callbacks():
    callbacks = {"add_item": order.add_item, "has_items": order.has_items, "charge": order.charge}
    async with Reactor(load_machine(SAMPLES / "order.yaml", callbacks), context=[]) as reactor:
        await reactor.send("add", "tea")
        await reactor.send("pay")

        assert await reactor.wait_for("packing") == "packing"
        assert reactor.context == ["tea"]


def test_words_that_yaml_takes_for_booleans_or_numbers_stay_names(write):
    text = (
        "initial: off\ntransitions:\n- {from: off, event: yes, to: 1.10}\n- {from: 1.10, event: no, to: off}"
    )

    assert load_machine(write("switch.yml", text)).run(["yes"]) == "1.10"


def test_a_number_with_an_exponent_is_a_duration(write):
    text = (SAMPLES / "order.json").read_text(encoding="utf-8").replace("2.5", "2.5E+00")

    assert load_machine(write("m.json", text)).states["paying"].timeout == 2.5


def test_yaml_anchors_and_merges_work(write):
    text = "initial: a\ntransitions:\n- &row {from: a, event: go, to: a}\n- {<<: *row, event: again}"

    assert load_machine(write("m.yaml", text)).events == ("go", "again")


def test_an_unbound_callback_is_an_error_only_when_it_is_called():
    machine = load_machine(SAMPLES / "order.yaml")

    with pytest.raises(BuildError, match=r"order.yaml, line 13: 'has_items' is not bound"):
        machine.run(["pay"])


def test_loading_runs_no_code(write):
    tagged = "initial: !!python/object/apply:os.mkdir [made]\n"
    named = "initial: a\ntransitions: [{from: a, event: go, guard: getcwd, update: 'os:mkdir'}]"

    assert (
        "line 1: the tag 'python/object/apply:os.mkdir' is not allowed"
        in mistakes(write("a.yaml", tagged))[0]
    )
    assert ["no callback is named" in each for each in mistakes(write("b.yaml", named), order)] == [
        True,
        True,
    ]
    assert not Path("made").exists()


def test_an_objects_methods_are_callbacks_and_its_properties_do_not_run(write):
    class Shop:
        def is_open(self, t):
            return True

        @property
        def stock(self):
            raise AssertionError

    path = write("m.yaml", "initial: a\ntransitions: [{from: a, event: go, to: a, guard: is_open}]")

    assert load_machine(path, Shop()).run(["go"]) == "a"


def test_every_mistake_is_reported_with_its_line_and_the_nearest_word(write):
    text = (SAMPLES / "order.yaml").read_text(encoding="utf-8")
    text = (
        text.replace("timeout: 10m", "timeot: 10m").replace("2.5s", "soon").replace("has_items", "has_item")
    )

    assert mistakes(write("m.yaml", text), order) == [
        "m.yaml, line 6: a state has no key 'timeot'; did you mean 'timeout'?",
        "m.yaml, line 8: 'soon' is not a duration of 0 s to 30 years, such as 2.5, 2.5s, 300ms or 10m",
        "m.yaml, line 13: no callback is named 'has_item'; did you mean 'has_items'?",
    ]


@pytest.mark.parametrize(
    ("suffix", "place"), [("yaml", "line 14"), ("toml", "at transitions[2]"), ("json", "at transitions[2]")]
)
def test_a_mistake_in_the_table_names_its_row_in_the_file(write, suffix, place):
    text = (SAMPLES / f"order.{suffix}").read_text(encoding="utf-8")
    before, _, after = text.partition("charged")

    [mistake] = mistakes(write(f"m.{suffix}", f"{before}charged{after.replace('packing', 'paking', 1)}"))

    assert mistake.startswith(f"m.{suffix}, {place}: ") and mistake.endswith("did you mean 'packing'?")


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
NAMES = f"[{', '.join(f's{n}' for n in range(200))}]"
BAD_FILES = [
    ("m.yaml", "", "is a mapping with `initial`"),
    ("m.yaml", "- a\n- b", "is a mapping with `initial`"),
    ("m.yaml", ROWS, "there is no initial state"),
    ("m.yaml", ROWS + "initial: b", "line 2: the initial state 'b' is not defined"),
    ("m.yaml", "initial: a\ninitial: b", "line 2: 'initial' is given twice"),
    ("m.json", '{"initial": "a", "states": {"a": {}, "a": {}}}', "at states.a: state 'a' is defined 2 times"),
    ("m.yaml", "initial: a\ntransitions: [{from: a, on: go}]", "no key 'on'; did you mean 'event'"),
    ("m.yaml", "initial: a\ntransitions: [{from: a}]", "line 2: a row needs `event`"),
    ("m.yaml", "initial: a\ntransitions: [a go b]", "a row is a mapping"),
    ("m.yaml", "initial: a\ntransitions: {a: b}", "transitions is a list"),
    ("m.yaml", "initial: [a]", "expected a name, found a list"),
    ("m.yaml", "initial: a\nstates: {a: {final: maybe}}", "expected true or false, found 'maybe'"),
    ("m.yaml", "initial: a\n\tstates:", "line 2: not valid YAML"),
    ("m.yaml", "initial: \x00a", "not valid YAML"),
    ("m.json", '{\n"initial": "a",}', "line 2: not valid JSON"),
    ("m.toml", 'initial = "a"\nstates = ', "not valid TOML"),
    ("m.yaml", "initial: a\nname: café".encode("cp1252"), "line 2: this is not UTF-8"),
    ("m.yaml", "states: &loop {a: {states: *loop}}", "refers to itself"),
    ("m.json", "[" * 100_000, "nested too deeply"),
    ("m.yaml", BOMB, "at most 50,000 values"),
    ("m.yaml", f"transitions: [{{from: {NAMES}, event: {NAMES}}}]", "at most 10,000 rows"),
    ("m.json", " " * 1_000_001, "at most 1,000,000 bytes"),
    ("m.ymal", "initial: a", "did you mean '.y"),
]


@pytest.mark.parametrize(("name", "content", "words"), BAD_FILES, ids=[words for *_, words in BAD_FILES])
def test_a_bad_file_is_refused_with_its_name_and_the_cause(write, name, content, words):
    [mistake] = mistakes(write(name, content))

    assert mistake.startswith(name) and words in mistake


def test_an_unreachable_state_is_a_warning_with_its_line(write):
    with pytest.warns(ReactorWarning, match="m.yaml, line 4: state 'b' is unreachable"):
        load_machine(write("m.yaml", f"initial: a\nstates:\n- a\n- b\n{ROWS}"))


def test_a_machine_is_found_in_a_file_a_module_a_script_or_an_agent(write):
    write("shop_agent.py", "from reactor import FIVE_ROWS, Agent\nagent = Agent(print)")

    assert find_machine(str(SAMPLES / "order.toml"), order.__name__).rows == ORDER.rows
    assert find_machine(f"{order.__name__}:ORDER") is ORDER
    assert find_machine("shop_agent.py:agent") is Agent.machine
    assert find_object("shop_agent:agent") is find_object("shop_agent.py:agent")


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ("reactor:FIVE_ROW", "did you mean 'FIVE_ROWS'"),
        ("reactor", "as in reactor:FIVE_ROWS"),
        ("reactor:Limits", "not a Machine or an Agent"),
        ("no_such_module:x", "No module named 'no_such_module'"),
        ("missing.py:x", "no such file"),
        ("broken.py:x", "broken.py could not be imported: ZeroDivisionError"),
    ],
)
def test_what_is_not_a_machine_is_refused_with_the_reason(write, spec, words):
    write("broken.py", "1 / 0")

    with pytest.raises(BuildError, match=words):
        find_machine(spec)
