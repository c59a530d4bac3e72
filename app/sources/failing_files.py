"""Tells a file that its destination always fails from an outage, so that it blocks no other.

After three failures at the same place in a file, one other file goes first. If the destination
takes that one and fails the first again, the first is reported, and retried with a back-off.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from ..errors import Cause, RemoteError
from .ack_tracker import CheckpointTracker, DestinationUnavailableError
from .file_state import FileStateStore
from .listing import ListedFile
from .runs import ActiveRun, PathBackoff

_FAILURES = 3


@dataclass
class _Failures:
    data_path: str
    """The file whose records failed. For a load, it is not the control file."""
    progress: object
    acknowledged: int
    """How many batches the source had had acknowledged at the last failure."""
    count: int = 0


class FailingFiles:
    def __init__(self, marks: FileStateStore, checkpoints: CheckpointTracker) -> None:
        self.set_aside = PathBackoff()
        self._marks = marks
        self._checkpoints = checkpoints
        self._failures: dict[str, _Failures] = {}
        self._waiting: list[str] = []
        self._unreported: dict[str, str] = {}

    def note(self, setback: DestinationUnavailableError) -> None:
        error, path = setback.error, setback.control_path or setback.path
        answered = isinstance(error, RemoteError) and error.cause in (
            Cause.SERVER,
            Cause.PERMISSION,
        )
        if not (answered or setback.was_received):
            return
        progress, acknowledged = self._progress(setback.path), self._checkpoints.acknowledged
        known = self._failures.get(path)
        if not known or (known.data_path, known.progress) != (setback.path, progress):
            known = self._failures[path] = _Failures(setback.path, progress, acknowledged)
        # A denial ends a `pull` when it comes twice, so another file must be tried at once.
        is_denial = isinstance(error, RemoteError) and error.cause is Cause.PERMISSION
        known.count += _FAILURES if is_denial else 1
        others_pass = known.acknowledged != acknowledged
        known.acknowledged = acknowledged
        # With no other file to try, only a receiver that took the request can be failing on it.
        is_last = (
            setback.was_received and min(map(self._count, [path, *self._waiting])) >= _FAILURES
        )
        if path in self.set_aside or (known.count >= _FAILURES and (others_pass or is_last)):
            cause = f"the destination keeps failing its records, so other files go first: {error}"
            if self.set_aside.is_news(path, cause):
                self._unreported[path] = cause

    def review(self, due: Iterable[ListedFile], run: ActiveRun) -> None:
        """Call after each listing. Reports files, and forgets those that have moved on."""
        while self._unreported:
            run.unusable(*self._unreported.popitem())
        paths = {file.path for file in due} if self._failures else set()
        self._failures = {
            path: known
            for path, known in self._failures.items()
            if path in paths or self._checkpoints.is_flying(path)
            if known.progress == self._progress(known.data_path)
        }
        self.set_aside.keep_only(self._failures)

    def in_order(self, files: list[ListedFile]) -> list[ListedFile]:
        ahead = [file for file in files if file.path not in self.set_aside]
        self._waiting = [file.path for file in ahead]
        if ahead and self._count(ahead[0].path) >= _FAILURES:
            trial = min(ahead, key=lambda file: self._count(file.path))
            ahead.sort(key=lambda file: file is not trial)
        return ahead + [file for file in files if file.path in self.set_aside]

    def _count(self, path: str) -> int:
        return self._failures[path].count if path in self._failures else 0

    def _progress(self, path: str) -> object:
        mark = self._marks.get(path)
        return (mark.position, mark.delivered, mark.state == "read") if mark else (None, 0, False)
