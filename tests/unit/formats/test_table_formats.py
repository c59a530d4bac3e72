"""What Parquet, Avro and CSV files hold, as other readers see them."""

import gzip
import io
import math
import random
from datetime import UTC, date, datetime, time
from decimal import Decimal
from uuid import UUID

import fastavro
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pydantic import ValidationError

from app.errors import InvalidRecordError
from app.records.base import Rejects
from tests.support.tables import (
    READERS,
    avro_schema,
    csv_rows,
    output_for,
    query,
    read_avro,
    read_csv,
    read_parquet,
    without_nulls,
    write_file,
    write_files,
)

typed_formats = pytest.mark.parametrize("kind", ["parquet", "avro"])
all_formats = pytest.mark.parametrize("kind", READERS)

NESTED = [
    {
        "id": 1,
        "at": "2027-01-03T04:05:06+02:00",
        "zip": "007",
        "p": {"x": 1.5, "tags": ["a", None]},
    },
    {"id": -(2**63), "ok": True, "p": None, "grid": [[1, 2], [], None], "zip": "東京😀"},
    {"id": 2**63 - 1, "ok": False, "p": {"tags": []}, "items": [{"n": 1}, None, {"m": ""}]},
    {},
]
INSTANT = datetime(2027, 1, 3, 4, 5, 6, tzinfo=UTC)


def plain_csv(*batches, **options):
    return write_file("csv", *batches, compression="none", csv=options)


@typed_formats
def test_nested_values_stay_nested(kind):
    assert without_nulls(READERS[kind](write_file(kind, NESTED))) == without_nulls(NESTED)


@typed_formats
def test_batches_with_other_fields_share_a_file_in_order_of_first_appearance(kind):
    rows = READERS[kind](write_file(kind, *([record] for record in NESTED)))
    assert without_nulls(rows) == without_nulls(NESTED)
    assert list(rows[0]) == ["id", "at", "zip", "p", "ok", "grid", "items"]


@typed_formats
@pytest.mark.parametrize(
    ("first", "second", "files"),
    [
        (None, {"b": [1]}, 1),
        (1, 2.5, 1),
        ([], [{"b": 1}], 1),
        (2**53 + 1, 2.5, 2),
        ({"b": [2.5]}, {"b": [2**53 + 1]}, 2),
        (1, "1", 2),
        (1, True, 2),
        ({"b": 1}, [1], 2),
    ],
)
def test_batches_share_a_file_only_if_no_value_changes(kind, first, second, files):
    sent = [{"a": first}, {"a": second}]
    written = write_files(kind, sent[:1], sent[1:])
    assert len(written) == files
    assert [row for file in written for row in READERS[kind](file)] == sent


@typed_formats
def test_a_large_integer_keeps_fractions_out_whatever_came_between(kind):
    files = write_files(kind, [{"a": 2**53 + 1}], [{"a": 1}], [{"a": 0.5}])
    assert [[row["a"] for row in READERS[kind](f)] for f in files] == [[2**53 + 1, 1], [0.5]]


@all_formats
def test_records_without_fields_are_still_rows(kind):
    assert (
        without_nulls(READERS[kind](write_file(kind, [{}, {}])))
        == [{"_empty": ""} if kind == "csv" else {}] * 2
    )


@all_formats
def test_a_record_of_2_mb_lands_whole(kind):
    sent = [{"a": "x", "b": "1"}, {"a": "é" * 1_000_000, "b": "2"}]
    assert READERS[kind](write_file(kind, sent)) == sent


@all_formats
def test_a_rejected_record_leaves_the_others_whole(kind):
    rejects = Rejects(1)
    file = write_file(kind, [{"a": "1"}], b'{"a":"2"}\n{"a":"3","a":"4"}\n', rejects=rejects)
    assert READERS[kind](file) == [{"a": "1"}, {"a": "2"}]
    assert [(error.record, error.field) for error in rejects.errors] == [(2, "a")]


