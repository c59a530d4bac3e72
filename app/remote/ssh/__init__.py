"""SSH connections: host keys, the handshake, and explanations of its failures."""
