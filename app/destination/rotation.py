"""Which file a piece goes into, and when a file is finished. No I/O, and no clock but `now`.

Invariants:
- At most `MAX_OPEN` files gather records.
- A file's shares are in the order of its records, so counting records maps them to batches.
- A finished file takes no more records.
"""

import math
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

from ..formats.base import Chunk, Encoder, Format
from ..metrics import RotationReason
from ..units import MIB
from .acks import BatchSlice, PendingBatch

MAX_OPEN = 64

# A batch with no hold waits for the file ahead of it to land, or for a free turn, and shares its
# file with those that arrive meanwhile. It stops waiting when that takes long, or when there is
# enough to send.
GROUP_COMMIT_SECS = 1.0
GROUP_COMMIT_BYTES = 4 * MIB


class PartitionKey(NamedTuple):
    prefix: str
    record_type: str


class Deadline(NamedTuple):
    time: float
    reason: RotationReason
    eager: bool = False
    """Whether to finish sooner, as soon as no earlier file of the same key is landing."""


NEVER = Deadline(math.inf, RotationReason.INTERVAL)


def deadline(now: float, hold: float, interval: float) -> Deadline:
    if hold <= 0:
        return Deadline(now + GROUP_COMMIT_SECS, RotationReason.HOLD, eager=True)
    if hold < interval:
        return Deadline(now + hold, RotationReason.HOLD)
    return Deadline(now + interval, RotationReason.INTERVAL)


@dataclass(eq=False, slots=True)
class OpenFile:
    """Records gathering under one key. The encoder may cut full files off its front."""

    key: PartitionKey
    encoder: Encoder[Any]
    name: str | None = None
    layout: object = None
    shares: deque[tuple[BatchSlice, Deadline]] = field(default_factory=deque)
    cost: int = 0
    unencoded: deque[Chunk] = field(default_factory=deque)
    unencoded_size: int = 0
    due: Deadline = NEVER
    eager: bool = False
    finished: RotationReason | None = None

    def add(self, account: PendingBatch, piece: Chunk, cost: int, due: Deadline) -> None:
        self.shares.append((BatchSlice(account, piece.count, cost), due))
        self.cost += cost
        self.unencoded.append(piece)
        self.unencoded_size += piece.size
        self.due = min(self.due, due)
        self.eager |= due.eager

    def take_unencoded(self, enough: float) -> list[Chunk]:
        pieces: list[Chunk] = []
        rest = self.unencoded_size - enough
        while self.unencoded and self.unencoded_size > rest:
            pieces.append(self.unencoded.popleft())
            self.unencoded_size -= pieces[-1].size
        return pieces

    def cut(self, count: int) -> list[BatchSlice]:
        """Takes the shares of the first `count` records."""
        taken = []
        while count:
            share, _ = self.shares[0]
            taken.append(self.shares.popleft()[0] if share.count <= count else share.split(count))
            count -= taken[-1].count
            self.cost -= taken[-1].cost
        self.due = min((due for _, due in self.shares), default=NEVER)
        self.eager = any(due.eager for _, due in self.shares)
        return taken


class OpenFiles:
    def __init__(
        self, kind: Format[Any], turns: Callable[[], int], on_finish: Callable[[OpenFile], None]
    ) -> None:
        """With files of `turns()` keys landing, another would only queue, so it gathers on."""
        self._turns = turns
        self._format = kind
        self._on_finish = on_finish
        self._by_use: dict[OpenFile, None] = {}
        """Least recently written first."""
        self._by_key: dict[PartitionKey, list[OpenFile]] = {}
        self._landing: Counter[PartitionKey] = Counter()

    def __len__(self) -> int:
        return len(self._by_use)

    def __contains__(self, key: PartitionKey) -> bool:
        return key in self._by_key

    def file_for(self, key: PartitionKey, piece: Chunk) -> OpenFile:
        for file in self._by_key.get(key, ()):
            if (layout := self._format.join(file.layout, piece)) is not None:
                del self._by_use[file]
                break
        else:
            if len(self._by_use) >= MAX_OPEN:
                self.finish(next(iter(self._by_use)), RotationReason.OPEN_FILES)
            file, layout = OpenFile(key, self._format.encoder()), self._format.join(None, piece)
            self._by_key.setdefault(key, []).append(file)
        file.layout = layout
        self._by_use[file] = None
        return file

    def finish(self, file: OpenFile, reason: RotationReason) -> None:
        if file in self._by_use:
            del self._by_use[file]
            self._by_key[file.key].remove(file)
            if not self._by_key[file.key]:
                del self._by_key[file.key]
        file.finished = reason
        self.started_landing(file.key)
        self._on_finish(file)

    def finish_all(self, reason: RotationReason) -> None:
        for file in list(self._by_use):
            self.finish(file, reason)

    def finish_due(self, now: float) -> float:
        """Finishes what is due, and gives the time at which the next will be."""
        for file in sorted(self._by_use, key=attrgetter("due.time")):
            if self.due(file) <= now:
                self.finish(file, file.due.reason)
        return self._next_due()

    def due(self, file: OpenFile) -> float:
        has_turn = len(self._landing) < self._turns() and file.key not in self._landing
        if file.eager and (has_turn or file.cost >= GROUP_COMMIT_BYTES):
            return 0.0
        return file.due.time

    def started_landing(self, key: PartitionKey) -> None:
        self._landing[key] += 1

    def ended_landing(self, key: PartitionKey) -> float:
        """Gives the time at which the next file is now due."""
        self._landing[key] -= 1
        if not self._landing[key]:
            del self._landing[key]
        return self._next_due()

    def _next_due(self) -> float:
        return min(map(self.due, self._by_use), default=math.inf)
