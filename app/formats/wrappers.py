"""What is put around a finished file: a zip archive, then encryption."""

from typing import Protocol

from ..config.output import OutputSettings
from .base import Content


class Wrapper(Protocol):
    extension: str
    """Appended to the format's ending."""

    def inner_limit(self, limit: int) -> int:
        """The largest content that is sure to be within `limit` once wrapped."""

    def wrap(self, content: Content, name: str) -> Content:
        """`name` is the file's final name. Runs in a thread."""


def wrappers_for(settings: OutputSettings) -> list[Wrapper]:
    """Innermost first."""
    return []