@pytest.mark.parametrize(
    ("name", "codec"),
    {
        "none": "UNCOMPRESSED",
        "gzip": "GZIP",
        "snappy": "SNAPPY",
        "lz4": "LZ4_RAW",
        "zstd": "ZSTD",
    }.items(),
)
def test_parquet_compresses_inside_the_file(name, codec):
    file = write_file("parquet", [{"a": "x"}] * 9, compression=name)
    assert query(file, "select compression as c from parquet_metadata($file)") == [{"c": codec}]
    assert read_parquet(file) == [{"a": "x"}] * 9


@pytest.mark.parametrize(
    ("name", "codec"),
    {"none": "null", "gzip": "deflate", "snappy": "snappy", "zstd": "zstandard"}.items(),
)
def test_avro_compresses_inside_the_file(name, codec):
    reader = fastavro.reader(io.BytesIO(write_file("avro", [{"a": "x"}] * 9, compression=name)))
    assert (reader.codec, list(reader)) == (codec, [{"a": "x"}] * 9)


@all_formats
def test_a_higher_level_makes_a_smaller_file(kind):
    source = random.Random(1)
    sent = [{"a": " ".join(source.choices(dir(math), k=9))} for _ in range(3000)]
    low, high = (write_file(kind, sent, compressionLevel=level) for level in (1, 9))
    assert len(high) < len(low)


def test_avro_writes_integers_and_lengths_of_every_width():
    numbers = [sign * 2**bits + step for bits in range(63) for sign in (1, -1) for step in (-1, 0)]
    for largest in (2**6, 2**13, 2**14, 2**27, 2**41, 2**55, 2**63):
        sent = [{"n": None}] + [{"n": number} for number in numbers if abs(number) <= largest]
        assert read_avro(write_file("avro", sent)) == sent
    sent = [{"s": "x" * size, "l": [True] * size} for size in (0, 63, 64, 8191, 8192, 16384)]
    assert read_avro(write_file("avro", sent)) == sent


ARROW_VALUES = [
    *[(kind, -(2 ** (kind.bit_width - 1))) for kind in (pa.int8(), pa.int16(), pa.int32())],
    *[(k, 2**k.bit_width - 1) for k in (pa.uint8(), pa.uint16(), pa.uint32(), pa.uint64())],
    *[(kind, -1.5) for kind in (pa.float16(), pa.float32())],
    (pa.float64(), math.inf),
    (pa.decimal32(5, 2), Decimal("-1.10")),
    (pa.decimal128(38, 9), Decimal("-1234567890123456789.123456789")),
    (pa.decimal256(20, 0), Decimal(10**19)),
    *[(kind, date(1969, 12, 31)) for kind in (pa.date32(), pa.date64())],
    *[(kind, time(23, 59, 1)) for kind in (pa.time32("s"), pa.time64("us"), pa.time64("ns"))],
    *[(kind, b"\x00\xff") for kind in (pa.binary(), pa.binary(2), pa.large_binary())],
    (pa.binary_view(), b"\x00\xff"),
    *[(kind, "é") for kind in (pa.large_string(), pa.string_view())],
    (pa.dictionary(pa.int8(), pa.string()), "é"),
    (pa.json_(), '{"a":1.10}'),
    (pa.large_list(pa.large_string()), ["a", None]),
    (pa.list_(pa.int8(), 2), [1, None]),
    (pa.struct([pa.field("a", pa.date64(), False)]), {"a": date(2027, 1, 3)}),
    (pa.map_(pa.string(), pa.list_(pa.int16())), {"k": [1], "l": None}),
    (pa.null(), None),
    (pa.map_(pa.string(), pa.null()), dict.fromkeys("abcde")),
    (pa.struct({"a": pa.large_string(), "b": pa.list_(pa.null())}), {"a": "", "b": [None] * 5}),
]


@typed_formats
@pytest.mark.parametrize(("arrow_type", "value"), ARROW_VALUES, ids=str)
def test_arrow_values_are_read_back_unchanged(kind, arrow_type, value):
    table = pa.table({"a": pa.array([value, value, None, value], arrow_type)}).slice(1)
    rows = READERS[kind](write_file(kind, table, [{"a": None}], [{}], table))
    assert [row["a"] for row in rows] == [value, None, value, None, None, value, None, value]


