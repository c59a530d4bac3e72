"""JSON and text as tables: the fast reader, the exact one, and what both must give."""

import json

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from app.decoding.body import decode_body
from app.errors import InvalidRecordError, MalformedError, TooLargeError
from app.records.base import Lines, Rejects
from app.records.json import to_table
from app.records.json.records import JsonRecords
from app.records.json.to_table import read_reference, read_with_arrow
from tests.support.tables import READERS, records_of, without_nulls, write_file, write_files

NAMES = st.sampled_from(["a", "b", "c", "", 'q"', "é", "2027-01-03"])
INTEGERS = st.integers(-9, 9) | st.sampled_from([2**53, 2**53 + 1, 2**60, -(2**63), 2**63, 10**25])
FLOATS = st.floats(allow_nan=False, allow_infinity=False)
DATES = st.sampled_from(["2027-01-03", "2027-01-03T04:05:06+02:00", "2027-01-03 04:05"])
STRINGS = st.text(max_size=4) | DATES | st.sampled_from(["007", "null", '"', "\\", "{:"])
SCALARS = [st.booleans(), INTEGERS, FLOATS, INTEGERS | FLOATS, DATES, STRINGS]


def lists(items):
    return st.lists(st.none() | items, max_size=3)


def objects(fields):
    return st.fixed_dictionaries({}, optional={k: st.none() | v for k, v in fields.items()})


ANYTHING = st.recursive(
    st.one_of(st.none(), *SCALARS),
    lambda inner: lists(inner) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=6,
)
SHAPES = st.recursive(
    st.sampled_from([*SCALARS, *SCALARS, ANYTHING]),
    lambda inner: inner.map(lists) | st.dictionaries(NAMES, inner, max_size=3).map(objects),
    max_leaves=4,
)
RECORDS = st.dictionaries(NAMES, SHAPES, max_size=4).flatmap(
    lambda fields: st.lists(objects(fields), min_size=1, max_size=9)
)


def in_blocks(records, size):
    lines = [json.dumps(record).encode() for record in records]
    numbers = range(1, len(lines) + 1)
    return [
        Lines.of(lines[i : i + size], numbers[i : i + size]) for i in range(0, len(lines), size)
    ]


def says_the_same(found, sent):
    """A value is unchanged, or is the JSON of what was sent."""
    if isinstance(found, str) and not isinstance(sent, str):
        return found == json.dumps(sent)
    if found is None:
        return sent is None
    if isinstance(sent, dict):
        names = {*found, *sent}
        return all(says_the_same(found.get(name), sent.get(name)) for name in names)
    if isinstance(sent, list):
        return len(found) == len(sent) and all(map(says_the_same, found, sent))
    return found == sent and isinstance(found, bool) == isinstance(sent, bool)


def typed(batch):
    records = records_of(batch)
    table = records.typed_rows(Rejects()).table
    assert table.equals(read_reference(records.blocks, Rejects()).table)
    return table


def texts(batch, rejects=None, as_json=()):
    blocks = records_of(batch).text_rows(rejects or Rejects(), as_json)
    return [row for rows in blocks for row in rows.table.to_pylist()]


@pytest.mark.slow
@settings(max_examples=300)
@given(RECORDS, st.integers(1, 9))
def test_the_fast_reader_agrees_with_the_exact_one_which_changes_no_value(records, size):
    blocks = in_blocks(records, size)
    exact = read_reference(blocks, Rejects())
    exact.table.validate(full=True)
    assert exact.count == len(records)
    assert exact.table.column_names == list({name: 0 for record in records for name in record})
    assert all(map(says_the_same, exact.table.to_pylist(), records))
    if fast := read_with_arrow(blocks, exact.numbers):
        assert fast.table.equals(exact.table)


@settings(max_examples=150)
@given(RECORDS, st.integers(1, 9))
def test_text_rows_hold_strings_as_they_are_and_other_values_as_sent(records, size):
    blocks = list(JsonRecords(in_blocks(records, size)).text_rows(Rejects()))
    found = [r for rows in blocks for r in rows.table.to_pylist() or [{}] * rows.count]
    assert without_nulls(found) == [
        {k: v if isinstance(v, str) else json.dumps(v) for k, v in record.items() if v is not None}
        for record in records
    ]


