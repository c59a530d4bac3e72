"""Settings and readers for the queue's tests."""

import asyncio
from datetime import UTC, datetime, timedelta

from app.journal.queue import rows, runs
from tests.support.files import read_bytes, visible_files

YEARLY = {"schedule": f"0 0 1 {(datetime.now(UTC) + timedelta(180)).month} *"}
"""Its next time is months away, so only a flush starts a run."""


def contents_by_path(folder):
    return {str(path.relative_to(folder)): read_bytes(path) for path in visible_files(folder)}


def numbered(start, end, **fields):
    return [{"n": n, **fields} for n in range(start, end)]


async def pass_scheduled_time(replica):
    """Makes the next scheduled time the present one."""
    spec = replica.runtime.queues.specs["partner"]

    def change(transaction):
        queue = runs.open_queue(transaction, spec)
        queue.next_run = transaction.now()
        rows.save(transaction, queue)

    await replica.runtime.queues.change(change)


async def stored_rows(replica):
    """How many rows the tables that hold queued data have."""
    tables = ("blocks", "items", "partitions", "uploads")
    counts = " + ".join(f"(SELECT count(*) FROM sftpost_queue_{name})" for name in tables)
    read = replica.journal.database.read
    return await read(lambda t: t.connection.exec_driver_sql(f"SELECT {counts}").scalar())


async def until(condition):
    """`condition` is a coroutine function."""
    async with asyncio.timeout(60):
        while not await condition():
            await asyncio.sleep(0.01)


async def until_nothing_is_stored(replica):
    async def is_empty():
        return not await stored_rows(replica)

    await until(is_empty)
