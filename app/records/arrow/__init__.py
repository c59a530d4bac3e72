"""Records held as an Arrow table, and helpers for Arrow arrays."""
