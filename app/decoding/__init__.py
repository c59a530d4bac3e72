"""Bytes to batches: a file for each format, and no I/O."""
