"""Every Parquet, Avro and Arrow type arrives in each format as its value, or is refused by name.

A case is a file and then its column `v` in NDJSON, in CSV, in Parquet (DuckDB's type, then its
text of each value) and in Avro.
"""

import struct
from datetime import UTC, date, datetime, time
from decimal import Decimal as D  # noqa: N817
from math import inf, isnan, nan
from uuid import UUID

import pyarrow as pa
import pytest

from app.decoding.parquet import reader
from app.errors import ClientError, MalformedError
from tests.support.bodies import ARROW, arrow_stream, decode
from tests.support.source_files import read
from tests.support.typed_files import (
    annotated_parquet,
    apache_avro,
    arrow_parquet,
    avro_column,
    delivered,
    duckdb_parquet,
    int96,
    int96_parquet,
    logical_avro,
    record,
    source_records,
)

FORMATS = ("ndjson", "csv", "parquet", "avro")
ID = "00000000-0000-0000-0000-00000000000a"
FIRST, LAST, TODAY, DAY_NANOS = date(1, 1, 1), date(9999, 12, 31), date(2027, 1, 4), 86_400 * 10**9
EPOCH = date(1970, 1, 1)
LAST_MICROS = 253_402_214_400 * 10**6
WIDE = "-" + "5" * 39 + "." + "1" * 38
WIDE_BYTES = int(WIDE.replace(".", "")).to_bytes(32, signed=True)
ENTRIES = {"type": "array", "items": record("Entry", key="string", value="long")}
MAP = {"type": "map", "values": "long"}


class Refused(str):
    """Stands for an error that names the column and holds these words."""

    __slots__ = ()


def refused(words):
    return [Refused(words)] * 4


def text(*values):
    return list(values), list(values), ["VARCHAR", *values], list(values)


def as_json(values, cells, texts):
    return values, cells, ["JSON", *texts], texts


def fixed(size, name="Fixed"):
    return {"type": "fixed", "name": name, "size": size}


def enum(name, *symbols):
    return {"type": "enum", "name": name, "symbols": symbols}


def integer(sql, name, number, in_avro=int):
    return (
        duckdb_parquet(f"({number})::{sql}"),
        [number],
        [str(number)],
        [name, str(number)],
        [in_avro(number)],
    )


NO_YEAR, NOT_FINITE, REPEATED = Refused("years 1 to 9999"), Refused("NaN"), "repeats a key"
WIDE_DECIMAL = as_json([D(WIDE)], [WIDE], [WIDE])
SOME_BYTES = ["/wA="], ["/wA="], ["BLOB", r"\xFF\x00"], [b"\xff\0"]
AN_ID = [ID], [ID], ["UUID", ID], [ID]

