"""The journal: its record format, the `Journal` and `Store` protocols, their implementations, and replay."""
