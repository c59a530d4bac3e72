"""A position is saved, and a file removed, only after its records were acknowledged."""

import asyncio
import gzip
import itertools
import os
import sqlite3
import time
from contextlib import closing

import asyncssh
import pytest

from app.errors import SftpostError
from app.state import history
from tests.integration.sources.rig import LONG_AGO, ONLY_OPENSSH, Rig, numbered, polls, until
from tests.support.files import landed_records
from tests.support.receiver import Receiver, Response
from tests.support.service import ndjson

FAR_AHEAD = 4_000_000_000
BLOCKS = numbered(3000, pad="x" * 1000)
STREAMED = numbered(10_000, pad="x" * 1000)


@pytest.fixture
def watched(mock_sftp, running, tmp_path):
    """A rig whose server a test can interfere with."""
    return Rig(mock_sftp, running(Receiver()), tmp_path)


def acknowledged(rig):
    """Makes the receiver note what it says yes to, after its script."""
    kept = []
    rig.receiver.usual = lambda post: kept.extend(post.records) or Response()
    return kept


async def test_a_destination_that_is_down_holds_the_source_back_and_nothing_is_deleted(rig):
    rig.put("a", BLOCKS)
    rig.put("b", numbered(1, 3000))
    rig.receiver.usual = lambda _: Response(503)
    async with rig.serving(afterRead="delete") as source:
        await until(lambda: source.last_error)
        assert (source.last_error.cause, rig.left) == ("destination", ["a", "b"])
        assert source.pending_bytes > 3_000_000
        kept = acknowledged(rig)
        await until(lambda: not rig.left)
        assert (kept, source.pending_bytes) == ([*BLOCKS, {"n": 3000}], 0)


@pytest.mark.parametrize(("name", "pack"), [("a", bytes), ("a.gz", gzip.compress)])
async def test_reading_goes_back_to_the_last_acknowledged_block(rig, name, pack):
    rig.put(name, pack(ndjson(BLOCKS)))
    rig.receiver.script = [Response(), Response(503)]
    kept = acknowledged(rig)
    run = await rig.pull()
    assert (run.state, run.records) == ("succeeded", len(BLOCKS))
    assert rig.receiver.posts[0].records + kept == BLOCKS


async def test_a_refused_file_stays_until_it_changes_and_blocks_no_other(rig):
    rig.put("a", numbered(1, 7))
    rig.put("b", numbered(1))
    rig.receiver.script = [Response(422)]
    kept = acknowledged(rig)
    run = await rig.pull(afterRead="delete")
    assert (run.state, rig.left, kept) == ("failed", ["a"], numbered(1))
    assert "422" in run.errors["a"]
    await rig.pull(afterRead="delete")
    assert kept == numbered(1)
    rig.put("a", numbered(2, 1))
    await rig.pull(afterRead="delete")
    assert (rig.left, kept) == ([], numbered(3))


async def test_a_tailed_file_goes_on_before_the_records_that_were_refused(rig):
    rig.put("log", numbered(1))
    await rig.pull(mode="tail")
    rig.append("log", numbered(1, 1))
    rig.receiver.script = [Response(400)]
    assert (await rig.pull(mode="tail")).state == "failed"
    kept = acknowledged(rig)
    rig.append("log", numbered(1, 2))
    await rig.pull(mode="tail")
    assert kept == numbered(2, 1)


async def test_a_failed_file_is_tried_again_when_the_settings_change(rig):
    rig.put("a.csv", "id;city\n1;Köln\n2;Graz\n")
    assert "delimiter" in (await rig.pull(format="csv")).errors["a.csv"]
    assert (await rig.pull(format="csv", delimiter=";")).records == 2


async def test_reading_runs_ahead_of_a_long_interval_and_a_clean_stop_repeats_nothing(rig, openssh):
    rig.destination = openssh.settings(id="out", fileIntervalSecs=3600)
    rig.put("log", [])
    for start in (0, 3):
        async with rig.serving(mode="tail") as source:
            for n in range(start, start + 3):
                rig.append("log", numbered(1, n))
                await polls(source)
            assert len(landed_records(openssh.directory)) == start
    assert sorted(r["n"] for r in landed_records(openssh.directory)) == list(range(6))


