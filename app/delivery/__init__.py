"""Takes a finished file and lands it at a partner. Knows nothing of batches."""
