"""What is put around a finished file: a zip archive, then encryption."""

from typing import Protocol

from ..config.output import OutputSettings
from .base import Content
from .encryption import Encrypted
from .zip import Zip


class Wrapper(Protocol):
    extension: str
    """Appended to the format's ending."""

    def inner_limit(self, limit: int) -> int:
        """The largest content that is sure to be within `limit` once wrapped."""

    def wrap(self, content: Content, name: str) -> Content:
        """`name` is the file's final name. Runs in a thread."""


def wrappers_for(settings: OutputSettings) -> list[Wrapper]:
    """Innermost first."""
    wrappers: list[Wrapper] = []
    if settings.compression == "zip":
        wrappers.append(Zip(encrypted=settings.encrypt is not None))
    if settings.encrypt:
        wrappers.append(Encrypted(settings.encrypt, settings.max_object_bytes))
    return wrappers
