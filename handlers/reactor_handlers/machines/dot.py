"""Draws a table in Graphviz's DOT language."""

import math
from collections.abc import Iterator, Sequence
from html import escape
from typing import Any

from reactor import Machine, Row
from reactor_handlers.machines.lines import FAINT, INK, MARK, SHADE, Content, Line, arrow_colour, shown


def to_dot(machine: Machine[Any], path: Sequence[Row] | None) -> str:
    content = Content(machine, path)
    # Names appear only as escaped labels, so that no name can be read as DOT.
    ids = {name: f"s{index}" for index, name in enumerate(machine.states)}
    distance = _distances(machine)

    def within(parent: str) -> list[str]:
        leaves = [n for n in machine.states if parent in machine.lineage(n) and n not in content.children]
        return sorted(leaves, key=lambda name: distance.get(name, math.inf))

    def declare(parent: str | None, indent: str) -> Iterator[str]:
        for name in content.children[parent]:
            inside = _html(content.inside[name])
            label = f"<b>{_escape(shown(name))}</b>{inside and '<br/>'}{inside}"
            if name in content.children:
                # An arrow needs a node to end at, so a parent's text is one, beside its first child.
                yield f"{indent}subgraph cluster_{ids[name]} {{"
                yield f'{indent}    style="rounded,filled"; color="{FAINT}"; fillcolor="{SHADE}"'
                yield f'{indent}    {ids[name]} [label=<{label}>, shape=plaintext, style=""]'
                yield from declare(name, indent + "    ")
                if (first := within(name)[0]) in content.children[name]:
                    yield f"{indent}    {{ rank=same; {ids[name]}; {ids[first]} }}"
                yield f"{indent}}}"
            else:
                rings = ", peripheries=2" if machine.states[name].final else ""
                yield f'{indent}{ids[name]} [label=<{label}>, fillcolor="{content.fill(name)}"{rings}]'

    lines = [
        "digraph {",
        "    compound=true; newrank=true; nodesep=0.4",
        f'    node [shape=box, style="rounded,filled", color="{INK}", fontname=Helvetica, fontsize=12]',
        "    edge [fontname=Helvetica, fontsize=11]",
        f'    start [shape=point, width=0.15, fillcolor="{INK}"]',
        *declare(None, "    "),
        f"    start -> {ids[machine.initial]}",
    ]
    for (tail, head), rows in content.arrows.items():
        colour = arrow_colour(rows)
        style = {MARK: ", penwidth=2", FAINT: ", style=dashed"}.get(colour, "")
        if distance.get(head, math.inf) < distance.get(tail, 0):  # Keeps the initial state at the top.
            tail, head, style = head, tail, f"{style}, dir=back"
        # An arrow stops at a parent's frame, on its way from the last state inside.
        if tail in content.children and tail not in machine.lineage(head):
            style, tail = f"{style}, ltail=cluster_{ids[tail]}", within(tail)[-1]
        if head in content.children and head not in machine.lineage(tail):
            style += f", lhead=cluster_{ids[head]}"
        lines.append(f'    {ids[tail]} -> {ids[head]} [label=<{_html(rows)}>, color="{colour}"{style}]')
    return "\n".join((*lines, "}\n"))


def _distances(machine: Machine[Any]) -> dict[str, int]:
    """The fewest events that lead into each state."""
    distance, frontier = dict.fromkeys(machine.lineage(machine.initial), 0), [machine.initial]
    for state in frontier:
        for target in (r.target for event in machine.expected(state) for r in machine.routes[state, event]):
            if target not in distance:
                frontier.append(target)
                distance = dict.fromkeys(machine.lineage(target), distance[state] + 1) | distance
    return distance


def _html(lines: Sequence[Line]) -> str:
    return "".join(
        f'<font color="{line.colour}"> {_escape(line.text)} </font><br align="left"/>' for line in lines
    )


def _escape(text: str) -> str:
    return escape(text).replace("\\", "\\\\")  # Graphviz expands `\N` and its like, even in HTML labels.
