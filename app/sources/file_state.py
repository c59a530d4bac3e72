"""What is known of each file: in memory, and written through to the database."""

import time
from collections.abc import Callable, ItemsView
from typing import Literal

import msgspec
from msgspec.structs import replace

from ..decoding.base import Position
from ..state.settings_digest import SettingsDigest
from ..state.sqlite import Database
from .listing import ListedFile, Listing, Version

State = Literal["partial", "read", "failed", "skipped"]


class FileState(msgspec.Struct, frozen=True, gc=False, omit_defaults=True):
    """Everything before `position`, or all of a file that is `read`, was acknowledged."""

    size: int
    modified: float | None
    state: State
    time: float = 0
    """When it was read or failed, by our clock."""
    position: Position | None = None
    rejected: int = 0
    """How many bad records lie before `position`."""
    fingerprint: bytes | None = None
    """Tells the file from another of the same size and time."""
    unsure: bool = False
    """Whether it was read so soon that a replacement could have had the same time."""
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

    def at_start(self) -> "FileState":
        return replace(self, position=None, rejected=0, delivered=0)

    def resumed_in(
        self, file: ListedFile, fingerprint: bytes | None, moved_from: str | None
    ) -> "FileState":
        """The same position, in a file that has grown or was compressed, or in the same one."""
        start = FileState(*file.version, "partial", 0, self.position, self.rejected, fingerprint)
        return replace(start, moved_from=moved_from, delivered=self.delivered)

    def as_failed(self) -> "FileState":
        return replace(self, state="failed", time=time.time())

    def covers(self, file: ListedFile) -> bool:
        """Whether there is nothing to do until the file changes."""
        return self.state != "partial" and self.size == file.size and self.modified == file.modified


_ANY = "surrogatepass"
_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(FileState).decode


class FileStateStore:
    def __init__(
        self,
        database: Database,
        source: str,
        digest: SettingsDigest,
        grows: Callable[[ListedFile], bool],
    ) -> None:
        self._database = database
        self._source = source
        self._settings = ":".join(digest)
        rows = database.read("SELECT path, mark FROM marks WHERE source = ?", source)
        self._marks = {path.decode(errors=_ANY): _decode(mark) for path, mark in rows}
        earlier = database.read("SELECT settings FROM sources WHERE source = ?", source)
        self.is_new = not earlier
        """Whether the source has never been listed."""
        if earlier and earlier[0][0] != self._settings:
            # The first release stored one digest of all settings, which tells nothing now.
            if len(parts := earlier[0][0].split(":")) == len(digest):
                self._retry_failed(SettingsDigest(*parts), digest, grows)
            self.note_start()

    def get(self, path: str) -> FileState | None:
        return self._marks.get(path)

    def items(self) -> ItemsView[str, FileState]:
        return self._marks.items()

    def save(self, path: str, mark: FileState) -> None:
        self._marks[path] = mark
        row = self._source, path.encode(errors=_ANY), _encode(mark)
        self._database.write("REPLACE INTO marks VALUES (?, ?, ?)", *row)

    def forget(self, path: str) -> None:
        self._marks.pop(path, None)
        key = self._source, path.encode(errors=_ANY)
        self._database.write("DELETE FROM marks WHERE source = ? AND path = ?", *key)

    def forget_vanished(self, listing: Listing) -> None:
        for path in self._marks.keys() - listing.files.keys():
            if listing.lacks(path):
                self.forget(path)

    def forget_all(self) -> None:
        self._marks.clear()
        self._database.write("DELETE FROM marks WHERE source = ?", self._source)
        self.note_start()

    def reopen_tails(self) -> None:
        """What `tail` has read may end in a line that it was still waiting for."""
        for path, mark in list(self.items()):
            if mark.state == "read" and mark.position:
                self.save(
                    path, FileState(*mark.version, "partial", 0, mark.position, mark.rejected)
                )

    def commit(self) -> None:
        """Raises if the state cannot be saved."""
        self._database.commit()

    def note_start(self) -> None:
        self.is_new = False
        self._database.write("REPLACE INTO sources VALUES (?, ?)", self._source, self._settings)

    def _retry_failed(
        self, old: SettingsDigest, new: SettingsDigest, grows: Callable[[ListedFile], bool]
    ) -> None:
        is_only_an_upgrade = old._replace(release=new.release) == new
        for path, mark in list(self.items()):
            # A failure has no time if a retry may repeat records: it was unconfirmed, or the
            # first release stored it, without its position.
            if mark.state != "failed" or (is_only_an_upgrade and not mark.time):
                continue
            starts_again = old.parsing != new.parsing and not grows(ListedFile(path, *mark.version))
            self.save(path, replace(mark.at_start() if starts_again else mark, state="partial"))
