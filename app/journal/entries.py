"""A delivery and a file, as a process holds them while it works on them."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import msgspec

from ..templates import FileInfo
from .schema import DeliveryState, Presence

Ranges = Sequence[tuple[int, int]]
"""Records of a batch, each as the start and end of a run, counted from 0."""


class Delivery(msgspec.Struct, array_like=True, eq=False, gc=False):
    """A row of `deliveries`, in the order of its columns, followed by what is not stored."""

    id: int
    sender: int
    request_id: str | None = None
    key: str | None = None
    key_scope: int | None = None
    fingerprint: str | None = None
    prefix: str | None = None
    state: str = DeliveryState.LANDING
    owner: int | None = None
    records: int | None = None
    rejected: int | None = None
    stamp: str | None = None
    ended: int | None = None
    keep_until: int | None = None
    cause: str | None = None
    detail: str | None = None
    lease: int = 0
    """With a key: the lease under which it was claimed."""
    written: bool = False
    """Whether a commit has held it."""
    skipped: bool = False
    """Whether it is not recorded, as too many changes were waiting for the database."""
    turn: int = 0
    """With a key: an id from when the request of the present attempt arrived."""
    unclaimed: bool = False
    """Whether its key is known to be new, so that its row is inserted when it is first saved."""


class Intent(msgspec.Struct, omit_defaults=True):
    """What another process needs to find out whether a file has landed, and to complete it."""

    file: FileInfo
    records: int
    keyed: bool = False
    temporary: str | None = None
    """The path from which the file is renamed. With `rename: false`, its final path."""
    has_landed: bool = False
    """Whether only the control file is left."""
    control_path: str | None = None
    control_temporary: str | None = None
    may_assume: bool = True
    """False once the temporary file was seen to be gone before any rename could have worked."""


class Share(NamedTuple):
    """A row of `shares`."""

    delivery: int
    file: int
    records: int
    ranges: str | None


class FileEntry(msgspec.Struct, eq=False):
    """A row of `files`, and the rows of `shares` that have not been written yet."""

    id: int
    place: int
    intent: Intent
    shares: list[Share] = []
    turn: int | None = None
    size: int = 0
    sha256: str = ""
    state: Presence = Presence.OPEN
    decided: str | None = None
    lease: int = 0
    """The lease that its deliveries or its first intent were under, or 0 before that."""
    released: bool = False
    """Whether it is left open, for any process to settle."""
    adopted: bool = False
    """Whether this process took it over, and did not upload it."""
    has_turn: bool = False
    skipped: bool = False
    """Whether it is not recorded, as none of its deliveries is."""
    saved: bool = False
    sent: bool = False
    """Whether the database may have its row."""

    @property
    def is_certain(self) -> bool:
        """Whether its outcome holds whoever owns it now: it was seen to land, or has no keys."""
        is_seen = self.state is Presence.LANDED and self.decided != "assumeLanded"
        is_ended = self.state is not Presence.OPEN and not self.adopted
        return is_ended and (is_seen or not self.intent.keyed)

    def row(self, lease: int) -> tuple[object, ...]:
        is_open = self.state is Presence.OPEN
        owner = lease if is_open and not self.released else None
        is_needed = is_open or (self.state is Presence.UNCONFIRMED and self.intent.keyed)
        intent = msgspec.json.encode(self.intent).decode() if is_needed else None
        start = self.id, self.place, self.intent.file.path, self.turn, self.size, self.sha256
        return *start, self.state, owner, self.decided, intent


class StoredFile(NamedTuple):
    """A file that holds records of a delivery, as the journal has it."""

    id: int
    path: str
    size: int
    sha256: str
    state: str
    decided: str | None
    records: int
    ranges: str | None
    control_file: str | None = None
    """Its control file's path, if the file itself has landed and only that one is in doubt."""

    @property
    def needs_admin(self) -> bool:
        return self.state == Presence.UNCONFIRMED and self.decided == "fail"

    def is_asked_about(self, path: str | None) -> bool:
        """Whether an admin's answer for `path`, or for all files, is about this one."""
        return path == self.control_file if self.control_file else path in (None, self.path)


def landed_ranges(files: Iterable[StoredFile]) -> Ranges:
    """Sorted, and without overlaps."""
    texts = (file.ranges for file in files if file.state == Presence.LANDED and file.ranges)
    return merged(pair for text in texts for pair in msgspec.json.decode(text))


def gaps(ranges: Ranges, start: int, end: int) -> Iterator[tuple[int, int]]:
    """The runs from `start` to `end` that are in none of the sorted `ranges`."""
    for first, last in ranges:
        if start < min(first, end):
            yield start, min(first, end)
        start = max(start, last)
    if start < end:
        yield start, end


def merged(ranges: Iterable[tuple[int, int]]) -> Ranges:
    result: list[tuple[int, int]] = []
    for start, end in sorted(ranges):
        if result and start <= result[-1][1]:
            result[-1] = result[-1][0], max(end, result[-1][1])
        else:
            result.append((start, end))
    return result
