"""Which file a batch's records go into, and when a file is finished. No I/O, and no clock.

Invariants:
- At most `MAX_OPEN` files gather records.
- A file's slices are in the order of its records, so counting records maps them to batches.
- A finished file takes no more records.
"""

import math
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

from ..errors import InvalidRecordError
from ..formats.base import Chunk, Format
from ..metrics import RotationReason
from ..units import MIB
from .acks import BatchSlice
from .encoding import NamingEncoder

MAX_OPEN = 64

# Group commit: a batch with no hold waits while an earlier file of its partition is uploading or
# no upload slot is free, and shares its file with the batches that arrive meanwhile. It waits for
# at most 1 s, and only until the file has 4 MiB.
GROUP_COMMIT_SECS = 1.0
GROUP_COMMIT_BYTES = 4 * MIB


class PartitionKey(NamedTuple):
    """Records may share a file only if these are equal."""

    prefix: str
    record_type: str


class Deadline(NamedTuple):
    """When the file that holds some records must be finished."""

    time: float
    reason: RotationReason
    eager: bool = False
    """Whether group commit may finish it sooner."""


NEVER = Deadline(math.inf, RotationReason.INTERVAL)


def deadline(now: float, hold: float, interval: float) -> Deadline:
    if hold <= 0:
        return Deadline(now + GROUP_COMMIT_SECS, RotationReason.HOLD, eager=True)
    if hold < interval:
        return Deadline(now + hold, RotationReason.HOLD)
    return Deadline(now + interval, RotationReason.INTERVAL)


@dataclass(eq=False, slots=True)
class OpenFile:
    """The records of one partition that are not being uploaded yet.

    Each time that they fill `maxObjectBytes`, the encoder takes a file off the front.
    """

    key: PartitionKey
    encoder: NamingEncoder
    schema: object = None
    slices: deque[tuple[BatchSlice, Deadline]] = field(default_factory=deque)
    cost: int = 0
    unencoded: deque[Chunk] = field(default_factory=deque)
    unencoded_size: int = 0
    due: Deadline = NEVER
    eager: bool = False
    has_keys: bool = False
    finished: RotationReason | None = None

    def add(self, part: BatchSlice, chunk: Chunk, due: Deadline) -> None:
        self.slices.append((part, due))
        self.cost += part.cost
        self.unencoded.append(chunk)
        self.unencoded_size += chunk.size
        self.due = min(self.due, due)
        self.eager |= due.eager
        self.has_keys |= part.batch.delivery.key is not None

    def take_unencoded(self, enough: float) -> list[Chunk]:
        """Removes chunks from the front, until they hold `enough` bytes or none is left."""
        chunks: list[Chunk] = []
        rest = self.unencoded_size - enough
        while self.unencoded and self.unencoded_size > rest:
            chunks.append(self.unencoded.popleft())
            self.unencoded_size -= chunks[-1].size
        return chunks

    def take_slices(self, count: int) -> list[BatchSlice]:
        """Removes the slices of the first `count` records, or that of a batch with none."""
        taken = []
        while count or (self.slices and not self.slices[0][0].count):
            first, _ = self.slices[0]
            taken.append(self.slices.popleft()[0] if first.count <= count else first.split(count))
            count -= taken[-1].count
            self.cost -= taken[-1].cost
        self.due = min((due for _, due in self.slices), default=NEVER)
        self.eager = any(due.eager for _, due in self.slices)
        return taken


class RotationPolicy:
    """The default policy: batches share files, which `OpenFiles` finishes by size and time."""

    shares_files = True
    keep_whole = False

    def check_may_name_file(self) -> None:
        raise InvalidRecordError("X-File-Name needs a destination with filePerBatch: true")

    def check_prefix_count(self, count: int) -> None:
        """Raises if one batch may not have records under `count` prefixes."""


class FilesPerBatch(RotationPolicy):
    """Each batch gets files of its own at once, as many as its size and prefixes need."""

    shares_files = False


class OneFilePerBatch(FilesPerBatch):
    """`filePerBatch`: each batch becomes exactly one file at once, which its client may name."""

    keep_whole = True

    def check_may_name_file(self) -> None:
        pass

    def check_prefix_count(self, count: int) -> None:
        if count > 1:
            reason = "with filePerBatch, all of a batch's records need the same prefix"
            raise InvalidRecordError(reason)


@dataclass
class OpenFiles:
    """The files that are gathering records, and the partitions that have files being uploaded."""

    _format: Format[Any]
    _new_encoder: Callable[[str, str], NamingEncoder]
    """Takes a `PartitionKey`'s values."""
    _max_uploading: Callable[[], int]
    """While this many partitions are uploading, group commit finishes no more files."""
    _on_finish: Callable[[OpenFile], None]

    def __post_init__(self) -> None:
        self._by_last_write: dict[OpenFile, None] = {}
        self._by_key: dict[PartitionKey, list[OpenFile]] = {}
        self._uploading: Counter[PartitionKey] = Counter()

    def __len__(self) -> int:
        return len(self._by_last_write)

    def __contains__(self, key: PartitionKey) -> bool:
        return key in self._by_key

    def file_for(self, key: PartitionKey, chunk: Chunk) -> OpenFile:
        """An open file whose columns `chunk` fits, or else a new one."""
        for file in self._by_key.get(key, ()):
            if (schema := self._format.merge_schema(file.schema, chunk)) is not None:
                del self._by_last_write[file]
                break
        else:
            if len(self) >= MAX_OPEN:
                self.finish(next(iter(self._by_last_write)), RotationReason.OPEN_FILES)
            file = OpenFile(key, self._new_encoder(*key))
            schema = self._format.merge_schema(None, chunk)
            self._by_key.setdefault(key, []).append(file)
        file.schema = schema
        self._by_last_write[file] = None
        return file

    def finish(self, file: OpenFile, reason: RotationReason) -> None:
        """Its partition counts as uploading from now. Call `upload_ended` after the encoding."""
        if file in self._by_last_write:
            del self._by_last_write[file]
            self._by_key[file.key].remove(file)
            if not self._by_key[file.key]:
                del self._by_key[file.key]
        file.finished = reason
        self.upload_started(file.key)
        self._on_finish(file)

    def finish_all(self, reason: RotationReason) -> None:
        for file in list(self._by_last_write):
            self.finish(file, reason)

    def finish_keyed(self) -> None:
        for file in [file for file in self._by_last_write if file.has_keys]:
            self.finish(file, RotationReason.FLUSH)

    def finish_due(self, now: float) -> float:
        """Finishes the files that are due, and returns when the next one will be."""
        for file in sorted(self._by_last_write, key=attrgetter("due.time")):
            if self.due(file) <= now:
                self.finish(file, file.due.reason)
        return self._next_due()

    def due(self, file: OpenFile) -> float:
        is_free = len(self._uploading) < self._max_uploading() and file.key not in self._uploading
        if file.eager and (is_free or file.cost >= GROUP_COMMIT_BYTES):
            return 0.0
        return file.due.time

    def upload_started(self, key: PartitionKey) -> None:
        self._uploading[key] += 1

    def upload_ended(self, key: PartitionKey) -> float:
        """Returns when the next file is now due."""
        self._uploading[key] -= 1
        if not self._uploading[key]:
            del self._uploading[key]
        return self._next_due()

    def _next_due(self) -> float:
        return min(map(self.due, self._by_last_write), default=math.inf)
