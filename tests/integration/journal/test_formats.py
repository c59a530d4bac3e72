"""Each released format keeps its meaning. Never regenerate a file in `formats/`.

A sample has a landed batch with the key `landed`, and one with the key `renamed` whose process
died after its rename. They took the numbers 1 and 2 of `{seq}`. From version 2, the
destinations `daily` and `files` also have a run that has started, with every kind of content.
"""

import asyncio
import sqlite3
from contextlib import closing
from pathlib import Path

import psycopg
import pytest

from app.journal import migrations
from app.journal.stores import FILE_NAME
from tests.support.files import read_bytes, visible_files
from tests.support.journals import eventually, in_postgresql, rows
from tests.support.queues import YEARLY, contents_by_path
from tests.support.service import ndjson

VERSIONS = range(1, migrations.latest_version() + 1)
DESTINATION = {"id": "partner", "prefix": "", "fileName": "{seq}.ndjson", "filePerBatch": True}
CENTURY = {"journal": {"keepDays": 36_500, "keyHours": 876_000}}
_SHAPE = {
    "sqlite": [
        """SELECT t.name, c.name, c.type, c."notnull", c.pk
        FROM sqlite_master t, pragma_table_info(t.name) c WHERE t.type = 'table' ORDER BY 1, 2""",
        "SELECT name, sql FROM sqlite_master WHERE type = 'index' ORDER BY 1",
    ],
    "postgresql": [
        """SELECT table_name, column_name, data_type, is_nullable, collation_name
        FROM information_schema.columns WHERE table_schema = 'public' ORDER BY 1, 2""",
        "SELECT indexdef FROM pg_indexes WHERE schemaname = 'public' ORDER BY 1",
    ],
}


def restore(settings, version, then=""):
    kind = "postgresql" if "database" in settings else "sqlite"
    script = (Path(__file__).parent / f"formats/v{version}.{kind}.sql").read_text() + then
    if kind == "sqlite":
        with closing(sqlite3.connect(Path(settings["stateDir"], FILE_NAME))) as database:
            database.executescript(script)
    else:
        with psycopg.connect(Path(settings["database"]["file"]).read_text()) as database:
            database.execute(script)


@pytest.mark.parametrize("version", VERSIONS)
async def test_keys_intents_and_counters_go_on(journal_settings, mock_sftp, start_replica, version):
    restore(journal_settings, version)
    (mock_sftp.directory / "2.ndjson").write_bytes(ndjson([{"n": 2}]))
    config = {"destinations": [mock_sftp.settings(**DESTINATION)], **CENTURY, **journal_settings}
    replica = await start_replica(config, lease_secs=1)
    for n, key in enumerate(("landed", "renamed", "new"), 1):
        response = await replica.post([{"n": n}], key)
        assert [file["path"] for file in response.json()["files"]] == [f"{n}.ndjson"]
        assert ("Idempotent-Replayed" in response.headers) == (key != "new")
    assert (await replica.post([{"n": 4}], "landed")).status_code == 422
    assert [read_bytes(path) for path in visible_files(mock_sftp.directory)] == [
        ndjson([{"n": n}]) for n in (2, 3)
    ]
    found = await replica.deliveries(destination="partner", state="landed")
    assert sorted(delivery["key"] for delivery in found) == ["landed", "new", "renamed"]


@pytest.mark.parametrize("version", VERSIONS[1:])
async def test_what_is_queued_lands(journal_settings, mock_sftp, start_replica, version):
    restore(journal_settings, version)
    queued = {"prefix": "%Y%m%d/", "queue": YEARLY}
    daily = mock_sftp.settings(id="daily", format="bytes", fileName="daily", **queued)
    files = mock_sftp.settings(id="files", format="file", **queued)
    await start_replica({"destinations": [daily, files], **CENTURY, **journal_settings})
    await eventually(lambda: len(visible_files(mock_sftp.directory)) == 2)
    records = b'{"n": 1}', b"text", b"2,x", b'{"n":3}', b"\xff", b'{"n": "4"}'
    assert contents_by_path(mock_sftp.directory) == {
        "20270105/daily": b"\n".join([*records, b""]),
        "20270105/a.bin": bytes(5000),
    }


@pytest.mark.parametrize("version", VERSIONS)
async def test_a_migrated_sample_has_the_tables_of_a_new_journal(
    journal_settings, start_journal, request, version
):
    """If `schema.py` has changed, add a migration, and a sample of the new version."""
    restore(journal_settings, version)
    empty = {}
    if "database" in journal_settings:
        empty = in_postgresql(request.getfixturevalue("shared_postgresql").new_database())
    old, new = await start_journal(journal_settings), await start_journal(empty)
    for query in _SHAPE[new.status().storage]:
        assert await rows(old, query) == await rows(new, query) != []


async def test_a_migration_runs_once(journal_settings, start_journal, monkeypatch):
    def step(transaction):
        transaction.connection.exec_driver_sql("UPDATE sftpost_counters SET value = value * 10")

    restore(journal_settings, VERSIONS[-1])
    monkeypatch.setattr(migrations, "MIGRATIONS", (*migrations.MIGRATIONS, step))
    for journal in await asyncio.gather(*(start_journal(journal_settings) for _ in range(3))):
        query = "SELECT version, value FROM sftpost_format, sftpost_counters"
        assert await rows(journal, query) == [(VERSIONS[-1] + 1, 20)]


def test_a_later_format_stops_the_start(journal_settings, refused_start):
    restore(journal_settings, 1, then="UPDATE sftpost_format SET version = 99;")
    versions = f"version 99, and this sftpost reads up to version {VERSIONS[-1]}"
    message = f" has format {versions}. Run the release that wrote it\n"
    assert refused_start(journal_settings).endswith(message)
