"""Draws a machine's table.

`content` decides what a diagram says. `layout` decides where it goes, using the graph algorithms in `layers`.
`svg` and `drawio` write out both, and `dot` leaves the layout to Graphviz. `formats.draw` picks among them.
"""
