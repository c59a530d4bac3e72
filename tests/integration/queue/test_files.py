"""The files that a run makes, read back with other libraries."""

import asyncio
import csv
import io
import json
import random
import zipfile
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import avro.datafile
import avro.io
import duckdb
import pyarrow as pa
import pytest

from app.units import KIB
from tests.support.files import read_bytes, read_records, visible_files
from tests.support.journals import eventually
from tests.support.queues import YEARLY, numbered, pass_scheduled_time

PAYMENTS = [
    {"name": "n", "type": "int64", "width": 6},
    {"name": "amount", "type": "decimal(9,2)", "width": 10},
]


def read(path):
    """As dicts. The values of CSV are text."""
    if ".parquet" in path.suffixes:
        return duckdb.read_parquet(str(path)).to_arrow_table().to_pylist()
    if ".avro" in path.suffixes:
        with avro.datafile.DataFileReader(path.open("rb"), avro.io.DatumReader()) as reader:
            return list(reader)
    if ".csv" in path.suffixes:
        return list(csv.DictReader(io.StringIO(read_bytes(path).decode())))
    return read_records(path)


def noise(n, size=40):
    return "x" + random.Random(n).randbytes(size).hex()


def arrow_body(**columns):
    sink, table = pa.BufferOutputStream(), pa.table(columns)
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return {
        "body": sink.getvalue().to_pybytes(),
        "content_type": "application/vnd.apache.arrow.stream",
    }


@pytest.fixture
def small_pages(monkeypatch):
    """Each batch is then converted alone, as those of a large day are."""
    monkeypatch.setattr("app.destination.queue.pages._PAGE_BYTES", 1)


@pytest.mark.parametrize(
    ("format_", "compression"),
    [
        *(("ndjson", name) for name in ("none", "gzip", "zstd", "lz4", "snappy", "zip")),
        *((name, "gzip") for name in ("json", "csv", "parquet", "avro")),
    ],
)
async def test_a_run_is_one_file_in_each_format(
    queued, mock_sftp, small_pages, format_, compression
):
    replica = await queued(format=format_, compression=compression)
    for start in range(0, 30, 10):
        await replica.post(numbered(start, start + 10, text='a,"b"'))
    await replica.deliver_queue()
    [path] = visible_files(mock_sftp.directory)
    assert [(int(each["n"]), each["text"]) for each in read(path)] == [
        (n, 'a,"b"') for n in range(30)
    ]


async def test_the_header_trailer_counter_and_control_file_cover_the_whole_run(
    queued, landed, small_pages
):
    replica = await queued(
        format="fixed",
        columns=PAYMENTS,
        fileName="pay{seq:03}.txt",
        preamble="H{seq:03}{records:04}",
        trailer="T{records:04}{lines:04}{sum.amount:010}\n",
        controlFile={"extension": ".ctl", "text": "{name} {records} {bytes}"},
    )
    for run in (1, 2):
        await replica.post([{"n": 1, "amount": "1.10"}, {"n": 2, "amount": 2.2}])
        await replica.post(b"n,amount\n3,0.05\n", content_type="text/csv")
        await replica.deliver_queue()
        lines = f"H00{run}0003", "     1      1.10", "     2      2.20", "     3      0.05"
        content = "\r\n".join([*lines, "T000300050000003.35", ""]).encode()
        assert landed()[f"pay00{run}.txt"] == content
        assert landed()[f"pay00{run}.txt.ctl"] == f"pay00{run}.txt 3 {len(content)}".encode()


@pytest.mark.parametrize(
    ("settings", "body", "content_type", "content"),
    [
        ({"format": "text", "trailer": "{records}"}, b"a\nb\n", "text/plain", b"a\nb\na\nb\n4"),
        ({"format": "bytes"}, b'[{"a":\n 1}]', "application/json", b'{"a":\\n 1}\n' * 2),
        ({"format": "bytes"}, b"a,b\n1, 2\n", "text/csv", b"1, 2\n" * 2),
        ({"format": "bytes"}, b"\xff\x00", "application/octet-stream", b"\xff\x00\n" * 2),
    ],
)
async def test_records_keep_their_bytes(queued, landed, settings, body, content_type, content):
    replica = await queued(fileName="out", **settings)
    for _ in range(2):
        await replica.post(body, content_type=content_type)
    await replica.deliver_queue()
    assert landed() == {"out": content}


