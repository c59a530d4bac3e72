"""A repeat writes only the records that have not landed, and an encoder can wait for a number."""

import json
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from app.destination.validation import ValidatedBatch
from app.formats.base import NameNeededError
from app.journal.entries import gaps, merged
from app.records.base import Rejects
from app.templates import FileInfo
from tests.support.tables import READERS, output_for, read_csv, records_of

FORMATS = ["ndjson", "json", "csv", "parquet", "avro"]
runs = st.tuples(st.integers(0, 40), st.integers(0, 9)).map(lambda run: (run[0], sum(run)))


def records(numbers, **more):
    return records_of([{"n": n, **more} for n in numbers])


def numbers_in(body, name):
    data = b"".join(body.parts)
    readers = {
        **READERS,
        "csv": partial(read_csv, suffix=".csv"),
        "json": json.loads,
        "ndjson": lambda data: map(json.loads, data.splitlines()),
    }
    return [int(record["n"]) for record in readers[name](data)]


@given(st.lists(runs), runs)
def test_the_gaps_are_exactly_the_positions_outside_the_ranges(ranges, span):
    covered = {n for start, end in ranges for n in range(start, end)}
    found = [n for start, end in gaps(merged(ranges), *span) for n in range(start, end)]
    assert found == [n for n in range(*span) if n not in covered]


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("conversion", ["first", "known columns", "with other batches"])
def test_landed_records_are_left_out_and_the_rest_keep_their_positions(name, conversion):
    output, groups = (
        output_for(name, compression="none"),
        {"b/": records(range(10, 20)), "a/": records(range(10))},
    )
    if conversion == "known columns":
        output.prepare(records(range(10)), Rejects())
    shared = output.coalesce(groups) if conversion == "with other batches" else {}
    chunks = {
        prefix: [shared[prefix]] if prefix in shared else output.prepare(group, Rejects())
        for prefix, group in groups.items()
    }

    rest = ValidatedBatch(chunks, "", []).without([(2, 5), (8, 13)], output.format)

    assert (rest.count, rest.starts) == (12, {"a/": [0, 5], "b/": [13]})
    for prefix, wanted in {"a/": [0, 1, 5, 6, 7], "b/": list(range(13, 20))}.items():
        encoder = output.format.encoder(lambda: FileInfo("", "file"))
        [body] = encoder.write(rest.chunks[prefix]) + encoder.finish()
        assert numbers_in(body, name) == wanted


@pytest.mark.parametrize("name", FORMATS)
def test_an_encoder_that_waits_for_each_name_loses_no_record(name):
    output = output_for(name, compression="none", maxObjectBytes=2**16)
    names, bodies = [], []

    def new_file():
        if not names:
            raise NameNeededError
        return FileInfo("", names.pop())

    def patiently(first, again):
        for attempt in range(1000):
            try:
                return bodies.extend(again() if attempt else first())
            except NameNeededError:
                names.append(str(next(counter)))
        raise AssertionError("the encoder makes no progress")

    encoder, counter = output.format.encoder(new_file), iter(range(1000))
    for start in (0, 30_000):
        chunks = output.prepare(records(range(start, start + 30_000), pad="x" * 9), Rejects())
        patiently(lambda chunks=chunks: encoder.write(chunks), lambda: encoder.write([]))
    patiently(encoder.finish, encoder.finish)

    assert len(bodies) > 3
    assert [body.file.name for body in bodies] == [str(n) for n in range(next(counter))]
    assert [n for body in bodies for n in numbers_in(body, name)] == list(range(60_000))
