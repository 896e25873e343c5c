"""Runs scenarios on the real loop: once, at every point, or at random."""
