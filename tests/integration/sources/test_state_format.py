"""A state file of format version 1 keeps its meaning. Never regenerate `state_v1.sql`."""

import os
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from app.config.root import parse
from app.runtime import Runtime
from tests.integration.sources.rig import LONG_AGO, report

FILES = {
    "watched/read é.csv": "id\n1\n2,3\n",
    "watched/begun.csv": "id\n4\n5\n",
    "watched/failed.csv": 'id\n"6\n',
    "tailed/a.csv": "id;city\n7;Graz\n8;Li",
    "skipped/a.csv": "id\n9\n",
    "loaded/a.csv": "id\n10\nx\n",
    "loaded/ctl/a.ctl": "uploadFilename=a.csv\nuserAPIKey=the-key\nrunTaskJob=job\n"
    "targetTableName=stores\nuserName=acme\n",
}
TABLES = {"stores": {"columns": [{"name": "id", "type": "int64"}]}}
SOURCES = {
    "watched": {"maxErrorCount": 1},
    "tailed": {"mode": "tail", "delimiter": ";"},
    "skipped": {"startFrom": "now"},
    "loaded": {"controlFiles": {"directory": "loaded/ctl", "apiKey": "API_KEY", "tables": TABLES}},
}


@pytest.fixture
def config(openssh, rig, monkeypatch):
    """The files and settings with which the state was written."""
    monkeypatch.setenv("API_KEY", "the-key")
    for name, text in FILES.items():
        (openssh.home / name).parent.mkdir(parents=True, exist_ok=True)
        (openssh.home / name).write_text(text)
        os.utime(openssh.home / name, (LONG_AGO, LONG_AGO))
    usual = {"directory": None, "format": "csv", "destination": "out", "minimumAgeSecs": 0}
    sources = [openssh.settings(id=n, paths=[n], **usual, **more) for n, more in SOURCES.items()]
    return parse(rig.config() | {"sources": sources})


@pytest.fixture
async def sources(config):
    config.state_dir.mkdir()
    with closing(sqlite3.connect(config.state_dir / "sources.sqlite")) as database:
        database.executescript(Path(__file__).with_name("state_v1.sql").read_text())
    async with Runtime(config, polling=False) as runtime:
        yield runtime.sources


async def test_reading_goes_on_from_its_positions(openssh, rig, sources):
    with (openssh.home / "tailed/a.csv").open("a") as file:
        file.write("nz\n")
    (openssh.home / "skipped/new.csv").write_text("id\n11\n")
    for source in sources.values():
        await source.run_once(source.new_run("pull"))
    assert rig.records == [{"id": "5"}, {"id": "8", "city": "Linz"}, {"id": "11"}]
    assert sources["watched"].failed_files == 1


async def test_its_history_is_whole(sources):
    runs = {
        name: [report(source, summary) for summary in source.history.runs(10)]
        for name, source in sources.items()
    }
    [crashed, watched], [loaded] = runs["watched"], runs["loaded"]
    assert (crashed.trigger, crashed.state, crashed.finished) == ("poll", "interrupted", None)
    assert (watched.state, watched.files_read, watched.files_failed) == ("failed", 1, 1)
    assert (watched.records, watched.records_rejected, watched.started.year) == (1, 1, 2027)
    assert [(file.path, file.state, file.size, file.records) for file in watched.files] == [
        ("watched/failed.csv", "failed", 6, 0),
        ("watched/read é.csv", "read", 9, 1),
    ]
    assert "never closed" in watched.errors["failed.csv"]
    assert [(row.file, row.line, row.field, row.text) for row in loaded.rejected] == [
        ("loaded/a.csv", 3, "id", "x")
    ]
    assert [vars(load) for load in loaded.loads] == [
        {
            "control_file": "loaded/ctl/a.ctl",
            "state": "loaded",
            "table": "stores",
            "upload_filename": "a.csv",
            "run_task_job": "job",
            "user_name": "acme",
            "files": ["loaded/a.csv"],
            "records": 1,
            "rejected": 1,
            "error": None,
        }
    ]
