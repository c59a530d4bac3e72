"""SSH connections: algorithms, host keys and authentication."""
