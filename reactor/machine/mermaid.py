"""Draws a table as a Mermaid state diagram."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from reactor.machine.table import Machine
from reactor.machine.types import Row, name_of


def to_mermaid(machine: Machine[Any], path: Sequence[Row] | None = None) -> str:
    # Names appear only as escaped labels, so that no name can be read as Mermaid syntax.
    ids = {name: f"s{index}" for index, name in enumerate(machine.states)}
    parents = {state.parent for state in machine.states.values()}
    taken = Counter(map(id, path or ()))
    labels: dict[tuple[str, str], list[str]] = {}
    for row in machine.rows:
        label = _escape(row.event) + (f" [{_escape(name_of(row.guard))}]" if row.guard else "")
        label = f"↻ {label}" if row.target == row.source else label
        label += "" if path is None else f" \N{MULTIPLICATION SIGN}{taken[id(row)]}"
        label = f"<b>{label}</b>" if taken[id(row)] else label
        labels.setdefault((row.source, row.target or row.source), []).append(label)

    def declare(parent: str | None, indent: str) -> Iterator[str]:
        for name in (name for name, state in machine.states.items() if state.parent == parent):
            yield f'{indent}state "{_escape(name)}" as {ids[name]}'
            if name in parents:
                yield from (f"{indent}state {ids[name]} {{", *declare(name, indent + "    "), f"{indent}}}")
            elif (name, name) in labels:  # Rows that stay in a state are listed inside it.
                yield f"{indent}{ids[name]}: {'<br>'.join(labels[name, name])}"

    lines = ["stateDiagram-v2", *declare(None, "    "), f"    [*] --> {ids[machine.initial]}"]
    for (source, target), texts in labels.items():
        if source != target:
            lines.append(f"    {ids[source]} --> {ids[target]}: {'<br>'.join(texts)}")
        elif source in parents:  # Mermaid lets a parent hold no text of its own.
            lines.append(f"    note left of {ids[source]}: {'<br>'.join(texts)}")
    lines += [f"    {ids[state.name]} --> [*]" for state in machine.states.values() if state.final]
    if path is not None:
        visited = ",".join(ids[name] for name in dict.fromkeys(_states_on(machine, path)))
        lines += ["    classDef visited stroke:#0b62d6,stroke-width:3px", f"    class {visited} visited"]
    return "\n".join(lines) + "\n"


def _states_on(machine: Machine[Any], path: Sequence[Row]) -> Iterator[str]:
    yield (state := machine.initial)
    for row in path:
        routes = machine.routes.get((state, row.event), ())
        yield (state := next((route.target for route in routes if route.row is row), state))


def _escape(text: str) -> str:
    # Besides punctuation: `_` at a word's edge is Markdown, and `direction TB` is a keyword anywhere.
    risky = r"[^\w .,-]|(?<![^\W_])_|_(?![^\W_])|(?<=direction) |^[\d-]"
    return re.sub(risky, lambda match: f"#{ord(match[0])};", text, flags=re.IGNORECASE)