async def test_a_stop_in_the_middle_of_a_file_repeats_nothing(rig):
    rig.put("a", STREAMED)
    rig.receiver.usual = lambda _: time.sleep(0.05) or Response()
    async with rig.serving(readAheadBytes="1 MiB"):
        await until(lambda: rig.receiver.posts)
    assert len(rig.records) < len(STREAMED)
    await rig.pull()
    assert rig.records == STREAMED


@pytest.mark.parametrize("after", ["delete", "move"])
async def test_a_file_replaced_by_its_like_before_the_receipt_is_read_again(rig, after):
    after = after if after == "delete" else {"moveTo": f"{rig.remote}/done"}
    rig.put("a", numbered(1))
    rig.receiver.usual = lambda _: rig.put("a", numbered(1, 1)) and Response()
    await rig.pull(afterRead=after)
    assert rig.left == ["a"]
    rig.receiver.usual = lambda _: Response()
    await rig.pull(afterRead=after)
    assert (rig.records, "a" in rig.left) == (numbered(2), False)


@pytest.mark.parametrize("pattern", ["a.*", "a.ndjson"])
async def test_a_file_replaced_just_as_it_is_removed_is_read_again(watched, pattern):
    watched.put("a.ndjson", numbered(1))
    watched.server.on("rename", lambda _: watched.put("a.ndjson", numbered(1, 1)))
    settings = {"paths": [f"{watched.remote}/{pattern}"], "afterRead": "delete"}
    await watched.pull(**settings)
    run = await watched.pull(**settings)
    assert (watched.records, watched.left) == (numbered(2), [])
    assert run.files[0].path == f"{watched.remote}/a.ndjson"


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("operation", ["rename", "remove"])
async def test_a_connection_lost_while_removing_repeats_nothing(watched, operation, when):
    watched.put("a", numbered(1))
    hook = watched.server.drop(operation, when=when)
    run = await watched.pull(afterRead="delete")
    assert (run.state, watched.records, watched.left) == ("succeeded", numbered(1), [])
    assert hook.calls


async def test_an_account_that_cannot_rename_still_deletes(watched):
    watched.put("a", numbered(1))
    watched.server.fail("rename", asyncssh.FX_PERMISSION_DENIED, times=None)
    assert ((await watched.pull(afterRead="delete")).state, watched.left) == ("succeeded", [])


async def test_a_file_that_cannot_be_removed_is_reported_and_not_read_again(watched):
    watched.put("a", numbered(1))
    watched.server.fail("remove", asyncssh.FX_PERMISSION_DENIED)
    run = await watched.pull(afterRead="delete")
    assert (run.state, watched.left) == ("failed", ["a"])
    assert f"removing {watched.remote}/a: permission denied" in run.errors["a"]
    await watched.pull(afterRead="delete")
    assert (watched.records, watched.left) == (numbered(1), [])


@ONLY_OPENSSH  # as root, the mock server ignores permissions
async def test_a_file_that_cannot_be_moved_is_reported_and_not_read_again(rig):
    rig.put("a", numbered(1))
    for _ in range(2):
        run = await rig.pull(afterRead={"moveTo": "/no/such/folder"})
        assert "it was delivered, but stays" in run.errors["a"]
    assert (rig.records, rig.left) == (numbered(1), ["a"])


@pytest.mark.parametrize("mode", ["watch", "tail"])
async def test_a_file_rewritten_while_it_streams_gives_no_mixed_line(watched, mode):
    old, new = ("a" * 999 + "\n") * 10_000, ("b" * 776 + "\n") * 14_000
    path = watched.put("a", old)
    watched.server.on(
        "read", lambda _: path.write_text(new), where=lambda call: 9e6 < call.offset < 9.9e6
    )
    await watched.pull(format="text", mode=mode)
    lines = [record["_raw"] for record in watched.records]
    assert set(lines) == ({"a" * 999, "b" * 776} if mode == "tail" else {"b" * 776})
    assert lines.count("b" * 776) == 14_000


async def test_a_transfer_that_is_cut_goes_on_where_it_was(watched):
    watched.put("a", STREAMED)
    hook = watched.server.drop("read", where=lambda call: call.offset > 9e6)
    assert (await watched.pull()).state == "succeeded"
    assert (watched.records, len(hook.calls)) == (STREAMED, 1)


async def test_a_file_that_always_breaks_the_connection_blocks_no_other(watched):
    watched.put("a", numbered(1, 7))
    watched.put("b", numbered(1))
    watched.server.drop("open", path="*/a", times=None)
    run = await watched.pull(parallelFiles=1)
    assert (list(run.errors), watched.records) == (["a"], numbered(1))