# fmt: off
PARQUET = {
    "boolean": (duckdb_parquet("true"), [True], ["true"], ["BOOLEAN", "true"], [True]),
    "int8": integer("tinyint", "TINYINT", -128),
    "int16": integer("smallint", "SMALLINT", -(2**15)),
    "int32": integer("int", "INTEGER", -(2**31)),
    "int64": integer("bigint", "BIGINT", -(2**63)),
    "uint8": integer("utinyint", "UTINYINT", 255),
    "uint16": integer("usmallint", "USMALLINT", 2**16 - 1),
    "uint32": integer("uinteger", "UINTEGER", 2**32 - 1),
    "uint64": integer("ubigint", "UBIGINT", 2**64 - 1, D),
    "float16": (arrow_parquet(pa.array([-1.5], pa.float16())),
                [D("-1.5")], ["-1.5"], ["FLOAT", "-1.5"], [-1.5]),
    "float": (duckdb_parquet("0.1::float"),
              [D("0.1")], ["0.1"], ["FLOAT", "0.1"], [*struct.unpack("f", struct.pack("f", 0.1))]),
    "infinity": (duckdb_parquet("'inf'::double"),
                 NOT_FINITE, ["Infinity"], ["DOUBLE", "inf"], [inf]),
    "null": (duckdb_parquet("null"), [None], [""], ["VARCHAR", None], [None]),
    "string": (duckdb_parquet("'é'"), *text("é")),
    "not UTF-8": (annotated_parquet([b"\xff"], converted=0), *refused("not UTF-8")),
    "enum": (annotated_parquet([b"RED"], converted=4, logical=4), *text("RED")),
    "legacy enum": (annotated_parquet([b"RED"], converted=4), *text("RED")),
    "bytes": (duckdb_parquet(r"'\xFF\x00'::blob"), *SOME_BYTES),
    "fixed": (arrow_parquet(pa.array([b"\xff\0"], pa.binary(2))), *SOME_BYTES),
    "bson": (annotated_parquet([b"\xff\0"], converted=20, logical=13), *SOME_BYTES),
    "geometry": (annotated_parquet([b"\xff\0"], logical=17), *SOME_BYTES),
    "unknown annotation": (annotated_parquet([b"\xff\0"], logical=99), *SOME_BYTES),
    "uuid": (duckdb_parquet(f"'{ID}'::uuid"), *AN_ID),
    "json": (duckdb_parquet("'[1.10]'::json"), *as_json([[D("1.10")]], ["[1.10]"], ["[1.10]"])),
    "invalid json": (arrow_parquet(pa.array(["{"], pa.json_())), *refused("not valid JSON")),
    "variant": (duckdb_parquet("1::variant"), *refused("VARIANT")),
    **{
        f"decimal({digits},2)": (duckdb_parquet(f"-1.10::decimal({digits},2)"), [D("-1.10")],
                                 ["-1.10"], [f"DECIMAL({digits},2)", "-1.10"], [D("-1.10")])
        for digits in (4, 18, 38)
    },
    "decimal(77,38)": (annotated_parquet([WIDE_BYTES], converted=5, precision=77, scale=38),
                       *WIDE_DECIMAL),
    "fixed decimal(90,38)": (annotated_parquet(pa.array([b"\xff" * 8 + WIDE_BYTES], pa.binary(40)),
                                               converted=5, precision=90, scale=38), *WIDE_DECIMAL),
    "date": (duckdb_parquet("date '9999-12-31'"),
             ["9999-12-31"], ["9999-12-31"], ["DATE", "9999-12-31"], [LAST]),
    "time": (duckdb_parquet("time '23:59:59.000001'"), ["23:59:59.000001"], ["23:59:59.000001"],
             ["TIME", "23:59:59.000001"], [time(23, 59, 59, 1)]),
    "time in ns": (duckdb_parquet("'01:02:03.000000004'::time_ns"), ["01:02:03.000000004"],
                   ["01:02:03.000000004"], ["TIME_NS", "01:02:03.000000004"],
                   Refused("would change")),
    "24:00": (duckdb_parquet("time '24:00:00'"), *refused("24:00")),
    "instant": (duckdb_parquet("timestamptz '9999-12-31 00:00:00+00'"),
                ["9999-12-31T00:00:00.000000Z"], ["9999-12-31T00:00:00.000000Z"],
                ["TIMESTAMP WITH TIME ZONE", str(LAST_MICROS)],
                [datetime(9999, 12, 31, tzinfo=UTC)]),
    "endless timestamp": (duckdb_parquet("'infinity'::timestamp"),
                          NO_YEAR, NO_YEAR, ["TIMESTAMP", "infinity"], [2**63 - 1]),
    "interval": (duckdb_parquet("interval '14 months 3 days 4.005 seconds'"),
                 *text("P14M3DT4.005S")),
    "int96": (int96_parquet([int96(TODAY, 1)]), *[["2027-01-04T00:00:00.000000001"]] * 2,
              ["TIMESTAMP_NS", "2027-01-04 00:00:00.000000001"], [1_799_020_800 * 10**9 + 1]),
    "int96 with negative nanoseconds": (
        int96_parquet([int96(EPOCH, -1)]), *[["1969-12-31T23:59:59.999999999"]] * 2,
        ["TIMESTAMP_NS", "1969-12-31 23:59:59.999999999"], [-1]),
    "int96 at both ends": (
        arrow_parquet([datetime.combine(day, time(), UTC) for day in (EPOCH, FIRST, LAST)],
                      use_deprecated_int96_timestamps=True, row_group_size=1),
        *[[f"{day}T00:00:00.000000" for day in (EPOCH, FIRST, LAST)]] * 2,
        ["TIMESTAMP", *(f"{day} 00:00:00" for day in (EPOCH, FIRST, LAST))],
        [0, -62_135_596_800 * 10**6, LAST_MICROS]),
    "int96 at the end, in nanoseconds": (
        int96_parquet([int96(TODAY), int96(FIRST), int96(LAST, DAY_NANOS - 1)]),
        *text("2027-01-04T00:00:00.000000000", "0001-01-01T00:00:00.000000000",
              "9999-12-31T23:59:59.999999999")),
    "int96 past any timestamp": (int96_parquet([int96(2**31 - 1)]), *refused("INT96")),
    "nested": (duckdb_parquet("[{'a': map {'k': [interval 1 day, null]}}, null]"),
               [[{"a": {"k": ["P0M1DT0.000S", None]}}, None]],
               ['[{"a":{"k":["P0M1DT0.000S",null]}},null]'],
               ["STRUCT(a MAP(VARCHAR, VARCHAR[]))[]", "[{'a': {k=[P0M1DT0.000S, NULL]}}, NULL]"],
               [[{"a": {"k": ["P0M1DT0.000S", None]}}, None]]),
    "map of numbers": (duckdb_parquet("map {1: 2}"), [[{"key": 1, "value": 2}]],
                       ['[{"key":1,"value":2}]'], ["MAP(INTEGER, INTEGER)", "{1=2}"],
                       [[{"key": 1, "value": 2}]]),
    "repeated key": (arrow_parquet(pa.array([[("k", 1), ("k", 2)]], pa.map_("string", "int8"))),
                     *refused(REPEATED)),
}

