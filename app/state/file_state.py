"""How far each file of a source has been read, and under which settings."""

import hashlib
import secrets
from collections.abc import Callable, ItemsView
from typing import Any, Literal, NamedTuple, Self

import msgspec
from msgspec.structs import replace

from .. import __version__
from ..config.columns import ColumnRules, input_fields
from ..config.destination import AnyDestination
from ..config.source import SourceSettings
from ..config.source_format import FileSettings
from ..config.types import Settings
from ..decoding.base import Position
from .contents import PATH_ERRORS, DeliveredContents
from .sqlite import StateDatabase

Version = tuple[int, float | None]
"""A file's size and modification time."""

_NO_TIME = 0
"""The `time` of failures that an upgrade does not retry, as that could repeat their records:
failed loads, and files that failed in release 0.1, which stored no position."""
_UNCONFIRMED_TIME = -1
"""The `time` of a failure whose records may have landed. No upgrade or setting retries it."""

_CHECKS = {*ColumnRules.model_fields, "field", "add_fields", "decrypt"}
_PARSING = FileSettings.model_fields.keys() - _CHECKS
_OF_SOURCE = _CHECKS | {"prefix", "record_prefixes"}
_OF_DESTINATION = {
    *ColumnRules.model_fields,
    *("type", "format", "field", "newlines", "csv", "compression", "prefix", "extension"),
    *("encoding", "bom", "line_end", "preamble", "trailer"),
    *("max_object_bytes", "buffer_bytes", "file_per_batch", "url", "headers", "max_batch_bytes"),
}
_OF_FILE_DESTINATION = {"max_file_bytes", "if_exists", "file_name", "spool_bytes", "queue"}


def new_reading_id() -> str:
    return secrets.token_hex(12)


class Append(msgspec.Struct, frozen=True, gc=False, array_like=True):
    """A part of a tailed file that may have been sent. It starts where the one before it ends."""

    id: str
    """The random id in the keys of its batches."""
    name: str
    size: int
    modified: float | None
    fingerprint: bytes
    """These four describe the file as it was then, so that the same records can be sent again."""
    prefix: str | None


class FileState(msgspec.Struct, frozen=True, gc=False, omit_defaults=True):
    """Everything before `position`, or all of a file that is `read`, was acknowledged.

    It is stored as JSON, so the names and defaults of its fields must not change.
    """

    size: int
    modified: float | None
    status: Literal["partial", "read", "failed", "skipped"] = msgspec.field(name="state")
    time: float = _NO_TIME
    """When it was read or failed, by our clock."""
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
    reading: str = ""
    """The random id in the keys of what is sent from this version of the file. It is synced before
    anything is sent, and kept until the file is `read`."""
    content: bytes | None = None
    """With `skipIdentical`: the digest to add to `FileStateStore.contents` once it is `read`."""
    checked: bool = False
    """Whether the rest of the file has passed the check, under the present settings."""
    prefix: str | None = None
    """With `recordPrefixes`: the prefix that this reading gives the records that have none."""
    appends: tuple[Append, ...] = ()
    """Of a tailed file: the parts after `position` that may have been sent. They take the place of
    `reading`, and are synced before anything is sent too."""

    @property
    def version(self) -> Version:
        return self.size, self.modified

    @property
    def is_begun(self) -> bool:
        return bool(self.position or self.delivered)

    @property
    def is_unconfirmed(self) -> bool:
        """Whether records failed that may have landed."""
        return self.status == "failed" and self.time == _UNCONFIRMED_TIME

    def as_failed(self, now: float) -> Self:
        return replace(self, status="failed", time=now, checked=False)

    def as_unconfirmed(self) -> Self:
        return self.as_failed(_UNCONFIRMED_TIME)

    def at_start(self) -> Self:
        """Ends the reading, so the file's records get new keys if they are sent again."""
        start = replace(self, position=None, rejected=0, delivered=0)
        return replace(start, reading="", content=None, checked=False, prefix=None)

    def resumed_in(
        self, version: Version, fingerprint: bytes | None, moved_from: str | None, table: str = ""
    ) -> Self:
        """The same position in `version`: this file, perhaps grown or compressed since."""
        size, modified = version
        start = replace(self, size=size, modified=modified, fingerprint=fingerprint, unsure=False)
        return replace(start, status="partial", time=_NO_TIME, moved_from=moved_from, table=table)

    def covers(self, version: Version) -> bool:
        """Whether there is nothing to do while the file has that version."""
        return self.status != "partial" and (self.size, self.modified) == version


class SettingsDigest(NamedTuple):
    """Digests of the settings that may fix a failed file. If one changes, the file is retried."""

    parsing: str
    """How bytes become records. After a change, a position in the file means nothing."""
    checks: str
    """Which records are accepted."""
    release: str = __version__


