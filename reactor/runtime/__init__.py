"""The live loop: it performs the effects that the core asks for."""