def renamed(value):
    """With names that Avro and DuckDB take as they are."""
    if isinstance(value, dict):
        return {"k" + key.encode().hex(): renamed(item) for key, item in value.items()}
    return list(map(renamed, value)) if isinstance(value, list) else value


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["avro", "parquet"])
@settings(max_examples=150)
@given(RECORDS, st.integers(1, 4))
def test_any_records_in_any_batches_are_read_back_unchanged(kind, records, size):
    sent = [{"n": number, **record} for number, record in enumerate(renamed(records))]
    batches = [sent[start : start + size] for start in range(0, len(sent), size)]
    found = [row for file in write_files(kind, *batches) for row in READERS[kind](file)]
    assert says_the_same(sorted(found, key=lambda row: row["n"]), sent)


@pytest.mark.parametrize("kind", ["avro", "parquet"])
@pytest.mark.parametrize("items", [[None] * 3, [{"x": None}] * 3, [[None] * 3, [None]]], ids=str)
def test_lists_of_nulls_keep_their_length_when_the_file_gains_a_column(kind, items):
    batches = [{"a": items}], [{"b": 1}], [{"a": items, "c": {"d": items}}]
    found = READERS[kind](write_file(kind, *batches))
    assert without_nulls(found) == without_nulls([record for (record,) in batches])


@pytest.mark.parametrize(
    ("values", "kind", "expected"),
    [
        ('"2027-01-03" "2027-01-03T04:05:06+02:00"', pa.string(), None),
        ('null "2027-01-03"', pa.string(), None),
        ('"007" "0x10"', pa.string(), None),
        ("1 -9223372036854775808 9223372036854775807", pa.int64(), None),
        ("1 2.5", pa.float64(), None),
        ("1152921504606846976 0.5", pa.float64(), None),
        ("1e300 1.0", pa.float64(), None),
        ("9007199254740993 0.50", pa.string(), ["9007199254740993", "0.50"]),
        ("9223372036854775808 1", pa.string(), ["9223372036854775808", "1"]),
        ("123456789012345678901234567890", pa.string(), ["123456789012345678901234567890"]),
        ("1e999 1", pa.string(), ["1e999", "1"]),
        ("1e-400 0.5", pa.string(), ["1e-400", "0.5"]),
        ("-2.5E-0400", pa.string(), ["-2.5E-0400"]),
        pytest.param(f"0.{1:0330}", pa.string(), [f"0.{1:0330}"], id="330 decimal places"),
        ("0e-400 0.0 5e-324", pa.float64(), [0.0, 0.0, 5e-324]),
        ('1.10 "a" true [1] null', pa.string(), ["1.10", "a", "true", "[1]", None]),
        ("null null", pa.null(), None),
        ("null true", pa.bool_(), None),
        ("{} null {}", pa.string(), ["{}", None, "{}"]),
        ('{} {"b":1}', pa.struct({"b": pa.int64()}), [{"b": None}, {"b": 1}]),
        ('{"b":1,"b":2}', pa.string(), ['{"b":1,"b":2}']),
        ("[] [null,1]", pa.list_(pa.int64()), None),
        ('[1,"x"]', pa.list_(pa.string()), [["1", "x"]]),
    ],
)
def test_a_field_gets_the_type_that_loses_nothing(values, kind, expected):
    column = typed("".join(f'{{"a":{value}}}\n' for value in values.split()).encode())["a"]
    assert column.type == kind
    assert column.to_pylist() == (expected or list(map(json.loads, values.split())))


def test_usual_records_take_the_fast_reader_dates_and_all():
    sent = [{"at": "2027-01-03", "x": [{"y": i, "z": i / 2}], "late": None} for i in range(30_000)]
    sent[-1] |= {"late": "2027-01-04", "new": True}
    records = records_of(sent)
    assert len(records.blocks) > 1
    rows = read_with_arrow(records.blocks, records.numbers)
    assert without_nulls(rows.table.to_pylist()) == without_nulls(sent)


@pytest.mark.parametrize("last", [1, 1.0, 1.5, "1", None, {"b": 1}, 2**53 + 1])
@pytest.mark.parametrize("first", [1, 0.5, None, "2027-01-03"])
def test_reading_in_many_parts_gives_the_same_table(first, last, monkeypatch):
    monkeypatch.setattr(to_table, "_CELLS_AT_ONCE", 300)
    sent = [{"a": first}] * 200 + [{"a": last}]
    assert says_the_same(typed(sent).to_pylist(), sent)


def test_an_unexpected_failure_of_the_fast_reader_is_logged_once_without_its_text(
    monkeypatch, caplog
):
    def fail(*_):
        raise pa.ArrowCapacityError("secret")

    monkeypatch.setattr("pyarrow.json.open_json", fail)
    for _ in range(2):
        assert typed([{"a": "secret"}]).to_pylist() == [{"a": "secret"}]
    (entry,) = caplog.records
    assert entry.fields == {"error": "ArrowCapacityError"}
    assert "secret" not in entry.getMessage()


