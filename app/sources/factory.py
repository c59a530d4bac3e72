"""Puts sources together from their settings."""

from collections.abc import Callable, Mapping

from ..config.root import Config
from ..config.source import AnySource, SourceSettings
from ..metrics import Metrics, SourceMetrics
from ..receipts import Sink
from ..remote.filesystem import FileSystem
from ..remote.sftp.sftp_fs import SftpFileSystem
from ..state.file_state import FileStateStore
from ..state.history import History
from ..state.settings_digest import settings_digest
from ..state.sqlite import Database
from .ack_tracker import CheckpointTracker
from .clock import Clock
from .context import SourceContext
from .failures import PathBackoff
from .loads.loader import Loads
from .poller import Poller
from .reader import BlockReader
from .source import Source
from .strategy import PlainFiles, ReadStrategy


def filesystem_for(settings: AnySource) -> FileSystem:
    if settings.type == "sftp":
        return SftpFileSystem(settings)
    from ..remote.ftp.ftp_fs import FtpFileSystem

    return FtpFileSystem(settings)


def strategy_for(settings: SourceSettings) -> ReadStrategy:
    loads = settings.control_files
    return Loads(settings, loads) if loads else PlainFiles(settings)


def build_sources(
    config: Config,
    all_sinks: Mapping[str, Sink],
    database: Database,
    metrics: Metrics,
    clock: Clock,
    open_filesystem: Callable[[AnySource], FileSystem] = filesystem_for,
) -> dict[str, Source]:
    destinations = {settings.id: settings for settings in config.destinations}

    def build(settings: AnySource) -> Source:
        fs = open_filesystem(settings)
        reader = BlockReader(settings, fs, database.spool)
        sinks = {name: all_sinks[name] for name in settings.destinations}
        digest = settings_digest(settings, [destinations[name] for name in sinks])
        states = FileStateStore(database, settings.id, digest, reader.grows)
        checkpoints = CheckpointTracker(states, sinks.values(), settings.read_ahead_bytes, clock)
        context = SourceContext(
            settings, clock, fs, reader, sinks, states, checkpoints, PathBackoff(clock)
        )
        poller, history = Poller(context, strategy_for(settings)), History(database, settings.id)
        return Source(context, poller, history, SourceMetrics(metrics, settings.id))

    return {settings.id: build(settings) for settings in config.sources}
