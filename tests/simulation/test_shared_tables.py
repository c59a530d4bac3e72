"""Batches that are prepared together get the answers and the files that they would get alone."""

import asyncio
import gc
import json
import weakref
from random import Random

import pytest

from app.destination import validation
from app.destination.conversion import Conversion
from app.destination.options import BatchOptions
from app.destination.validation import ValidatedBatch
from app.errors import ShuttingDownError
from app.formats.table import convert
from app.records.base import Batch
from app.records.json.records import JsonRecords
from tests.simulation.virtual_time import on_virtual_time
from tests.simulation.world import World, ndjson, under
from tests.support.tables import READERS, output_for, records_of

FORMATS = ["parquet", "avro", "csv"]
COUNT = 500


def batch(name, count=COUNT, **fields):
    return [{"id": f"{name}-{n}", "pad": "x" * 20, **fields} for n in range(count)]


@pytest.fixture
def shared(monkeypatch):
    """The rows of each part that was cut from a shared table."""
    rows, cut = [], convert.TableSlice
    monkeypatch.setattr(
        convert, "TableSlice", lambda *part: rows.append(len(part[1])) or cut(*part)
    )
    return rows


@on_virtual_time
async def deliver(kind, posts, *, at_once=True, **settings):
    """Each post's reply, and each file's path and records. A post is a body, or one and headers."""
    async with World(format=kind, compression="gzip", **settings) as world:
        tasks = []
        for post in posts:
            body, headers = post if isinstance(post, tuple) else (post, {})
            tasks.append(world.start(body, wait=None, **headers))
            if not at_once:
                await asyncio.sleep(0.05)
        replies = await asyncio.gather(*tasks)
        files = world.server.delivered().items()
        return replies, {path: READERS[kind](bytes(file.data)) for path, file in files}


def same_as_alone(kind, posts, **settings):
    def summary(replies, files):
        answers = [[r.status, *map(r.body.get, ("records", "detail", "rejected"))] for r in replies]
        contents = [sorted(json.dumps(r, sort_keys=True) for r in file) for file in files.values()]
        return answers, sorted(contents)

    replies, files = deliver(kind, posts, **settings)
    assert summary(replies, files) == summary(*deliver(kind, posts, at_once=False, **settings))
    return [reply.status for reply in replies], list(files.values())


@pytest.mark.parametrize("kind", FORMATS)
def test_alike_batches_share_a_table(kind, shared):
    posts = [batch("a", n=1), batch("b", 700, n=2, more="y"), batch("c", 300)]
    statuses, (file,) = same_as_alone(kind, posts)
    assert (statuses, shared) == ([200] * 3, [COUNT, 700, 300])
    assert [record["id"] for record in file] == [record["id"] for post in posts for record in post]


@pytest.mark.parametrize("kind", ["parquet", "avro"])
@pytest.mark.parametrize(("first", "second"), [(1, "1"), (2**53 + 1, 0.5), ([1], {"a": 1})])
def test_a_field_keeps_its_type_beside_a_batch_where_it_has_another(kind, first, second):
    _, files = same_as_alone(kind, [batch("a", v=first), batch("b", v=second)])
    assert sorted(repr(file[0]["v"]) for file in files) == sorted(map(repr, (first, second)))


@pytest.mark.parametrize("kind", ["parquet", "avro"])
@pytest.mark.parametrize("empty", ["{}", "{ }"])
def test_an_object_that_is_always_empty_is_text_whatever_other_batches_put_in_it(kind, empty):
    body = ndjson(batch("a", v={})).replace(b"{}", empty.encode())
    _, files = same_as_alone(kind, [body, batch("b", v={"x": 1})])
    assert sorted(str(file[0]["v"]) for file in files) == sorted([empty, "{'x': 1}"])


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("allowed", [0, 1])
@pytest.mark.parametrize(
    "line",
    [b"{", b'{"id":"1","id":"2"}', json.dumps(under("../")).encode()],
    ids=["malformed", "repeated key", "bad prefix"],
)
def test_a_bad_record_harms_no_other_batch(kind, line, allowed):
    bad = ndjson(batch("bad", own=1, n=0.5)) + line + b"\n"
    posts = [batch("a", n=1), bad, batch("c", n=1)]
    statuses, (file,) = same_as_alone(kind, posts, maxErrorCount=allowed)
    assert (statuses[::2], statuses[1] == 200) == ([200, 200], bool(allowed))
    assert ("own" in file[0]) == bool(allowed)