@pytest.mark.parametrize("format_", ["parquet", "avro"])
@pytest.mark.parametrize("page_bytes", [1, 2**20])
async def test_types_that_conflict_still_make_one_file(
    queued, mock_sftp, monkeypatch, format_, page_bytes
):
    monkeypatch.setattr("app.destination.queue.pages._PAGE_BYTES", page_bytes)
    replica, large = await queued(format=format_), 2**53 + 1
    await replica.post([{"mixed": 1, "real": 1, "exact": large, "in": {"a": 1}, "late": None}])
    await replica.post([{"mixed": "a", "real": 1.5, "exact": 0.5, "in": {"a": True, "b": 2}}])
    await replica.post([{"mixed": {"k": 1}, "late": 7, "new": [1]}])
    await replica.deliver_queue()
    [path] = visible_files(mock_sftp.directory)
    rows = read(path)
    assert [row["mixed"] for row in rows[:2]] + [json.loads(rows[2]["mixed"])] == [
        "1",
        "a",
        {"k": 1},
    ]
    assert {name: [row[name] for row in rows] for name in rows[0].keys() - {"mixed"}} == {
        "real": [1.0, 1.5, None],
        "exact": [str(large), "0.5", None],
        "in": [{"a": "1", "b": None}, {"a": "true", "b": 2}, None],
        "late": [None, None, 7],
        "new": [None, None, [1]],
    }


async def test_typed_batches_keep_their_types_or_widen(queued, mock_sftp):
    replica, day = await queued(format="parquet"), datetime(2027, 1, 5, tzinfo=UTC).date()
    await replica.post(**arrow_body(n=pa.array([1], pa.int8()), day=[day], odd=[day]))
    await replica.post(**arrow_body(n=[2**40], day=[day], odd=[True]))
    await replica.deliver_queue()
    assert read(*visible_files(mock_sftp.directory)) == [
        {"n": 1, "day": day, "odd": "2027-01-05"},
        {"n": 2**40, "day": day, "odd": "true"},
    ]


async def test_values_that_json_cannot_write_still_become_text(queued, mock_sftp):
    replica, far = await queued(format="parquet"), pa.array([3_000_000], pa.date32())
    await replica.post(**arrow_body(list=[[float("nan"), 0.1]], day=far))
    await replica.post([{"list": "a", "day": "b"}])
    await replica.deliver_queue()
    assert read(*visible_files(mock_sftp.directory)) == [
        {"list": "[NaN,0.1]", "day": "10183-09-21"},
        {"list": "a", "day": "b"},
    ]


async def test_each_file_of_a_split_run_has_only_its_own_columns(queued, mock_sftp):
    replica = await queued(format="csv", fileName="{seq:03}.csv", maxObjectBytes=64 * KIB)
    records = [{noise(n * 1000 + column): n for column in range(300)} for n in range(8)]
    for record in records:
        await replica.post([record])
    await replica.deliver_queue()
    rows = [row for path in visible_files(mock_sftp.directory) for row in read(path)]
    assert [{name: int(cell) for name, cell in row.items() if cell} for row in rows] == records


async def test_a_column_that_appears_late_is_in_the_csv_header(queued, landed, small_pages):
    replica = await queued(format="csv", fileName="a.csv")
    for record in {"a": 1}, {"a": 2}, {"b": 3}:
        await replica.post([record])
    await replica.deliver_queue()
    assert landed() == {"a.csv": b"a,b\r\n1,\r\n2,\r\n,3\r\n"}


async def test_each_prefix_and_record_type_gets_a_file(queued, landed):
    replica = await queued(fileName="{recordType}.ndjson", prefix="out/")
    response = await replica.post(
        [{"n": 1}, {"n": 2, "__destination": {"prefix": "b/"}}], x_record_type="a"
    )
    await replica.post([{"n": 3}], x_record_type="a", x_destination_prefix="out/")
    await replica.post([{"n": 4}], x_record_type="c")
    await replica.deliver_queue()
    found = {
        path: [json.loads(line)["n"] for line in data.splitlines()]
        for path, data in landed().items()
    }
    assert found == {"out/a.ndjson": [1, 3], "b/a.ndjson": [2], "out/c.ndjson": [4]}
    files = (await replica.delivery(response))["files"]
    assert sorted(file["path"] for file in files) == ["b/a.ndjson", "out/a.ndjson"]


