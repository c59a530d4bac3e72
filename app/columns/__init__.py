"""Declared columns: the one step that checks and shapes records, for destinations and sources."""

from .conform import conform

__all__ = ["conform"]
