"""Runs a recorded session again on the live loop."""
