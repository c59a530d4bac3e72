"""Declared columns: the one step that checks and shapes records, for destinations and sources."""

from .conform import conform, conform_together

__all__ = ["conform", "conform_together"]