AVRO = {
    "null": (avro_column("null", None), [None], [""], ["VARCHAR", None], [None]),
    "boolean": (avro_column("boolean", False), [False], ["false"], ["BOOLEAN", "false"], [False]),
    "int": (avro_column("int", -(2**31)), *PARQUET["int32"][1:]),
    "long": (avro_column("long", -(2**63)), *PARQUET["int64"][1:]),
    "float": (avro_column("float", 0.1), *PARQUET["float"][1:]),
    "infinity": (avro_column("double", inf), *PARQUET["infinity"][1:]),
    "string": (avro_column({"type": "string", "avro.java.string": "String"}, "é"), *text("é")),
    "enum": (avro_column(enum("Colour", "RED", "BLUE"), "BLUE"), *text("BLUE")),
    "bytes": (avro_column("bytes", b"\xff\0"), *SOME_BYTES),
    "fixed": (avro_column(fixed(2), b"\xff\0"), *SOME_BYTES),
    "uuid as fixed": (logical_avro(fixed(16), "uuid", UUID(ID).bytes), *AN_ID),
    "uuid as string": (logical_avro("string", "uuid", ID.upper(), "n/a"), *text(ID.upper(), "n/a")),
    "decimal": (logical_avro(fixed(1), "decimal", b"\x92", precision=4, scale=2),
                *PARQUET["decimal(4,2)"][1:]),
    "decimal with too many digits": (logical_avro("bytes", "decimal", b"\x7f", precision=2),
                                     *refused("out of range")),
    "decimal without precision": (logical_avro("bytes", "decimal", b"\x01"), *refused("precision")),
    "decimal(77,38)": (logical_avro("bytes", "decimal", WIDE_BYTES, precision=77, scale=38),
                       *WIDE_DECIMAL),
    "big-decimal": (logical_avro("bytes", "big-decimal", b"\x40" + WIDE_BYTES + b"\x4c"),
                    *WIDE_DECIMAL),
    "date": (logical_avro("int", "date", 2_932_896), *PARQUET["date"][1:]),
    "time-millis": (logical_avro("int", "time-millis", 1), ["00:00:00.001"], ["00:00:00.001"],
                    ["TIME", "00:00:00.001"], [time(0, 0, 0, 1000)]),
    "time-micros": (logical_avro("long", "time-micros", 86_399_000_001), *PARQUET["time"][1:]),
    "24:00": (logical_avro("int", "time-millis", 86_400_000), *refused("out of range")),
    "instant": (logical_avro("long", "timestamp-micros", LAST_MICROS), *PARQUET["instant"][1:]),
    "nanoseconds": (logical_avro("long", "local-timestamp-nanos", -1),
                    *PARQUET["int96 with negative nanoseconds"][1:]),
    "endless timestamp": (logical_avro("long", "local-timestamp-micros", 2**63 - 1),
                          *PARQUET["endless timestamp"][1:]),
    "duration": (logical_avro(fixed(12), "duration", struct.pack("<3I", 14, 3, 4005)),
                 *text("P14M3DT4.005S")),
    "unknown logical type": (logical_avro("string", "long", "7"), *text("7")),
    "unsuited logical type": (logical_avro("string", "date", "soon"), *text("soon")),
    "repeated key": (avro_column(ENTRIES, [{"key": "k", "value": 1}] * 2, labelled=MAP),
                     *refused(REPEATED)),
    "nested": (avro_column({"type": "array", "items": ["null", record("In", a=MAP)]},
                           [{"a": {"k": 1}}, None]),
               [[{"a": {"k": 1}}, None]], ['[{"a":{"k":1}},null]'],
               ["STRUCT(a MAP(VARCHAR, BIGINT))[]", "[{'a': {k=1}}, NULL]"],
               [[{"a": {"k": 1}}, None]]),
    "error": (avro_column(record("Fault", a="int") | {"type": "error"}, {"a": 1}), [{"a": 1}],
              ['{"a":1}'], ["STRUCT(a INTEGER)", "{'a': 1}"], [{"a": 1}]),
    "empty record": (avro_column(record("Empty"), {}), [{}], ["{}"], *refused("no type")[:2]),
    "recursive record": (
        avro_column(["null", "Row"], {"v": {"v": None}}, None),
        [{"v": {"v": None}}, None], ['{"v":{"v":null}}', ""],
        ["JSON", '{"v":{"v":null}}', None], ['{"v":{"v":null}}', None]),
    "union of integers": (avro_column(["null", "int", "long"], 1, 2**62, None), [1, 2**62, None],
                          ["1", str(2**62), ""], ["BIGINT", "1", str(2**62), None],
                          [1, 2**62, None]),
    "union of int and double": (avro_column(["double", "int"], 1, 0.5), [1, D("0.5")],
                                ["1.0", "0.5"], ["DOUBLE", "1.0", "0.5"], [1, 0.5]),
    "union of long and double": (avro_column(["double", "long"], 2**53 + 1, 0.5),
                                 *as_json([2**53 + 1, D("0.5")], *[[str(2**53 + 1), "0.5"]] * 2)),
    "union of texts": (avro_column(["string", enum("E", "A")], "A", "b"), *text("A", "b")),
    "union of bytes": (avro_column(["bytes", fixed(2)], b"\xff\0"), *SOME_BYTES),
    "union of null": (avro_column([{"type": "null"}], None), *PARQUET["null"][1:]),
    "union of text and others": (
        avro_column(["null", "long", "boolean", "string"], 7, "7", 'a"\x01', True, None),
        *as_json([7, "7", 'a"\x01', True, None], ["7", "7", 'a"\x01', "true", ""],
                 ["7", '"7"', r'"a\"\u0001"', "true", None])),
    "union with logical types": (
        avro_column(["int", "bytes"], 1, b"\x92", labelled=[
            {"type": "int", "logicalType": "date"},
            {"type": "bytes", "logicalType": "decimal", "precision": 4, "scale": 2}]),
        *as_json(["1970-01-02", D("-1.10")], ["1970-01-02", "-1.10"], ['"1970-01-02"', "-1.10"])),
    "union of text and bytes": (
        avro_column(["string", "bytes"], "YQ==", b"a"),
        *as_json(["YQ==", {"bytes": "YQ=="}], ["YQ==", '{"bytes":"YQ=="}'],
                 ['"YQ=="', '{"bytes":"YQ=="}'])),
    "union of containers": (
        avro_column([MAP, {"type": "array", "items": "string"}], {"k": 1}, ["a"], []),
        *as_json([{"k": 1}, ["a"], []], *[['{"k":1}', '["a"]', "[]"]] * 2)),
    "union of records": (
        avro_column([record("Made", a="int"), record("Gone", b="int"), record("Else", c="int")],
                    {"a": 1}, {"b": 1}, {"c": 1},
                    labelled=[record("x.Made", id="int"), record("x.Gone", id="int"),
                              record("Else", c="int")]),
        *as_json([{"Made": {"id": 1}}, {"Gone": {"id": 1}}, {"c": 1}],
                 *[['{"Made":{"id":1}}', '{"Gone":{"id":1}}', '{"c":1}']] * 2)),
    "union with infinity": (avro_column(["string", "double"], inf), *refused("Infinity")),
    "union with a repeated key": (
        avro_column(["int", ENTRIES], [{"key": "k", "value": 1}] * 2, labelled=["int", MAP]),
        *refused(REPEATED)),
}

