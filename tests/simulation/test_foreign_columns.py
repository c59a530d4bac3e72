"""A file has only the columns and types of the batches that have records in it."""

import asyncio
import random

import pytest

from app.records.base import Rejects
from tests.simulation.disk import DIRECTORY
from tests.simulation.virtual_time import on_virtual_time
from tests.simulation.world import World, under
from tests.support.file_names import any_file
from tests.support.tables import READERS, output_for, records_of, write_files

all_formats = pytest.mark.parametrize("kind", READERS)
all_routes = pytest.mark.parametrize("count", [5, 500], ids=["waits as text", "shares a table"])


def batch(name, count, **fields):
    return [{"id": f"{name}-{n}", "pad": "x" * 20, **fields} for n in range(count)]


def files_of(world, kind):
    return [READERS[kind](bytes(file.data)) for file in world.server.delivered().values()]


def encoded_at_once(output, batches):
    encoder = output.format.encoder(any_file)
    pieces = [piece for batch in batches for piece in output.prepare(records_of(batch), Rejects())]
    return [b"".join(file.parts) for file in encoder.write(pieces) + encoder.finish()]


def assert_as_sent(kind, records, sent):
    """Compared as text, as 1 equals 1.0 and the order of the columns matters too."""
    if kind == "csv":
        sent = [{name: str(value) for name, value in record.items()} for record in sent]
    assert list(map(repr, records)) == list(map(repr, sent))


@all_formats
@all_routes
@pytest.mark.parametrize("pause", [0, 15], ids=["refused at once", "tried and failed"])
@on_virtual_time
async def test_a_batch_that_gets_503_leaves_no_trace(kind, count, pause):
    first, last = batch("a", count, n=1), batch("c", count, n=2)
    failing = [*({"own": 1, **record} for record in batch("b", count, n=0.5)), under("bad/")]
    async with World(format=kind, compression="gzip") as world:
        world.server.folders[f"{DIRECTORY}/bad"] = 0
        world.server.read_only.add(f"{DIRECTORY}/bad")
        assert (await world.post([under("bad/")])).status == 503
        await asyncio.sleep(pause)
        posts = [world.start(body, wait=None) for body in (failing, first, failing, last)]
        assert [reply.status for reply in await asyncio.gather(*posts)] == [503, 200, 503, 200]
        (file,) = files_of(world, kind)
    assert_as_sent(kind, file, first + last)


@all_formats
@on_virtual_time
async def test_a_batch_that_gets_429_leaves_no_trace(kind):
    served = batch("a", 500, n=1)
    wide = dict.fromkeys(map(str, range(400)), 1)
    refused = [*batch("b", 500, n=0.5, own=1), under("wide/", **wide), *[under("wide/")] * 1200]
    async with World(format=kind, compression="gzip", bufferBytes="5 MiB") as world:
        taken = world.destination.budget.lease()
        await taken.resize(4 * 2**20)
        replies = await asyncio.gather(world.start(refused), world.start(served))
        taken.release()
        assert [reply.status for reply in replies] == [429, 200]
        (file,) = files_of(world, kind)
    assert_as_sent(kind, file, served)


@all_formats
@on_virtual_time
async def test_batches_that_share_a_table_but_not_a_file_keep_their_own_columns(kind):
    posts = [batch("a", 500, n=1), batch("b", 500, n=0.5, own=1)]
    async with World(format=kind, compression="gzip") as world:
        add = world.destination._pool.add
        world.destination._pool.add = lambda *batch: (add(*batch), world.destination.flush())
        await asyncio.gather(*map(world.start, posts))
        files = sorted(files_of(world, kind), key=lambda file: file[0]["id"])
    for file, sent in zip(files, posts, strict=True):
        assert_as_sent(kind, file, sent)


