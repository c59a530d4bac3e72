"""A file is checked to its end before any of it is delivered, and identical files are skipped."""

import gzip
import shutil

import pytest

from app.sources import block_spool, checking
from tests.integration.sources.rig import LONG_AGO, SkippingClock, numbered
from tests.support.files import landed_records
from tests.support.receiver import Response
from tests.support.service import ndjson

pytestmark = pytest.mark.parametrize("server", ["mock"], indirect=True)

STREAMED = numbered(5000, pad="x" * 1000)
BLOCKS = STREAMED[:2500]
ON_DISK = {"readAheadBytes": "1 MiB"}


def load(rig, name, data):
    lines = f"uploadFilename={data}\nuserAPIKey=the-key\nrunTaskJob=j\ntargetTableName=t"
    rig.put(f"ctl/{name}.ctl", lines)
    loads = {"directory": f"{rig.remote}/ctl", "apiKey": "API_KEY", "tables": {"t": {}}}
    return {"controlFiles": loads}


@pytest.fixture(autouse=True)
def _api_key(monkeypatch):
    monkeypatch.setenv("API_KEY", "the-key")


async def test_a_bad_last_line_delivers_nothing_and_the_correction_arrives_once(rig):
    rig.put("a", ndjson(STREAMED) + b"oops\n")
    run = await rig.pull(**ON_DISK)
    assert (rig.records, run.errors["a"].partition(":")[0]) == ([], "line 5001")
    rig.put("a", STREAMED)
    assert ((await rig.pull(**ON_DISK)).records, rig.records) == (5000, STREAMED)


@pytest.mark.parametrize("is_load", [False, True])
async def test_a_file_is_downloaded_once(rig, is_load):
    size = rig.put("data", STREAMED).stat().st_size
    reads = rig.server.on("read", lambda _: None, where=lambda c: "data" in c.path, times=None)
    await rig.pull(**ON_DISK, **load(rig, "a", "data") if is_load else {})
    assert (rig.records, sum(call.size for call in reads.calls)) == (STREAMED, size)


@pytest.mark.parametrize(
    ("settings", "last", "cause"),
    [
        ({"columns": [{"name": "n", "type": "int64"}, {"name": "pad"}]}, {"n": "x"}, "field 'n'"),
        ({"maxObjectBytes": "1 MiB", "compression": "none"}, {"n": "x" * 2**21}, "maxObjectBytes"),
        ({"queue": {}, "format": "text", "field": "pad"}, {"n": 1}, "field 'pad'"),
    ],
)
async def test_a_last_record_that_the_destination_refuses_delivers_nothing(
    rig, settings, last, cause
):
    (out := rig.scratch / "out").mkdir()
    rig.destination = {"id": "out", "type": "directory", "directory": str(out), **settings}
    rig.put("a", [*BLOCKS, last])
    run = await rig.pull(**ON_DISK)
    assert (run.records, landed_records(out)) == (0, [])
    assert "line 2501" in run.errors["a"]
    assert cause in run.errors["a"]


async def test_a_record_that_the_destination_leaves_out_is_reported_with_its_line(rig):
    columns = [{"name": "n", "type": "int64"}, {"name": "pad"}]
    rig.destination |= {"columns": columns, "maxErrorCount": 1}
    rig.put("a", [*BLOCKS, {"n": "x"}])
    run = await rig.pull(**ON_DISK)
    assert (rig.records, [(row.line, row.text) for row in run.rejected]) == (
        BLOCKS,
        [(2501, '{"n": "x"}')],
    )


@pytest.fixture
def _full_disk(rig, monkeypatch):
    monkeypatch.setattr(block_spool, "_KEPT_FREE_BYTES", shutil.disk_usage(rig.scratch).total)


@pytest.mark.usefixtures("_full_disk")
@pytest.mark.parametrize("is_load", [False, True])
async def test_a_file_that_does_not_fit_on_the_disk_is_checked_and_then_read_again(rig, is_load):
    rig.put("data1", numbered(1, -1))
    rig.put("data2.gz", gzip.compress(ndjson(BLOCKS), 1))
    rig.put("data3", STREAMED)
    settings = load(rig, "a", "data*") if is_load else {}
    run = await rig.pull(**ON_DISK, **settings, skipIdentical=True)
    assert (run.state, rig.records) == ("succeeded", numbered(1, -1) + BLOCKS + STREAMED)


@pytest.mark.usefixtures("_full_disk")
async def test_a_bad_file_that_does_not_fit_on_the_disk_delivers_nothing(rig):
    rig.put("a", ndjson(BLOCKS) + b"oops\n")
    assert ((await rig.pull(**ON_DISK)).files_failed, rig.records) == (1, [])


async def test_a_failed_load_lists_its_first_bad_rows_and_counts_all(rig, monkeypatch):
    monkeypatch.setattr(checking, "_MAX_LISTED", 3)
    rig.put("data", b"oops\n" * 2000)
    run = await rig.pull(**load(rig, "a", "data"))
    assert ([row.line for row in run.rejected], run.loads[0].rejected) == ([1, 2, 1001], 1001)


async def test_an_outage_does_not_have_the_file_checked_again(rig):
    rig.clock = SkippingClock()
    size = rig.put("a", STREAMED * 3).stat().st_size
    rig.receiver.script = [Response(503)] * 3
    ends = rig.server.on(
        "read",
        lambda _: None,
        where=lambda c: c.offset <= size - 2**19 < c.offset + c.size,
        times=None,
    )
    assert (await rig.pull(**ON_DISK)).records == 15_000
    assert len(ends.calls) == 2


