"""The scenes of `reactor demo`. Not a public module."""
