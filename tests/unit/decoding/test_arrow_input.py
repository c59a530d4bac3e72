"""Arrow bodies keep their types, are exact as JSON, and cannot unpack without bound."""

import json
import random
import struct
from datetime import date, time
from decimal import Decimal
from uuid import UUID

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from app.errors import ClientError, InvalidRecordError, MalformedError, TooLargeError
from app.records.base import Rejects
from tests.support.bodies import ARROW, arrow_stream, decode, json_text, objects, texts

MOMENT = 1_798_761_600  # 2027-01-01T00:00:00Z
NAN = float("nan")
VALUES = [
    (pa.null(), None, "null"),
    (pa.bool_(), True, "true"),
    (pa.int8(), -8, "-8"),
    (pa.uint64(), 2**64 - 1, "18446744073709551615"),
    (pa.float64(), -1.0, "-1.0"),
    (pa.float64(), 1e300, "1e+300"),
    (pa.float32(), 0.1, "0.1"),
    (pa.float16(), 1.5, "1.5"),
    (pa.decimal128(38, 2), Decimal("9" * 36 + ".10"), "9" * 36 + ".10"),
    (pa.decimal256(50, 10), Decimal("1e-9"), "0.0000000010"),
    (pa.string(), 'é"\\\n\x01', r'"é\"\\\n\u0001"'),
    (pa.large_string(), "x", '"x"'),
    (pa.binary(), b"\xff\x00", '"/wA="'),
    (pa.binary(2), b"ab", '"YWI="'),
    (pa.date32(), date(1, 1, 1), '"0001-01-01"'),
    (pa.date64(), date(2027, 1, 31), '"2027-01-31"'),
    (pa.time64("us"), time(9, 30, 0, 5), '"09:30:00.000005"'),
    (pa.timestamp("s"), MOMENT, '"2027-01-01T00:00:00"'),
    (pa.timestamp("ns", "UTC"), MOMENT * 10**9 + 1, '"2027-01-01T00:00:00.000000001Z"'),
    (pa.timestamp("ms", "Asia/Kolkata"), MOMENT * 1000, '"2027-01-01T05:30:00.000+05:30"'),
    (pa.timestamp("s", "-08:00"), MOMENT, '"2026-12-31T16:00:00-08:00"'),
    (pa.timestamp("s", "Europe/Paris"), -2_208_988_800, '"1900-01-01T00:00:00Z"'),
    (pa.duration("ms"), -50, '"-PT0.050S"'),
    (pa.uuid(), UUID(int=1).bytes, '"00000000-0000-0000-0000-000000000001"'),
    (pa.json_(), '{"a":\n 1.10}', '{"a":1.10}'),
    (pa.list_(pa.string()), ["a", None], '["a",null]'),
    (pa.list_(pa.list_(pa.int8())), [[], None, [1]], "[[],null,[1]]"),
    (pa.struct([('a"', pa.int8()), ("b", pa.struct([]))]), {"b": {}}, r'{"a\"":null,"b":{}}'),
    (pa.map_(pa.string(), pa.int8()), [("k", 1)], '{"k":1}'),
    (pa.map_(pa.int8(), pa.string()), [(1, "v")], '[{"key":1,"value":"v"}]'),
]
WORDS = pa.dictionary(pa.int8(), pa.string())


def read(table, **options):
    return decode(arrow_stream(table), ARROW, **options)[""]


@pytest.mark.parametrize(("kind", "value", "expected"), VALUES, ids=[str(v[0]) for v in VALUES])
def test_each_type_is_kept_and_is_exact_as_json(kind, value, expected):
    table = pa.table({"v": pa.array([value, None, value], kind)})
    records = read(table)
    assert records.typed_rows(Rejects()).table.equals(table)
    assert json_text(records.slice(1, 2)) == f'{{"v":null}}\n{{"v":{expected}}}\n'
    text = json.loads(expected) if expected[0] in '"n' else expected
    assert texts(records) == [{"v": text}, {"v": None}, {"v": text}]


