"""Adapters that mark another library's loop for `reactor.track()`. Import the one for your library."""
