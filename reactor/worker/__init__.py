"""What an outside engine, such as Temporal, needs to run an agent on many machines.

A `Run` is one session's deterministic half: it steps the core, and gives `Order`s. A `Worker` carries them
out, wherever the agent's code is. A `RemoteSession` is what users hold. The engine only keeps the `Run`
alive, sets its one timer, and carries bytes between the three; the conversation stays in the journal.
"""

from reactor.worker.remote import RemoteSession, RemoteTurn
from reactor.worker.run import Run
from reactor.worker.wire import Link, Order, Ticket
from reactor.worker.worker import Worker

__all__ = ["Link", "Order", "RemoteSession", "RemoteTurn", "Run", "Ticket", "Worker"]
