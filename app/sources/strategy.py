"""Which files a source reads, and when."""

from ..config.source import SourceSettings
from ..remote.filesystem import FileSystem
from ..state.history import ActiveRun
from .discovery import Discovery
from .exclusions import Exclusions
from .listing import ListedFile, Listing
from .pipeline import FilePipeline, Target


class ReadStrategy:
    """Reads each file as it appears. The subclass `Loads` waits for a control file to name it."""

    defers_removal = False
    """Whether no file is removed while a trigger is waiting."""

    def __init__(self, settings: SourceSettings) -> None:
        self.minimum_age_secs = settings.minimum_age_secs
        """How long a trigger must be unchanged before it is read."""
        self.retention_secs = 0.0
        """How long a delivered file stays, if the source removes files."""
        self._settings = settings
        self._exclusions = Exclusions.of(settings)
        self._skipped_folders = [f.root for f in self._exclusions.move_folders if not f.depth]

    async def list_files(self, fs: FileSystem) -> Listing:
        regex, removes = self._settings.path_regex, self._settings.removes_files
        wanted, excluded = regex.search if regex else bool, self._exclusions
        discovery = Discovery(fs, wanted, claims=removes, confined=removes, exclusions=excluded)
        return await discovery.list_files(self._settings.paths, self._skipped_folders)

    def triggers(self, listing: Listing) -> list[ListedFile]:
        """The files whose arrival starts a read."""
        return list(listing.files.values())

    data_files = triggers

    def may_be_empty(self, listing: Listing) -> bool:
        """Whether a run succeeds in spite of `listing.warnings`."""
        return self._settings.allow_empty

    async def deliver(
        self, triggers: list[ListedFile], listing: Listing, pipeline: FilePipeline, run: ActiveRun
    ) -> None:
        settings = self._settings
        sink = pipeline.context.sinks[str(settings.destination)]
        target = Target(settings, sink, settings, settings.max_error_count)
        await pipeline.deliver(triggers, target, run)
