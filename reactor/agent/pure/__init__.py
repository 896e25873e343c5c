"""The turn table and the conversation that it updates. No clock, randomness or I/O."""