@pytest.mark.parametrize("format_", ["ndjson", "csv", "parquet", "avro"])
async def test_an_explicit_limit_splits_a_run_in_order(queued, mock_sftp, format_):
    name, limit = f"{{seq:03}}.{format_}", 64 * KIB
    replica = await queued(format=format_, fileName=name, maxObjectBytes=limit, compression="gzip")
    name = ".gz" * (format_ in ("ndjson", "csv"))
    records = [{"n": n, "text": noise(n)} for n in range(5000)]
    responses = [
        await replica.post(part) for part in (records[:10], records[10:4000], records[4000:])
    ]
    await replica.deliver_queue()
    paths = [path.rename(f"{path}{name}") for path in visible_files(mock_sftp.directory)]
    assert [int(row["n"]) for path in paths for row in read(path)] == [*range(5000)]
    assert all(0.8 * limit < path.stat().st_size <= limit for path in paths[:-1])
    assert [path.name[:3] for path in paths] == [f"{n + 1:03}" for n in range(len(paths))]
    files = (await replica.delivery(responses[1]))["files"]
    assert (sum(file["records"] for file in files), len(files) > 2) == (3990, True)


async def test_without_a_schedule_a_narrow_count_splits_files(queued, mock_sftp, landed):
    mock_sftp.stop()
    layout = {"format": "fixed", "columns": PAYMENTS[:1], "preamble": "H{records:01}"}
    replica = await queued(queue={}, fileName="{seq}.txt", **layout)
    await replica.post(numbered(0, 25))
    mock_sftp.start()
    await replica.queue_when(deliveries=0)
    files = [data.split() for data in landed().values()]
    assert [int(line) for _, *lines in files for line in lines] == [*range(25)]
    assert all(head == b"H%d" % len(lines) for head, *lines in files)


async def test_a_run_whose_count_is_too_wide_stays_queued(queued, landed):
    replica = await queued(format="fixed", columns=PAYMENTS[:1], trailer="{records:01}")
    await replica.post(numbered(0, 10))
    await replica.flush()
    assert "widen it" in (await replica.queue_when(cause="too_large"))["detail"]
    assert landed() == {}


async def test_a_zip_entry_has_the_files_number(queued, mock_sftp):
    replica = await queued(fileName="a{seq}.zip", entryName="a{seq}.ndjson")
    await replica.post([{"n": 1}])
    await replica.deliver_queue()
    with zipfile.ZipFile(mock_sftp.directory / "a1.zip") as archive:
        assert json.loads(archive.read("a1.ndjson")) == {"n": 1}


async def test_a_zip_archive_turns_to_zip64_when_it_grows(queued, mock_sftp, monkeypatch):
    monkeypatch.setattr("app.destination.queue.building._SMALL_ARCHIVE_BYTES", 50)
    replica = await queued(fileName="a.ndjson.zip")
    await replica.post(numbered(0, 20))
    await replica.deliver_queue()
    [path] = visible_files(mock_sftp.directory)
    assert (read(path), b"PK\x06\x06" in path.read_bytes()) == (numbered(0, 20), True)


async def test_when_empty_sends_a_file_only_for_a_scheduled_run_without_records(queued, landed):
    layout = {"format": "csv", "columns": [{"name": "n", "type": "int64"}], "trailer": "{records}"}
    replica = await queued(queue=YEARLY | {"whenEmpty": "send"}, fileName="{seq}.csv", **layout)
    await replica.flush()
    await pass_scheduled_time(replica)
    await eventually(landed)
    await replica.post([{"n": 1}], x_destination_prefix="other/")
    await pass_scheduled_time(replica)
    await replica.queue_when(deliveries=0)
    cancelled = await replica.post([{"n": 2}])
    await replica.client.delete(cancelled.headers["Location"])
    await pass_scheduled_time(replica)
    await eventually(lambda: "3.csv" in landed())
    assert landed() == {"1.csv": b"n\r\n0", "other/2.csv": b"n\r\n1\r\n1", "3.csv": b"n\r\n0"}


async def test_by_default_an_empty_run_makes_no_file(queued, landed):
    replica = await queued(fileName="{seq}")
    await pass_scheduled_time(replica)
    await replica.post([{"n": 1}])
    await replica.deliver_queue()
    assert list(landed()) == ["1"]


async def test_a_scheduled_run_carries_its_time_however_late_it_lands(queued, mock_sftp, landed):
    mock_sftp.stop()
    names = {"prefix": "%Y%m%d/", "fileName": "%H%M%S.ndjson", "timezone": "Asia/Kolkata"}
    replica, wanted = await queued(queue={"schedule": "* * * * * *"}, **names), {}
    while len(wanted) < 2:
        response = await replica.post([{"n": 1}])
        due = datetime.fromisoformat(response.json()["dueAt"]).astimezone(ZoneInfo("Asia/Kolkata"))
        path = f"{due:%Y%m%d/%H%M%S}.ndjson"
        wanted[path] = wanted.get(path, b"") + b'{"n": 1}\n'
        await asyncio.sleep(0.2)
    await replica.queue_when(cause="connection")
    mock_sftp.start()
    await replica.queue_when(deliveries=0)
    assert landed() == wanted
