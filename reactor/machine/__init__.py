"""The table: states, rows, and the checks and diagrams made from them. Pure."""
