"""Declared columns: exact parsing, one error for each bad record, and the layout."""

import json
from dataclasses import replace
from datetime import UTC, date, datetime
from decimal import Decimal
from unittest.mock import patch

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from app.config.columns import Column, ColumnRules
from app.errors import InvalidRecordError, TooLargeError
from app.records.arrow.records import RowErrors
from app.records.base import Rejects
from app.schema import convert
from app.schema.apply import apply_schema
from tests.support.bodies import (
    ARROW,
    NDJSON,
    arrow_stream,
    conformed,
    decode,
    json_text,
    objects,
    texts,
)

ID_AND_CITY = [{"name": "id", "type": "int64", "required": True}, {"name": "city", "maxLength": 4}]
LAYOUT = pa.schema([pa.field("id", pa.int64(), nullable=False), ("city", pa.string())])
DAY_FIRST = {"type": "date", "pattern": "%d/%m/%Y"}
PARIS = {"type": "timestamp", "timezone": "Europe/Paris"}
COMMA = {"type": "decimal(6,2)", "decimalMark": ","}


def utc(*parts):
    return datetime(*parts, tzinfo=UTC)


def table(records):
    return records.typed_rows(Rejects()).table


def one_cell(column, text):
    column = column if isinstance(column, dict) else {"type": column}
    return conformed(
        'v\n"{}"\n'.format(text.replace('"', '""')), "text/csv", [{"name": "v", **column}]
    )


@pytest.mark.parametrize(
    ("column", "text", "value", "as_json"),
    [
        ("string", " 007", " 007", '" 007"'),
        ("string", "", "", '""'),
        ("int64", "", None, "null"),
        ("int64", " +007 ", 7, "7"),
        ("int64", "12.0", 12, "12"),
        ("int64", "1e3", 1000, "1000"),
        ("int64", "-9223372036854775808", -(2**63), "-9223372036854775808"),
        ("float64", "1.10", 1.1, "1.10"),
        ("float64", "+.5E-300", 5e-301, "0.5E-300"),
        ("float64", "9007199254740992", 2.0**53, "9007199254740992"),
        ("decimal(6,2)", "-9999.9", Decimal("-9999.9"), "-9999.9"),
        ("decimal(6, 2)", "1.2300", Decimal("1.23"), "1.23"),
        ("decimal(38,0)", "9" * 38, Decimal("9" * 38), "9" * 38),
        ("decimal(2,2)", ".5", Decimal("0.5"), "0.50"),
        (COMMA, "1,5", Decimal("1.5"), "1.5"),
        ("bool", "TRUE", True, "true"),
        ("bool", "0", False, "false"),
        ("date", "2028-02-29", date(2028, 2, 29), '"2028-02-29"'),
        ("date", "9999-12-31 00:00:00", date(9999, 12, 31), '"9999-12-31"'),
        (DAY_FIRST, "1/2/2027", date(2027, 2, 1), '"2027-02-01"'),
        (DAY_FIRST, "01/02/2027", date(2027, 2, 1), '"2027-02-01"'),
        (
            "timestamp",
            "2027-01-31T09:30:00+01:00",
            utc(2027, 1, 31, 8, 30),
            '"2027-01-31T09:30:00+01:00"',
        ),
        ("timestamp", "2027-01-31 09:30", utc(2027, 1, 31, 9, 30), '"2027-01-31T09:30:00"'),
        (
            "timestamp",
            "2027-01-31T09:30:00.000001000Z",
            utc(2027, 1, 31, 9, 30, 0, 1),
            '"2027-01-31T09:30:00.000001Z"',
        ),
        (PARIS, "2027-07-01 12:00:00", utc(2027, 7, 1, 10), '"2027-07-01T12:00:00+02:00"'),
        (
            {**PARIS, "pattern": "%m/%d/%Y %I:%M %p"},
            "1/2/2027 1:05 PM",
            utc(2027, 1, 2, 12, 5),
            '"2027-01-02T13:05:00+01:00"',
        ),
        ("bytes", "/wA=", b"\xff\x00", '"/wA="'),
        ("json", '{"a":\n[1.10]}', '{"a":[1.10]}', '{"a":[1.10]}'),
    ],
)
def test_text_is_parsed_when_that_is_exact(column, text, value, as_json):
    records = one_cell(column, text)
    assert table(records)["v"].to_pylist() == [value]
    assert json_text(records) == f'{{"v":{as_json}}}\n'


