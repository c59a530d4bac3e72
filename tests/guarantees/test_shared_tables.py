"""Batches that are prepared together get the answers and the files that they would get alone."""

import asyncio
import gzip
import json

import pytest

from app.formats import together
from tests.guarantees.simulation.virtual_time import on_virtual_time
from tests.guarantees.simulation.world import World, ndjson, under
from tests.support.tables import READERS

FORMATS = ["parquet", "avro", "csv"]
COUNT = 500


def batch(name, count=COUNT, **fields):
    return [{"id": f"{name}-{n}", "pad": "x" * 20, **fields} for n in range(count)]


@pytest.fixture
def shared(monkeypatch):
    """The rows of each part that was cut from a shared table."""
    rows, cut = [], together._part
    monkeypatch.setattr(
        together, "_part", lambda *span: rows.append(span[2] - span[1]) or cut(*span)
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
    noise = [{"id": f"{n // 400}-{n}", "x": gzip.compress(b"%d" % n).hex()} for n in range(20_000)]
    posts = [noise[start : start + 400] for start in range(0, len(noise), 400)]
    replies, files = deliver("avro", posts, maxObjectBytes="64 KiB")
    assert len(files) > 1
    assert len(shared) == len(posts)
    for post, reply in zip(posts, replies, strict=True):
        sent = {record["id"] for record in post}
        held = [sent & {record["id"] for record in files[path]} for path in reply.paths()]
        assert list(map(len, held)) == [file["records"] for file in reply.body["files"]]
        assert set().union(*held) == sent
