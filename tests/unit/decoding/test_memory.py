"""Memory does not grow with a file's size."""

import gzip
import io
import random
import tracemalloc
import zipfile
from itertools import chain, repeat

import fastavro
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from app.errors import MalformedError
from app.sources.blocks import read_blocks
from app.sources.listing import ListedFile
from tests.support.source_files import parts_of, reading_for, records_in

pytestmark = pytest.mark.slow

MIB = 2**20
VALUE = b"x" * 2000
ROWS, ROWS_IN_CHUNK = 40_000, 100
MOST_BYTES = 24 * MIB
"""Under a third of each file."""


def measure(chunks, kind, name="file", **options):
    """How many records there are, and the most that Python and Arrow held for them."""
    reading, count, arrow = reading_for(kind, **options), 0, 0
    before = pa.total_allocated_bytes()
    tracemalloc.start()
    try:
        for block in read_blocks(chunks, ListedFile(name, 1, 0), reading, reading.settings):
            count += sum(len(records.numbers) for records in block.groups.values())
            arrow = max(arrow, pa.total_allocated_bytes() - before)
        return count, arrow + tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def rows(row):
    return repeat(row * ROWS_IN_CHUNK, ROWS // ROWS_IN_CHUNK)


def in_chunks(data):
    return (data[at : at + 2**18] for at in range(0, len(data), 2**18))


@pytest.mark.parametrize(
    ("kind", "top", "row", "end", "options"),
    [
        ("ndjson", b"", b'{"a":"%b"}\n', b"", {}),
        ("json", b"", b'{"a":"%b"}\n', b"", {}),
        ("json", b"[{}", b',{"a":"%b"}', b"]", {}),
        ("csv", b"a,b\n", b'1,"%b\n"\n', b"", {}),
        ("text", b"", b"%b\n", b"", {"encoding": "latin-1"}),
        ("text", b"", b"%b|", b"", {"delimiter": "|"}),
        ("blob", b"", b"%b\\n\n", b"", {"framing": "escapedLines"}),
        ("chunks", b"", b"%b", b"", {"chunkBytes": len(VALUE)}),
    ],
)
def test_text_streams(kind, top, row, end, options):
    count, held = measure(chain([top], rows(row % VALUE), [end]), kind, **options)
    assert count == ROWS + bool(end)
    assert held < MOST_BYTES


@pytest.mark.parametrize("ending", ["gz", "zip"])
def test_a_small_archive_of_much_text_streams(ending):
    data = io.BytesIO()
    if ending == "gz":
        with gzip.open(data, "wb", 1) as file:
            file.writelines(rows(VALUE + b"\n"))
    else:
        with (
            zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as zipped,
            zipped.open("a", "w") as file,
        ):
            file.writelines(rows(VALUE + b"\n"))
    count, held = measure([data.getvalue()], "text", f"file.{ending}")
    assert count == ROWS
    assert held < MOST_BYTES


@pytest.mark.parametrize("different", [1, ROWS])
def test_parquet_of_one_large_row_group_streams(different):
    values = [random.Random(n).randbytes(len(VALUE)) for n in range(different)]
    data = io.BytesIO()
    pq.write_table(pa.table({"a": values * (ROWS // different)}), data, compression="none")
    count, held = measure(in_chunks(data.getvalue()), "parquet")
    assert count == ROWS
    assert held < MOST_BYTES


@pytest.mark.parametrize("shape", ["plain", "category", "list", "struct"])
@pytest.mark.parametrize("short", [0, 100])
def test_parquet_that_repeats_a_long_value_streams(shape, short):
    codes = pa.array([None] + [0] * short + [1] * 400, pa.int32())
    column = pa.DictionaryArray.from_arrays(codes, ["", "x" * 2**18])
    if shape == "list":
        column = pa.ListArray.from_arrays(list(range(len(codes) + 1)), column)
    elif shape == "struct":
        column = pa.StructArray.from_arrays([column], ["b"])
    data = io.BytesIO()
    pq.write_table(pa.table({"a": column}), data, store_schema=shape == "category")
    count, held = measure([data.getvalue()], "parquet")
    assert count == len(codes)
    assert held < MOST_BYTES


def test_one_long_value_in_parquet_does_not_make_every_block_small():
    values = ["short"] * 10_000 + ["x" * 2**19]
    data = io.BytesIO()
    pq.write_table(pa.table({"a": values}), data)
    parts = parts_of(data.getvalue(), reading_for("parquet"))
    assert [record["a"] for record in records_in(parts)] == values
    assert len(parts) == 1


def parquet_of(table, **options):
    data = io.BytesIO()
    pq.write_table(table, data, compression="zstd", **options)
    return data.getvalue()


def short_then_long(short, long):
    runs = [pa.array([short] * 30_000), *[pa.array([long])] * 1000, pa.array([short] * 5)]
    return pa.chunked_array(runs)


@pytest.mark.parametrize(
    ("short", "long", "options"),
    [
        ("s", "x" * 2**17, {"use_dictionary": False}),
        ("s", "x" * 2**17, {"use_dictionary": False, "column_encoding": {"a": "DELTA_BYTE_ARRAY"}}),
        ([1], [2] * 2**13, {}),
        (["s"], ["x" * 2**10] * 2**7, {}),
    ],
    ids=["plain", "delta", "numbers", "texts"],
)
def test_parquet_whose_later_rows_are_far_longer_streams(short, long, options):
    column = short_then_long(short, long)
    table = pa.table({"n": range(len(column)), "a": column})
    data, reading, at = parquet_of(table, **options), reading_for("parquet"), 0
    for block in read_blocks([data], ListedFile("file", 1, 0), reading, reading.settings):
        got = block.groups[""].table
        assert got.nbytes < MOST_BYTES / 2
        assert got.equals(table.slice(at, len(got)))
        at += len(got)
    assert at == len(table)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: pa.ListArray.from_arrays([0, 2**24], pa.repeat(0, 2**24)), "more than 96 MiB"),
        (lambda: pa.array(["x" * 17 * MIB]), "a row of the Parquet file holds more than"),
    ],
)
def test_a_parquet_row_that_is_too_long_is_refused(make, cause):
    data = parquet_of(pa.table({"a": make()}), use_dictionary=False)
    with pytest.raises(MalformedError, match=cause):
        measure([data], "parquet")


def test_parquet_whose_columns_do_not_fit_in_memory_together_is_read():
    numbers = pa.array(range(2**17))
    columns = {f"c{n}": pc.add(numbers, n) for n in range(120)}
    table = pa.table(columns | {"a": pa.StructArray.from_arrays([numbers], ["b"]), "a.b": numbers})
    parts = parts_of(parquet_of(table), reading_for("parquet"))
    assert pa.concat_tables(part.groups[""].table for part in parts).equals(table)


def test_avro_streams():
    schema = {"type": "record", "name": "Row", "fields": [{"name": "a", "type": "bytes"}]}
    data = io.BytesIO()
    fastavro.writer(data, schema, repeat({"a": VALUE}, ROWS))
    count, held = measure(in_chunks(data.getvalue()), "avro")
    assert count == ROWS
    assert held < MOST_BYTES