def test_nesting_past_32_levels_is_text():
    value = typed(b'{"a":%b}' % (b"[" * 200 + b"]" * 200))["a"][0].as_py()
    for _ in range(32):
        (value,) = value
    assert value == "[" * 168 + "]" * 168


@pytest.mark.parametrize("count", [1, 3000])
@pytest.mark.parametrize(
    "bad", [b'{"a":1,"a":2,"b":3}', b'{"a":1,"a":2}', b'{"a": 1, "\\u0061": "x", "b": 3}']
)
def test_a_repeated_key_is_refused_rather_than_losing_a_value(bad, count):
    body = b'{"a":1,"b":2}\n' * count + bad
    with pytest.raises(InvalidRecordError, match=f"record {count + 1}, field 'a': appears 2 times"):
        records_of(body).typed_rows(Rejects())
    rejects = Rejects(1)
    assert texts(body, rejects) == [{"a": "1", "b": "2"}] * count
    assert [error.record for error in rejects.errors] == [count + 1]


def test_text_rows_keep_digits_and_find_a_field_in_the_last_record():
    rows = texts(b'{"a":1.10,"b":"x\\n\\"y\\""}\n' * 3000 + b'{"c":1E+2}')
    assert rows[0] == {"a": "1.10", "b": 'x\n"y"', "c": None}
    assert rows[-1] == {"a": None, "b": None, "c": "1E+2"}


def test_fields_asked_for_as_json_keep_their_quotes():
    assert texts([{"a": "1", "b": "1"}], as_json={"a"}) == [{"a": '"1"', "b": "1"}]


def test_lines_of_text_are_one_column_and_must_be_utf8():
    records = decode_body([b"caf\xc3\xa9\n\xff\n\nnull\n"], "text/plain")[""]
    rows = records.typed_rows(Rejects(1))
    assert rows.table.to_pydict() == {"_raw": ["café", "", "null"]}
    assert list(rows.numbers) == [1, 3, 4]
    with pytest.raises(MalformedError, match="record 2"):
        records.typed_rows(Rejects())


def test_2000_columns_are_taken_and_nested_ones_count():
    wide = {f"k{index}": index for index in range(1000)}
    assert typed([{"a": wide, "b": [wide]}]).num_columns == 2
    with pytest.raises(TooLargeError, match="2000 columns"):
        typed([{"a": wide, "b": [wide], "c": 1}])
    with pytest.raises(TooLargeError, match="2000 columns"):
        texts([{f"k{index}": 1} for index in range(2001)])


WIDE = json.dumps({f"k{index}": 1 for index in range(1999)}).encode()
WIDE_ITEM = b'{"a":[%b]}\n' % WIDE
NULL_ITEMS = b'{"a":[%bnull]}\n' % (b"null," * 999) * 20


@pytest.mark.parametrize(
    "body",
    [
        WIDE + b"\n{}" * 300_000,
        b"{}\n" * 300_000 + WIDE,
        b'{"a":[' + b"{}," * 300_000 + WIDE + b"]}",
        b"".join(b'{"k%d":1}\n' % index for index in range(60_000)),
        WIDE_ITEM + NULL_ITEMS,
        WIDE_ITEM + b'{"b":"%b"}\n' % (b"x" * 5000) * 250 + NULL_ITEMS,
    ],
    ids=["wide first", "wide last", "in a list", "a key each", "null items", "null items later"],
)
def test_a_sparse_batch_is_refused_before_its_table_is_built(body):
    records = records_of(body)
    usual = pa.default_memory_pool()
    pool = _POOLS.setdefault(body, pa.proxy_memory_pool(usual))
    pa.set_memory_pool(pool)
    try:
        with pytest.raises(TooLargeError, match=r"too sparse|2000 columns"):
            records.typed_rows(Rejects())
    finally:
        pa.set_memory_pool(usual)
    assert pool.max_memory() < 150 * 2**20


_POOLS = {}
"""A pool must outlive what was allocated from it."""


def test_a_record_of_millions_of_values_is_refused_but_a_long_string_is_not():
    with pytest.raises(TooLargeError, match="record 2: holds more than 2000000 values"):
        typed([{"a": [1]}, {"a": [1] * 2_000_002}])
    assert typed([{"a": "x," * 2_100_000}])["a"][0].as_py() == "x," * 2_100_000