@pytest.mark.slow
@all_formats
@pytest.mark.parametrize("size", [2**16, 2**18])
@pytest.mark.parametrize("count", [4, 600])
def test_each_file_that_is_cut_off_has_the_columns_of_its_own_batches(kind, size, count):
    noise = random.Random(1)
    batches = [
        [{"id": "usual", "pad": noise.randbytes(90).hex(), "n": 1} for _ in range(count)]
        for _ in range(6000 // count)
    ]
    for record in batches[0] + batches[-1]:
        record |= {"id": "odd", "n": 0.5, "own": True}
    files = encoded_at_once(output_for(kind, maxObjectBytes=size), batches)
    assert max(map(len, files)) <= size
    files = list(map(READERS[kind], files))
    assert [r["pad"] for file in files for r in file] == [r["pad"] for b in batches for r in b]
    usual = [file for file in files if all(record["id"] == "usual" for record in file)]
    assert usual
    for first, *_ in usual:
        assert (list(first), str(first["n"])) == (["id", "pad", "n"], "1")


@pytest.mark.slow
@all_formats
@pytest.mark.parametrize("size", [2**18, 2**20])
def test_small_batches_that_are_converted_at_once_are_not_cut_apart(kind, size):
    noise, output = random.Random(2), output_for(kind, maxObjectBytes=size)
    odd = {"id": "odd", "pad": "", "n": 0.5, "own": True}
    output.prepare(records_of([odd]), Rejects())
    sent = [
        odd
        if n % 1500 == 0
        else {"id": "usual", "pad": noise.randbytes(size // 1000).hex(), "n": 1}
        for n in range(4000)
    ]
    files = encoded_at_once(output, [[record] for record in sent])
    assert all(0.75 * size < len(file) <= size for file in files[:-1])
    files = list(map(READERS[kind], files))
    assert sum(map(len, files)) == len(sent)
    has_odd = [any(record["id"] == "odd" for record in file) for file in files]
    assert ["own" in file[0] for file in files] == has_odd
    assert not all(has_odd)


CLASHES = {
    "top level": ({"userId": 1}, {"userid": 2}),
    "nested": ({"user": {"Name": "a"}}, {"user": {"name": "b"}}),
    "in a list": ({"users": [{"ÄGE": 1}]}, {"users": [{"äge": 2}]}),
    "objects": ({"User": {"a": 1}}, {"user": {"b": 2}}),
}
CLASHES_AS_WRITTEN = {
    "renamed": ({"a-b": 1}, {"a_b": 2}),
    "renamed, in case": ({"user-Id": 1}, {"user_id": 2}),
    "escaped": ({"=a": 1}, {"'=a": 2}),
}


@all_routes
@pytest.mark.parametrize(
    ("kind", "clash"),
    [
        *((kind, clash) for kind in ("parquet", "avro") for clash in CLASHES),
        *[("csv", "top level"), ("csv", "escaped")],
        *[("avro", "renamed"), ("avro", "renamed, in case")],
    ],
)
@on_virtual_time
async def test_names_that_a_reader_takes_for_one_do_not_share_a_file(kind, clash, count):
    fields = (CLASHES | CLASHES_AS_WRITTEN)[clash]
    posts = [batch(str(n), count, **fields[n % 2]) for n in range(4)]
    async with World(format=kind, compression="gzip") as world:
        await asyncio.gather(*(world.start(post, wait=None) for post in posts))
        found = [{record["id"][0] for record in file} for file in files_of(world, kind)]
    assert sorted(map(sorted, found)) == [["0", "2"], ["1", "3"]]


@all_formats
def test_a_batch_with_both_spellings_keeps_them_and_shares_only_with_its_like(kind):
    both = [{"userId": 1, "userid": 2}]
    files = write_files(kind, both, [{"userId": 3}], [{"userid": 4}], both, [{"userId": 5}])
    values = [[[int(v) for v in row.values()] for row in READERS[kind](file)] for file in files]
    assert values == [[[1, 2], [1, 2]], [[3], [5]], [[4]]]
