"""How long each file has stood still, by our own clock."""

import time
from collections.abc import Iterable

from .listing import ListedFile, Version


class StabilityTracker:
    def __init__(self, minimum_age: float, doubt: float) -> None:
        """A file's age when it is first seen, less `doubt`, counts as time that it stood."""
        self._minimum_age = minimum_age
        self._doubt = doubt
        self._seen: dict[str, tuple[Version, float]] = {}
        self._listed = 0.0

    def observe(self, files: Iterable[ListedFile]) -> None:
        """Call after each listing. Forgets all other files."""
        self._listed = time.monotonic()
        self._seen = {file.path: (file.version, self._since(file)) for file in files}

    def wait_for(self, file: ListedFile) -> float:
        """The seconds from the last listing until one that could find the file ready."""
        return max(0.0, self._seen[file.path][1] + self._minimum_age - self._listed)

    def _since(self, file: ListedFile) -> float:
        if known := self._seen.get(file.path):
            return known[1] if known[0] == file.version else self._listed
        if file.modified is not None:
            # Servers round times down to a second.
            return self._listed - max(0.0, time.time() - file.modified - 1 - self._doubt)
        return self._listed
