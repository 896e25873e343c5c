"""Many sessions of one agent in one process: opened on demand, capped, evicted and resumed."""