async def test_a_load_whose_first_file_is_refused_gives_the_second_its_own_records(rig):
    rig.put("data1", BLOCKS)
    rig.put("data2", others := numbered(2500, 9000, pad="y" * 1000))
    rig.receiver.script = [Response(422)]
    run = await rig.pull(**ON_DISK, **load(rig, "a", "data*"))
    assert (run.loads_failed, rig.records[len(rig.receiver.posts[0].records) :]) == (1, others)


async def test_identical_content_is_skipped_under_any_name_date_or_compression(rig):
    settings = {"skipIdentical": True, "afterRead": "delete"}
    for name, records in {"a": numbered(2), "b": numbered(2), "c": numbered(1)}.items():
        rig.put(name, records)
    first = await rig.pull(**settings)
    rig.put("a", numbered(2), LONG_AGO + 1)
    rig.put("d.gz", gzip.compress(ndjson(numbered(1))))
    second = await rig.pull(**settings)
    assert (rig.records, rig.left) == (numbered(2) + numbered(1), [])
    skipped = [f for run in (first, second) for f in run.files if f.state == "skipped"]
    assert [(file.path[len(rig.remote) + 1 :], file.same_as[-1]) for file in skipped] == [
        ("b", "a"),
        ("a", "a"),
        ("d.gz", "c"),
    ]
    assert (first.files_read, first.files_skipped, second.files_skipped) == (2, 1, 2)


async def test_content_that_was_not_delivered_is_not_skipped(rig):
    for name in "ab":
        rig.put(name, numbered(1))
    rig.receiver.script = [Response(422)]
    run = await rig.pull(skipIdentical=True)
    assert (list(run.errors), run.files_read, run.records) == (["a"], 1, 1)


async def test_a_copy_waits_for_a_file_that_may_have_landed(rig):
    """After three failures of a file, another goes first."""
    rig.clock = SkippingClock()
    for name in "ab":
        rig.put(name, numbered(1))
    rig.receiver.script = [Response(None)] * 4
    run = await rig.pull(skipIdentical=True)
    assert (run.state, run.files_read, run.files_skipped) == ("succeeded", 1, 1)
    assert len(set(rig.receiver.header("Idempotency-Key"))) == 1


async def test_a_copy_of_a_file_that_failed_halfway_repeats_nothing(rig):
    for name in "ab":
        rig.put(name, BLOCKS)
    rig.receiver.script = [Response(), Response(422)]
    run = await rig.pull(skipIdentical=True)
    assert (len(rig.receiver.posts), "has the same content as" in run.errors["b"]) == (2, True)


async def test_a_copy_in_a_load_does_not_count_as_delivered_if_its_original_fails(rig):
    for name in ("data1", "data2"):
        rig.put(name, numbered(1))
    rig.receiver.script = [Response(422)]
    assert (await rig.pull(skipIdentical=True, **load(rig, "a", "data*"))).loads_failed == 1
    assert (await rig.pull(skipIdentical=True, **load(rig, "b", "data*"))).records == 1


async def test_a_load_skips_identical_files(rig):
    for name in ("data1", "data2"):
        rig.put(name, BLOCKS)
    rig.put("data3", numbered(1))
    run = await rig.pull(skipIdentical=True, **load(rig, "a", "data*"))
    assert (rig.records, [each.state for each in run.loads]) == (BLOCKS + numbered(1), ["loaded"])


async def interrupt_after_first_request(rig, **settings):
    rig.receiver.script = [Response()]
    rig.receiver.usual = lambda _: Response(401)
    assert (await rig.pull(skipIdentical=True, **settings)).error
    rig.receiver.usual = lambda _: Response()
    del rig.receiver.posts[1:]


@pytest.mark.parametrize("named", ["data1", "data*"])
async def test_a_load_finishes_the_original_of_a_copy_if_its_control_file_is_gone(rig, named):
    rig.put("data2", BLOCKS)
    await interrupt_after_first_request(rig, **load(rig, "a", "data2"))
    (rig.folder / "ctl/a.ctl").unlink()
    rig.put("data1", BLOCKS)
    run = await rig.pull(skipIdentical=True, **load(rig, "b", named))
    assert (rig.records, [each.state for each in run.loads]) == (BLOCKS, ["loaded"])


async def test_a_load_does_not_wait_for_an_original_that_has_been_replaced(rig):
    rig.put("data2", BLOCKS)
    await interrupt_after_first_request(rig, **load(rig, "a", "data2"))
    (rig.folder / "ctl/a.ctl").unlink()
    rig.put("data2", numbered(1))
    rig.put("data1", BLOCKS)
    assert (await rig.pull(skipIdentical=True, **load(rig, "b", "data1"))).records == len(BLOCKS)


async def test_a_copy_is_reported_while_its_original_cannot_be_read(rig):
    paths = {"paths": [f"{rig.remote}/one/*", f"{rig.remote}/two/*"], "allowEmpty": True}
    rig.put("one/a", BLOCKS)
    await interrupt_after_first_request(rig, **paths)
    (rig.folder / "one").rename(rig.folder / "away")
    rig.put("two/b", BLOCKS)
    assert "one/a, of which a part" in (await rig.pull(skipIdentical=True, **paths)).errors["b"]
    (rig.folder / "away").rename(rig.folder / "one")
    run = await rig.pull(skipIdentical=True, **paths)
    assert (rig.records, run.files_skipped) == (BLOCKS, 1)