ARROW_BODIES = {
    "large json": (pa.array(["[1.10]"], pa.json_(pa.large_string())), *PARQUET["json"][1:]),
    "viewed json": (pa.array(["[1.10]"], pa.json_(pa.string_view())), *PARQUET["json"][1:]),
    "invalid json": (pa.array([["1", "{"]]).cast(pa.list_(pa.json_())), *refused("not valid JSON")),
    "repeated key": (pa.array([[(1, 1), (2, 1), (1, 1)]], pa.map_("int8", "int8")),
                     *refused(REPEATED)),
    "duration": (pa.array([-1500], pa.duration("ms")), ["-PT1.500S"], ["-PT1.500S"],
                 *refused("no type")[:2]),
    "interval": (pa.array([(1, 2, 3)], pa.month_day_nano_interval()), *refused("interval")),
    "union": (pa.UnionArray.from_sparse(pa.array([0], "int8"), [pa.array([1])]), *refused("union")),
}
# fmt: on
CASES = {"parquet": PARQUET, "avro": AVRO, "arrow": ARROW_BODIES}


def batches_of(kind, data):
    if kind == "arrow":
        return decode(arrow_stream(pa.table({"v": data})), ARROW).values()
    return source_records(kind, data)


@pytest.mark.parametrize(("kind", "name"), [(kind, name) for kind in CASES for name in CASES[kind]])
def test_a_type_arrives_as_its_value_or_is_refused_by_name(kind, name):
    data, *results = CASES[kind][name]
    for destination, expected in zip(FORMATS, results, strict=True):
        if isinstance(expected, Refused):
            with pytest.raises(ClientError, match=f"field 'v': .*{expected}"):
                delivered(destination, batches_of(kind, data))
        else:
            assert delivered(destination, batches_of(kind, data)) == expected, destination


