"""Files as people and other programs save them."""

import base64
import codecs
import datetime
import decimal
import gzip
import json
import uuid

import duckdb
import pytest
from pydantic import ValidationError

from app.decoding.base import MAX_WHOLE_BYTES
from app.errors import ClientError, MalformedError, TooLargeError
from tests.support.source_files import parts_of, read, reading_for, records_in, written
from tests.support.typed_files import apache_avro

PEOPLE = [{"name": "Zoë", "city": "Köln"}, {"name": "Ann", "city": "York"}]
LINES = "".join(json.dumps(person, ensure_ascii=False) + "\n" for person in PEOPLE)
SAMPLES = {
    "csv": ("csv", "name,city\nZoë,Köln\nAnn,York\n", PEOPLE),
    "tsv": ("tsv", "name\tcity\nZoë\tKöln\nAnn\tYork\n", PEOPLE),
    "ndjson": ("ndjson", LINES, PEOPLE),
    "json lines": ("json", LINES, PEOPLE),
    "json array": ("json", json.dumps(PEOPLE, indent=2, ensure_ascii=False) + "\n", PEOPLE),
    "json envelope": ("json", json.dumps({"records": PEOPLE}, ensure_ascii=False), PEOPLE),
    "json object": ("json", json.dumps(PEOPLE[0], indent=2, ensure_ascii=False), PEOPLE[:1]),
    "text": ("text", "Zoë, Köln\n Ann \n", [{"_raw": "Zoë, Köln"}, {"_raw": " Ann "}]),
}
samples = pytest.mark.parametrize(("kind", "text", "records"), SAMPLES.values(), ids=SAMPLES)


def texts(data, **options):
    return [record["_raw"] for record in read("text", data, **options)]


@samples
@pytest.mark.parametrize("step", [1, 1000])
def test_bom_crlf_and_a_missing_last_line_end_change_nothing(kind, text, records, step):
    for saved in (text, text.rstrip("\n"), text.replace("\n", "\r\n")):
        for bom in (b"", codecs.BOM_UTF8):
            assert read(kind, bom + saved.encode(), step) == records


@samples
@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "windows-1252"])
def test_another_encoding_is_read_when_named_and_else_refused(kind, text, records, encoding):
    data = text.replace("\n", "\r\n").encode(encoding)
    assert read(kind, data, 3, encoding=encoding) == records
    with pytest.raises(ClientError, match=encoding if "16" in encoding else "UTF-8"):
        read(kind, data)


@samples
def test_a_bom_that_contradicts_the_encoding_is_refused(kind, text, records):
    for actual in ("utf-8-sig", "utf-16"):
        with pytest.raises(MalformedError, match=r"UTF-(8|16)"):
            read(kind, text.encode(actual), encoding="latin-1")


@samples
def test_text_that_is_not_in_the_named_encoding_is_refused(kind, text, records):
    with pytest.raises(MalformedError, match="not valid utf-16"):
        read(kind, text.encode("utf-16")[:-1], encoding="utf-16")


@pytest.mark.parametrize("kind", ["csv", "tsv", "ndjson", "json", "text", "chunks", "blob"])
def test_an_empty_file_has_no_records(kind):
    assert read(kind, b"") == read(kind, gzip.compress(b""), name="a.gz") == []
    if kind not in ("chunks", "blob"):
        assert read(kind, codecs.BOM_UTF8) == []


def test_blank_lines_are_spacing_except_in_text():
    assert read("ndjson", b'\n \r\n{"a":1}\n\n') == [{"a": 1}]
    assert read("json", b" \r\n") == read("json", b"[]") == read("csv", b"a,b\r\n\r\n") == []
    assert texts(b"\na\n\n") == ["", "a", ""]


def test_a_title_is_skipped_on_request_and_else_reported():
    title = b"Report of Monday\r\n\r\n"
    for kind, text, records in (SAMPLES["csv"], SAMPLES["ndjson"]):
        assert read(kind, title + text.encode(), 5, skipLines=2) == records
        with pytest.raises(MalformedError, match="skipLines" if kind == "csv" else "malformed"):
            read(kind, title + text.encode())
    assert texts(title + b"head\nrow", skipLines=2, header=True) == ["row"]
    assert texts(b"a|b", delimiter="|", skipLines=5) == []


