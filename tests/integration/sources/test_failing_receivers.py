"""A file that a receiver fails blocks no other, and a retry repeats nothing."""

import sqlite3
from contextlib import closing

import pytest

from app.config.root import parse
from app.errors import ConfigError
from tests.integration.sources.rig import LONG_AGO, SkippingClock, numbered, polls, until
from tests.support.receiver import Response
from tests.support.service import ndjson

BLOCKS = numbered(3000, pad="x" * 1000)
WITH_A_BAD_LINE = ndjson(BLOCKS[:2500]) + b"oops\n" + ndjson(BLOCKS[2500:])


@pytest.fixture(autouse=True)
def _short_backoffs(rig):
    rig.clock = SkippingClock()


def failing(rig, status, marker=b"poison"):
    """Makes the receiver answer `status` to each body with the marker, and note what it takes."""
    taken = []

    def answer(post):
        if marker and marker in post.body:
            return Response(status)
        taken.extend(post.records)
        return Response()

    rig.receiver.usual = answer
    return taken


@pytest.mark.parametrize("status", [500, 503, 403, 409, None])
async def test_a_file_that_always_fails_is_named_and_blocks_no_other(rig, status):
    rig.put("a", [{"poison": 1}])
    rig.put("b", numbered(1))
    rig.put("c", numbered(1, 1))
    taken = failing(rig, status)
    run = await rig.pull(afterRead="delete")
    assert (run.state, taken, rig.left) == ("failed", numbered(2), ["a"])
    assert "the destination keeps failing its records" in run.errors["a"]


async def test_a_run_ends_though_only_such_files_are_left(rig):
    for name in "ab":
        rig.put(name, [{"poison": name}])
    failing(rig, 500)
    run = await rig.pull()
    assert (run.state, run.errors.keys(), run.files_failed) == ("failed", {"a", "b"}, 2)


async def test_a_service_names_the_file_and_delivers_it_once_the_receiver_is_mended(rig):
    rig.put("a", [{"poison": 1}])
    taken = failing(rig, 500)
    async with rig.serving() as source:
        await until(lambda: source.failed_files)
        assert f"{rig.remote}/a" in source.last_error.message
        rig.put("b", numbered(1))
        await until(lambda: taken)
        mended = failing(rig, 500, marker=None)
        await until(lambda: mended and not source.failed_files)
        await polls(source)
    assert taken + mended == [{"n": 0}, {"poison": 1}]


async def test_an_outage_fails_no_file_and_lets_at_most_one_overtake(rig):
    for n in range(4):
        rig.put(str(n), numbered(1, n))
    rig.receiver.script = [Response(503)] * 8
    taken = failing(rig, 503, marker=None)
    run = await rig.pull()
    first, *rest = [record["n"] for record in taken]
    assert (run.state, rest) == ("succeeded", [n for n in range(4) if n != first])


async def test_a_load_that_always_fails_blocks_no_other(rig, monkeypatch):
    monkeypatch.setenv("API_KEY", "the-key")
    for name, records in {"a": [{"poison": 1}], "b": numbered(1)}.items():
        rig.put(name, records)
        lines = f"uploadFilename={name}\nuserAPIKey=the-key\nrunTaskJob=j\ntargetTableName=t"
        rig.put(f"ctl/{name}.ctl", lines)
    taken = failing(rig, 500)
    loads = {"directory": f"{rig.remote}/ctl", "apiKey": "API_KEY", "tables": {"t": {}}}
    run = await rig.pull(controlFiles=loads)
    assert (run.state, taken, list(run.errors)) == ("failed", numbered(1), ["a.ctl"])


async def test_settings_that_cannot_cure_a_file_do_not_retry_it(rig, openssh):
    rig.put("a", WITH_A_BAD_LINE)
    rig.destination = openssh.settings(id="out")
    assert (await rig.pull()).files_failed == 1
    rig.destination |= {"holdSecs": 9, "retryForSecs": 1, "ifUnconfirmed": "fail", "inFlight": 2}
    run = await rig.pull(parallelFiles=2)
    assert (run.state, run.records, run.files) == ("succeeded", 0, [])


