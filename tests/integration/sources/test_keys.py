"""What a source sends has a key, so that a crash repeats nothing."""

import asyncio
import gzip
import shutil
import sqlite3
import threading
from contextlib import closing
from unittest.mock import AsyncMock

import msgspec
import pytest

from app.config.root import parse
from app.destination.naming import FileNamer
from app.errors import JournalDownError
from app.runtime import Runtime
from app.state.file_state import FileStateStore
from tests.integration.sources.rig import LONG_AGO, SkippingClock, numbered, polls, until
from tests.support.files import landed_records
from tests.support.programs import child_process
from tests.support.receiver import Response
from tests.support.service import SFTPOST, ndjson, product_environment

pytestmark = pytest.mark.parametrize("server", ["mock"], indirect=True)

BLOCKS = numbered(2500, pad="x" * 1000)
DOWN = JournalDownError("the disk is gone")
KEY = "Idempotency-Key"


class Crash:
    """Copies `stateDir` during one request, as a crash would leave it. That request is the last."""

    def __init__(self, rig, at_request, last_sync=1):
        """Positions are copied at the request `last_sync`, as a power cut loses later ones."""
        self._rig, self._at_request = rig, at_request
        self._requests = {"sources.sqlite": last_sync, "journal.sqlite": at_request}
        self._state, self._copy = rig.scratch / "state", rig.scratch / "copy"
        self._copy.mkdir()
        rig.receiver.usual = self.answer

    def answer(self, _):
        for name, number in self._requests.items():
            if len(self._rig.receiver.posts) == number:
                with (
                    closing(sqlite3.connect(self._state / name)) as live,
                    closing(sqlite3.connect(self._copy / name)) as copy,
                ):
                    live.backup(copy)
        return Response()

    def happen(self):
        shutil.rmtree(self._state)
        self._copy.rename(self._state)
        self._rig.receiver.usual = lambda _: Response()
        del self._rig.receiver.posts[self._at_request :]


def taken(rig):
    """The records that a receiver keeps if it honours the keys."""
    first = {}
    for post in rig.receiver.posts:
        earlier = first.setdefault(post.headers[KEY], post)
        assert earlier.body == post.body
        assert earlier.headers["X-Destination-Prefix"] == post.headers["X-Destination-Prefix"]
    return [record for post in first.values() for record in post.records]


def journal_rows(rig, query):
    with closing(sqlite3.connect(rig.scratch / "state/journal.sqlite")) as journal:
        return journal.execute(query).fetchall()


@pytest.mark.parametrize("record_prefixes", [False, True])
async def test_a_receiver_gets_the_same_key_for_the_same_records(rig, monkeypatch, record_prefixes):
    """The crash is in the middle of a block, and the restart in another hour."""
    records = [r | {"__destination.prefix": "b/"} if r["n"] % 3 else r for r in BLOCKS]
    rig.put("a", records if record_prefixes else BLOCKS)
    rig.destination |= {"maxBatchBytes": "300 KiB"}
    crash = Crash(rig, at_request=6)
    monkeypatch.setattr(FileNamer, "prefix", lambda *_: "a/")
    await rig.pull(recordPrefixes=record_prefixes)
    crash.happen()
    monkeypatch.setattr(FileNamer, "prefix", lambda *_: "c/")
    await rig.pull(recordPrefixes=record_prefixes)
    assert sorted(taken(rig), key=lambda record: record["n"]) == BLOCKS
    assert len(rig.receiver.posts) - len(set(rig.receiver.header(KEY))) == 1


async def test_the_dead_process_is_not_waited_for(rig):
    rig.put("a", BLOCKS)
    crash = Crash(rig, at_request=2)
    await rig.pull()
    crash.happen()
    with closing(sqlite3.connect(rig.scratch / "state/journal.sqlite")) as journal, journal:
        assert journal.execute("UPDATE sftpost_leases SET expires = expires * 2").rowcount == 1
    await rig.pull()
    assert taken(rig) == BLOCKS


async def test_settings_that_leave_other_records_out_lose_none(rig):
    rig.put("a", [{"n": "one"}, *BLOCKS[:900]])
    rig.destination |= {"maxBatchBytes": "300 KiB"}
    crash = Crash(rig, at_request=2)
    await rig.pull(columns=[{"name": "n", "type": "int64"}, {"name": "pad"}], maxErrorCount=1)
    crash.happen()
    assert (await rig.pull()).state == "succeeded"
    assert {record["n"] for record in taken(rig)} == {"one", *range(900)}


