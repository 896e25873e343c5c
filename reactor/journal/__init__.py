"""Records, the journal protocol, its file and memory forms, and replay."""
