"""Small batches that wait as text give what they would have given at once, refusals included."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from app.errors import ClientError
from app.formats.table.chunks import DeferredChunk, to_arrays
from app.records.base import Rejects
from tests.support.file_names import any_file
from tests.support.tables import READERS, output_for, records_of, write_file, write_files

FORMATS = ["parquet", "avro", "csv"]
USUAL = b'{"i":1,"f":0.5,"s":"x","o":{"b":true},"l":[{"n":1}],"z":null}'
COLUMNS = [
    {"name": "int64", "type": "int64", "required": True},
    {"name": "string", "maxLength": 3},
    {"name": "json", "type": "json", "maxLength": 5},
    {"name": "decimal", "type": "decimal(4,2)"},
    {"name": "day", "type": "date", "pattern": "%d.%m.%Y"},
    {"name": "local", "type": "timestamp", "timezone": "Europe/Paris"},
    *({"name": kind, "type": kind} for kind in ("float64", "bool", "date", "timestamp", "bytes")),
]
VALUES = """null true 0 -0 7 1.0 1.10 1.105 100 1e2 1e-400 1e999 9007199254740993
9223372036854775808 "" "7" "abcd" "\\u00e9\\u00e9\\u00e9" "yes" "AA==" "1.2.2027" "2027-02-30"
"2027-02-01" "0001-01-01T00:00:00+01:00" "9999-12-31T23:59:59Z" "2027-03-28T02:30:00" [1] [1,2,3]
{} {"a":1}""".split()  # noqa: SIM905


def outcome(output, body):
    """The file's bytes or the refusal, and whether the batch waited."""
    try:
        pieces = output.prepare(records_of(body), Rejects())
    except ClientError as error:
        return str(error), False
    encoder = output.format.encoder(any_file)
    (file,) = encoder.write(pieces) + encoder.finish()
    return b"".join(file.parts), isinstance(pieces[0], DeferredChunk)


def waits(kind, first, second, **options):
    """Also checks that `second` ends as it would without `first`."""
    output = output_for(kind, **options)
    outcome(output, first)
    found, waited = outcome(output, second)
    expected, _ = outcome(output_for(kind, **options), second)
    assert found == expected or READERS[kind](found) == READERS[kind](expected)
    return waited


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize(
    "body",
    [
        USUAL,
        b"{}",
        b'{"s": "\\"", "i": null}\n{"f": 2, "l": [null]}',
        b'{"s":{},"o":{}}\n{"o":{"b":null}}',
    ],
)
def test_a_batch_like_an_earlier_one_waits(kind, body):
    assert waits(kind, USUAL, body)


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize(
    "body",
    [
        b'{"i":1,"i":2}',
        b'{"s":"\\u0022\\u0022","i":1,"i":2}',
        b'{"i":1,"new":2}',
        b'{"s":"%b"}' % (b"x," * 16_000),
    ],
    ids=["repeated key", "and hidden quotes", "new field", "near maxObjectBytes"],
)
def test_a_batch_that_needs_a_closer_look_does_not_wait(kind, body):
    assert not waits(kind, USUAL, body, maxObjectBytes="64 KiB")


@pytest.mark.parametrize(
    "fields",
    [
        '"i":1.5',
        '"i":"1"',
        '"i":9007199254740993',
        '"f":9007199254740993',
        '"f":1e999',
        '"f":1e-400',
        '"z":1',
        '"o":{}',
        '"o":{"b":true,"b":false}',
        '"l":[1]',
        '"l":[{},null]',
    ],
)
def test_a_batch_that_needs_another_type_does_not_wait(fields):
    assert not waits("parquet", USUAL, b"{%b}" % fields.encode())


@pytest.mark.parametrize("filler", ["null", '{"k0":1}'])
def test_batches_that_would_be_too_sparse_together_do_not_wait(filler):
    wide = [{"l": [{f"k{index}": 1 for index in range(300)}]}]
    assert not waits("avro", wide, b'{"l":[%b]}' % ",".join([filler] * 400).encode())


def test_deferred_batches_with_unrelated_columns_are_converted_apart():
    output = output_for("parquet")
    chunks = [output.prepare(records_of([{name: 1}]), Rejects())[0] for name in "abaab"][2:]
    assert all(isinstance(chunk, DeferredChunk) for chunk in chunks)
    assert [rows.to_pylist() for rows, _ in to_arrays(chunks)] == [[{"a": 1}] * 2, [{"b": 1}]]


def test_names_that_sql_allows_only_apart_are_not_put_together():
    batches = [[{"x": 1, "y": 1, "z": 1, name: 1}] for name in "aAaA"]
    files = write_files("csv", *batches, columnNames="sql")
    assert sum(len(READERS["csv"](file)) for file in files) == 4


@pytest.mark.parametrize("kind", ["avro", "csv"])
@settings(max_examples=100)
@given(st.sampled_from([column["name"] for column in COLUMNS]), st.sampled_from(VALUES))
def test_declared_columns_take_and_refuse_the_same_values_either_way(kind, name, value):
    fields = {"int64": "1", name: value}
    body = "{" + ",".join(f"{json.dumps(key)}:{text}" for key, text in fields.items()) + "}"
    waits(kind, b'{"int64":1}', body.encode(), columns=COLUMNS)


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("date", "2028-02-29", "2027-02-29"),
        ("timestamp", "2027-02-01T10:00:00Z", "2027-02-01T10:00:60Z"),
        ("decimal", "1.5", "1.555"),
    ],
)
def test_one_bad_value_among_good_ones_is_refused_at_once(name, good, bad):
    def body(*values):
        return "\n".join(json.dumps({"int64": 1, name: value}) for value in values).encode()

    assert waits("csv", body(good), body(good, None, good), columns=COLUMNS)
    for values in ((bad, good), (None, bad, good), (good, None, bad)):
        assert not waits("csv", body(good), body(*values), columns=COLUMNS)


def test_a_batch_waits_under_declared_columns_unless_it_lacks_a_required_one():
    usual = b'{"int64":1,"decimal":1.10,"day":"1.2.2027"}'
    assert waits("parquet", usual, usual, columns=COLUMNS)
    assert not waits("parquet", usual, b'{"bool":true}', columns=COLUMNS)


@pytest.mark.parametrize("kind", FORMATS)
def test_records_stay_in_order_among_batches_that_wait_and_batches_that_do_not(kind):
    sizes = [1, 5, 5, 4000, 5, 1, 4000, 5]
    numbers = iter(range(sum(sizes)))
    batches = [[{"n": str(next(numbers))} for _ in range(size)] for size in sizes]
    assert READERS[kind](write_file(kind, *batches)) == [r for batch in batches for r in batch]
