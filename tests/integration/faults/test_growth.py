"""Small requests that grow large stay within `bufferBytes` and a bounded working memory."""

import asyncio
import base64
import json
import random
from collections import Counter

import pyarrow as pa
import pytest

from app.units import MIB
from tests.simulation.virtual_time import on_virtual_time
from tests.simulation.world import World, under
from tests.support.bodies import PARQUET
from tests.support.memory import memory, memory_cap
from tests.support.programs import wait_until
from tests.support.raw_http import ConcurrentClients, request
from tests.support.service import ndjson
from tests.support.tables import query, read_parquet, write_file
from tests.support.typed_files import arrow_parquet

BUFFER = 64 * MIB
WORKING = 150 * MIB
ARROW = "application/vnd.apache.arrow.stream"


def arrow_stream(columns, compression=None):
    table, sink = pa.table(columns), pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression=compression)
    with pa.ipc.new_stream(sink, table.schema, options=options) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()


def arrow(columns, compression=None):
    return request(arrow_stream(columns, compression), Content_Type=ARROW)


def parquet(times):
    column = pa.chunked_array([REPEATED.dictionary_encode()] * times)
    return request(arrow_parquet(column, store_schema=False), Content_Type=PARQUET)


def long_name(rows):
    return request(b"n" * 4000 + b"\n" + b"1\n" * rows, Content_Type="text/csv")


def lists(rows, length):
    items = pa.repeat(pa.scalar(1, pa.int16()), rows * length)
    return arrow({"a": pa.FixedSizeListArray.from_arrays(items, length)})


def wide(columns, tag=""):
    return {f"{tag}{n}": 1 for n in range(columns)}


def own_columns():
    return [request(b'{"id":%d,"metric_%d":1}' % (n, n)) for n in range(1200)]


DECIMALS = [{"name": f"c{n}", "type": "decimal(20,2)"} for n in range(300)]
REPEATED = pa.repeat("x" * 1000, 40_000)

# The destination's settings, the requests, and the status that each of them gets.
CASES = {
    "a column for each caller": ({"format": "parquet", "holdSecs": 3}, own_columns, 200),
    "a long name on too many rows": ({}, lambda: [long_name(118_000)] * 8, 413),
    "a long name on many rows": ({}, lambda: [long_name(10_000)] * 12, 200),
    "a long name in a long list": (
        {"format": "csv"},
        lambda: [arrow({"a": [[{"n" * 4000: True}] * 50_000]})] * 4,
        422,
    ),
    "a long name above many columns": (
        {"format": "parquet"},
        lambda: [request(ndjson([{"n" * 300_000: wide(1900)}]))] * 4,
        413,
    ),
    "blank lines": ({}, lambda: [request(b"\n" * 20 * MIB, Content_Type="text/plain")] * 3, 413),
    "long lists in many rows": ({"format": "avro"}, lambda: [lists(6000, 2000)], 200),
    "a list too long for one record": ({"format": "avro"}, lambda: [lists(1, 12_000_000)], 413),
    "packed and coded Arrow": (
        {"format": "parquet"},
        lambda: [arrow({"a": REPEATED}, "zstd"), arrow({"a": REPEATED.dictionary_encode()})] * 6,
        200,
    ),
    "Parquet that unpacks to 40 MB": ({"format": "avro"}, lambda: [parquet(1)] * 8, 200),
    "Parquet that unpacks to 4 GB": ({}, lambda: [parquet(100)] * 8, 413),
    "sparse rows": (
        {"format": "parquet"},
        lambda: [request(ndjson([wide(200)]) + b"{}\n" * 30_000)] * 8,
        200,
    ),
    "declared columns around empty records": (
        {"format": "parquet", "columns": DECIMALS},
        lambda: [request(b"{}\n" * 8000)] * 8,
        200,
    ),
    "too many keys": ({"format": "avro"}, lambda: [request(ndjson([wide(300_000)]))] * 6, 413),
}


@pytest.fixture
def capped(running, openssh, relay_to, serve):
    """Gives a service that has landed one batch, its relay, its callers, and its memory cap."""

    def start(buffer=BUFFER, **settings):
        settings = {"bufferBytes": buffer, "stallAfterSecs": 120, "holdSecs": 0.5} | settings
        relay = relay_to(openssh)
        service = serve(openssh, port=relay.port, **settings)
        service.post([{}], headers={"X-Destination-Prefix": "first/"}).raise_for_status()
        return (
            service,
            relay,
            running(ConcurrentClients(service.port)),
            memory_cap(service, buffer + WORKING),
        )

    return start


@pytest.mark.timeout(400)
@pytest.mark.parametrize("case", CASES)
def test_batches_that_grow_stay_under_the_cap(capped, case):
    settings, make, status = CASES[case]
    requests = make()
    service, _, clients, cap = capped(**settings)
    with cap:
        clients.call(requests)
        replies = clients.wait(300)
    assert Counter(reply.status for reply in replies) == {status: len(requests)}
    assert service.metric("sftpost_buffer_bytes") == 0


