"""Fills a journal by SQL, far faster than requests could."""

import time
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

from sqlalchemy import NullPool, create_engine, text

from app.journal.schema import SECOND, SLOT_BITS, deliveries, files, shares
from tests.support.journals import new_journal

DAY = 86_400 * SECOND
FOREVER = 2**62
SENDERS = 50
"""Sender `n` is the token `token-{n // 10}` at the destination `partner-{n % 10}`."""


@asynccontextmanager
async def running_journal(settings, **bounds):
    """`settings` come from the fixture `journal_settings`."""
    journal = new_journal({**settings, "journal": bounds})
    await journal.start()
    try:
        yield journal
    finally:
        await journal.stop(5)


@contextmanager
def connected(settings):
    """A SQLAlchemy connection in one transaction. The journal must have been started once."""
    if "database" in settings:
        url = Path(settings["database"]["file"]).read_text().replace(":", "+psycopg:", 1)
    else:
        url = f"sqlite:///{settings['stateDir']}/journal.sqlite"
    with create_engine(url, poolclass=NullPool).begin() as connection:
        yield connection


def fill(connection, count, days=(20, 1), per_file=10, path=None, file_state="'landed'", **columns):
    """Adds `count` deliveries that were received between so many `days` ago. Returns their ids.

    `columns` are SQL expressions of `n`, which counts from 0. `path` and `file_state` are those of
    the file that starts with delivery `n`.
    """
    now = time.time_ns() // 1000
    start, end = (now - int(ago * DAY) for ago in days)
    step = max((end - start) // count, 1) << SLOT_BITS
    ids = range(start << SLOT_BITS, (start << SLOT_BITS) + count * step, step)
    own_id, file_id = f"{ids.start} + n * {step}", f"{ids.start} + (n - n % {per_file}) * {step}"
    file_id += f" + {(per_file - 1) * step + 1}"
    ended = f"({own_id}) / {2**SLOT_BITS} + 1000"
    delivery = {"id": own_id, "sender": 0, "request_id": "'0123456789ab-' || n", "records": 10}
    delivery |= {"state": "'landed'", "ended": ended, "keep_until": ended}
    if "key" in columns:
        has_key = f"CASE WHEN ({columns['key']}) IS NOT NULL THEN "
        delivery["key_scope"] = f"{has_key}{own_id} END"
        delivery["fingerprint"] = f"{has_key}'{'f' * 32}' END"
    file = {"id": file_id, "place": FOREVER, "bytes": 1000, "sha256": f"'{'a' * 64}'"}
    file |= {"path": path or "'2027/03/31/data-0123456789ab-' || n || '.ndjson.gz'"}
    tables = {
        deliveries: (delivery | columns, 1),
        files: (file | {"state": file_state}, per_file),
        shares: ({"delivery": own_id, "file": file_id, "records": 10}, 1),
    }
    for table, (values, stride) in tables.items():
        indexes = table.indexes if count > 100_000 else ()  # building them afterwards is quicker
        for index in indexes:
            index.drop(connection)
        _insert(connection, table.name, values, count, stride)
        for index in indexes:
            index.create(connection)
    names = {"destination": "'partner-' || (n % 10)", "token": "'token-' || (n / 10)"}
    _insert(connection, "sftpost_senders", {"id": "n"} | names, SENDERS, 1)
    return ids


def _insert(connection, table, values, count, stride):
    if connection.dialect.name == "postgresql":
        numbers = f"numbers(n) AS (SELECT generate_series(0::bigint, {count - 1}, {stride}))"
    else:
        following = f"SELECT n + {stride} FROM numbers WHERE n + {stride} < {count}"
        numbers = f"RECURSIVE numbers(n) AS (SELECT 0 UNION ALL {following})"
    rows = f"SELECT {', '.join(map(str, values.values()))} FROM numbers WHERE true"
    ending = "ON CONFLICT DO NOTHING" if table == "sftpost_senders" else ""
    statement = f"WITH {numbers} INSERT INTO {table} ({', '.join(values)}) {rows} {ending}"
    connection.execute(text(statement))