@pytest.mark.parametrize("kind", ["parquet", "avro"])
def test_the_widest_decimal_type_keeps_its_digits(kind):
    value = D(WIDE.replace("5", "", 1))
    data = arrow_parquet(pa.array([value], pa.decimal256(76, 38)))
    if kind == "avro":
        unscaled = int(str(value).replace(".", "")).to_bytes(32, signed=True)
        data = logical_avro("bytes", "decimal", unscaled, precision=76, scale=38)
    for destination in ("ndjson", "avro"):
        assert delivered(destination, source_records(kind, data)) == [value]


@pytest.mark.parametrize("in_child", [False, True])
def test_each_nested_int96_column_gets_a_type_that_holds_it(in_child, monkeypatch):
    if in_child:
        monkeypatch.setattr(reader, "_SMALL_GROUP_BYTES", 0)
    raw = pa.binary(12)
    kind = pa.struct({"n": pa.int8(), "from": raw, "to": pa.map_(pa.string(), pa.list_(raw))})
    row = {"n": 1, "from": int96(TODAY, 1), "to": {"k": [int96(LAST), None]}}
    table = pa.table({"v.n": [1, 2, 3], "v": pa.array([None, {}, row], kind)})
    expected = {"n": 1, "from": "2027-01-04T00:00:00.000000001"}
    assert read("parquet", annotated_parquet(table, physical=3)) == [
        {"v.n": 1, "v": None},
        {"v.n": 2, "v": dict.fromkeys(row)},
        {"v.n": 3, "v": expected | {"to": {"k": ["9999-12-31T00:00:00.000000", None]}}},
    ]


