"""Look-ups and pruning in a large journal, on each database."""

import asyncio
import itertools
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from datetime import UTC, datetime
from pathlib import Path
from statistics import median

from sqlalchemy import text

from app.journal.pruning import Pruner
from app.journal.schema import SECOND, SLOT_BITS
from app.journal.size import measure
from tests.benchmarks.posting import PATH, Load, post
from tests.support.filled_journal import FOREVER, connected, fill, running_journal
from tests.support.postgresql import PostgreSql
from tests.support.service import NDJSON, Service

FILTERS = ("token", "destination", "key", "requestId", "path", "state", "since", "until")


def keys(rig):
    """Batches with a random Idempotency-Key each, against the same batches without."""
    yield "journal", "records a batch", "without keys", "with keys", "ratio"
    with PostgreSql(fsync="on", shared_buffers="128MB") as server:
        for kind, batch in itertools.product(("SQLite", "PostgreSQL"), (10, 1000)):
            rates = []
            for has_keys in (False, True):
                url = server.new_database() if kind == "PostgreSQL" else None
                result = post(rig, Load(batch=batch, keys=has_keys, database=url))
                rates.append(result.batches / result.seconds)
            yield kind, batch, *(f"{rate:,.0f}/s" for rate in rates), f"{rates[1] / rates[0]:.2f}x"


def journal_size(rig):
    """Look-ups of up to 100 deliveries over HTTP, and pruning, in a journal of --deliveries."""
    yield "measure", "SQLite", "PostgreSQL"
    with tempfile.TemporaryDirectory() as folder:
        on_sqlite = dict(_measure(rig, {"stateDir": folder}))
    with PostgreSql(shared_buffers="128MB", max_wal_size="8GB") as server:
        url = server.write("url", server.url)
        on_postgresql = dict(_measure(rig, {"database": {"file": str(url)}}))
    for name, figure in on_sqlite.items():
        yield name, figure, on_postgresql[name]


def _measure(rig, settings):
    count, started = rig.deliveries, time.monotonic()
    asyncio.run(_size(settings))
    with connected(settings) as connection:
        ids = fill(connection, count, **_columns(count))
        if "database" in settings:
            connection.execute(text("ANALYZE"))  # as autovacuum would have
    yield f"filling {count:,} deliveries", f"{time.monotonic() - started:.0f} s"
    used = asyncio.run(_size(settings))
    yield "size, as maxBytes counts it", f"{used / 2**20:,.0f} MiB"
    yield "size on disk", f"{mib_on_disk(settings):,.0f} MiB"
    yield from _look_ups(rig, settings, ids)
    yield from asyncio.run(_prune(settings, int(used * 0.8), count))
    yield "size on disk after pruning", f"{mib_on_disk(settings):,.0f} MiB"
    yield from _under_load(rig, settings, int(used * 0.8))


def _columns(count):
    """Half have keys, and ten share a file. The values that look-ups find hardest are both common
    and old: the oldest tenth are live keys of one sender, with one request id and one path."""
    is_old = f"n < {count // 10}"
    key = "(n * 2654435761 % 4294967296) || '-4000-8000-0123456789ab'"
    return {
        "sender": f"CASE WHEN {is_old} THEN 49 ELSE n % 49 END",
        "key": f"CASE WHEN {is_old} OR n % 9 < 4 THEN {key} END",
        "request_id": f"CASE WHEN {is_old} THEN 'same' ELSE '0123456789ab-' || n END",
        "keep_until": f"CASE WHEN {is_old} THEN {FOREVER} ELSE 0 END",
        "state": "CASE WHEN n % 100 = 1 THEN 'failed' ELSE 'landed' END",
        "path": f"CASE WHEN {is_old} THEN 'latest.csv' ELSE 'data-0123456789ab-' || n END",
    }


