"""Keeps a file that fails again and again from blocking the others."""

from collections.abc import Iterable
from dataclasses import dataclass

from ..backoff import Backoff
from ..errors import Cause, RemoteError
from ..state.file_state import FileState, FileStateStore
from .ack_tracker import CheckpointTracker, DestinationUnavailableError
from .clock import Clock
from .listing import ListedFile
from .runs import ActiveRun

_MAX_FAILURES = 3


class PathBackoff:
    """Paths that are retried every 1 to 60 seconds, as a fix such as chmod shows in no listing."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._paths: dict[str, tuple[str, Backoff, float]] = {}
        """The last cause, the back-off and the time of the next attempt."""

    def __contains__(self, path: str) -> bool:
        return path in self._paths

    def __len__(self) -> int:
        return len(self._paths)

    def record_failure(self, path: str, cause: str) -> bool:
        """Returns whether the cause is new, and so has to be reported."""
        last_cause, backoff, _ = self._paths.get(path) or ("", Backoff(first=1, cap=60), 0)
        self._paths[path] = cause, backoff, self._clock.monotonic() + backoff.next_delay()
        return cause != last_cause

    def in_backoff(self, path: str) -> bool:
        return path in self._paths and self._clock.monotonic() < self._paths[path][2]

    def clear(self, path: str) -> None:
        self._paths.pop(path, None)

    def keep_only(self, paths: Iterable[str]) -> None:
        if self._paths:
            self._paths = {path: self._paths[path] for path in paths if path in self._paths}


@dataclass
class _Failures:
    data_path: str
    """The file whose records failed. For a load, it is not the control file."""
    progress: object
    acknowledged: int
    """`CheckpointTracker.acknowledged` at the last failure."""
    count: int = 0


class FailingFiles(PathBackoff):
    """The files that their destination always fails, as opposed to during an outage.

    After three failures at the same place in a file, one other file goes first. If the destination
    takes that one and fails the first again, the first is reported, and retried with a back-off.
    """

    def __init__(
        self, states: FileStateStore, checkpoints: CheckpointTracker, clock: Clock
    ) -> None:
        super().__init__(clock)
        self._states = states
        self._checkpoints = checkpoints
        self._failures: dict[str, _Failures] = {}
        self._waiting: list[str] = []
        self._unreported: dict[str, str] = {}

    def count_failure(self, failure: DestinationUnavailableError) -> None:
        error, path = failure.error, failure.control_path or failure.path
        cause = error.cause if isinstance(error, RemoteError) else None
        if cause not in (Cause.SERVER, Cause.PERMISSION) and not failure.was_received:
            return
        progress, acknowledged = self._progress(failure.path), self._checkpoints.acknowledged
        known = self._failures.get(path)
        if not known or (known.data_path, known.progress) != (failure.path, progress):
            known = self._failures[path] = _Failures(failure.path, progress, acknowledged)
        # Try another file at once after a denial, because `pull` gives up at the second one.
        known.count += _MAX_FAILURES if cause is Cause.PERMISSION else 1
        others_succeed = known.acknowledged != acknowledged
        known.acknowledged = acknowledged
        # With no other file left to try, blame this one only if the receiver got its records.
        all_failed = min(map(self._failure_count, [path, *self._waiting])) >= _MAX_FAILURES
        is_to_blame = others_succeed or (all_failed and failure.was_received)
        if path in self or (known.count >= _MAX_FAILURES and is_to_blame):
            reason = f"the destination keeps failing its records, so other files go first: {error}"
            if self.record_failure(path, reason):
                self._unreported[path] = reason

    def update(self, due: Iterable[ListedFile], run: ActiveRun) -> None:
        """Call after each listing. Reports files, and forgets those that have made progress."""
        while self._unreported:
            run.add_unusable(*self._unreported.popitem())
        paths = {file.path for file in due} if self._failures else set()
        self._failures = {
            path: known
            for path, known in self._failures.items()
            if path in paths or self._checkpoints.is_in_flight(path)
            if known.progress == self._progress(known.data_path)
        }
        self.keep_only(self._failures)

    def in_order(self, files: list[ListedFile]) -> list[ListedFile]:
        """Puts reported files last, and another file first if the first has failed three times."""
        others = [file for file in files if file.path not in self]
        self._waiting = [file.path for file in others]
        if others and self._failure_count(others[0].path) >= _MAX_FAILURES:
            trial = min(others, key=lambda file: self._failure_count(file.path))
            others.sort(key=lambda file: file is not trial)
        return others + [file for file in files if file.path in self]

    def _failure_count(self, path: str) -> int:
        return self._failures[path].count if path in self._failures else 0

    def _progress(self, path: str) -> object:
        state = self._states.get(path) or FileState(0, None, "partial")
        return state.position, state.delivered, state.status == "read"
