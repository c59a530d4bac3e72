"""How fast a queue takes batches, and what a large run costs, on each database."""

import itertools
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from tests.benchmarks.journal import mib_on_disk
from tests.benchmarks.posting import PATH, Load
from tests.benchmarks.rig import count_records, peak_mib
from tests.support.files import visible_files
from tests.support.memory import memory
from tests.support.postgresql import PostgreSql
from tests.support.programs import wait_until
from tests.support.queues import YEARLY
from tests.support.service import NDJSON, Service

DATABASES = ("SQLite", "PostgreSQL")


def queueing(rig):
    """Batches that get a 202, each after a synced commit, and then the run that lands them."""
    yield "database", "records a batch", "keys", "connections", "batches", "input", "median", "run"
    cases = (10, False, 1), (10, False, 64), (10, True, 64), (1000, False, 64), (1000, True, 64)
    for kind, (batch, has_keys, connections) in itertools.product(DATABASES, cases):
        headers = {"Content-Type": NDJSON} | ({"Idempotency-Key": "first"} if has_keys else {})
        with _database(kind) as settings, Service(_config(rig, settings)) as service:
            bodies = Load(batch=batch).bodies()
            result = rig.wrk(service.url, "POST", PATH, bodies, headers, connections)
            seconds = sum(_run(service, rig))
            rig.check_landed(result, result.batches * batch)
        rates = f"{result.batches / result.seconds:,.0f}/s", f"{result.rate:.0f} MB/s"
        times = f"{result.median_secs * 1000:.1f} ms", f"{result.batches / seconds:,.0f} batches/s"
        yield kind, batch, "yes" if has_keys else "no", connections, *rates, *times


def queued_day(rig):
    """A fifth of --megabytes, and then all, is queued with the partner down, and becomes a file."""
    figures = "file", "memory above idle", "to the rename", "to an empty queue"
    yield "database", "format", "input", *figures, "database: full, and afterwards"
    bodies = Load().bodies()
    for kind in DATABASES:
        with _database(kind) as settings:
            for format_, share in itertools.product(("csv", "parquet"), (0.2, 1)):
                count = int(rig.megabytes * share * 1e6 * len(bodies) / sum(map(len, bodies)))
                day = list(itertools.islice(itertools.cycle(bodies), count))
                yield kind, format_, *_day(rig, settings, format_, day)


def _day(rig, settings, format_, bodies):
    config = _config(rig, settings, format=format_, fileName=f"day.{format_}")
    rig.server.stop()
    with Service(config) as service, ThreadPoolExecutor(8) as callers:
        idle = memory(service) / 2**20
        assert {each.status_code for each in callers.map(service.post, bodies)} == {202}
        full = mib_on_disk(settings)
        rig.server.start()
        wait_until(lambda: service.metric("sftpost_destination_up"), 60)
        to_rename, to_remove = _run(service, rig)
        above_idle = peak_mib(service.pid) - idle
        time.sleep(20 + full / 200)  # for SQLite to shrink, or PostgreSQL to vacuum
        sizes = f"{full:,.0f}, {mib_on_disk(settings):,.0f} MiB"
    [file] = visible_files(rig.folder / "inbox")
    assert count_records([file]) == 1000 * len(bodies)
    megabytes = (f"{size / 1e6:,.0f} MB" for size in (sum(map(len, bodies)), file.stat().st_size))
    times = f"{to_rename:.1f} s", f"{to_rename + to_remove:.1f} s"
    return *megabytes, f"{above_idle:.0f} MiB", *times, sizes


def _config(rig, settings, **destination):
    rig.empty_folder()
    return {**settings, "destinations": [rig.destination(prefix="", queue=YEARLY, **destination)]}


def _run(service, rig):
    """The seconds until the file has landed, and from then until the queue is empty."""
    wait_until(lambda: not service.metric("sftpost_held_requests"))  # wrk leaves some unanswered
    started = time.monotonic()
    service.client.post("/v1/destinations/partner/flush").raise_for_status()
    wait_until(lambda: visible_files(rig.folder / "inbox"), 3600)
    landed = time.monotonic()
    while service.metric("sftpost_queue_deliveries"):
        time.sleep(0.1)
    return landed - started, time.monotonic() - landed


@contextmanager
def _database(kind):
    with tempfile.TemporaryDirectory() as folder:
        if kind == "SQLite":
            yield {"stateDir": folder}
            return
        with PostgreSql(fsync="on", shared_buffers="128MB", autovacuum_naptime="10s") as server:
            yield {"database": {"file": str(server.write("url", server.url))}, "spoolDir": folder}