def settings_digest(source: SourceSettings, destinations: list[AnyDestination]) -> SettingsDigest:
    parsing = [_non_defaults(source, _PARSING)]
    checks: list[Any] = [_non_defaults(source, _OF_SOURCE)]
    checks += [_non_defaults(destination, _OF_DESTINATION) for destination in destinations]
    if source.format == "file":
        checks += [_non_defaults(destination, _OF_FILE_DESTINATION) for destination in destinations]
    if keys := source.decrypt:
        checks += [key.read_bytes() for key in (keys.private_key, keys.signed_by) if key]
    tables: list[ColumnRules] = [source]
    if loads := source.control_files:
        checks.append(_non_defaults(loads, {"api_key", "tables"}))
        tables += loads.tables.values()
    if source.header is False:  # the declared columns name the cells
        parsing += [input_fields(table.columns) for table in tables]
    return SettingsDigest(_digest(parsing), _digest(checks))


def _non_defaults(settings: Settings, names: set[str]) -> Any:
    """Leaves out defaults, so that a release which adds a setting changes no digest."""
    return settings.model_dump(include=names, exclude_defaults=True, warnings=False)


def _digest(parts: list[Any]) -> str:
    return hashlib.sha256(repr(parts).encode(errors="backslashreplace")).hexdigest()


class FileStateStore:
    """The `FileState` of each file of one source, by path: in memory, and written through."""

    def __init__(
        self,
        database: StateDatabase,
        source: str,
        digest: SettingsDigest,
        grows: Callable[[str], bool],
    ) -> None:
        """Reopens failed files if `digest` has changed. `grows` says whether a path is tailed."""
        database.lock_source(source)
        self.contents = DeliveredContents(database, source)
        self._database = database
        self._source = source
        self._grows = grows
        self._digest = ":".join(digest)
        rows = database.read("SELECT path, mark FROM marks WHERE source = ?", source)
        decode = msgspec.json.Decoder(FileState).decode
        self._states = {path.decode(errors=PATH_ERRORS): decode(state) for path, state in rows}
        self._unfinished = {s.content: path for path, s in self.items() if s.content and s.reading}
        """By `content`: the paths of unfinished readings. An entry may be out of date."""
        stored = database.read("SELECT settings FROM sources WHERE source = ?", source)
        self.is_new = not stored
        """Whether the source has never been listed."""
        if stored and stored[0][0] != self._digest:
            # Release 0.1 stored one digest of all settings, which cannot be compared with these.
            if len(parts := stored[0][0].split(":")) == len(digest):
                self._retry_failed(SettingsDigest(*parts), digest)
            self.register_source()

    def get(self, path: str) -> FileState | None:
        return self._states.get(path)

    def items(self) -> ItemsView[str, FileState]:
        return self._states.items()

    def unfinished_with(self, content: bytes) -> tuple[str, FileState] | None:
        """For `skipIdentical`: the file with that digest of which a part may have been sent."""
        path = self._unfinished.get(content, "")
        state = self.get(path)
        return (path, state) if state and state.reading and state.content == content else None

    def save(self, path: str, state: FileState) -> None:
        self._states[path] = state
        if state.content and state.reading:
            self._unfinished[state.content] = path
        elif state.content and not self.unfinished_with(state.content):
            self._unfinished.pop(state.content, None)
        row = self._source, path.encode(errors=PATH_ERRORS), msgspec.json.encode(state)
        self._database.write("REPLACE INTO marks VALUES (?, ?, ?)", *row)

    def forget(self, path: str) -> None:
        self._states.pop(path, None)
        key = self._source, path.encode(errors=PATH_ERRORS)
        self._database.write("DELETE FROM marks WHERE source = ? AND path = ?", *key)

    def forget_all(self) -> None:
        self._states.clear()
        self.contents.forget_all()
        self._database.write("DELETE FROM marks WHERE source = ?", self._source)
        self.register_source()

    def commit(self) -> None:
        """Raises if the state cannot be saved."""
        self._database.commit()

    async def sync(self) -> None:
        """Returns when all that was saved is safe from a power cut, or raises `RetryableError`."""
        await self._database.sync()

    def after_sync(self, callback: Callable[[], object]) -> None:
        self._database.after_sync(callback)

    def retry_failed(self) -> int:
        """Makes the next pass read each failed file from where it stopped. Returns how many."""
        failed = [(path, state) for path, state in self.items() if state.status == "failed"]
        for path, state in failed:
            self.save(path, replace(state, status="partial"))
        return len(failed)

    def register_source(self) -> None:
        """Stores the settings digest, after which the source is no longer new."""
        self.is_new = False
        self._database.write("REPLACE INTO sources VALUES (?, ?)", self._source, self._digest)

    def _retry_failed(self, old: SettingsDigest, new: SettingsDigest) -> None:
        is_only_an_upgrade = old._replace(release=new.release) == new
        for path, state in list(self.items()):
            if not is_only_an_upgrade and (state.checked or state.prefix):
                # The prefix may be why the file failed, and another cannot lose a record.
                prefix = None if state.status == "failed" else state.prefix
                self.save(path, state := replace(state, checked=False, prefix=prefix))
            if state.status != "failed" or state.is_unconfirmed:
                continue
            if state.time != _NO_TIME or not is_only_an_upgrade:
                restarts = old.parsing != new.parsing and not self._grows(path)
                self.save(path, replace(state.at_start() if restarts else state, status="partial"))