@pytest.mark.parametrize(
    ("kind", "value", "plain"),
    [
        (WORDS, "a", pa.string()),
        (pa.string_view(), "long enough to lie outside", pa.string()),
        (pa.large_list(WORDS), ["a"], pa.list_(pa.string())),
        (pa.list_(pa.int8(), 2), [1, 2], pa.list_(pa.int8())),
        (pa.struct([("s", pa.string_view())]), {"s": "a"}, pa.struct([("s", pa.string())])),
    ],
)
def test_ways_of_storing_a_type_come_out_alike(kind, value, plain):
    body = arrow_stream(pa.table({"v": pa.array([value, None] * 300, kind)}), 1, compression="zstd")
    table = decode(body, ARROW)[""].typed_rows(Rejects()).table
    assert table.equals(pa.table({"v": pa.array([value, None] * 300, plain)}))


def test_categories_as_polars_sends_them():
    words = pa.DictionaryArray.from_arrays(
        pa.array([1, None], "uint32"), pa.array(["a", "b"], pa.string_view())
    )
    assert objects(read(pa.table({"v": words}))) == [{"v": "b"}, {"v": None}]


@given(
    st.lists(
        st.fixed_dictionaries(
            {
                "text": st.none() | st.text(),
                "real": st.none() | st.floats(allow_nan=False, allow_infinity=False),
                "deep": st.none()
                | st.lists(st.none() | st.fixed_dictionaries({"k": st.text()}), max_size=3),
            }
        ),
        min_size=1,
    )
)
def test_json_reads_back_equal(rows):
    lines = json_text(read(pa.Table.from_pylist(rows))).split("\n")[:-1]
    assert [json.loads(line) for line in lines] == rows


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (pa.array([1.0, NAN, 2.0]), "NaN"),
        (pa.array([[{"x": 1.0}], [{"x": float("inf")}], None]), "Infinity"),
        (pa.array([0, 2**62, 0], pa.timestamp("s", "Europe/Paris")), "years 1 to 9999"),
        (pa.array([0, 2**30, 0], pa.date32()), "years 1 to 9999"),
    ],
)
def test_what_json_cannot_hold_is_refused_not_changed(values, cause):
    records = read(pa.table({"n": [1, 2, 3], "v": values}))
    with pytest.raises(InvalidRecordError, match=f"record 2, field 'v': .*{cause}"):
        objects(records)
    assert [row["n"] for row in objects(records, Rejects(1))] == [1, 3]


def test_text_can_hold_nan():
    records = read(pa.table({"v": [NAN, float("-inf")]}))
    assert texts(records) == [{"v": "NaN"}, {"v": "-Infinity"}]


def test_a_bytes_field_is_written_as_it_is():
    records = read(pa.table({"body": [b"\xff"]}))
    assert [values for values, _ in records.field_values("body", Rejects())] == [[b"\xff"]]


def test_prefixes_come_from_either_spelling():
    routes = [{"prefix": "a/"}, None, {"prefix": None}]
    table = pa.table(
        {"n": [1, 2, 3], "__destination": routes, "__destination.prefix": ["x", "b/", None]}
    )
    groups = decode(arrow_stream(table), ARROW)
    assert {prefix: objects(records) for prefix, records in groups.items()} == {
        "a/": [{"n": 1}],
        "b/": [{"n": 2}],
        "": [{"n": 3}],
    }
    with pytest.raises(InvalidRecordError, match=r"record 1.*must be a string"):
        read(pa.table({"__destination.prefix": [5]}))


def test_uneven_rows_are_converted_in_small_blocks():
    records = read(pa.table({"v": ["x" * 100_000] * 100 + [""] * 100_000}))
    blocks = records.json_lines(Rejects())
    assert max(block.size for block in blocks) < 3 * 2**20
    assert [n for block in blocks for n in block.numbers] == list(range(1, 100_101))