def _look_ups(rig, settings, ids):
    tokens = [{"name": "token-4", "token": "OWN"}, {"name": "all", "token": "ALL", "admin": True}]
    config = {**settings, "tokens": tokens, "destinations": [rig.destination()]}
    config["journal"] = {"maxBytes": "1 TiB"}
    with Service(config, env={"OWN": "own", "ALL": "all"}) as service:

        def get(route="", token="all", **query):
            """The middle of three times in ms, and the answer."""
            times, headers = [], {"Authorization": f"Bearer {token}"}
            for _ in range(3):
                answer = service.client.get(f"/v1/deliveries{route}", params=query, headers=headers)
                times.append(answer.raise_for_status().elapsed.total_seconds() * 1000)
            return sorted(times)[1], answer.json()

        time_by_id, one = get(f"/{ids[len(ids) // 18 * 9]:016x}")
        yield "by id", f"{time_by_id:.0f} ms"
        common = {"token": "own", "destination": "partner-9", "state": "failed"}
        common |= {"since": _time_of(ids[100]), "until": _time_of(ids[len(ids) * 9 // 10])}
        rare = common | {name: one[name] for name in ("key", "requestId")}
        rare["path"] = one["files"][0]["path"]
        common |= {"key": "unknown", "requestId": "same", "path": "latest.csv"}
        cases = {"rare values": rare, "common and old values": common}
        cases["the same, at a destination without them"] = common | {"destination": "partner-1"}
        for name in FILTERS:
            slowest = max(get(limit=100, **{name: case[name]})[0] for case in (rare, common))
            yield f"by {name}", f"{slowest:.0f} ms"
        sizes = range(len(FILTERS) + 1)
        subsets = [names for size in sizes for names in itertools.combinations(FILTERS, size)]
        for title, case in cases.items():
            times = [(get(limit=100, **{n: case[n] for n in names})[0], names) for names in subsets]
            slowest, names = max(times)
            yield f"slowest combination, {title}", f"{slowest:.0f} ms ({', '.join(names)})"


async def _prune(settings, limit, count):
    """Removes a fifth, from behind the live keys, while another task keeps committing."""
    async with running_journal(settings, maxBytes=limit) as journal:
        pruner, waits, started = Pruner(journal, {}), [], time.monotonic()
        pruning = asyncio.create_task(pruner.prune())
        while not pruning.done():
            before = time.monotonic()
            await journal.commit()
            waits.append(time.monotonic() - before)
            await asyncio.sleep(0.01)
        await pruning
        seconds, started = time.monotonic() - started, time.monotonic()
        await pruner.prune()
        idle = time.monotonic() - started
        used = (await journal.database.read(measure)).used
    with connected(settings) as connection:
        left = connection.scalar(text("SELECT count(*) FROM sftpost_deliveries"))
    return [
        ("pruning", f"{(count - left) / seconds:,.0f} deliveries/s"),
        ("longest wait of a commit meanwhile", f"{max(waits) * 1000:.0f} ms"),
        ("a round with nothing to prune", f"{idle * 1000:.0f} ms"),
        ("maxBytes, and the size after pruning", f"{limit / 2**20:,.0f}, {used / 2**20:,.0f} MiB"),
    ]


def _under_load(rig, settings, limit):
    """Small batches arrive as fast as they can while the journal is at its bound."""
    rig.empty_folder()
    config = {**settings, "destinations": [rig.destination()], "journal": {"maxBytes": limit}}
    headers = {"Content-Type": NDJSON, "Prefer": "wait=0"}
    request = "POST", PATH, Load(batch=10).bodies(), headers, 256, 4 * rig.seconds
    with Service(config) as service, ThreadPoolExecutor(1) as pool:
        load, times, sizes = pool.submit(rig.wrk, service.url, *request), [], []
        while not wait([load], 0.2).done:
            answer = service.client.get("/v1/deliveries", params={"limit": 100})
            times.append(answer.raise_for_status().elapsed.total_seconds() * 1000)
            sizes.append(mib_on_disk(settings))
    yield "under load", f"{load.result().batches / load.result().seconds:,.0f} deliveries/s"
    yield "look-up under load, median and most", f"{median(times):.0f}, {max(times):.0f} ms"
    yield "largest size on disk under load", f"{max(sizes):,.0f} MiB"


async def _size(settings):
    async with running_journal(settings) as journal:
        return (await journal.database.read(measure)).used


def mib_on_disk(settings):
    if "stateDir" in settings:
        size = sum(file.stat().st_size for file in Path(settings["stateDir"]).glob("journal.*"))
    else:
        with connected(settings) as connection:
            size = connection.scalar(text("SELECT pg_database_size(current_database())"))
    return size / 2**20


def _time_of(delivery):
    return datetime.fromtimestamp((delivery >> SLOT_BITS) / SECOND, UTC).isoformat()
