"""Puts the page together: its markup, styles, scripts and data, in one file that loads nothing."""

import base64
import hashlib
import html
import json
from importlib import resources
from pathlib import PurePath
from string import Template

from reactor_handlers.logs import LogError, Report
from reactor_handlers.viewer.outline import Outlines
from reactor_handlers.viewer.sessions import session_data

# They share one scope, and each uses only those before it.
SCRIPTS = ("text.js", "axis.js", "timeline.js", "diagram.js", "events.js", "conversation.js", "page.js")


def render(report: Report) -> str:
    """The text of a page that shows a report, to be saved as UTF-8.

    Args:
        report: From `replay(..., steps=True)`.

    Raises:
        LogError: The report has no session, or was made without its steps.
    """
    if not report.sessions:
        raise LogError("the report has no session to show")
    if any(session.events and not session.steps for session in report.sessions):
        raise LogError("the page needs each session's steps; pass replay(..., steps=True)")
    files = {session.file for session in report.sessions}
    title = f"{len(files)} files" if len(files) > 1 else PurePath(report.sessions[0].file).name
    outlines = Outlines()
    sessions = [session_data(session, outlines, len(files) > 1) for session in report.worst_first()]
    data = {"sessions": sessions, "diagrams": outlines.drawn, "warnings": _warnings(report)}
    style, script = _source("page.css") + _source("diagram.css"), "\n".join(map(_source, SCRIPTS))
    return Template(_source("page.html")).substitute(
        title=html.escape(title).encode("utf-8", "replace").decode(),
        # Even if a log's text did become markup, it could run nothing and reach nothing.
        policy=f"default-src 'none'; img-src data:; style-src {_hash(style)}; script-src {_hash(script)}",
        style=style,
        script=script,
        # With no "<" in it, no text can end the element that holds it.
        data=json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
    )


def _warnings(report: Report) -> list[str]:
    """A page gets passed on, so it names its logs without their folders."""
    warnings = [*report.errors, *report.warnings]
    for file in {session.file for session in report.sessions} if warnings else ():
        warnings = [warning.replace(file, PurePath(file).name) for warning in warnings]
    return warnings


def _source(name: str) -> str:
    return (resources.files("reactor_handlers.viewer") / "static" / name).read_text(encoding="utf-8")


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
