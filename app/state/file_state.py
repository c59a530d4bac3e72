"""How far each file of a source has been read: in memory, and written through to the database."""

from collections.abc import Callable, ItemsView
from typing import Literal, Self

import msgspec
from msgspec.structs import replace

from ..decoding.base import Position
from .settings_digest import SettingsDigest
from .sqlite import Database

Version = tuple[int, float | None]
"""A file's size and modification time."""

_NO_TIME = 0


class FileState(msgspec.Struct, frozen=True, gc=False, omit_defaults=True):
    """Everything before `position`, or all of a file that is `read`, was acknowledged.

    It is stored as JSON, so the names and defaults of its fields must not change.
    """

    size: int
    modified: float | None
    status: Literal["partial", "read", "failed", "skipped"] = msgspec.field(name="state")
    time: float = _NO_TIME
    """When it was read or failed, by our clock. `is_retried_on_upgrade` explains `_NO_TIME`."""
    position: Position | None = None
    rejected: int = 0
    """How many bad records lie before `position`."""
    fingerprint: bytes | None = None
    """Tells the file from another of the same size and time."""
    unsure: bool = False
    """Whether it was read so soon after a write that another write could have the same time."""
    moved_from: str | None = None
    """The tailed path that this file was rotated from. It is read even if no glob matches it."""
    delivered: int = 0
    """In the block at `position`, the number of the last record that was acknowledged."""
    table: str = ""
    """The table that a load delivered those records to."""

    @property
    def version(self) -> Version:
        return self.size, self.modified

    @property
    def is_begun(self) -> bool:
        return bool(self.position or self.delivered)

    @property
    def is_retried_on_upgrade(self) -> bool:
        """False for the three failures that are stored with `_NO_TIME`.

        Those are unconfirmed files, failed loads, and files that failed in release 0.1, which
        stored no position. A retry could repeat their records.
        """
        return self.time != _NO_TIME

    @property
    def is_unconfirmed(self) -> bool:
        """For files that do not grow: whether records failed that may have landed.

        Of the failures with `_NO_TIME`, only this one has a fingerprint.
        """
        return self.status == "failed" and self.time == _NO_TIME and self.fingerprint is not None

    def as_failed(self, now: float) -> Self:
        return replace(self, status="failed", time=now)

    def as_unconfirmed(self) -> Self:
        return replace(self, status="failed", time=_NO_TIME, fingerprint=self.fingerprint or b"")

    def at_start(self) -> Self:
        return replace(self, position=None, rejected=0, delivered=0)

    def resumed_in(
        self, version: Version, fingerprint: bytes | None, moved_from: str | None
    ) -> "FileState":
        """The same position in `version`: this file, perhaps grown or compressed since."""
        start = FileState(*version, "partial", _NO_TIME, self.position, self.rejected, fingerprint)
        return replace(start, moved_from=moved_from, delivered=self.delivered)

    def covers(self, version: Version) -> bool:
        """Whether there is nothing to do while the file has that version."""
        return self.status != "partial" and (self.size, self.modified) == version


_PATH_ERRORS = "surrogatepass"  # a path need not be UTF-8
_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(FileState).decode


class FileStateStore:
    """The `FileState` of each file of one source, by path."""

    def __init__(
        self, database: Database, source: str, digest: SettingsDigest, grows: Callable[[str], bool]
    ) -> None:
        """Reopens failed files if `digest` has changed. `grows` says whether a path is tailed."""
        self._database = database
        self._source = source
        self._digest = ":".join(digest)
        rows = database.read("SELECT path, mark FROM marks WHERE source = ?", source)
        self._states = {path.decode(errors=_PATH_ERRORS): _decode(state) for path, state in rows}
        stored = database.read("SELECT settings FROM sources WHERE source = ?", source)
        self.is_new = not stored
        """Whether the source has never been listed."""
        if stored and stored[0][0] != self._digest:
            # Release 0.1 stored one digest of all settings, which cannot be compared with these.
            if len(parts := stored[0][0].split(":")) == len(digest):
                self._retry_failed(SettingsDigest(*parts), digest, grows)
            self.register_source()

    def get(self, path: str) -> FileState | None:
        return self._states.get(path)

    def items(self) -> ItemsView[str, FileState]:
        return self._states.items()

    def save(self, path: str, state: FileState) -> None:
        self._states[path] = state
        row = self._source, path.encode(errors=_PATH_ERRORS), _encode(state)
        self._database.write("REPLACE INTO marks VALUES (?, ?, ?)", *row)

    def forget(self, path: str) -> None:
        self._states.pop(path, None)
        key = self._source, path.encode(errors=_PATH_ERRORS)
        self._database.write("DELETE FROM marks WHERE source = ? AND path = ?", *key)

    def forget_all(self) -> None:
        self._states.clear()
        self._database.write("DELETE FROM marks WHERE source = ?", self._source)
        self.register_source()

    def commit(self) -> None:
        """Raises if the state cannot be saved."""
        self._database.commit()

    def register_source(self) -> None:
        """Stores the settings digest, after which the source is no longer new."""
        self.is_new = False
        self._database.write("REPLACE INTO sources VALUES (?, ?)", self._source, self._digest)

    def _retry_failed(
        self, old: SettingsDigest, new: SettingsDigest, grows: Callable[[str], bool]
    ) -> None:
        is_only_an_upgrade = old._replace(release=new.release) == new
        for path, state in list(self.items()):
            if state.status != "failed" or (state.is_unconfirmed and not grows(path)):
                continue
            if state.is_retried_on_upgrade or not is_only_an_upgrade:
                restarts = old.parsing != new.parsing and not grows(path)
                self.save(path, replace(state.at_start() if restarts else state, status="partial"))
