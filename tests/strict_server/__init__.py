"""A loopback server for the three model APIs, which refuses what each provider would refuse."""

from tests.strict_server.answers import Answer, Failure, Stream
from tests.strict_server.server import APIS, StrictServer, refusals

__all__ = ["APIS", "Answer", "Failure", "Stream", "StrictServer", "refusals"]