@pytest.mark.parametrize("rotated", [None, "a.log.1", "a.log.1.gz"])
async def test_a_log_that_grows_or_is_rotated_after_a_crash_repeats_nothing(rig, rotated):
    """Two parts of it are in flight at the crash."""
    lines = numbered(50, pad="x" * 100)
    settings = {"mode": "tail", "paths": [f"{rig.remote}/*.log"], "addFields": {"file": "path"}}
    log = rig.put("a.log", lines[:20], modified=None)
    crash, has_read_more = Crash(rig, at_request=1), threading.Event()
    rig.receiver.usual = lambda post: has_read_more.wait(60) and crash.answer(post)
    async with rig.serving(**settings) as source:
        await until(lambda: rig.receiver.posts)
        rig.append("a.log", ndjson(lines[20:30]) + b'{"n"')
        await polls(source)
        has_read_more.set()
        await until(lambda: len(rig.records) == 30)
    crash.happen()
    log.write_bytes(ndjson(lines[:40]))
    if rotated:
        pack = gzip.compress if rotated.endswith(".gz") else bytes
        rig.put(rotated, pack(log.read_bytes()), modified=None)
        rig.put("a.log", b"", modified=None)
    rig.append("a.log", lines[40:])
    await rig.pull(**settings)
    assert [record["n"] for record in taken(rig)] == list(range(50))
    assert [len(post.records) for post in rig.receiver.posts[:3]] == [20, 20, 10]


@pytest.mark.parametrize("queue", [{}, {"queue": {}}], ids=["direct", "queued"])
@pytest.mark.parametrize("is_load", [False, True], ids=["watch", "load"])
async def test_keys_outlive_key_hours_until_the_position_is_saved(rig, monkeypatch, queue, is_load):
    monkeypatch.setenv("API_KEY", "the-key")
    rig.put("ctl/a.ctl", "uploadFilename=a\nuserAPIKey=the-key\nrunTaskJob=j\ntargetTableName=t")
    loads = {"directory": f"{rig.remote}/ctl", "apiKey": "API_KEY", "tables": {"t": {}}}
    settings = {"controlFiles": loads} if is_load else {"paths": [f"{rig.remote}/a"]}
    rig.put("a", BLOCKS)
    rig.destination |= queue
    config = parse(rig.config(**settings) | {"journal": {"keyHours": 0, "keepDays": 0}})

    unsaved, save = [], FileStateStore.save

    def note_state(states, path, state):
        unsaved.append((path, state))
        save(states, path, state)

    with monkeypatch.context() as patch:
        patch.setattr(FileStateStore, "save", note_state)
        patch.setattr(FileStateStore, "after_sync", lambda *_: None)
        async with Runtime(config, polling=False) as runtime:
            await (source := runtime.sources["in"]).run_once(source.new_run("pull"))
            await until(lambda: len(rig.records) == len(BLOCKS))
    path, before_sending = unsaved[0]
    with closing(sqlite3.connect(rig.scratch / "state/sources.sqlite")) as database, database:
        database.execute("DELETE FROM marks")
        row = path.encode(), msgspec.json.encode(before_sending)
        database.execute("INSERT INTO marks VALUES ('in', ?, ?)", row)
    async with Runtime(config, polling=False) as runtime:
        await runtime.pruner.prune()
        await (source := runtime.sources["in"]).run_once(run := source.new_run("pull"))
        await runtime.journal.commit()
        await runtime.pruner.prune()
    assert (run.summary.files_read, rig.records) == (1, BLOCKS)
    assert journal_rows(rig, "SELECT * FROM sftpost_deliveries") == []


async def test_a_changed_or_reappearing_file_gets_new_keys(rig):
    for records in (numbered(1), numbered(1), numbered(1, 1)):
        path = rig.put("a", records)
        await rig.pull()
        path.unlink()
        await rig.pull(allowEmpty=True)
    assert taken(rig) == [{"n": 0}, {"n": 0}, {"n": 1}]


