"""Reads bytes as records, for request bodies, source files and `send`. Start at `registry`."""
