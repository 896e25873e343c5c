"""Reads any agent's log: checks it, says what happened, repairs it, and runs it again."""

from reactor_handlers.logs.options import Fields
from reactor_handlers.logs.replaying import replay
from reactor_handlers.logs.report import Finding, LogError, Problem, Report, SessionReport, Step

__all__ = ["Fields", "Finding", "LogError", "Problem", "Report", "SessionReport", "Step", "replay"]
