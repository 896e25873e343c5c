"""What plugs into Reactor: models, hooks, stores, triggers, servers and the command line."""