def test_prefixes_and_record_types_keep_their_own_columns(shared):
    posts = [
        [*batch("a", **under("p/", p=1)), *batch("b", **under("q/", q=1))],
        [*batch("c", **under("q/", q=2)), *batch("d", **under("p/", p=2))],
        (batch("e", **under("p/", typed=1)), {"x_record_type": "other"}),
    ]
    _, files = same_as_alone("parquet", posts)
    assert sorted(list(file[0])[2:] for file in files) == [["p"], ["q"], ["typed"]]
    assert shared == [COUNT] * 4


@pytest.mark.parametrize("extra", ["refuse", "drop", "append"])
def test_declared_columns_judge_each_batch(extra):
    columns = [{"name": "id"}, {"name": "pad"}, {"name": "n", "type": "int64"}]
    posts = [batch("a", n=1), batch("b", n="7"), batch("c", v=1), batch("d", v="1")]
    statuses, _ = same_as_alone("parquet", posts, columns=columns, extraFields=extra)
    assert statuses == [200, 200, *[422 if extra == "refuse" else 200] * 2]


def test_a_batch_is_not_charged_for_the_columns_of_a_wide_one(shared):
    wide = [{f"column{n}": n for n in range(1500)}]
    statuses, _ = same_as_alone("parquet", [batch("a"), wide])
    assert (statuses, shared) == ([200, 200], [])


def test_each_answer_names_the_files_that_hold_its_own_records(shared):
    noise = [{"id": f"{n // 200}-{n}", "x": Random(n).randbytes(60).hex()} for n in range(20_000)]
    posts = [noise[start : start + 200] for start in range(0, len(noise), 200)]
    replies, files = deliver("avro", posts, maxObjectBytes="1 MiB")
    assert len(files) > 1
    assert len(shared) == len(posts)
    for post, reply in zip(posts, replies, strict=True):
        sent = {record["id"] for record in post}
        held = [sent & {record["id"] for record in files[path]} for path in reply.paths()]
        assert list(map(len, held)) == [file["records"] for file in reply.body["files"]]
        assert set().union(*held) == sent


def test_a_batch_is_charged_by_its_bytes_rather_than_its_rows():
    groups = {"long": records_of([{"id": "x" * 500_000}]), "many": records_of(batch("a"))}
    parts = output_for("parquet").coalesce(groups)
    long, many = (parts[key].size - records.size for key, records in groups.items())
    assert long + many == parts["long"].table.size
    assert many < 2 * groups["many"].size


@pytest.mark.slow
@pytest.mark.parametrize("alike", [0, COUNT], ids=["alone", "beside shared records"])
def test_tables_that_the_buffer_does_not_count_yet_do_not_pile_up(alike, monkeypatch):
    made, at_once = [], []

    class Watched(ValidatedBatch):
        def __post_init__(self):
            super().__post_init__()
            made.append(weakref.ref(self))
            at_once.append(sum(other() is not None for other in made))

    monkeypatch.setattr(validation, "ValidatedBatch", Watched)
    sparse = [dict.fromkeys(map(str, range(200)), 1), *[{}] * 8000]  # 26 KB that make 13 MB
    body = [*sparse, *batch("a", alike, **under("shared/"))]
    posts = [(body, {"x_destination_prefix": f"{n}/"}) for n in range(8)]
    assert statuses_of(posts) == [200] * len(posts)
    assert max(at_once) <= 4