@pytest.mark.parametrize(
    ("column", "text", "cause"),
    [
        ("int64", "0x10", "expected int64"),
        ("int64", "1_000", "expected int64"),
        ("int64", "٣٣", "expected int64"),
        ("int64", "1.5", "has a fraction"),
        ("int64", "1.000", "thousands separator"),
        ("int64", "9223372036854775808", "too large"),
        ("int64", "1e999999999", "too large"),
        ("float64", "9007199254740993", "would round"),
        ("float64", "1e999", "out of range"),
        ("float64", "1e-999", "out of range"),
        ("float64", "NaN", "expected float64"),
        ("float64", "1,5", "decimalMark"),
        ("decimal(6,2)", "1.234", "too many decimal places"),
        ("decimal(6,2)", "1e-60", "too many decimal places"),
        ("decimal(6,2)", "10000", "too large"),
        ("decimal(6,2)", str(2**128 + 1), "too large"),
        (COMMA, "1.250", "thousands separator"),
        ("bool", "maybe", "true or false"),
        ("date", "2027-02-30", "expected a date"),
        ("date", "01/02/2027", "pattern"),
        ("date", "2027-02-01T10:00:00", "time of day"),
        (DAY_FIRST, "30/02/2027", "%d/%m/%Y"),
        (DAY_FIRST, "01/02/27", "%d/%m/%Y"),
        ("timestamp", "2027-01-31T09:30:00.0000001Z", "finer than a microsecond"),
        ("timestamp", "2027-01-31T09:30.5", "expected a timestamp"),
        ("timestamp", "1798761600", "expected a timestamp"),
        (PARIS, "2027-03-28 02:30:00", "clocks change"),
        (PARIS, "2027-10-31 02:30:00", "clocks change"),
        ("bytes", "not base64", "base64"),
        ("json", "{oops", "valid JSON"),
        ({"maxLength": 2}, "äöü", "has 3 characters"),
        ({"type": "bytes", "maxLength": 1}, "/wA=", "has 2 bytes"),
        ({"required": True}, "", "required"),
    ],
)
def test_anything_else_names_the_record_the_field_and_what_was_expected(column, text, cause):
    with pytest.raises(InvalidRecordError, match=f"record 1, field 'v': .*{cause}") as refused:
        one_cell(column, text)
    assert not text or text not in str(refused.value)


NUMBERS = st.from_regex(r"-?[0-9]{1,20}(\.[0-9]{1,4})?(e-?[0-9]{1,3})?", fullmatch=True)
TIMES = st.from_regex(
    r"[0129]0[02][048]-[01][0-3]-[0-3][019]"
    r"([T ][0-2][034]:[056]0:[056]0(\.[01]{1,7})?(Z|[+-][012][04]:[036]0)?)?",
    fullmatch=True,
)


PADDED = st.from_regex(r" ?[+-]?0{0,2}[+-]?[0-9]{0,3}(\.0{0,3})? ?", fullmatch=True)
PATTERNED = st.from_regex(
    r"[0-3]?[0-3]/[01]?[0-3]/(1890|2027|2050)( [012]?[024]:[036]0)?", fullmatch=True
)
CASES = [
    *[({"type": name}, NUMBERS | PADDED) for name in ("int64", "float64", "decimal(20,3)")],
    *[(column, TIMES) for column in ({"type": "date"}, {"type": "timestamp"}, PARIS)],
    (DAY_FIRST, PATTERNED),
    ({"type": "date", "pattern": "%Y-%d-%m"}, TIMES),
    ({"type": "date", "pattern": "%Y%m%d"}, st.from_regex("2027[0-3]{2,4}", fullmatch=True)),
    ({"type": "date", "pattern": "%d/%m/%Y %H:%M"}, PATTERNED),
    ({"type": "timestamp", "pattern": "%d/%m/%Y %H:%M"}, PATTERNED),
    ({**PARIS, "pattern": "%d/%m/%Y %H:%M"}, PATTERNED),
    (PARIS, st.from_regex(r"(1890|2027|2050)-(03-28|07-01|10-31) 0[123]:30:00", fullmatch=True)),
]