@pytest.mark.parametrize(
    ("kind", "data"),
    [("parquet", duckdb_parquet("'nan'::float")), ("avro", avro_column("double", nan))],
    ids=["parquet", "avro"],
)
def test_nan_is_kept_by_all_but_json(kind, data):
    batches = source_records(kind, data)
    assert delivered("csv", batches) == ["NaN"]
    assert delivered("parquet", batches)[1:] == ["nan"]
    assert isnan(*delivered("avro", batches))
    with pytest.raises(ClientError, match="field 'v': holds NaN"):
        delivered("ndjson", batches)


@pytest.mark.parametrize(
    ("declared", "expected"), [("int64", [7, 8]), ("string", ["7", "8"]), ("json", [7, "8"])]
)
def test_a_declared_column_gives_a_union_one_type(declared, expected):
    data = avro_column(["long", "string"], 7, "8")
    rows = read("avro", data, columns=[{"name": "v", "type": declared}])
    assert [row["v"] for row in rows] == expected


@pytest.mark.slow
def test_a_damaged_footer_of_an_int96_file_is_refused_or_read():
    data, refusals = int96_parquet([int96(LAST)] * 3), 0
    for at in range(len(data) - 8 - int.from_bytes(data[-8:-4], "little"), len(data)):
        for bits in (1, 4, 128):
            try:
                read("parquet", data[:at] + bytes([data[at] ^ bits]) + data[at + 1 :])
            except ClientError:
                refusals += 1
    assert refusals


def test_a_parquet_page_that_fails_its_checksum_is_refused():
    options = {"compression": "none", "write_statistics": False, "write_page_checksum": True}
    with pytest.raises(MalformedError, match="checksum"):
        read("parquet", arrow_parquet(["100.00"], **options).replace(b"100.00", b"900.00"))


def test_a_bad_value_is_reported_with_its_own_record():
    maps = [[[("k", 1)], [("k", 1)]]] * 70_000 + [None, [[], [("k", 1), ("k", 2)]]]
    values = pa.array(maps, pa.list_(pa.map_("string", "int8")))
    with pytest.raises(ClientError, match="record 70002, field 'v'"):
        batches_of("arrow", values)


def test_avro_docs_aliases_defaults_and_metadata_change_nothing():
    field = {"name": "order_id", "type": "long", "doc": "order id", "aliases": ["id"]}
    schema = {"type": "record", "name": "Record", "fields": [field]}
    labelled = {**schema, "fields": [{**field, "default": "none"}]}
    data = apache_avro(schema, [{"order_id": 1}], labelled=labelled, metadata={"key": b"\xff"})
    assert read("avro", data) == [{"order_id": 1}]


def test_avro_types_are_found_by_their_namespace():
    inner = record("b.In", own=enum("T", "B"), same="T", other="a.T")
    schema = record("Row", first=fixed(1, "T"), inner=inner, last="T") | {"namespace": "a"}
    row = {"first": b"a", "inner": {"own": "B", "same": "B", "other": b"a"}, "last": b"a"}
    assert read("avro", apache_avro(schema, [row])) == [
        {"first": "YQ==", "inner": {"own": "B", "same": "B", "other": "YQ=="}, "last": "YQ=="}
    ]


def test_a_record_may_hold_itself_many_levels_deep():
    value = None
    for _ in range(60):
        value = {"v": value}
    assert read("avro", avro_column(["null", "Row"], value)) == [{"v": value}]


def test_avro_records_without_fields_are_counted():
    assert read("avro", apache_avro(record("Row"), [{}, {}])) == [{}, {}]


def test_valid_avro_that_cannot_be_read_is_not_called_damaged():
    unknown_codec = avro_column("int", 1).replace(b"\x08null", b"\x08lzo2")
    too_deep = avro_column(fixed(301), b"\x02" * 300 + b"\0", labelled=["null", "Row"])
    two_records = apache_avro([record("A", a="int"), record("B", b="int")], [{"a": 1}])
    for data, cause in ((unknown_codec, "'lzo2'"), (too_deep, "nests"), (two_records, "a union")):
        with pytest.raises(ClientError, match=cause):
            read("avro", data)