async def test_a_file_with_a_bad_line_delivers_nothing_until_that_is_allowed(rig):
    rig.put("a", WITH_A_BAD_LINE)
    first = await rig.pull(afterRead="delete")
    assert (first.state, first.records, rig.records) == ("failed", 0, [])
    second = await rig.pull(afterRead="delete", maxErrorCount=1)
    assert (rig.left, [row.line for row in second.rejected]) == ([], [2501])
    assert rig.records == BLOCKS


async def test_a_retry_starts_again_if_the_bytes_are_now_parsed_otherwise(rig):
    rig.put("a", BLOCKS)
    rig.receiver.script = [Response(), Response(422)]
    assert 0 < (await rig.pull()).records < len(BLOCKS)
    run = await rig.pull(format="text")
    assert (run.state, run.records) == ("succeeded", len(BLOCKS))


async def test_a_file_with_no_good_record_still_has_none_at_a_retry(rig):
    rig.put("a", "not\njson\n")
    for limit in (5, 6):
        run = await rig.pull(afterRead="delete", maxErrorCount=limit)
        assert ("every record is bad" in run.errors["a"], rig.left) == (True, ["a"])


async def test_records_that_may_have_landed_are_not_sent_again_where_a_person_decides(
    rig, mock_sftp
):
    rig.put("a", numbered(1))
    rig.destination = mock_sftp.settings(id="out", ifUnconfirmed="fail")
    mock_sftp.on("rename", lambda call: mock_sftp.local_path(call.target).unlink(), when="after")
    mock_sftp.drop("rename", when="after")
    run = await rig.pull(afterRead="delete")
    assert ("did not confirm" in run.errors["a"], rig.left) == (True, ["a"])
    await rig.pull(afterRead="delete")
    targets = {call.target for call in mock_sftp.calls_to("rename")}
    assert len([target for target in targets if not target.endswith(".tmp")]) == 1
    with pytest.raises(ConfigError, match="ifUnconfirmed: fail"):
        parse(rig.config(mode="tail"))


@pytest.mark.parametrize("case", ["small file", "streamed file", "load"])
async def test_no_setting_sends_unconfirmed_records_again(rig, mock_sftp, monkeypatch, case):
    def put(modified):
        rig.put("a", numbered(5000 if case == "streamed file" else 1, pad="x" * 1000), modified)
        if case == "load":
            lines = "uploadFilename=a\nuserAPIKey=the-key\nrunTaskJob=j\ntargetTableName=t"
            rig.put("ctl/a.ctl", lines, modified)

    monkeypatch.setenv("API_KEY", "the-key")
    loads = {"directory": f"{rig.remote}/ctl", "apiKey": "API_KEY", "tables": {"t": {}}}
    settings = {"controlFiles": loads} if case == "load" else {}
    put(LONG_AGO)
    rig.destination = mock_sftp.settings(id="out", ifUnconfirmed="fail")
    mock_sftp.on("rename", lambda call: mock_sftp.local_path(call.target).unlink(), when="after")
    mock_sftp.drop("rename", when="after")
    assert "did not confirm" in (await rig.pull(**settings)).errors["a"]
    rig.destination = {"id": "out", "type": "http", "url": rig.receiver.url}
    for change in {"prefix": "other/"}, {"compression": "none"}:
        assert ((await rig.pull(**settings, **change)).files, rig.records) == ([], [])
    put(LONG_AGO + 1)
    assert (await rig.pull(**settings)).records == len(rig.records) > 0


async def test_no_upgrade_repeats_a_file_that_failed_in_the_first_release(rig):
    def store(statement):
        with closing(sqlite3.connect(rig.scratch / "state/sources.sqlite")) as database, database:
            database.execute(statement)

    size = rig.put("a", WITH_A_BAD_LINE).stat().st_size
    delivered = (await rig.pull()).records
    mark = f'{{"size":{size},"modified":1600000000,"state":"failed"}}'
    store(f"UPDATE marks SET mark = CAST('{mark}' AS BLOB)")
    for digest in (f"'{'c3' * 32}'", "settings || '.older'"):
        store(f"UPDATE sources SET settings = {digest}")
        await rig.pull()
        assert len(rig.records) == delivered
    assert (await rig.pull(maxErrorCount=1)).records == len(BLOCKS)
