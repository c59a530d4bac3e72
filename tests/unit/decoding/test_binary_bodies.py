"""Parquet and Avro bodies give what the same file gives a source, or are refused with the cause."""

import asyncio
import random
import threading
import zlib

import pyarrow as pa
import pytest

from app.errors import ClientError, MalformedError, TooLargeError
from app.records.avro import varint
from app.records.base import Rejects
from app.threads import WORKERS, ChildWork, WorkQueue
from app.units import MIB
from tests.support.bodies import AVRO, PARQUET, decode, objects
from tests.support.source_files import read, written
from tests.support.typed_files import (
    apache_avro,
    arrow_parquet,
    duckdb_parquet,
    int96,
    int96_parquet,
)

TYPES = {"parquet": PARQUET, "avro": AVRO}


def row_of(avro_type):
    return {"type": "record", "name": "Row", "fields": [{"name": "v", "type": avro_type}]}


def avro_with_blocks(schema, blocks, codec="deflate"):
    """Each block is a count of records and their stored bytes."""
    header = apache_avro(schema, [], codec)
    sync = header[-16:]
    return header + b"".join(
        varint(2 * count) + varint(2 * len(data)) + data + sync for count, data in blocks
    )


def deflated(*parts):
    stream = zlib.compressobj(1, wbits=-15)
    return b"".join([*map(stream.compress, parts), stream.flush()])


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("parquet", lambda: duckdb_parquet("{'a': [1, 2], 'b': map {'k': 'x'::enum('x', 'y')}}")),
        ("parquet", lambda: duckdb_parquet("'00000000-0000-0000-0000-000000000001'::uuid")),
        ("parquet", lambda: duckdb_parquet("'{\"a\": 1}'::json")),
        ("parquet", lambda: duckdb_parquet("interval 3 months")),
        ("parquet", lambda: int96_parquet([int96(2_440_588, 1), int96(5_000_000), None])),
        ("parquet", lambda: arrow_parquet(range(50_000), row_group_size=7000)),
        ("avro", lambda: apache_avro(row_of(["long", "string"]), [{"v": 7}, {"v": "x"}])),
        ("avro", lambda: apache_avro(row_of(["null", "Row"]), [{"v": {"v": None}}], "bzip2")),
        ("avro", lambda: apache_avro({"type": "record", "name": "R", "fields": []}, [{}, {}])),
        (
            "avro",
            lambda: written("avro", [{"v": n} for n in range(9000)], compression="snappy").data,
        ),
    ],
)
def test_a_body_gives_the_records_that_a_source_reads(name, make):
    data = make()
    records, expected = decode(data, TYPES[name])[""], read(name, data)
    assert objects(records) == expected
    assert list(records.numbers) == list(range(1, len(expected) + 1))


def test_a_body_without_records_keeps_its_columns():
    bodies = {
        PARQUET: arrow_parquet(pa.array([], pa.int64())),
        AVRO: apache_avro(row_of("long"), []),
    }
    for content_type, body in bodies.items():
        records = decode(body, content_type)[""]
        assert (records.table.schema, len(records.numbers)) == (pa.schema({"v": pa.int64()}), 0)
        assert decode(b"", content_type) == {}


@pytest.mark.parametrize("name", TYPES)
def test_a_damaged_body_is_refused_with_its_format(name):
    data = written(name, [{"a": n, "b": ["x" * n]} for n in range(30)], compression="snappy").data
    for cut in (data[:3], data[: len(data) // 2], data[:-1], b'{"a":1}\n'):
        with pytest.raises(MalformedError, match=f"not valid {name.title()}"):
            decode(cut, TYPES[name])
    refused, chance = 0, random.Random(1)
    for at in chance.sample(range(len(data)), 300):
        try:  # any other error would be a 503, which the client would retry for ever
            decode(data[:at] + chance.randbytes(1) + data[at + 1 :], TYPES[name])
        except ClientError:
            refused += 1
    assert refused > 50


def test_a_damaged_avro_length_is_not_taken_for_a_large_block():
    header = apache_avro(row_of("long"), [])
    with pytest.raises(MalformedError, match="cut off"):
        decode(header + varint(2) + varint(2**41) + b"\x02", AVRO)


NULLS = {"type": "array", "items": "null"}
LONG_TEXT = pa.DictionaryArray.from_arrays(
    pa.repeat(pa.scalar(0, pa.int32()), 10**5), ["x" * 10**5]
)
BOMBS = {
    "a repeated long value": (PARQUET, lambda: arrow_parquet(LONG_TEXT, store_schema=False)),
    "one long list": (
        PARQUET,
        lambda: arrow_parquet(pa.ListArray.from_arrays([0, 2**24], pa.repeat(0, 2**24))),
    ),
    "empty cells": (PARQUET, lambda: arrow_parquet(pa.nulls(2 * 10**7))),
    "many blocks": (
        AVRO,
        lambda: avro_with_blocks(
            row_of("bytes"), [(1, deflated(varint(2 * MIB), bytes(MIB)))] * 1000
        ),
    ),
    "many short records": (
        AVRO,
        lambda: avro_with_blocks(row_of("long"), [(10**6, deflated(bytes(10**6)))] * 1000),
    ),
    "one large block": (
        AVRO,
        lambda: avro_with_blocks(row_of("long"), [(1, deflated(*[bytes(MIB)] * 200))]),
    ),
    "lists of nulls": (
        AVRO,
        lambda: avro_with_blocks(
            row_of(NULLS), [(1000, (varint(2 * 10**6) + b"\0") * 1000)], "null"
        ),
    ),
    "deep nesting": (
        AVRO,
        lambda: avro_with_blocks(row_of(["null", "Row"]), [(1, deflated(b"\2" * 10**6, b"\0"))]),
    ),
}


@pytest.mark.parametrize(("content_type", "make"), BOMBS.values(), ids=BOMBS)
def test_a_small_body_that_stands_for_a_huge_one_is_refused(content_type, make):
    with pytest.raises(TooLargeError):
        decode(make(), content_type, max_bytes=8 * MIB)
    assert objects(decode(duckdb_parquet("1"), PARQUET)[""]) == [{"v": 1}]


def test_bad_rows_are_numbered_across_row_groups():
    values = pa.array(["1"] * 40_000 + ["{"], pa.json_())
    rejects = Rejects(1)
    records = decode(arrow_parquet(values, row_group_size=9000), PARQUET, rejects=rejects)[""]
    assert ([error.record for error in rejects.errors], len(records.numbers)) == ([40_001], 40_000)


def test_waiting_for_the_child_takes_no_shared_thread():
    async def run():
        offload, done = WorkQueue(), threading.Event()
        waiting = [offload(ChildWork(done.wait, 60)) for _ in range(2 * WORKERS)]
        await offload(done.set)
        return await asyncio.gather(*waiting)

    assert all(asyncio.run(run()))