@pytest.mark.slow
@pytest.mark.parametrize(("declared", "spellings"), CASES)
@settings(max_examples=60)
@given(st.data())
def test_the_fast_path_agrees_with_the_exact_one(declared, spellings, data):
    column = Column(name="v", **declared)
    given_texts = pa.array(data.draw(st.lists(spellings | st.none(), max_size=3)), pa.string())

    def parsed():
        rejects, found = Rejects(9), RowErrors(range(9))
        values, _ = convert.parse_column(column, given_texts, found)
        found.report(rejects)
        return values.to_pylist(), list(map(str, rejects.errors))

    fast = parsed()
    with patch.object(
        convert, "column_type", return_value=replace(convert.column_type(column), canonical=None)
    ):
        assert parsed() == fast


def test_json_is_checked_and_left_as_it_is_but_shapes_a_table():
    body = '{"city": "Bern",  "id": "7"}\n{"id":1.0}\n'
    records = conformed(body, NDJSON, ID_AND_CITY)
    assert json_text(records) == body
    assert table(records).equals(pa.table({"id": [7, 1], "city": ["Bern", None]}, LAYOUT))
    assert texts(records) == [{"id": "7", "city": "Bern"}, {"id": "1", "city": None}]


def test_a_json_column_tells_strings_from_other_values():
    body = '{"v": "1"}\n{"v": 1}\n{"v": {"a": [1.10]}}\n{"v": null}\n'
    records = conformed(body, NDJSON, [{"name": "v", "type": "json"}])
    assert table(records)["v"].to_pylist() == ['"1"', "1", '{"a":[1.10]}', None]


def test_a_bad_record_counts_once_and_is_missing_from_every_view():
    rows = [
        {"id": 1},
        {"id": "x", "city": "too long"},
        {"id": ""},
        {"id": 4, "x": 1},
        {},
        {"id": 6},
    ]
    rejects = Rejects(4)
    records = conformed(json.dumps(rows), "application/json", ID_AND_CITY, rejects)
    assert [(e.record, e.field) for e in rejects.errors] == [
        (2, "id"),
        (3, "id"),
        (4, "x"),
        (5, "id"),
    ]
    assert list(records.numbers) == list(records.typed_rows(Rejects()).numbers) == [1, 6]
    assert objects(records) == [{"id": 1}, {"id": 6}]
    assert [row["id"] for row in texts(records)] == ["1", "6"]
    assert [values for values, _ in records.field_values("id", Rejects())] == [[b"1", b"6"]]
    assert [values for values, _ in records.originals(Rejects())] == [[b'{"id": 1}', b'{"id": 6}']]
    with pytest.raises(InvalidRecordError, match=r"record 5.*maxErrorCount"):
        conformed(json.dumps(rows), "application/json", ID_AND_CITY, Rejects(3))


BODIES = [
    ('{"x":"a","id":1}\n{"id":2,"x":"b"}\n', NDJSON),
    ("x,id\na,1\nb,2\n", "text/csv"),
    (arrow_stream(pa.table({"x": ["a", "b"], "id": pa.array([1, 2], pa.int8())})), ARROW),
]
every_input = pytest.mark.parametrize("body", BODIES, ids=["json", "csv", "arrow"])


@every_input
def test_extra_fields_are_refused_dropped_or_appended(body):
    with pytest.raises(InvalidRecordError, match=r"record 1, field 'x'.*extraFields"):
        conformed(*body, ID_AND_CITY)
    declared = pa.table({"id": [1, 2], "city": [None, None]}, LAYOUT)
    dropped = conformed(*body, ID_AND_CITY, extraFields="drop")
    assert table(dropped).equals(declared)
    assert "x" not in json_text(dropped)
    appended = conformed(*body, ID_AND_CITY, extraFields="append")
    assert table(appended).equals(declared.append_column("x", [["a", "b"]]))
    assert list(texts(appended)[0].items()) == [("id", "1"), ("city", None), ("x", "a")]


@every_input
def test_a_batch_may_lose_every_record(body):
    records = conformed(*body, ID_AND_CITY, Rejects(2))
    assert (objects(records), texts(records), records.typed_rows(Rejects()).count) == ([], [], 0)


def test_appended_json_fields_keep_their_own_types_across_blocks():
    body = '{"id":1}\n' * 200_000 + '{"id":"x","n":"text"}\n{"id":2,"n":[1.5]}\n'
    rows = table(conformed(body, NDJSON, ID_AND_CITY, Rejects(1), extraFields="append"))
    assert rows.num_rows == 200_001
    assert rows[-1:].to_pylist() == [{"id": 2, "city": None, "n": [1.5]}]


