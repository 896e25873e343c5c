"""The functions that the sample machine files name, and the same table in Python."""

from os import getcwd  # noqa: F401 - an import, which a machine file must not be able to name
from pathlib import Path

from reactor import Machine

SAMPLES = Path(__file__).parent / "samples"


def add_item(t):
    return [*t.context, t.data]


def has_items(t):
    return bool(t.context)


async def charge(t):
    return "charged"


def at_most_two(run):
    return len(run.context) <= 2


EMPTY = []
ORDER = (
    Machine.builder("order")
    .initial("new")
    .state("new")
    .state("open", timeout=600)
    .state("paying", parent="open", execute=charge, timeout=2.5, idempotent=True)
    .state("packing", parent="open")
    .state("shipped", final=True)
    .on("new", "add", update=add_item)
    .on("new", "pay", "open", guard=has_items)
    .on("paying", "charged", "packing")
    .on("open", ["timeout", "failed"], "new")
    .on("packing", "packed", "shipped")
    .build()
)
