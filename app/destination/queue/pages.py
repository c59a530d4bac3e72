"""Reads a job's items from the database, about 2 MiB at a time."""

from collections.abc import AsyncGenerator, Sequence
from functools import partial
from typing import NamedTuple

from ...errors import ClaimLostError
from ...journal.database import Database
from ...journal.queue.jobs import QueueJob
from ...journal.queue.reading import PAGE_ITEMS, contents, in_pages, items_between
from ...journal.queue.rows import NO_DELIVERY, Item
from ...units import MIB

_PAGE_BYTES = 2 * MIB
CHANGED = "a delivery in the file was cancelled, or another process has taken the queue over"


class Page(NamedTuple):
    """Consecutive items, and which of their records belong in the file."""

    items: Sequence[Item]
    skip: int
    """How many of the first item's records have landed already."""
    records: int
    """How many records after those."""
    is_last: bool = False
    """Whether the job has nothing after these records."""

    @property
    def end(self) -> tuple[int, int]:
        """The last item's position, and how many of its records are in this or an earlier file."""
        earlier = sum(item.records for item in self.items[:-1])
        return self.items[-1].position, self.skip + self.records - earlier


async def pages(
    database: Database, job: QueueJob, most_records: int | None
) -> AsyncGenerator[Page, None]:
    read = partial(items_between, partition=job.partition.id, last=job.last)
    if not (found := await database.read(partial(read, first=job.partition.first))):
        raise ClaimLostError(CHANGED)
    left = most_records
    while found:
        later = []
        if len(found) == PAGE_ITEMS:
            later = await database.read(partial(read, first=found[-1].position + 1))
        for items in in_pages(found, _PAGE_BYTES):
            skip, is_last = items[0].landed, not later and items[-1] is found[-1]
            count = sum(item.records for item in items) - skip
            if items[-1].position == job.last and job.last_records is not None:
                count -= items[-1].records - job.last_records
            if left is not None and left <= count:
                yield Page(_holding(items, skip + left), skip, left, is_last and left == count)
                return
            left = left and left - count
            yield Page(items, skip, count, is_last)
        found = later


async def blocks_in(database: Database, page: Page) -> dict[int, bytes]:
    """By position."""
    blocks = await database.read(partial(contents, page=page.items))
    if len(blocks) != sum(item.delivery != NO_DELIVERY for item in page.items):
        raise ClaimLostError(CHANGED)
    return blocks


def _holding(items: Sequence[Item], records: int) -> Sequence[Item]:
    """The first items, as many as have that many records."""
    for index, item in enumerate(items):
        if (records := records - item.records) <= 0:
            return items[: index + 1]
    return items
