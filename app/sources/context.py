"""What the steps of one source share."""

from collections.abc import Mapping
from dataclasses import dataclass

from ..config.source import SourceSettings
from ..receipts import Sink
from ..remote.filesystem import FileSystem
from ..state.file_state import FileStateStore
from .ack_tracker import CheckpointTracker
from .clock import Clock
from .failures import PathBackoff
from .reader import BlockReader


@dataclass(frozen=True)
class SourceContext:
    """A source's settings, its server and destinations, and what it knows of its files."""

    settings: SourceSettings
    clock: Clock
    fs: FileSystem
    reader: BlockReader
    sinks: Mapping[str, Sink]
    states: FileStateStore
    checkpoints: CheckpointTracker
    unreadable: PathBackoff
    """The files that are listed, but that the server refuses to send."""