def test_no_rows_is_an_empty_batch():
    assert decode(b"", ARROW) == {}
    (records,) = decode(arrow_stream(pa.table({"v": []})), ARROW).values()
    assert not records.numbers


def test_a_stream_cut_anywhere_is_malformed():
    body = arrow_stream(pa.table({"v": ["a", "b"]}), 1)
    for size in range(1, len(body)):
        with pytest.raises(MalformedError, match="cut off"):
            decode(body[:size], ARROW)
    with pytest.raises(MalformedError, match="one stream"):
        decode(body + body, ARROW)


@pytest.mark.slow
@pytest.mark.parametrize("compression", [None, "lz4"])
def test_a_damaged_stream_is_refused_or_readable(compression):
    columns = {str(n): pa.array([value, None], kind) for n, (kind, value, _) in enumerate(VALUES)}
    columns |= {
        "words": pa.array(["a", "b"], WORDS),
        "view": pa.array(["a" * 20, ""], "string_view"),
    }
    body = arrow_stream(pa.table(columns), compression=compression)
    chance, refused = random.Random(1), 0
    for _ in range(400):
        damaged = bytearray(body)
        damaged[chance.randrange(len(body))] = chance.randrange(256)
        try:
            for records in decode(bytes(damaged), ARROW).values():
                assert len(objects(records)) == len(texts(records))
        except ClientError:
            refused += 1
    assert refused > 50


def test_other_bodies_are_told_apart():
    with pytest.raises(MalformedError, match="stream format"):
        decode(b"ARROW1\0\0", ARROW)
    with pytest.raises(MalformedError, match="not an Arrow"):
        decode(b'{"a": 1}', ARROW)
    with pytest.raises(MalformedError, match="UTF8"):
        read(pa.table({"v": pa.array([b"\xff"]).view(pa.string())}))


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        (pa.Table.from_arrays([[1], [2]], ["a", "a"]), "two fields named 'a'"),
        (pa.table({"v": pa.array([(1, 2, 3)], pa.month_day_nano_interval())}), "not supported"),
        (pa.table({"v": pa.array([1], pa.timestamp("s", "Mars/Olympus"))}), "time zone"),
    ],
)
def test_a_schema_that_cannot_be_written_is_refused(table, cause):
    with pytest.raises(InvalidRecordError, match=cause):
        read(table)


def _nulls(count):
    return pa.Array.from_buffers(pa.null(), count, [None])


def _views_of_one_value():
    one = pa.array(["x" * 100_000], pa.string_view())
    views = pa.py_buffer(one.buffers()[1].to_pybytes()[:16] * 10_000)
    return pa.Array.from_buffers(one.type, 10_000, [None, views, one.buffers()[2]])


@pytest.mark.parametrize(
    "make",
    [
        lambda: pa.repeat(0, 2**19),
        lambda: pa.DictionaryArray.from_arrays(pa.repeat(0, 10_000), ["x" * 100_000]),
        _views_of_one_value,
        lambda: _nulls(2**30),
        lambda: pa.ListArray.from_arrays([0, 2**30], _nulls(2**30)),
        lambda: pa.StructArray.from_arrays([_nulls(10**6)], ["n" * 10_000]),
    ],
)
def test_a_small_body_that_unpacks_huge_is_refused(make):
    body = arrow_stream(pa.table({"v": make()}), compression="zstd")
    assert len(body) < 20_000
    with pytest.raises(TooLargeError):
        decode(body, ARROW, max_bytes=2**20)


def test_a_buffer_that_claims_a_terabyte_is_not_allocated():
    body = arrow_stream(pa.table({"v": pa.repeat(0, 12345)}), compression="lz4")
    claim = body.replace(struct.pack("<q", 8 * 12345), struct.pack("<q", 2**40))
    with pytest.raises(TooLargeError, match="unpacks to more"):
        decode(claim, ARROW)