@pytest.mark.parametrize("unit", ["s", "ms", "us", "ns"])
@pytest.mark.parametrize("zone", [None, "UTC", "Asia/Tokyo"])
def test_timestamps_keep_their_instant_and_whether_they_have_a_zone(unit, zone):
    table = pa.table(
        {"a": pa.array([INSTANT], pa.timestamp(unit, "UTC")).view(pa.timestamp(unit, zone))}
    )
    sql = "select epoch(a) as at, typeof(a) ~ '.*(ZONE|TZ).*' as zoned from read_parquet($file)"
    assert query(write_file("parquet", table), sql) == [
        {"at": INSTANT.timestamp(), "zoned": bool(zone)}
    ]
    reader = fastavro.reader(io.BytesIO(write_file("avro", table)))
    name = reader.writer_schema["fields"][0]["type"][1]["logicalType"]
    assert name.startswith("timestamp" if zone else "local-timestamp")
    expected = INSTANT if zone else INSTANT.replace(tzinfo=None)
    assert next(reader)["a"] == (int(INSTANT.timestamp()) * 10**9 if "nanos" in name else expected)


@typed_formats
def test_nan_and_uuids_are_kept(kind):
    table = pa.table({"a": [math.nan], "b": pa.array([UUID(int=7).bytes], pa.uuid())})
    (row,) = READERS[kind](write_file(kind, table))
    assert math.isnan(row["a"])
    assert str(row["b"]) == str(UUID(int=7))


def test_avro_writes_a_map_with_other_keys_than_strings_as_a_list():
    table = pa.table({"a": pa.array([{1: "x"}], pa.map_(pa.int8(), pa.string()))})
    assert read_avro(write_file("avro", table)) == [{"a": [{"key": 1, "value": "x"}]}]


def test_avro_gives_a_type_to_nulls_within_a_key():
    key = pa.struct({"k": pa.null()})
    table = pa.table({"a": pa.array([[({"k": None}, 1)]], pa.map_(key, pa.int8()))})
    assert read_avro(write_file("avro", table)) == [{"a": [{"key": {"k": None}, "value": 1}]}]


@all_formats
@pytest.mark.parametrize("leaf", [pa.uuid(), pa.json_()], ids=str)
def test_lists_that_are_all_null_may_be_of_any_type(kind, leaf):
    table = pa.table({"n": ["1", "2"], "a": pa.nulls(2, pa.list_(pa.struct({"id": leaf})))})
    assert READERS[kind](write_file(kind, table)) == [{"n": n, "a": None} for n in "12"]


def test_integers_that_came_typed_never_become_doubles():
    assert len(write_files("parquet", pa.table({"a": [1]}), [{"a": 0.5}])) == 2


@typed_formats
@pytest.mark.parametrize("arrow_type", [pa.duration("s"), pa.struct([]), pa.decimal128(5, -2)])
def test_an_arrow_type_that_the_format_lacks_is_refused(kind, arrow_type):
    with pytest.raises(InvalidRecordError, match="field 'a': the file format has no type"):
        write_file(kind, pa.table({"a": pa.nulls(1, arrow_type)}))


@pytest.mark.parametrize(
    ("kind", "arrow_type", "bad"),
    [("avro", pa.time64("ns"), 1), ("parquet", pa.timestamp("s"), 2**62), ("avro", pa.date64(), 1)],
)
def test_a_value_that_would_change_is_refused_with_its_record(kind, arrow_type, bad):
    values = pa.array([[0], [0], [bad], [0], [0]], pa.list_(pa.int64())).view(pa.list_(arrow_type))
    rejects = Rejects(1)
    file = write_file(kind, pa.table({"n": [1, 2, 3, 4, 5], "a": values}), rejects=rejects)
    assert [row["n"] for row in READERS[kind](file)] == [1, 2, 4, 5]
    assert [(error.record, error.field) for error in rejects.errors] == [(3, "a")]


