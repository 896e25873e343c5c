"""`track()`: the turn table around a loop that the host keeps."""
