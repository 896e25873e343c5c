"""What a scenario is, and how one is read from a file or a recording."""
