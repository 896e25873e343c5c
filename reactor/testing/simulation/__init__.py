"""Runs scenarios on the real loop, with faults injected. Start with `simulator.py`."""
