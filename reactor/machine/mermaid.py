"""Draws a table as a Mermaid state diagram."""

import re
from collections.abc import Iterator
from typing import Any

from reactor.machine.parts import name_of
from reactor.machine.table import Machine


def to_mermaid(machine: Machine[Any]) -> str:
    # Names appear only as escaped labels, so that no name can be read as Mermaid syntax.
    ids = {name: f"s{index}" for index, name in enumerate(machine.states)}

    def declare(parent: str | None, indent: str) -> Iterator[str]:
        for state in machine.states.values():
            if state.parent == parent:
                yield f'{indent}state "{_escape(state.name)}" as {ids[state.name]}'
                if children := list(declare(state.name, indent + "    ")):
                    yield from (f"{indent}state {ids[state.name]} {{", *children, f"{indent}}}")

    lines = ["stateDiagram-v2", *declare(None, "    "), f"    [*] --> {ids[machine.initial]}"]
    for row in machine.rows:
        label = _escape(row.event) + (f" [{_escape(name_of(row.guard))}]" if row.guard else "")
        lines.append(f"    {ids[row.source]} --> {ids[row.target or row.source]}: {label}")
    lines += [f"    {ids[state.name]} --> [*]" for state in machine.states.values() if state.final]
    return "\n".join(lines) + "\n"


def _escape(text: str) -> str:
    return re.sub(r"[^\w .,-]", lambda match: f"#{ord(match[0])};", text)
