"""Scenarios and playback read a recording alike, and so do timelines and the viewer."""

import subprocess
import sys

import pytest

from reactor.testing import Scenario, simulate, timeline
from reactor_handlers.logs import playback, replay
from tests.handlers.viewer.journals import incident, record
from tests.handlers.viewer.test_render import bars
from tests.testing.three_rounds import PLAIN


def story(messages):
    return [(message.role, message.text, message.status) for message in messages]


@pytest.mark.parametrize(
    "fault",
    [
        {"do": "interrupt", "at": 1.5},
        {"do": "message", "at": 1.5, "when_busy": "interrupt"},
        {"do": "news", "at": 1.5},
        {"do": "hang", "at": "before tool 1"},
        {"do": "fail", "at": "during model 2"},
        {"do": "crash", "at": 1.5, "takes": 30},
    ],
    ids=lambda fault: fault["do"],
)
async def test_a_scenario_and_a_playback_of_one_journal_give_its_conversation(fault):
    run = simulate(PLAIN.replace(faults=[fault]))
    simulated = simulate(Scenario.from_journal(run.journal))
    played = await playback(run.journal)
    assert story(simulated.messages) == story(played.messages) == story(run.messages)


def test_a_timeline_and_the_viewer_give_each_job_the_same_length(tmp_path):
    journal = record(incident, tmp_path / "incident.jsonl")
    in_timeline = [
        (span.lane, round(span.end - span.start, 2))
        for span in timeline(journal).spans
        if span.lane != "approval" and not span.lane.endswith("(hooks)")
    ]
    in_viewer = [
        (label, seconds) for lane, label, seconds, _ in bars(replay(journal, steps=True)) if lane != "wait"
    ]
    assert in_timeline == in_viewer != []


def test_reading_logs_does_not_import_the_test_tools():
    code = "import sys, reactor_handlers.logs; assert 'reactor.testing' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
