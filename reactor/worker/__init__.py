"""What an outside engine, such as Temporal, needs to run an agent on many machines.

A `Run` is one session's deterministic half: it steps the core, and gives `Order`s. A `Worker` carries them
out, wherever the agent's code is. A `RemoteSession` is what users hold. The engine only keeps the `Run`
alive, sets its one timer, and carries bytes between the three; the conversation stays in the journal.

Workers and users reach a run by the engine's *link*, an object with two async methods. `post(request)` starts
the run if need be, calls its `admit` and `post`, and returns the ticket's `answer` once that is set.
`query(question)` returns what the run's `query` does, or None if it is not running.
"""

from reactor.worker.remote import RemoteSession, RemoteTurn
from reactor.worker.run import Run
from reactor.worker.wire import Order
from reactor.worker.worker import Worker

__all__ = ["Order", "RemoteSession", "RemoteTurn", "Run", "Worker"]