def test_the_gauge_counts_the_files_that_wait_for_a_frozen_server(capped):
    service, relay, clients, cap = capped()
    idle = memory(service)
    body = ndjson([{"__destination.prefix": f"{n}/"} for n in range(1000)])

    def have_all_arrived():
        return service.metric("sftpost_held_requests") + len(clients.replies) == 100

    relay.freeze()
    with cap:
        clients.call([request(body)] * 100)
        wait_until(have_all_arrived, 60)
        wait_until(lambda: service.metric("sftpost_buffer_bytes") > BUFFER * 3 // 4, 60)
        assert memory(service) - idle < service.metric("sftpost_buffer_bytes") + 64 * MIB
    service.kill()


@pytest.mark.timeout(400)
@pytest.mark.parametrize("kind", ["parquet", "avro", "csv"])
def test_one_value_of_60_mib_stays_under_the_cap(capped, openssh, kind):
    value = base64.b64encode(random.Random(1).randbytes(45 * MIB))
    service, _, _, cap = capped(256 * MIB, format=kind, compression="zstd")
    with cap:
        answer = service.post(b'{"a":"%b"}' % value).raise_for_status().json()
    if kind == "parquet":
        file = (openssh.directory / answer["files"][0]["path"]).read_bytes()
        assert query(file, "select length(a) n from read_parquet($file)") == [{"n": len(value)}]


@pytest.mark.timeout(400)
def test_large_csv_bodies_of_empty_cells_are_held_once_and_then_freed(capped):
    body = ",".join(wide(50, "c")).encode() + b"\n" + (b"1" + b"," * 49 + b"\n") * 900_000
    service, _, _, cap = capped(256 * MIB, format="csv")
    with cap:
        for _ in range(2):
            service.post(body, content_type="text/csv").raise_for_status()


@on_virtual_time
async def test_the_buffer_counts_the_receipts_of_callers_that_hung_up():
    async with World(holdSecs=60) as world:
        for n in range(100):
            await world.post([{"n": n}], wait=None, hang_up_after=0.1)
        assert world.metric("buffer_bytes") > 100 * 2048
        world.destination.flush()
        await asyncio.sleep(10)


@on_virtual_time
async def test_long_column_names_are_counted_and_a_file_takes_1_mib_of_them():
    async with World(format="parquet") as world:
        posts = [world.start([{str(n) * 400_000: 1}], wait=None) for n in range(4)]
        await asyncio.sleep(1)
        assert world.metric("buffer_bytes") > 4 * 8 * 400_000
        assert len({path for reply in await asyncio.gather(*posts) for path in reply.paths()}) == 2


@on_virtual_time
async def test_a_batch_that_starts_again_with_more_memory_rejects_each_record_once():
    sparse = [under("a/", a=1), under("../"), under("b/", **wide(300)), *[under("b/")] * 9000]
    async with World(format="parquet", maxErrorCount=1) as world:
        reply = await world.post(sparse)
    assert (reply.body["records"], len(reply.body["rejected"])) == (len(sparse) - 1, 1)


@on_virtual_time
async def test_the_smallest_buffer_takes_a_batch_with_the_most_prefixes():
    async with World(bufferBytes="4 MiB") as world:
        reply = await world.post([under(f"{n}-") for n in range(1024)])
    assert len(reply.body["files"]) == 1024


@on_virtual_time
async def test_a_rejected_record_does_not_repeat_all_of_a_long_name():
    async with World(columns=[{"name": "id"}], maxErrorCount=1) as world:
        reply = await world.post([{"id": "1"}, {"n" * 100_000: 1}])
    assert reply.body["rejected"][0]["field"] == "n" * 256 + "..."


@on_virtual_time
async def test_an_arrow_schema_past_16_mib_is_refused_unread():
    async with World() as world:
        reply = await world.post(arrow_stream({"n" * 17 * MIB: [1]}), content_type=ARROW)
    assert (reply.status, "schema" in reply.body["detail"]) == (413, True)


@on_virtual_time
async def test_other_batches_rows_get_no_nulls_of_a_very_wide_column():
    blob = {"blob": pa.array([bytes(100_000)], pa.binary(100_000))}
    async with World(format="parquet") as world:
        first = world.start(arrow_stream(blob), content_type=ARROW, wait=None)
        second = await world.post([{"id": 1}] * 1000, wait=None)
        assert (await first).paths() != second.paths()


@pytest.mark.parametrize("ascii_only", [True, False])
def test_a_long_string_is_unescaped_in_parts_without_a_change(ascii_only):
    source = random.Random(1)
    words = ["😀", "é", "\n", "\\", '"', "\\u0041", "\x01", "😀é" * 900, "x" * 4095]
    sent = [{"a": "".join(source.choices(words, k=6000))}, {"a": "\t"}, {"a": None}]
    body = "".join(json.dumps(record, ensure_ascii=ascii_only) + "\n" for record in sent[::-1])
    assert read_parquet(write_file("parquet", body.encode())) == sent[::-1]
    line = write_file("bytes", body.encode().splitlines()[-1], field="a", compression="none")
    assert line.decode() == sent[0]["a"].replace("\\", "\\\\").replace("\n", "\\n") + "\n"