async def test_a_file_that_vanishes_as_it_is_read_is_delivered(watched):
    path = watched.put("a", BLOCKS)
    watched.server.on("close", lambda _: path.unlink())
    assert (await watched.pull(afterRead="delete")).state == "succeeded"
    assert watched.records == BLOCKS


async def test_tail_notices_a_replacement_of_the_same_size_and_time(rig):
    now = time.time()
    rig.put("log", numbered(1), modified=now)
    await rig.pull(mode="tail")  # polling might take its second look before the replacement
    rig.put("log", numbered(1, 1), modified=now)
    async with rig.serving(mode="tail"):
        await until(lambda: rig.records == numbered(2))


@pytest.mark.parametrize("modified", [LONG_AGO, FAR_AHEAD])
async def test_an_upload_that_pauses_is_awaited_whatever_its_time_says(rig, modified):
    path = rig.put("a", "half a", modified=modified)
    async with rig.serving(format="text", minimumAgeSecs=3600) as source:
        await polls(source)
        assert (rig.records, source.pending_bytes) == ([], 6)
    rig.append("a", " line")
    os.utime(path, (modified, modified))
    async with rig.serving(format="text", minimumAgeSecs=0.2):
        await until(lambda: rig.records == [{"_raw": "half a line"}])


async def test_a_single_run_waits_only_for_recent_files_and_keeps_their_order(rig):
    rig.put("b", numbered(1, 1))
    assert (await rig.pull(minimumAgeSecs=3600)).records == 1
    rig.put("c", numbered(1, 2), modified=None)
    rig.put("d", numbered(1, 3))
    await rig.pull(minimumAgeSecs=0.5)
    assert rig.records == numbered(3, 1)


async def test_a_single_run_leaves_a_file_that_never_stands_still(watched):
    sizes = itertools.count(1)

    def grow(_):
        """With the present time, a slow listing would make the file old enough."""
        watched.put("a", numbered(next(sizes)), modified=FAR_AHEAD)

    watched.server.on("list", grow, times=None)
    run = await watched.pull(minimumAgeSecs=0.01)
    assert (run.state, watched.records) == ("succeeded", [])
    assert "keeps changing" in run.warnings[0]


async def test_start_from_now_neither_reads_nor_deletes_what_was_there(rig):
    rig.put("old", numbered(1, 7))
    await rig.pull(startFrom="now", afterRead="delete")
    rig.put("new", numbered(1))
    await rig.pull(startFrom="now", afterRead="delete")
    assert (rig.records, rig.left) == (numbered(1), ["old"])


async def test_tail_from_now_knows_the_header_and_finishes_the_line(rig):
    rig.put("log", "n,note\n0,old\n1,un")
    settings = {"mode": "tail", "format": "csv", "startFrom": "now"}
    await rig.pull(**settings)
    rig.append("log", "finished\n")
    await rig.pull(**settings)
    assert rig.records == [{"n": "1", "note": "unfinished"}]


async def test_files_in_a_folder_that_cannot_be_listed_are_not_forgotten(rig):
    folder = rig.put("sub/a", numbered(1)).parent
    for mode in (0o755, 0, 0o755):
        folder.chmod(mode)
        await rig.pull()
    assert rig.records == numbered(1)


@pytest.mark.slow
async def test_the_state_is_refused_to_a_second_user_and_to_another_version(rig):
    async with rig.serving():
        result = await asyncio.to_thread(rig.command, "pull", "in")
    assert (result.returncode, "in use by another sftpost" in result.stderr) == (1, True)
    file = rig.scratch / "state/sources.sqlite"
    with closing(sqlite3.connect(file)) as database:
        database.execute("PRAGMA user_version = 99")
    with pytest.raises(SftpostError, match="format version 99"):
        await rig.pull()
    file.write_text("not a database, but long enough to have a header")
    with pytest.raises(SftpostError, match="not a database"):
        await rig.pull()


async def test_good_runs_do_not_push_failed_ones_out_of_the_history(rig, monkeypatch):
    monkeypatch.setattr(history, "KEPT_RUNS", 2)
    rig.put("a", "{")
    for _ in range(5):
        await rig.pull()
    async with rig.serving() as source:
        await polls(source)
        kept = [(run.id, run.state) for run in source.history.runs(10)]
    assert kept == [(5, "succeeded"), (4, "succeeded"), (1, "failed")]
