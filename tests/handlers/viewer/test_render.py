import json
import re

import pytest

from reactor_handlers.logs import LogError, Report, replay
from reactor_handlers.viewer import render
from tests.handlers.viewer.journals import incident, record


@pytest.fixture
def journal(tmp_path):
    return record(incident, tmp_path / "incident.jsonl")


def bars(report):
    """Each bar of the timeline: its lane, label, seconds and status."""
    [session] = json.loads(re.search(r'type="application/json">(.*?)</script>', render(report))[1])[
        "sessions"
    ]
    times = [step["time"] for step in session["steps"]]
    return [
        (bar["lane"], bar["label"], round(times[bar["last"]] - times[bar["first"]], 2), bar["status"])
        for bar in session["spans"]
    ]


def test_the_lanes_hold_each_piece_of_work_with_its_length_and_end(journal):
    assert [bar for bar in bars(replay(journal, steps=True)) if bar[2]] == [
        ("model", "model", 3.4, ""),
        ("tool", "error_rate", 3.1, ""),
        ("tool", "recent_deploys", 4.6, ""),
        ("tool", "search_logs", 8, "timeout"),
        ("model", "model", 1.8, "failed"),
        ("wait", "back-off", 4, ""),
        ("model", "model", 4.2, ""),
        ("wait", "approval: roll_back", 9, ""),
        ("tool", "roll_back", 6.2, ""),
        ("model", "model", 3, ""),
        ("wait", "idle", 1500, ""),
        ("model", "model", 2.6, ""),
        ("tool", "error_rate", 3.1, ""),
        ("tool", "search_logs", 5.8, "unknown"),
        ("model", "model", 3.8, ""),
    ]


def test_a_call_that_the_log_leaves_open_is_shown_as_unfinished(journal):
    journal.write_bytes(b"".join(journal.read_bytes().splitlines(keepends=True)[:6]))
    assert ("tool", "search_logs", 4.6, "unfinished") in bars(replay(journal, steps=True))


def test_the_page_does_not_tell_where_the_log_was_kept(journal):
    assert journal.parent.name not in render(replay(journal, steps=True))


def test_a_report_without_steps_or_sessions_is_refused(journal):
    with pytest.raises(LogError, match="steps=True"):
        render(replay(journal))
    with pytest.raises(LogError, match="no session"):
        render(Report())
