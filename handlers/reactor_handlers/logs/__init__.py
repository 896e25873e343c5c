"""Reads any agent's log: checks it, says what happened, repairs it, and runs it again."""

from reactor_handlers.logs.options import Fields
from reactor_handlers.logs.playing.differences import Difference
from reactor_handlers.logs.playing.fork import fork
from reactor_handlers.logs.playing.playback import Playback, playback, what_if
from reactor_handlers.logs.repairing.mending import Change, Repaired, repair
from reactor_handlers.logs.replaying import replay
from reactor_handlers.logs.report import Finding, LogError, Problem, Report, SessionReport, Step

__all__ = [
    "Change",
    "Difference",
    "Fields",
    "Finding",
    "LogError",
    "Playback",
    "Problem",
    "Repaired",
    "Report",
    "SessionReport",
    "Step",
    "fork",
    "playback",
    "repair",
    "replay",
    "what_if",
]
