"""Decides which files their markers release, and which markers are to be removed.

A marker applies to one version of its file. One that is older than the file, or that was already
seen beside another version, may be left from an earlier upload and releases nothing.
"""

import posixpath
from collections.abc import Collection, Iterable, Mapping

import msgspec
from msgspec.structs import replace

from ..config.arrivals import MarkerName
from ..state.file_state import Version
from ..state.notes import Notes
from .exclusions import marker_path
from .listing import ListedFile, Listing, unclaimed

_SAME_TIME_WAIT_SECS = 2.0
"""If a file and its marker have the same time, the marker may have come first. An upload that is
still running then gets a later time within this wait."""


class MarkerPair(msgspec.Struct, frozen=True, omit_defaults=True):
    """A data file and its marker as they were last seen. It is stored as JSON."""

    file: Version
    marker: Version | None = None
    released: bool = False
    order_unknown: bool = False
    """Whether the marker may have come first, so that the file must wait for `minimumAgeSecs`."""
    follow_to: str | None = None
    """Set before the file is removed: the folder that it moves to, or "" if it is deleted."""


class Markers:
    """The markers of one source's files."""

    def __init__(self, name: MarkerName, pairs: Notes[MarkerPair], listed: Notes[Version]) -> None:
        self._name = name
        self._pairs = pairs
        self._listed = listed
        """The markers of the previous listing."""
        self._new: dict[ListedFile, bool] = {}
        """Those of them that were new and had a file, and whether their time cannot be true."""

    def update(self, listing: Listing, earliest: float) -> bool:
        """Call after each listing. Returns whether a new marker needs another listing to count.

        A listing takes time, so it may show a file as it was before its marker was written.
        `earliest` is a time before which no marker that is new in this listing was uploaded.
        """
        came_with_file, self._new = self._new, {}
        for path, file in listing.files.items():
            pair, at = self._pairs.get(path), self._path_for(path)
            marker = listing.markers.get(at)
            if not marker and not listing.lacks(at):
                continue
            if marker and marker.version not in (self._listed.get(at), pair and pair.marker):
                self._new[marker] = marker.modified is not None and marker.modified < earliest
            else:
                self._pairs.save(path, _paired(pair, file, marker, came_with_file))
        for path, pair in list(self._pairs.items()):
            if listing.lacks(path) and self._is_marker_gone(path, pair, listing):
                self._pairs.forget(path)
        for marker in listing.markers.values():
            self._listed.save(marker.path, marker.version)
        for path in [path for path, _ in self._listed.items() if listing.lacks(path)]:
            self._listed.forget(path)
        return bool(self._new)

    def releases(self, file: ListedFile) -> bool:
        pair = self._pairs.get(file.path)
        return bool(pair and pair.released and pair.file == file.version)

    def minimum_age(self, file: ListedFile, usual: float) -> float:
        """How long a released file must still be unchanged."""
        pair = self._pairs.get(file.path)
        modified = pair.marker[1] if pair and pair.marker and not pair.order_unknown else None
        if modified is None or file.modified is None:
            return usual
        return min(usual, _SAME_TIME_WAIT_SECS) if modified == file.modified else 0.0

    def reason_to_wait(self, file: ListedFile) -> str:
        """For a file that is not released."""
        pair, name = self._pairs.get(file.path), posixpath.basename(self._path_for(file.path))
        if pair and pair.marker:
            return f"{file.name} waits for a new marker, as {name} is from before its last change"
        return f"{file.name} waits for its marker {name}"

    def follow(self, path: str, folder: str) -> None:
        """Call before the file is moved to `folder`, or deleted if that is ""."""
        if pair := self._pairs.get(path):
            self._pairs.save(path, replace(pair, follow_to=folder))

    def left_behind(self, listing: Listing, removed: Collection[str]) -> dict[ListedFile, str]:
        """The markers whose files have all been removed, each with its `MarkerPair.follow_to`."""
        found = {
            marker: pair.follow_to
            for path, pair in self._pairs.items()
            if pair.follow_to is not None and (path in removed or listing.lacks(path))
            if (marker := listing.markers.get(self._path_for(path)))
            if marker.version == pair.marker
        }
        remaining = [*(listing.files.keys() - removed), *listing.unfinished] if found else ()
        needed = set(map(self._path_for, remaining))
        return {marker: folder for marker, folder in found.items() if marker.path not in needed}

    def forget(self, markers: Iterable[str]) -> None:
        """Call when these markers were removed, so that the next ones count as new."""
        for path in (gone := set(markers)):
            self._listed.forget(path)
        for path, pair in list(self._pairs.items()) if gone else ():
            if pair.follow_to is not None and self._path_for(path) in gone:
                self._pairs.forget(path)

    def _is_marker_gone(self, path: str, pair: MarkerPair, listing: Listing) -> bool:
        at = self._path_for(path)
        marker = listing.markers.get(at)
        return marker.version != pair.marker if marker else not pair.marker or listing.lacks(at)

    def _path_for(self, path: str) -> str:
        return marker_path(self._name, unclaimed(path))


def _paired(
    pair: MarkerPair | None,
    file: ListedFile,
    marker: ListedFile | None,
    new: Mapping[ListedFile, bool],
) -> MarkerPair:
    """What is known of `file` and `marker`, given how they were seen before."""
    is_same_file = pair is not None and pair.file == file.version
    if not marker:
        return replace(pair, marker=None) if pair and is_same_file else MarkerPair(file.version)
    if pair and pair.marker == marker.version:
        return pair if is_same_file else MarkerPair(file.version, marker.version)
    if is_same_file:  # the marker was seen to come last, whatever time its client gave it
        return MarkerPair(file.version, marker.version, released=True)
    is_older = marker.modified is not None and marker.modified < (file.modified or 0)
    released = not is_older or new.get(marker, False)
    return MarkerPair(file.version, marker.version, released, is_older or marker not in new)
