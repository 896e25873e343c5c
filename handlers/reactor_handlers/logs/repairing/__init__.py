"""Makes a transcript one that its provider accepts again."""
