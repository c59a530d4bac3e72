"""Stream compression, in both directions."""