def test_another_delimiter_is_read_when_named_and_else_reported():
    data = "name;city\nZoë;Köln\nAnn;York\n".encode()
    assert read("delimited", data, delimiter=";") == read("csv", b"sep=;\n" + data) == PEOPLE
    with pytest.raises(MalformedError, match='delimiter: ";"'):
        read("csv", data)


def test_an_array_given_as_ndjson_names_the_right_format():
    for array in (SAMPLES["json array"][1], f"[\n{json.dumps(PEOPLE[0])}\n]", "[]"):
        with pytest.raises(MalformedError, match="format: json"):
            read("ndjson", array.encode("utf-8-sig"), maxErrorCount=9)


def test_lines_that_end_in_a_lone_carriage_return_are_not_one_record():
    assert read("ndjson", LINES.replace("\n", "\r").encode()) == PEOPLE
    assert texts(b"a\r\rb") == ["a", "", "b"]
    for data, growing in ((b"10%\r20%\n", False), (b"10%\r20%", True)):
        with pytest.raises(MalformedError, match="carriage return"):
            texts(data, growing=growing)
    assert texts(b"10%\r20%\ndone\n") == ["10%\r20%", "done"]


@pytest.mark.parametrize(
    ("delimiter", "data", "records"),
    [
        ("|", b"a|b\nc||d\n", ["a", "b\nc", "", "d"]),
        ("pipe", b"a|b|\r\n", ["a", "b"]),
        ("||", b"a|||b||c|", ["a", "|b", "c|"]),
        ("\r", b"a\rb\r", ["a", "b"]),
        ("\r\n", b"a\r\nb\r\n", ["a", "b"]),
        ("\\n", b"a\nb", ["a", "b"]),
        ("\r\n\r\n", b"a\r\nb\r\n\r\nc\r\n", ["a\r\nb", "c"]),
        ("¶", "a¶b".encode(), ["a", "b"]),
    ],
)
def test_text_between_delimiters(delimiter, data, records):
    assert texts(data, delimiter=delimiter, step=1) == records


def test_blobs_and_chunks_go_into_json_as_base64():
    data = codecs.BOM_UTF8 + b"\x00\xff\r\n"
    assert read("blob", data, 2) == [{"body": base64.b64encode(data).decode()}]
    chunks = read("chunks", data, 2, chunkBytes=3, field="part")
    assert [base64.b64decode(chunk["part"]) for chunk in chunks] == [data[:3], data[3:6], b"\n"]


@pytest.mark.parametrize(
    ("kind", "data", "spot"),
    [
        ("ndjson", b'{"a":1}\r\n\r\n{oops\r\n{"a":2}', (None, 3, "{oops")),
        ("csv", b'a\r\n"1\n"\r\n2,3\r\n4', (2, 4, "2,3")),
        ("json", b'[{"a":1},\n7,{"a":2}]', (2, None, None)),
    ],
)
def test_a_bad_record_is_located_and_the_others_are_kept(kind, data, spot):
    (part,) = parts_of(data, reading_for(kind))
    (row,) = part.rejected
    assert (row.record, row.line, row.text) == spot
    assert len(records_in([part])) == 2


@pytest.mark.parametrize(
    ("kind", "opening"),
    [("blob", b""), ("text", b""), ("csv", b""), ("ndjson", b"{"), ("json", b"{"), ("json", b'["')],
)
def test_a_record_past_the_limit_is_refused(kind, opening):
    with pytest.raises(TooLargeError, match="MiB"):
        read(kind, opening + b"x" * (MAX_WHOLE_BYTES + 1))


@pytest.mark.parametrize("kind", ["json", "parquet", "avro"])
def test_a_cut_off_file_is_refused(kind):
    data = written(kind, PEOPLE, compression="none").data
    data = data.rstrip(b"\n") if kind == "json" else data  # Avro ends in random bytes
    header = data.index(data[-16:]) + 16 if kind == "avro" else None  # Avro may end after it
    for length in {*range(1, len(data))} - {header}:
        with pytest.raises(MalformedError):
            read(kind, data[:length])


@pytest.mark.parametrize("codec", ["none", "gzip", "snappy", "zstd"])
def test_avro_that_is_cut_inside_a_block_is_refused(codec):
    data = written("avro", [{"n": 1}] * 70, compression=codec).data  # a count of two bytes
    for length in range(data.index(data[-16:]) + 17, len(data)):
        with pytest.raises(MalformedError, match="cut off"):
            read("avro", data[:length])


