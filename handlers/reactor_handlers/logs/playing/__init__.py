"""Runs a recorded session again on the live loop.

`playback.py` has the entry points. `script.py` turns a recording into inputs and responses, `driver.py` feeds
those to a live session in the recorded order, and `differences.py` compares the new run with the old.
`fork.py` continues a recording with the real model and tools instead.
"""
