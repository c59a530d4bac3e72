"""Batches to files: a file for each format, and no I/O."""
