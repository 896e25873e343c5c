"""Runs drawn as lanes over time."""
