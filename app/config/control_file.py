"""The trigger file that follows each data file."""

from .values import Settings


class ControlFile(Settings):
    directory: str | None = None
    extension: str = ".ctl"