@on_virtual_time
async def statuses_of(posts, **settings):
    async with World(format="parquet", **settings) as world:
        replies = await asyncio.gather(*(world.start(body, **headers) for body, headers in posts))
        return [reply.status for reply in replies]


@on_virtual_time
async def test_a_body_that_may_grow_is_not_decoded_ahead_of_its_turn():
    steps = []

    class Noting(JsonRecords):
        def typed_rows(self, rejects):
            steps.append("prepare")
            return super().typed_rows(rejects)

    def decode():
        steps.append("decode")
        return Batch({"": Noting(records_of(batch("a", 2000)).blocks)})

    async with World(format="parquet") as world:
        to = world.destination
        await asyncio.gather(
            *(
                world.ingest.accept(
                    Conversion(decode, 10_000, BatchOptions(0)),
                    to.budget.lease(),
                    world.ingest.repeats.for_source(None),
                )
                for _ in range(3)
            )
        )
    assert steps == ["decode", "prepare"] * 3


@pytest.mark.parametrize(
    "line",
    [b"{", b'{"id":"1","other":1}', json.dumps(under("../", id="1")).encode()],
    ids=["malformed", "undeclared", "bad prefix"],
)
def test_a_refusal_leaves_no_records_for_the_garbage_collector(line, monkeypatch):
    alive, start = weakref.WeakSet(), JsonRecords.__init__
    monkeypatch.setattr(JsonRecords, "__init__", lambda *args: alive.add(args[0]) or start(*args))
    posts = [(post, {}) for post in (batch("a"), ndjson(batch("b")) + line + b"\n", batch("c"))]
    gc.disable()
    try:
        statuses = statuses_of(posts, columns=[{"name": "id"}, {"name": "pad"}])
        assert (statuses[::2], statuses[1] // 100, len(alive)) == ([200, 200], 4, 0)
    finally:
        gc.enable()


@on_virtual_time
async def test_a_cancelled_batch_leaves_no_column():
    async with World(format="parquet") as world:
        leaving, staying = world.start(batch("a", own=1)), world.start(batch("b"))
        while len(world.ingest.converter.coalescer._queue) < 2:
            await asyncio.sleep(0)
        leaving.cancel()
        assert (await staying).status == 200
        (file,) = world.server.delivered().values()
    assert READERS["parquet"](bytes(file.data)) == batch("b")


@on_virtual_time
async def test_callers_are_answered_when_no_thread_can_be_had(monkeypatch):
    def no_thread(_):
        raise RuntimeError("can't start new thread")

    async with World(format="parquet") as world:
        with monkeypatch.context() as change:
            change.setattr(world.ingest.converter.coalescer, "_offload", no_thread)
            for _ in range(5):
                assert (await world.post(batch("a"))).status == 503
        assert (await world.post(batch("a"))).status == 200
        world.bugs.clear()


@pytest.mark.parametrize("light", [True, False])
@on_virtual_time
async def test_batches_that_still_queue_at_the_end_of_a_shutdown_are_refused_unread(light):
    read = []
    async with World(format="parquet") as world:
        to = world.destination
        lease, receipt = to.budget.lease(), world.ingest.repeats.for_source(None)
        await to.stop()
        await world.ingest.accept(
            Conversion(lambda: read.append(1), 10_000, BatchOptions(0), light), lease, receipt
        )
    assert (type(receipt.outcome.error), read) == (ShuttingDownError, [])


@pytest.mark.slow
@pytest.mark.parametrize(("prefixes", "status"), [(1, 200), (3, 413)])
def test_the_limit_on_cells_counts_all_of_a_batchs_prefixes(prefixes, status):
    sparse = [{f"k{n % 1000}": True} for n in range(4000)]
    records = [under(f"{n}/", **record) for n in range(prefixes) for record in sparse]

    @on_virtual_time
    async def post():
        async with World(format="parquet") as world:
            return await world.post(records)

    assert post().status == status
