"""How Parquet, Avro and CSV files are cut and filled."""

import random

import pyarrow as pa
import pytest

from app.errors import InvalidRecordError, TooLargeError
from app.records.base import Rejects
from tests.support.file_names import any_file
from tests.support.tables import (
    READERS,
    output_for,
    records_of,
    without_nulls,
    write_file,
    write_files,
)

LIMIT = 65536

all_formats = pytest.mark.parametrize("kind", READERS)


def noise(sizes):
    source = random.Random(1)
    return [{"n": str(n), "text": source.randbytes(size).hex()} for n, size in enumerate(sizes)]


def in_batches(records, size):
    return [records[start : start + size] for start in range(0, len(records), size)]


def read_all(kind, files, compression="gzip"):
    suffix = [".csv"] if kind == "csv" and compression == "none" else []
    return [row for file in files for row in READERS[kind](file, *suffix)]


@all_formats
@pytest.mark.parametrize("compression", ["none", "gzip"])
@pytest.mark.parametrize("batch_size", [50, 8000])
def test_files_are_nearly_full_never_too_large_and_in_order(kind, compression, batch_size):
    sent = noise([30] * 8000)
    batches = in_batches(sent, batch_size)
    files = write_files(kind, *batches, maxObjectBytes=LIMIT, compression=compression)
    assert len(files) > 3
    assert all(0.8 * LIMIT <= len(file) <= LIMIT for file in files[:-1])
    assert len(files[-1]) <= LIMIT
    assert read_all(kind, files, compression) == sent


@all_formats
def test_records_of_very_uneven_size_never_make_a_file_too_large(kind):
    sent = noise([1] * 3000 + [30_000] * 5 + [1] * 3000 + [2000, 31_000] * 5)
    files = write_files(kind, *in_batches(sent, 700), maxObjectBytes=LIMIT)
    assert max(map(len, files)) <= LIMIT
    assert sorted(read_all(kind, files), key=lambda row: int(row["n"])) == sent


@all_formats
def test_full_files_are_given_before_the_end(kind):
    output = output_for(kind, maxObjectBytes="4 MiB")
    encoder = output.format.encoder(any_file)
    files = encoder.write(output.prepare(records_of(noise([2000] * 3000)), Rejects()))
    assert files
    assert all(0.8 * 2**22 <= file.size <= 2**22 for file in files)
    assert sum(file.records for file in files + encoder.finish()) == 3000


@all_formats
@pytest.mark.parametrize("big", ["x" * LIMIT, ["x" * 100] * 700], ids=["string", "list"])
def test_a_record_too_large_for_a_file_is_refused_alone(kind, big):
    sent = [{"n": "1"}, {"n": "2", "big": big}, {"n": "3"}]
    with pytest.raises(InvalidRecordError, match=r"record 2: .* do not fit in maxObjectBytes"):
        write_file(kind, sent, maxObjectBytes=LIMIT)
    file = write_file(kind, sent, maxObjectBytes=LIMIT, rejects=Rejects(1))
    assert [row["n"] for row in READERS[kind](file)] == ["1", "3"]


@pytest.mark.slow
@all_formats
@pytest.mark.parametrize("shape", ["flat", "nested", "long names", "odd names"])
def test_the_largest_record_that_is_taken_fits_beside_any_columns(kind, shape):
    others = {
        "flat": {f"k{index}": "x" * 99 for index in range(150)},
        "nested": {f"k{index}": {"a": [[{"b": 1}]]} for index in range(40)},
        "long names": {f"{index}-" * 99: 0.5 for index in range(50)},
        "odd names": {f'"\x01é{index}' * 9: None for index in range(50)},
    }[shape]
    rejects = Rejects(99)
    batches = [[others | record] for record in noise(range(4000, 34_000, 1000))]
    apart = [[record] for record in noise(range(24_000, 33_000, 3000))]
    settings = {"maxObjectBytes": LIMIT, "compression": "none", "rejects": rejects}
    files = write_files(kind, *apart, [others], *batches, **settings)
    assert 0 < len(rejects.errors) < len(batches)
    assert max(map(len, files)) <= LIMIT


@all_formats
def test_columns_whose_names_alone_fill_a_file_are_refused(kind):
    with pytest.raises(InvalidRecordError, match="leave no room"):
        write_file(kind, [{f"{index:099}": 1 for index in range(999)}], maxObjectBytes=LIMIT)


@pytest.mark.slow
def test_many_small_batches_make_a_parquet_file_as_small_as_one_batch_does():
    source = random.Random(1)
    sent = [{"n": n, "level": source.choice("abc"), "x": source.random()} for n in range(100_000)]
    output = output_for("parquet")
    encoder = output.format.encoder(any_file)
    pieces = [p for few in in_batches(sent, 10) for p in output.prepare(records_of(few), Rejects())]
    assert not any(encoder.write(some) for some in in_batches(pieces, 20))
    (gathered,) = encoder.finish()
    whole = write_file("parquet", sent)
    assert gathered.records == len(sent)
    assert gathered.size <= 1.1 * len(whole)


@all_formats
def test_no_file_has_more_than_2000_columns(kind):
    batches = [[{f"{letter}{index}": 1 for index in range(1000)}] for letter in "abc"]
    assert len(write_files(kind, *batches)) == 2


@all_formats
def test_a_wide_batch_does_not_join_a_long_narrow_one(kind):
    long = pa.table({"a": pa.repeat("x", 100_000)})
    assert len(write_files(kind, long, [{f"k{index}": 1 for index in range(1000)}])) == 2


@pytest.mark.parametrize("kind", ["parquet", "avro"])
def test_a_list_of_wide_objects_does_not_join_long_lists_of_nulls(kind):
    wide = [{"a": [{f"k{index}": 1 for index in range(1000)}]}]
    assert len(write_files(kind, [{"a": [None] * 1000}] * 20, wide)) == 2


def test_csv_refuses_a_batch_that_is_sparse_across_its_blocks():
    wide = b"{%b}" % b",".join(b'"k%d":1' % index for index in range(1000))
    with pytest.raises(TooLargeError, match="too sparse"):
        write_file("csv", b'{"a":"%b"}\n' % (b"x" * 55) * 16_384 + wide)


@pytest.mark.parametrize("kind", ["parquet", "avro"])
@pytest.mark.parametrize("seed", range(20))
def test_batches_with_different_nested_fields_keep_their_values_in_one_file(kind, seed):
    source = random.Random(seed)

    def value(name, depth):
        if source.random() < 0.2:
            return None
        if name[0] == "o":
            names = source.sample(["n1", "n2", "s", *(["o", "lo", "lln"] * (depth < 3))], 2)
            return {inner: value(inner, depth + 1) for inner in names}
        if name[0] == "l":
            return [value(name[1:], depth + 1) for _ in range(source.randrange(3))]
        return "text" if name == "s" else source.choice([1, 2.5])

    batches = [[value("o", 0) or {} for _ in range(source.randint(1, 3))] for _ in range(12)]
    found = READERS[kind](write_file(kind, *batches))
    assert without_nulls(found) == without_nulls([record for batch in batches for record in batch])
