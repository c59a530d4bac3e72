"""Tells how far a source has got with each upload, and which uploads it still needs."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable

from ...config.arrivals import parse_marker
from ...config.hosted import HostedSource
from ...remote.hosted import names
from ...remote.hosted.index import HostedFile
from ...remote.hosted.store import AccountStore
from ...state.file_state import FileState
from ..context import SourceContext
from ..exclusions import marker_path
from ..listing import ListedFile, Listing, unclaimed
from ..strategy import ReadStrategy
from .view import UploadsView, tree_of


class UploadProgress:
    """Looks uploads up in the source's states, which are kept by path and version."""

    def __init__(
        self,
        settings: HostedSource,
        store: AccountStore,
        context: SourceContext,
        strategy: ReadStrategy,
    ) -> None:
        self._settings = settings
        self._store = store
        self._states, self._checkpoints = context.states, context.checkpoints
        self._strategy = strategy
        self._marker = parse_marker(settings.marker) if settings.marker else None

    def state_of(self, file: HostedFile) -> FileState | None:
        states = map(self._states.get, self._paths(file))
        return next((s for s in states if s and s.version == (file.size, file.time)), None)

    def status_of(self, file: HostedFile) -> str | None:
        state = self.state_of(file)
        return state.status if state else None

    def is_in_flight(self, file: HostedFile) -> bool:
        return any(map(self._checkpoints.is_in_flight, self._paths(file)))

    def is_begun(self, file: HostedFile) -> bool:
        """Whether some of it may have been delivered, so that a new name would repeat that."""
        if self.is_in_flight(file):
            return True
        state = self.state_of(file)
        return bool(state and (state.status != "failed" or state.is_begun or state.is_unconfirmed))

    def is_control_file(self, file: HostedFile) -> bool:
        return bool(self._settings.control_files) and self._is_trigger(file.name)

    def used_up(self) -> Iterable[HostedFile]:
        """The files that were delivered, and their own markers.

        Not the data files of loads: a later control file that names one must find it loaded.
        """
        is_load = self._settings.control_files is not None
        for path, state in self._states.items():
            if state.status != "read" or (is_load and not self._is_trigger(path)):
                continue
            name = (names.below(self._settings.home, path) or "") if path[:1] == "/" else path
            if (file := self._store.offered_file(name)) and (file.size, file.time) == state.version:
                yield file
                if self._marker and self._marker.field == "name":
                    marker = self._store.offered_file(marker_path(self._marker, name))
                    yield from [marker] if marker else []

    async def needed(self, files: Collection[HostedFile]) -> set[int]:
        """The ids of those of `files` that await their destination, or that such a file needs."""
        files = [file for file in files if file.complete and not file.done]
        if not files:
            return set()
        needed = {file.id for file in files if self._is_being_handled(file)}
        if self._settings.control_files:
            return needed | await self._needed_by_loads(files)
        if self._marker:
            return needed | await self._needed_with_markers()
        return needed | {file.id for file in await self._unread(files)}

    async def _needed_by_loads(self, files: list[HostedFile]) -> set[int]:
        """A control file is to find the data files as they were when it arrived."""
        controls = await self._unread([f for f in self._active() if self.is_control_file(f)])
        first = min((control.time for control in controls), default=math.inf)
        is_offered = any(control.offered_as for control in controls)

        def may_be_named(file: HostedFile) -> bool:
            if file.hidden:
                return first < file.hidden
            # A control file that is not offered yet may be waiting for this file's old name.
            is_renamed = file.offered_as != file.name and self.is_begun(file)
            return is_offered if is_renamed else bool(controls)

        data = [file for file in files if not self.is_control_file(file) and may_be_named(file)]
        return {file.id for file in controls + data}

    async def _needed_with_markers(self) -> set[int]:
        """A file is to be read if its marker arrived after it, and before it was replaced."""
        assert self._marker
        by_name = defaultdict(list)
        for file in (active := self._active()):
            by_name[file.name].append(file)
        needed = set()
        for file in [*await self._unread(active), *filter(self._is_being_handled, active)]:
            markers = by_name.get(marker_path(self._marker, self._name_for_source(file)), [])
            later = [m for m in markers if file.time < m.time < (file.hidden or math.inf)]
            if later:
                needed |= {file.id, min(later, key=lambda marker: marker.time).id}
            elif self.is_begun(file):
                needed |= {file.id, *(marker.id for marker in markers if marker.offered_as)}
        return needed

    async def _unread(self, files: list[HostedFile]) -> list[HostedFile]:
        """Those that the source's settings select, and that it has not finished with."""
        files = [file for file in files if self.status_of(file) in (None, "partial")]
        named = [(self._name_for_source(file), file) for file in files]
        view = UploadsView(self._settings, self._store, tree_of(named))
        triggers = self._strategy.triggers(await self._strategy.list_files(view)) if named else []
        selected = {names.name_in(self._settings.home, file.path) for file in triggers}
        return [file for name, file in named if name in selected]

    def _is_being_handled(self, file: HostedFile) -> bool:
        """Whether it is being delivered, or is about to be deleted or moved."""
        actions = {"read": self._settings.after_read, "failed": self._settings.on_failure}
        return self.is_in_flight(file) or actions.get(self.status_of(file) or "", "keep") != "keep"

    def _is_trigger(self, name: str) -> bool:
        return bool(self._strategy.triggers(Listing({name: ListedFile(name, 0, None)})))

    def _name_for_source(self, file: HostedFile) -> str:
        return unclaimed(file.offered_as) if file.offered_as and self.is_begun(file) else file.name

    def _active(self) -> list[HostedFile]:
        store = self._store
        return [
            store.files[file_id] for file_id in {*store.offered.files.values(), *store.misplaced}
        ]

    def _paths(self, file: HostedFile) -> list[str]:
        """A source spells a path as its glob does, absolute or not."""
        name = file.offered_as
        return [name, f"{self._settings.home.rstrip('/')}/{name}"] if name else []