def test_arrow_values_are_converted_exactly_whatever_the_pattern():
    given_table = pa.table(
        {
            "day": pa.array([date(2027, 2, 1)] * 2, pa.date64()),
            "at": pa.array([1000, 1001], pa.timestamp("ns", "Asia/Tokyo")),
            "real": [float("inf"), 1.0],
        }
    )
    columns = [
        {"name": "day", **DAY_FIRST},
        {"name": "at", "type": "timestamp"},
        {"name": "real", "type": "float64"},
    ]
    rejects = Rejects(1)
    assert table(conformed(arrow_stream(given_table), ARROW, columns, rejects)).to_pylist() == [
        {"day": date(2027, 2, 1), "at": utc(1970, 1, 1, 0, 0, 0, 1), "real": float("inf")}
    ]
    assert "finer than a microsecond" in rejects.errors[0].reason


@pytest.mark.parametrize("name", ["a b", "1a", "é", "select", "a" * 128, "OK_1$"])
def test_sql_names_apply_to_inferred_and_declared_columns(name):
    with pytest.raises(InvalidRecordError, match="columnNames is sql"):
        conformed(json.dumps({"ok_1$": 1, name: 2}), NDJSON, None, columnNames="sql")
    with pytest.raises(ValidationError, match="columns"):
        ColumnRules(columnNames="sql", columns=[{"name": "ok_1$"}, {"name": name}])


@every_input
def test_good_sql_names_change_nothing(body):
    records, plain = conformed(*body, None, columnNames="sql"), decode(*body)[""]
    assert table(records).equals(table(plain))
    assert (json_text(records), texts(records)) == (json_text(plain), texts(plain))
    assert apply_schema(plain, ColumnRules(), Rejects()) is plain


def test_empty_records_fit_optional_columns():
    assert table(conformed("{}\n{}\n", NDJSON, [{"name": "a"}])).to_pylist() == [{"a": None}] * 2
    assert conformed("{}\n", NDJSON, None, columnNames="sql").typed_rows(Rejects()).count == 1


def test_many_columns_cannot_blow_up_a_small_body():
    with pytest.raises(TooLargeError, match="sparse"):
        conformed("{}\n" * 100_000, NDJSON, [{"name": f"c{n}"} for n in range(2000)])


@pytest.mark.parametrize(
    ("column", "fault"),
    [
        ({"type": "int"}, "must be string, int64"),
        ({"type": "decimal(39,0)"}, "p from 1 to 38"),
        ({"type": "decimal(2,3)"}, "s from 0 to p"),
        ({"type": "int64", "maxLength": 3}, "applies only to type string"),
        ({"maxLength": 0}, "must be from 1"),
        ({"pattern": "%Y-%m-%d"}, "applies only to type date"),
        ({"type": "date", "pattern": "dd/MM/yyyy"}, "strptime codes"),
        ({"type": "date", "pattern": "%d/%M/%Y"}, "year, month and day"),
        ({"type": "timestamp", "pattern": "%Y-%m-%d %I:%M"}, "needs %p"),
        ({"type": "timestamp", "pattern": "%Y-%m-%d %Z"}, "ambiguous"),
        ({"type": "timestamp", "timezone": "Paris"}, "IANA"),
        ({"name": "__destination.prefix"}, "never written"),
        ({"name": "first"}, "'first' is declared twice"),
    ],
)
def test_a_wrong_declaration_is_explained(column, fault):
    with pytest.raises(ValidationError, match=fault):
        ColumnRules(columns=[{"name": "first"}, {"name": "v", **column}])


def test_only_text_is_suspected_of_a_thousands_separator():
    columns = [{"name": "v", "type": "int64"}]
    decimals = pa.table({"v": pa.array([Decimal(12), None, Decimal(-7)], pa.decimal128(10, 3))})
    lines = '{"v":12.000}\n{}\n{"v":"-\\u0037"}'
    for body, media in [(arrow_stream(decimals), ARROW), (lines, NDJSON)]:
        assert table(conformed(body, media, columns))["v"].to_pylist() == [12, None, -7]
    with pytest.raises(InvalidRecordError, match="thousands separator"):
        conformed('{"v":"12.000"}', NDJSON, columns)