def test_a_field_that_is_not_nullable_stays_so_until_a_batch_lacks_it():
    table = pa.table({"a": [1]}, pa.schema([pa.field("a", pa.int64(), nullable=False)]))
    assert not pq.read_schema(io.BytesIO(write_file("parquet", table, table))).field("a").nullable
    assert avro_schema(write_file("avro", table))["fields"] == [{"name": "a", "type": "long"}]
    assert read_avro(write_file("avro", table, table)) == [{"a": 1}] * 2
    assert read_avro(write_file("avro", table, [{}])) == [{"a": 1}, {"a": None}]


@typed_formats
def test_declared_columns_shape_the_file(kind):
    columns = [{"name": "sum", "type": "decimal(9,2)"}, {"name": "day", "type": "date"}]
    file = write_file(kind, b'{"day":"2027-01-03","sum":1.10}\n{}', columns=columns)
    assert READERS[kind](file) == [
        {"sum": Decimal("1.10"), "day": date(2027, 1, 3)},
        {"sum": None, "day": None},
    ]


def test_csv_follows_rfc_4180_and_keeps_each_value_as_sent():
    body = b'{"a":1.10,"b":"","c":null,"d,":"x\\"y\\r\\nz"}\n{"b":" 007","a":{"k":[1E2]},"e":true}'
    assert plain_csv(body) == (
        b'a,b,c,"d,",e\r\n1.10,"",,"x""y\r\nz",\r\n"{""k"":[1E2]}", 007,,,true\r\n'
    )


def test_csv_tells_null_from_the_empty_string_and_joins_batches_of_any_types():
    file = write_file("csv", [{"a": 1, "b": ""}], [{"c": "é,", "a": "x"}])
    assert read_csv(file) == [{"a": "1", "b": "", "c": None}, {"a": "x", "b": None, "c": "é,"}]
    assert gzip.decompress(file).count(b"a,b,c") == 1


def test_a_null_in_a_csv_of_one_column_is_not_an_empty_line():
    assert csv_rows(plain_csv([{"a": None}, {"a": 1}, {}])) == [["a"], [""], ["1"], [""]]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"delimiter": ";"}, 'a;b;c\r\n"x;";1,5;\r\n'),
        ({"delimiter": "tab", "lineEnd": "lf"}, "a\tb\tc\nx;\t1,5\t\n"),
        ({"delimiter": "§", "lineEnd": "\n"}, "a§b§c\nx;§1,5§\n"),
        ({"delimiter": "]"}, "a]b]c\r\nx;]1,5]\r\n"),
        ({"quote": "all"}, '"a","b","c"\r\n"x;","1,5",\r\n'),
    ],
)
def test_csv_options(options, expected):
    assert plain_csv([{"a": "x;", "b": "1,5", "c": None}], **options).decode() == expected


def test_csv_without_a_header_is_in_the_declared_order():
    settings = {"columns": [{"name": n, "type": "string"} for n in "ba"], "csv": {"header": False}}
    assert write_file("csv", [{"a": "1", "b": "2"}], compression="none", **settings) == b"2,1\r\n"


@pytest.mark.parametrize(
    "options",
    [{"delimiter": d} for d in ("", ";;", '"', "\n", "x")] + [{"lineEnd": ";"}, {"header": False}],
)
def test_csv_options_that_would_garble_files_are_refused(options):
    with pytest.raises(ValidationError, match=next(iter(options))):
        output_for("csv", csv=options)


def test_text_that_a_spreadsheet_would_run_gets_an_apostrophe():
    formulas = ["=1+1", "+cmd|x", "-A1!B", "@SUM(1)", "\t=1", "\r=1", "-1\n+é(", '="a,b"']
    harmless = ["-5", "@alice", "+1 (555) 010-0199", "a=b", "-1e-5"]
    sent = [{"=name": value} for value in formulas + harmless]
    escaped = ["'" + value for value in ["=name", *formulas]] + harmless
    assert csv_rows(plain_csv(sent)) == [[value] for value in escaped]
    kept = ["=name", *formulas, *harmless]
    assert csv_rows(plain_csv(sent, formulas="keep")) == [[value] for value in kept]
