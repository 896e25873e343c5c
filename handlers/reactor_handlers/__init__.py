"""What plugs into Reactor, written against its public names alone."""
