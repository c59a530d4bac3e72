"""No record is lost, repeated or reordered, and no file passes `maxObjectBytes`."""

import asyncio
import json
import random
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.simulation.virtual_time import on_virtual_time
from tests.simulation.world import World, under
from tests.support.files import read_bytes

LIMIT = 65_536
PREFIXES = ("", "a/", "a/b-")
READERS = {
    "ndjson": lambda data: [json.loads(line)["text"] for line in data.splitlines()],
    "json": lambda data: [record["text"] for record in json.loads(data)],
    "text": lambda data: data.decode().splitlines(),
}
COMPRESSIONS = ("none", "gzip", "snappy", "lz4", "zstd", "zip")

# Each batch: its start, and runs of records as (prefix, count, length, whether they compress).
_runs = st.tuples(
    st.sampled_from(PREFIXES),
    st.integers(1, 300),
    st.sampled_from([0, 40, 700, 9_000, 50_000]),
    st.booleans(),
)
_batches = st.tuples(st.sampled_from([0, 0.01, 1, 5]), st.lists(_runs, min_size=1, max_size=3))


def records_of(number, runs):
    dice, records = random.Random(number), []
    for prefix, count, length, compressible in runs:
        for _ in range(min(count, 150_000 // (length + 1))):
            padding = "x" * length if compressible else dice.randbytes(length // 2).hex()
            records.append(under(prefix, text=f"{number} {len(records)} {padding}"))
    return records


@on_virtual_time
async def deliver(batches, kind, compression):
    """Gives the replies, and each file's size and texts by path."""

    async def post(start, records):
        await asyncio.sleep(start)
        return await world.post(records, wait=None)

    options = {"format": kind, "compression": compression, "maxObjectBytes": LIMIT}
    async with World(**options, **({"field": "text"} if kind == "text" else {})) as world:
        replies = await asyncio.gather(*(post(*batch) for batch in batches))
    files = {}
    with tempfile.TemporaryDirectory() as folder:
        for path, file in world.server.files.items():
            copy = Path(folder, Path(path).name)
            copy.write_bytes(file.data)
            files[path] = len(file.data), READERS[kind](read_bytes(copy))
    return replies, files


@pytest.mark.slow
@pytest.mark.parametrize("compression", COMPRESSIONS)
@settings(max_examples=25)
@given(st.lists(_batches, min_size=1, max_size=5), st.sampled_from(list(READERS)))
def test_each_record_lands_once_and_in_order_in_files_within_the_limit(compression, plans, kind):
    batches = [(start, records_of(number, runs)) for number, (start, runs) in enumerate(plans)]
    replies, files = deliver(batches, kind, compression)
    assert max(size for size, _ in files.values()) <= LIMIT
    assert sum(len(texts) for _, texts in files.values()) == sum(len(b) for _, b in batches)
    for number, ((_, records), reply) in enumerate(zip(batches, replies, strict=True)):
        found = []
        for path, share in zip(reply.paths(), reply.body["files"], strict=True):
            size, texts = files[path]
            own = [text for text in texts if text.startswith(f"{number} ")]
            assert (len(own), size) == (share["records"], share["bytes"])
            places = [int(text.split()[1]) for text in own]
            assert places == sorted(places)
            prefix = share["path"].split(".")[0][:-32]
            found += [
                (place, under(prefix, text=text)) for place, text in zip(places, own, strict=True)
            ]
        assert [record for _, record in sorted(found, key=lambda pair: pair[0])] == records


@pytest.mark.parametrize("compression", COMPRESSIONS)
@pytest.mark.parametrize("compressible", [False, True])
def test_files_cut_for_size_are_at_least_80_percent_full(compression, compressible):
    count = 40_000 if compressible else 3000
    dice = random.Random(0)
    texts = [
        f"{dice.randrange(10**6)} shipped" if compressible else dice.randbytes(60).hex()
        for _ in range(count)
    ]
    _, files = deliver([(0, [{"text": text} for text in texts])], "ndjson", compression)
    _last, *cut = sorted(size for size, _ in files.values())
    assert 0.8 * LIMIT <= cut[0] <= cut[-1] <= LIMIT
