"""The exhaustive checker: it walks the pure core through every ordering of events."""
