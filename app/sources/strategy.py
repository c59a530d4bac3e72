"""Which files a source reads, and when: each as it appears, or when a control file names it."""

from typing import NamedTuple, Protocol

from ..config.source import SourceSettings
from ..remote.filesystem import FileSystem
from .context import SourceContext
from .discovery import discover, move_to_folders
from .listing import ListedFile, Listing
from .pipeline import FilePipeline, Target
from .runs import ActiveRun


class Pass(NamedTuple):
    """One pass over a source's server."""

    context: SourceContext
    pipeline: FilePipeline
    listing: Listing
    run: ActiveRun


class ReadStrategy(Protocol):
    """`PlainFiles`, or `loads.loader.Loads`. A trigger is a file whose arrival starts a read."""

    minimum_age_secs: float
    """How long a trigger must be unchanged before it is read."""
    retention_secs: float
    """How long a delivered file stays, if the source removes files."""
    defers_removal: bool
    """Whether no file is removed while a trigger is waiting."""

    async def list_files(self, fs: FileSystem) -> Listing: ...

    def triggers(self, listing: Listing) -> list[ListedFile]: ...

    def data_files(self, listing: Listing) -> list[ListedFile]: ...

    def may_be_empty(self, listing: Listing) -> bool:
        """Whether `listing.warnings` are normal even without `allowEmpty`."""

    async def deliver(self, triggers: list[ListedFile], current: Pass) -> None: ...


class PlainFiles:
    """The `ReadStrategy` in which each file is its own trigger."""

    def __init__(self, settings: SourceSettings) -> None:
        self.minimum_age_secs = settings.minimum_age_secs
        self.retention_secs = 0.0
        self.defers_removal = False
        self._settings = settings

    async def list_files(self, fs: FileSystem) -> Listing:
        settings, removes = self._settings, self._settings.removes_files
        wanted = settings.path_regex.search if settings.path_regex else bool
        skipped = move_to_folders(settings)
        return await discover(fs, settings.paths, skipped, wanted, claims=removes, confined=removes)

    def triggers(self, listing: Listing) -> list[ListedFile]:
        return list(listing.files.values())

    data_files = triggers

    def may_be_empty(self, listing: Listing) -> bool:
        return False

    async def deliver(self, triggers: list[ListedFile], current: Pass) -> None:
        settings = self._settings
        sink = current.context.sinks[str(settings.destination)]
        target = Target(settings, sink, settings, settings.max_error_count)
        await current.pipeline.deliver(triggers, target, current.run)
