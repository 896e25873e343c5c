"""The pure core: from a snapshot and an event to the next snapshot, with effects as data.

It has no clock, randomness or I/O. The live loop, replay, the checker and workers all use it.
"""

from reactor.core.snapshot import Job, Plan, PlannedMachine, Snapshot, Step, Timer
from reactor.core.stepping import begin, halt, resolve, skip, step

__all__ = [
    "Job", "Plan", "PlannedMachine", "Snapshot", "Step", "Timer", "begin", "halt", "resolve", "skip", "step",
]  # fmt: skip
