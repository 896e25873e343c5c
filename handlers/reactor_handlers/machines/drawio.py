"""Draws a table as a draw.io file, laid out and ready to edit."""

from collections.abc import Sequence
from html import escape
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from reactor import Machine, Row
from reactor_handlers.machines.lines import FAINT, INK, MARK, Content, Line, arrow_colour, shown
from reactor_handlers.machines.placing import Box, Point, layout

_TEXT = "html=1;fontFamily=Courier New;fontSize=12;align=left;verticalAlign=top;"
_ROUNDED = "rounded=1;absoluteArcSize=1;arcSize=16;"


def to_drawio(machine: Machine[Any], path: Sequence[Row] | None) -> str:
    content, placed = Content(machine, path), layout(machine, path)
    file = Element("mxfile")
    diagram = SubElement(file, "diagram", id="machine", name=shown(machine.name))
    root = SubElement(SubElement(diagram, "mxGraphModel"), "root")
    SubElement(root, "mxCell", id="0")
    SubElement(root, "mxCell", {"id": "1", "parent": "0"})
    boxes = {box.state: box for box in placed.boxes}
    ids = {name: f"s{index}" for index, name in enumerate(machine.states)}
    for box in placed.boxes:
        state = machine.states[box.state]
        style = f"{_TEXT}{_ROUNDED}spacing=4;spacingLeft=6;fillColor={content.fill(box.state)};"
        style += (
            "container=1;collapsible=0;" * (box.state in content.children)
            + "shape=ext;double=1;" * state.final
        )
        value = "<br>".join((f"<b>{escape(shown(box.state))}</b>", *map(_html, box.lines)))
        around = boxes.get(state.parent or "")  # A child is placed within its parent, and moves with it.
        x, y = (box.x - around.x, box.y - around.y) if around else (box.x, box.y)
        cell = _cell(root, ids[box.state], value, style, parent=ids.get(state.parent or "", "1"), vertex="1")
        _place(cell, "mxGeometry", "geometry", x=x, y=y, width=box.width, height=box.height)

    def edge(id: str, source: str, target: str, points: Sequence[Point], style: str, value: str) -> Element:
        style += f"rounded=1;endArrow=block;{_anchor('entry', boxes[target], points[-1])}"
        cell = _cell(root, id, value, style, parent="1", edge="1", source=source, target=ids[target])
        geometry = _place(cell, "mxGeometry", "geometry", relative=1)
        bends = _place(geometry, "Array", "points")
        for x, y in points[1:-1]:
            SubElement(bends, "mxPoint", x=f"{x:g}", y=f"{y:g}")
        return geometry

    x, y = placed.start[0]
    dot = _cell(root, "start", "", f"shape=ellipse;fillColor={INK};", parent="1", vertex="1")
    _place(dot, "mxGeometry", "geometry", x=x - 6, y=y - 6, width=12, height=12)
    edge("initial", "start", machine.initial, placed.start, "", "")
    for index, arrow in enumerate(placed.arrows):
        colour = arrow_colour(arrow.lines)
        style = f"{_TEXT}spacing=0;labelBackgroundColor=none;strokeColor={colour};"
        style += {MARK: "strokeWidth=2;", FAINT: "dashed=1;"}.get(colour, "")
        style += _anchor("exit", boxes[arrow.source], arrow.points[0])
        value = "<br>".join(map(_html, arrow.lines))
        geometry = edge(f"a{index}", ids[arrow.source], arrow.target, arrow.points, style, value)
        geometry.set("x", "-1")  # The label is measured from the arrow's start.
        (x, y), (left, top) = arrow.points[0], arrow.label
        _place(geometry, "mxPoint", "offset", x=left - x, y=top - y - 4)
    ElementTree.indent(file)
    return ElementTree.tostring(file, encoding="unicode") + "\n"


def _cell(root: Element, id: str, value: str, style: str, **more: str) -> Element:
    return SubElement(root, "mxCell", {"id": id, "value": value, "style": style, **more})


def _place(parent: Element, tag: str, role: str, **numbers: float) -> Element:
    return SubElement(parent, tag, {**{key: f"{round(n, 1):g}" for key, n in numbers.items()}, "as": role})


def _anchor(end: str, box: Box, point: Point) -> str:
    across, down = (point[0] - box.x) / box.width, round((point[1] - box.y) / box.height)
    return f"{end}X={across:.4f};{end}Y={down};{end}Perimeter=0;"


def _html(line: Line) -> str:
    text = f"<i>{escape(line.text)}</i>" if line.row is None else escape(line.text)
    return text if line.taken is None else f'<font color="{line.colour}">{text}</font>'
