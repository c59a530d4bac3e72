"""Records held as JSON text, and their conversion to tables."""
