"""Declared columns: checks and converts records, for destinations and sources alike."""
