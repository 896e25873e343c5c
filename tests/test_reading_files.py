"""Every kind of file is decoded in the same way, and both kinds of YAML file go through one loader."""

import gzip
import io

import pytest

from reactor import BuildError
from reactor.testing import Scenario
from reactor_handlers.logs import replay
from reactor_handlers.machines import load_machine

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]
WORDS = "Grüße 你好 😀"


@pytest.fixture
def saved(tmp_path):
    def save(text, encoding="utf-8"):
        path = tmp_path / "file.yaml"
        path.write_bytes(text.encode(encoding))
        return path

    return save


def one_row(state):
    return f"initial: {state}\ntransitions: [{{from: {state}, event: go}}]\n"


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_each_kind_of_file_reads_in_each_encoding(saved, encoding):
    log = f'{{"role": "user", "content": "{WORDS}"}}\n'.encode(encoding)

    assert Scenario.load(saved(f"script: [user: {WORDS}]", encoding)).script[0].text == WORDS
    assert load_machine(saved(one_row(WORDS), encoding)).initial == WORDS
    for content in (log, gzip.compress(log)):
        assert replay(io.BytesIO(content), steps=True).only().messages[0].text == WORDS


def test_a_run_of_zeros_does_not_change_how_the_rest_of_a_log_reads():
    line = f'{{"role": "user", "content": "{WORDS}"}}\n'.encode()

    session = replay(io.BytesIO(line + bytes(300) + b"\n" + line), steps=True).only()

    assert [message.text for message in session.messages] == [WORDS, WORDS]


@pytest.mark.parametrize("load", [Scenario.load, load_machine])
@pytest.mark.parametrize(
    ("text", "words"),
    [("a: b\nc: café\n", "line 2: this is not UTF-8"), ("a: b\nc: d: e", "line 2: not valid YAML")],
)
def test_both_kinds_of_yaml_file_name_the_line_that_cannot_be_read(saved, load, text, words):
    with pytest.raises(BuildError, match=words):
        load(saved(text, "cp1252"))


@pytest.mark.parametrize("word", ["yes", "no", "on", "off", "NO", "12:30", "010", "2024-01-31", "="])
def test_a_word_that_yaml_1_1_would_convert_is_text_in_both(saved, word):
    assert Scenario.load(saved(f"context: {word}")).context == word
    assert load_machine(saved(one_row(word))).initial == word


def test_an_odd_spelling_of_null_is_a_name_in_a_machine_file(saved):
    assert load_machine(saved(one_row("nULL"))).initial == "nULL"


def test_each_kind_of_yaml_file_has_its_own_size_limit(saved):
    hundred_thousand = f"[&a [{'x, ' * 999}x], {'*a, ' * 98}*a]"

    assert len(Scenario.load(saved(f"context: {hundred_thousand}")).context) == 100
    with pytest.raises(BuildError, match="at most 50,000 values"):
        load_machine(saved(f"description: {hundred_thousand}"))
