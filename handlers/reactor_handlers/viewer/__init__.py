"""Draws a replay's report as one self-contained HTML page."""

from reactor_handlers.viewer.page import render

__all__ = ["render"]
