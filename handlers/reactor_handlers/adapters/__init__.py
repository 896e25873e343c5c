"""Adapters that report another library's agent loop to `reactor.track()`. Import the one for your library."""