@pytest.mark.parametrize("kind", ["parquet", "avro"])
def test_a_file_of_another_format_is_refused(kind):
    for data in (b"\n", LINES.encode()):
        with pytest.raises(MalformedError, match=f"not valid {kind.title()}"):
            read(kind, data)


def test_a_damaged_parquet_footer_does_not_end_the_process():
    data = written("parquet", [{"a": 1, "b": [1, 2]}] * 50).data
    refused = 0
    for at in range(len(data) - 8 - int.from_bytes(data[-8:-4], "little"), len(data) - 8):
        try:
            parts_of(data[:at] + bytes([data[at] ^ 2]) + data[at + 1 :], reading_for("parquet"))
        except ClientError:
            refused += 1
    assert refused


def test_parquet_from_duckdb(tmp_path):
    row = """select 1::tinyint i, 1.10::decimal(9,2) d, date '2024-02-29' "day", null::text n,
        timestamp '2024-02-29 01:02:03' t, [1, 2] l, {'a': 'x'} s, 'ab'::blob b, map {'k': 1} m,
        'x'::enum('x', 'y') e, '00000000-0000-0000-0000-000000000001'::uuid u"""
    with duckdb.connect() as database:
        database.sql(row).write_parquet(str(tmp_path / "file"))
    assert read("parquet", (tmp_path / "file").read_bytes()) == [
        {"i": 1, "d": 1.1, "day": "2024-02-29", "n": None, "t": "2024-02-29T01:02:03.000000"}
        | {"l": [1, 2], "s": {"a": "x"}, "b": "YWI=", "m": {"k": 1}, "e": "x"}
        | {"u": str(uuid.UUID(int=1))}
    ]


@pytest.mark.parametrize("codec", ["null", "deflate", "bzip2"])
def test_avro_from_the_reference_library(codec):
    money = {"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2}
    millis = {"type": "long", "logicalType": "timestamp-millis"}
    moment = datetime.datetime(2024, 2, 29, 1, 2, 3, tzinfo=datetime.UTC)
    one = str(uuid.UUID(int=1))
    columns = {
        "maybe": (["null", "long"], 2**62, 2**62),
        "either": (["long", "string"], 7, 7),
        "money": (money, decimal.Decimal("1.10"), 1.1),
        "day": ({"type": "int", "logicalType": "date"}, moment.date(), "2024-02-29"),
        "at": (millis, moment, "2024-02-29T01:02:03.000Z"),
        "id": ({"type": "string", "logicalType": "uuid"}, one, one),
        "suit": ({"type": "enum", "name": "Suit", "symbols": ["A"]}, "A", "A"),
        "suits": ({"type": "array", "items": "Suit"}, ["A"], ["A"]),
        "tags": ({"type": "map", "values": "bytes"}, {"k": b"ab"}, {"k": "YWI="}),
        "next": (["null", "Row"], None, None),
    }
    fields = [{"name": name, "type": column[0]} for name, column in columns.items()]
    schema = {"type": "record", "name": "Row", "namespace": "acme", "fields": fields}
    data = apache_avro(schema, [{name: column[1] for name, column in columns.items()}], codec)
    assert read("avro", data) == [{name: column[2] for name, column in columns.items()}]


def test_avro_with_a_changed_byte_in_a_snappy_block_fails_its_checksum():
    data = written("avro", [{"payee": "Alice"}], compression="snappy").data
    assert read("avro", data) == [{"payee": "Alice"}]
    with pytest.raises(MalformedError, match="fails its checksum"):
        read("avro", data.replace(b"Alice", b"Alize"))


def test_avro_without_records():
    assert read("avro", apache_avro({"type": "record", "name": "Row", "fields": []}, [])) == []
    with pytest.raises(MalformedError, match="plain values"):
        read("avro", apache_avro("string", ["a"]))


@pytest.mark.parametrize(
    ("kind", "settings", "complaint"),
    [
        ("json", {"skipLines": 1}, "applies only to format"),
        ("csv", {"encoding": "klingon"}, "not a known character set"),
        ("text", {"framing": "escapedLines", "delimiter": "|"}, "cannot be used with"),
        ("avro", {"addFields": {"at": "offset"}}, "have no offset"),
    ],
)
def test_settings_that_cannot_work_are_refused(kind, settings, complaint):
    with pytest.raises(ValidationError, match=complaint):
        reading_for(kind, **settings)