async def test_other_content_of_the_same_size_and_time_is_not_taken_for_a_repeat(rig):
    rig.put("a", numbered(5000, pad="x" * 1000))
    crash = Crash(rig, at_request=2)
    await rig.pull()
    crash.happen()
    rig.put("a", others := numbered(5000, pad="y" * 1000))
    await rig.pull()
    assert taken(rig)[-5000:] == others


@pytest.mark.parametrize("name", ["a", "a.gz"])
async def test_identical_content_that_is_uploaded_again_goes_on_where_it_was(rig, name):
    content = gzip.compress(ndjson(BLOCKS)) if name.endswith(".gz") else BLOCKS
    rig.put(name, content)
    crash = Crash(rig, at_request=2)
    await rig.pull(skipIdentical=True)
    crash.happen()
    rig.put(name, content, LONG_AGO + 1)
    await rig.pull(skipIdentical=True)
    assert taken(rig) == BLOCKS


async def test_a_small_file_that_is_replaced_after_the_listing_arrives_once(rig):
    rig.put("a", numbered(1))
    rig.server.on("open", lambda _: rig.put("a", numbered(1, 1), LONG_AGO + 1))
    for _ in range(2):
        await rig.pull()
    assert rig.records == [{"n": 1}]


async def test_a_source_waits_while_the_journal_is_down(rig, monkeypatch):
    rig.clock = SkippingClock()
    async with Runtime(parse(rig.config()), clock=rig.clock) as runtime:
        with monkeypatch.context() as patch:
            patch.setattr(runtime.journal.database, "write", AsyncMock(side_effect=DOWN))
            runtime.journal.write_soon()
            await until(lambda: not runtime.journal.up)
            rig.put("a", BLOCKS)
            failure = await until(lambda: runtime.sources["in"].last_error)
            assert ("the disk is gone" in failure.message, rig.records) == (True, [])
        await until(lambda: len(rig.records) >= len(BLOCKS))
    assert rig.records == BLOCKS


@pytest.mark.slow
async def test_pull_retry_goes_on_where_the_file_stopped_beside_another_source(rig):
    rig.put("a", BLOCKS)
    rig.destination |= {"maxBatchBytes": "300 KiB"}
    rig.receiver.script = [Response()] * 5 + [Response(422)]
    assert (await rig.pull()).files_failed == 1
    refused = rig.receiver.posts.pop()
    async with Runtime(parse(rig.config(id="other", paths=["none"]))):
        result = await asyncio.to_thread(rig.command, "pull", "in", "--retry")
    assert (result.returncode, rig.records) == (0, BLOCKS), result.stderr
    assert refused.headers[KEY] not in rig.receiver.header(KEY)


@pytest.mark.slow
def test_200000_rows_arrive_once_through_kills(rig, mock_sftp):
    """Each kill comes after some files have landed, at another step of an upload."""
    rig.destination = mock_sftp.settings(id="out", compression="none", maxObjectBytes="1 MiB")
    rig.put("a.csv", "n,pad\n" + "".join(f"{n},{'x' * 30}\n" for n in range(200_000)))
    settings = {"format": "csv", "readAheadBytes": "4 MiB"}
    words = [*SFTPOST, "pull", "in", "--config", rig.config_file(**settings)]
    for operation, when in ("rename", "after"), ("rename", "before"), ("close", "after"):
        held = mock_sftp.hold(operation, when=when, skip=2)
        with child_process(words, env=product_environment()) as process:
            held.wait(timeout=120)
            process.kill()
        held.release()
    assert 0 < len(landed_records(mock_sftp.directory)) < 200_000
    assert rig.command("pull", "in", **settings).returncode == 0
    numbers = sorted(int(record["n"]) for record in landed_records(mock_sftp.directory))
    assert numbers == list(range(200_000))


PINNED = "SELECT id FROM sftpost_deliveries WHERE key_scope < 0"


async def test_keys_are_released_during_a_large_file(rig):
    """A kill leaves those that are not in the journal for a year."""
    rig.put("a", BLOCKS * 5)
    live = []
    rig.receiver.usual = lambda _: live.append(len(journal_rows(rig, PINNED))) or Response()
    await rig.pull(readAheadBytes="1 MiB")
    assert max(live) <= 5 < 10 < len(live)


async def test_keys_are_released_at_a_shutdown(rig):
    rig.put("a", numbered(1))
    async with rig.serving(pollIntervalSecs=3600):
        await until(lambda: rig.records)
    assert journal_rows(rig, PINNED) == []
