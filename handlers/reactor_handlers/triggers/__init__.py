"""Starts turns from outside events. A trigger is any async iterable of text or `Firing`s."""

from reactor_handlers.triggers.chain import results
from reactor_handlers.triggers.file_watch import files
from reactor_handlers.triggers.firing import Firing, deliver
from reactor_handlers.triggers.schedules import schedule
from reactor_handlers.triggers.webhook import Webhook

__all__ = ["Firing", "Webhook", "deliver", "files", "results", "schedule"]
