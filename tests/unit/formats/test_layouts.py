"""Encodings, preambles, trailers, quoting and fixed width: exact bytes, and what is refused."""

import json
from datetime import UTC, datetime
from itertools import count

import pyarrow as pa
import pytest
import yaml
from pydantic import ValidationError

from app.config.root import load
from app.errors import ConfigError, InvalidRecordError, TooLargeError
from app.formats.table.chunks import DeferredChunk
from app.records.base import Rejects
from app.templates import FileInfo
from tests.support.file_names import any_file, named
from tests.support.manual import example
from tests.support.tables import output_for, records_of, write_files

AMOUNT = {"name": "n", "type": "decimal(6,2)"}
ONE_TEXT = {
    "csv": {},
    "text": {"field": "a"},
    "fixed": {"columns": [{"name": "a", "width": 8}]},
}


def files(kind, *batches, **settings):
    return write_files(kind, *batches, **{"compression": "none", **settings})


def file(kind, *batches, **settings):
    (data,) = files(kind, *batches, **settings)
    return data


def refusal(kind, batch, **settings):
    with pytest.raises(InvalidRecordError) as caught:
        output_for(kind, **settings).prepare(records_of(batch), Rejects())
    return str(caught.value)


def fixed(*columns, **settings):
    return {"format": "fixed", "columns": [{"name": "a", **c} for c in columns], **settings}


def test_a_csv_with_a_preamble_a_total_and_text_in_quotes():
    columns = [
        AMOUNT | {"output": {"decimalMark": ","}},
        {"name": "day", "type": "date", "output": {"pattern": "%d%m"}},
        {"name": "who"},
    ]
    rows = [{"n": -1.5, "day": "2027-02-01", "who": "Jörg\n€"}, {"n": 10, "who": "7"}, {}]
    assert file(
        "csv",
        rows,
        columns=columns,
        encoding="windows-1252",
        csv={"delimiter": ";", "quote": "strings"},
        preamble='"HEAD";%Y%m%d;{name};{records}',
        trailer="T;{records};{lines};{sum.n};{sum.n:07}\n\x1a",
    ) == (
        b'"HEAD";20270922;file;3\r\n"n";"day";"who"\r\n-1,50;0102;"J\xf6rg\n\x80"\r\n'
        b'10,00;;"7"\r\n;;\r\nT;3;7;8,50;0008,50\r\n\x1a'
    )


def test_fixed_width_pads_in_bytes_and_puts_the_sign_before_zeros():
    columns = [
        {"name": "who", "width": 5},
        AMOUNT | {"width": 7, "pad": 0, "output": {"decimalMark": ""}},
        {"name": "i", "type": "int64", "width": 3},
        {"name": "code", "width": 4, "align": "right", "pad": "*"},
        {"name": "kind", "value": "D", "width": 1},
    ]
    rows = [{"who": "Zoë", "n": -12.5, "i": -3, "code": "=1"}, {"n": 0.05}, {"who": "abcde"}]
    assert (
        file("fixed", rows, columns=columns, trailer="T{records:03}{sum.n}{sum.i:+04}")
        == (
            "Zoë -001250 -3**=1D\r\n     0000005   ****D\r\nabcde          ****D\r\nT003-001245-003"
        ).encode()
    )


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"encoding": "latin1"}, b"\xe9\n"),
        ({"encoding": 1252, "lineEnd": "crlf"}, b"\xe9\r\n"),
        ({"encoding": "IBM-037"}, b"\x51\x25"),
        ({"encoding": "UTF8"}, b"\xc3\xa9\n"),
        ({"bom": True}, b"\xef\xbb\xbf\xc3\xa9\n"),
        ({"encoding": "utf-8-sig", "bom": True, "trailer": "z"}, b"\xef\xbb\xbf\xc3\xa9\nz"),
        ({"encoding": "utf-16", "preamble": "a\r\n"}, b"\xff\xfea\0\n\0\xe9\0\n\0"),
        ({"encoding": "utf-16", "bom": False}, b"\xe9\0\n\0"),
        ({"encoding": "UTF-16BE"}, b"\0\xe9\0\n"),
        ({"encoding": "utf-32-be", "bom": True}, b"\0\0\xfe\xff\0\0\0\xe9\0\0\0\n"),
    ],
)
def test_encodings_and_byte_order_marks(settings, expected):
    assert file("text", [{"_raw": "é"}], **settings) == expected


@pytest.mark.parametrize("kind", ONE_TEXT)
@pytest.mark.parametrize(
    ("encoding", "char"),
    [
        *[("ascii", "é"), ("latin1", "€"), ("cp1252", "\x81"), ("cp037", "\x85"), ("gbk", "😀")],
        *[("shift_jis", "¥"), ("shift_jis", "‾"), ("cp932", "\u301c"), ("euc_kr", "똠")],
    ],
)
def test_a_character_that_would_be_lost_or_changed_is_refused(kind, encoding, char):
    settings = {"encoding": encoding, **ONE_TEXT[kind]}
    rows, rejects = [{"a": "x"}, {"a": char}, {"a": "y"}], Rejects(1)
    assert refusal(kind, rows, **settings).startswith(
        f"record 2, field 'a': holds U+{ord(char):04X}"
    )
    assert file(kind, rows, rejects=rejects, **settings) == file(kind, rows[::2], **settings)
    assert [error.record for error in rejects.errors] == [2]


@pytest.mark.parametrize("kind", ["csv", "fixed"])
def test_the_bytes_behind_an_arrow_null_are_ignored(kind):
    _, offsets, data = pa.array([b"\xff", b"x"]).buffers()
    cells = pa.Array.from_buffers(pa.string(), 2, [pa.py_buffer(b"\x02"), offsets, data])
    settings = {"encoding": "ascii", **ONE_TEXT[kind]}
    assert file(kind, pa.table({"a": cells}), **settings) == file(
        kind, [{}, {"a": "x"}], **settings
    )


def test_a_code_page_takes_many_characters_beyond_latin1():
    for text in ("é€", "€„é“–…"):
        assert file("text", [{"_raw": text}], encoding="cp1252") == f"{text}\n".encode("cp1252")


def test_text_that_is_not_utf8_cannot_change_its_encoding():
    table = pa.table({"_raw": [b"\xff"]})
    assert file("text", table, lineEnd="crlf") == b"\xff\r\n"
    assert "is not valid UTF-8" in refusal("text", table, encoding="latin1")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"escape": "backslash"}, r'"a\"b","c\\",,"",NULL,"\\N"'),
        ({"null": "NULL"}, r'"a""b",c\,NULL,"","NULL",\N'),
        ({"null": r"\N", "quote": "all"}, r'"a""b","c\",\N,"","NULL","\N"'),
        ({"quote": "none"}, r'a"b,c\,,,NULL,\N'),
        ({"quote": "none", "escape": "backslash", "null": r"\N"}, r'a"b,c\\,\N,,NULL,\\N'),
    ],
)
def test_quotes_escapes_and_null(options, expected):
    row = dict(zip("abcdef", ['a"b', "c\\", None, "", "NULL", r"\N"], strict=True))
    assert file("csv", [row], csv=options).decode().splitlines()[1] == expected


def test_a_number_that_holds_the_delimiter_is_quoted():
    columns = [AMOUNT | {"output": {"decimalMark": ","}}]
    data = file("csv", [{"n": -1}], columns=columns, csv={"quote": "strings"}, trailer='"{sum.n}"')
    assert data == b'"n"\r\n"-1,00"\r\n"-1,00"'


def test_a_character_with_the_delimiters_byte_is_quoted():
    data = file("csv", [{"a": "ポ", "b": "ア"}], encoding="cp932", csv={"delimiter": "|"})
    assert data == b'a|b\r\n"\x83|"|\x83A\r\n'


@pytest.mark.parametrize(
    ("record", "settings", "expected"),
    [
        ({"a": "x,y"}, {}, "field 'a': holds U+002C (,), which is the delimiter"),
        ({"a": "x\ry"}, {}, "field 'a': holds U+000D, which is a line break"),
        ({"a,b": 1}, {}, "field 'a,b': its name holds U+002C"),
        ({"é": 1}, {"encoding": "ascii"}, "field 'é': its name holds U+00E9"),
        ({"a": ""}, {}, "could make an empty line"),
        ({}, {}, "could make an empty line"),
        ({"a": "-"}, {"csv": {"quote": "none", "null": "-"}}, "field 'a': equals csv.null"),
        ({"a": "表"}, {"csv": {"escape": "backslash"}, "encoding": "sjis"}, "byte of a backslash"),
        (
            {"a": "ポ"},
            {"csv": {"quote": "none", "delimiter": "|"}, "encoding": "sjis"},
            "has the delimiter's byte",
        ),
    ],
)
def test_csv_refuses_what_it_cannot_keep_in_its_cell(record, settings, expected):
    error = refusal("csv", [{"a": 1}, record], **{"csv": {"quote": "none"}, **settings})
    assert error.startswith("record 2")
    assert expected in error


@pytest.mark.parametrize("value", ["abcd", "éé", "\n", "\t", "\x1a", "\x85", "\u2028"])
def test_fixed_width_never_cuts_a_value_or_a_line(value):
    columns = [{"name": "a", "from": "b.c", "width": 3}]
    error = refusal("fixed", [{}, {"b": {"c": value}}], columns=columns)
    assert error.startswith("record 2, field 'b.c': ")


@pytest.mark.parametrize("kind", ["csv", "fixed"])
@pytest.mark.parametrize("ensure_ascii", [True, False])
def test_a_bad_batch_is_refused_though_its_neighbours_share_a_table(kind, ensure_ascii):
    output = output_for(kind, encoding="latin1", **ONE_TEXT[kind])

    def batch(value, rows=1):
        return records_of(
            (json.dumps({"a": value}, ensure_ascii=ensure_ascii) + "\n").encode() * rows
        )

    chunks = [output.prepare(batch("é"), Rejects())[0] for _ in range(2)]
    assert isinstance(chunks[1], DeferredChunk)
    for char in "€😀":
        with pytest.raises(InvalidRecordError, match="record 1, field 'a'"):
            output.prepare(batch(char), Rejects())
    assert len(output.coalesce({1: batch("é", 2000), 2: batch("ü", 2000)})) == 2
    assert not output.coalesce({1: batch("é", 2000), 2: batch("€", 2000)})


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("csv", "H\r\nn\r\nT0,3"), ("fixed", "H\r\nT0,2"), ("text", "H\nT0,2")],
)
def test_an_empty_file_has_its_mark_preamble_and_trailer(kind, expected):
    columns = [AMOUNT | ({"width": 7} if kind == "fixed" else {})]
    frame = {"bom": True, "preamble": "H", "trailer": "T{records},{lines}"}
    output = output_for(kind, columns=columns, compression="none", **frame)
    body = output.empty_file(records_of(pa.table({})), any_file())
    assert b"".join(body.parts).decode() == "\ufeff" + expected


def test_a_total_is_exact_past_its_columns_type():
    columns = [{"name": "d", "type": "decimal(38,1)"}, {"name": "i", "type": "int64"}]
    rows = [{"d": "9" * 37 + ".9", "i": 2**63 - 1}] * 100
    data = file("csv", rows, columns=columns, trailer="{sum.d} {sum.i}")
    assert data.endswith(f"\n{'9' * 38}0.0 {(2**63 - 1) * 100}".encode())


@pytest.mark.parametrize(
    ("column", "spec", "expected"),
    [
        ({}, ".2f", "-1234.50"),
        ({}, "012.3f", "-0001234.500"),
        ({"output": {"decimalMark": ","}}, ">10,.2f", " -1.234,50"),
        ({"output": {"decimalMark": ""}}, "09d", "-00123450"),
        ({"output": {"decimalMark": ""}}, ".2f", "-1234.50"),
        ({"type": "float64"}, "9", "  -1234.5"),
        ({"type": "float64"}, ".2f", "-1234.50"),
    ],
)
def test_a_total_follows_its_format_spec(column, spec, expected):
    rows, trailer = [{"n": 0.1}, {"n": 0.2}, {}, {"n": -1234.8}], f"T{{sum.n:{spec}}}"
    for kind, more in (("fixed", {"width": 9}), ("csv", {})):
        settings = {"columns": [AMOUNT | column | more], "trailer": trailer}
        settings |= {"csv": {"delimiter": ";"}} if kind == "csv" else {}
        assert file(kind, rows, **settings).endswith(f"\nT{expected}".encode())


def test_a_total_of_floats_keeps_every_digit_and_refuses_nan():
    settings = {"columns": [{"name": "n", "type": "float64"}], "trailer": "{sum.n}"}
    data = file("csv", b'{"n":1e300}\n{"n":1e-300}\n{"n":0e-999999999}', **settings)
    assert data.endswith(f"\n1{'0' * 300}.{'0' * 299}1".encode())
    for value in ("nan", "-inf"):
        assert "NaN or infinite" in refusal("csv", pa.table({"n": [float(value)]}), **settings)


@pytest.mark.parametrize(
    ("kind", "spec", "fits", "too_wide"),
    [("float64", "4", "1e3", "1e4"), ("int64", "6.2f", 999, 1000), ("int64", "5,.0f", -999, -1000)],
)
def test_a_value_that_is_too_wide_as_a_total_is_refused(kind, spec, fits, too_wide):
    settings = {
        "columns": [{"name": "n", "type": kind, "width": 9}],
        "trailer": f"{{sum.n:{spec}}}",
    }
    output = output_for("fixed", **settings)
    assert output.prepare(records_of([{"n": fits}]), Rejects())
    with pytest.raises(InvalidRecordError, match="its total in the trailer"):
        output.prepare(records_of([{"n": too_wide}]), Rejects())


def test_text_that_is_a_negative_number_has_its_sign_before_zeros():
    rows = [{"a": text} for text in (-5, "-1,5", "12", "-é", "--1", None)]
    data = file("fixed", rows, columns=[{"name": "a", "width": 5, "pad": 0, "align": "right"}])
    assert data.decode().split("\r\n") == ["-0005", "-01,5", "00012", "00-é", "00--1", " " * 5, ""]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_without_columns_a_value_is_quoted_if_it_is_text(encoding):
    rows = [{"a": "7", "b": 1.5, "c": [1]}, {"a": 7, "b": '=é"', "c": True}, {"a": ""}]
    settings = {"csv": {"quote": "strings"}, "encoding": encoding}
    expected = '"a","b","c"\r\n"7",1.5,"[1]"\r\n7,"\'=é""",true\r\n"",,\r\n'
    assert file("csv", rows, **settings).decode(encoding) == expected
    table = pa.table({"a": ["7", None], "b": [7, -1]})
    assert file("csv", table, **settings) == b'"a","b"\r\n"7",7\r\n,-1\r\n'
    assert "lacks" in refusal("csv", rb'{"a":"\u044f"}', **settings | {"encoding": "ascii"})


def test_a_file_is_finished_before_its_count_or_total_outgrows_its_width():
    columns = [{"name": "a", "type": "int64", "width": 2}]
    by_total = files("fixed", [{"a": 40}] * 3, columns=columns, trailer="T{sum.a}", lineEnd="lf")
    assert by_total == [b"40\n40\nT80", b"40\nT40"]
    for kind in ("fixed", "text"):
        written = files(kind, [{"a": "x"}] * 20, trailer="T{lines:1}", **ONE_TEXT[kind])
        assert [data[-2:] for data in written] == [b"T9", b"T9", b"T5"]
    error = refusal("fixed", [{"a": 10}], columns=columns, trailer="{sum.a:+2}")
    assert (
        error
        == "record 1, field 'a': takes 3 bytes, and the width of its total in the trailer is 2"
    )


@pytest.mark.parametrize("kind", ["fixed", "text"])
def test_a_batch_that_must_stay_whole_fails_if_its_count_is_too_wide(kind):
    output = output_for(kind, trailer="{records:1}", **ONE_TEXT[kind])
    encoder = output.format.encoder(any_file, keep_whole=True)
    encoder.write(output.prepare(records_of([{"a": "x"}] * 10), Rejects()))
    with pytest.raises(TooLargeError, match=r"trailer: \{records\} takes 2 bytes"):
        encoder.finish()


@pytest.mark.parametrize("kind", ONE_TEXT)
def test_each_file_is_named_once_and_its_frame_agrees(kind):
    numbers = count()

    def new_file():
        number = next(numbers)
        return FileInfo("p/", f"f{number}", time=datetime.fromtimestamp(number, UTC), random="r")

    frame = {"preamble": "{path} {epoch}", "trailer": "{name} {random}", "compression": "none"}
    output = output_for(kind, maxObjectBytes="64 KiB", **frame, **ONE_TEXT[kind])
    encoder = output.format.encoder(new_file)
    chunks = output.prepare(records_of([{"a": "12345678"}] * 20_000), Rejects())
    bodies = encoder.write(chunks) + encoder.finish()
    assert len(bodies) == next(numbers) > 2
    for number, body in enumerate(bodies):
        first, *_, last = b"".join(body.parts).decode().splitlines()
        assert (body.file.name, first, last) == (
            f"f{number}",
            f"p/f{number} {number}",
            f"f{number} r",
        )


@pytest.mark.parametrize(
    ("kind", "preamble", "name", "expected"),
    [
        ("csv", "{name}", "a,b", "separates values"),
        ("csv", "{name}", 'a"b', "separates values"),
        ("csv", "{stem}", "=1+1.csv", "would be a formula"),
        ("text", "H|{name}", "a|b", "separates values"),
        ("text", "{name}", "€", r"holds U\+20AC"),
        ("fixed", "H{name:5}", "abcdef", "takes 6 bytes, and its width is 5"),
        ("fixed", "{recordType}", "a", "send X-Record-Type"),
    ],
)
def test_a_clients_name_cannot_break_the_preamble(kind, preamble, name, expected):
    output = output_for(kind, preamble=preamble, encoding="latin1", **ONE_TEXT[kind])
    output.check_file(FileInfo("", "é.txt", record_type="t"))
    with pytest.raises(InvalidRecordError, match=expected):
        output.check_file(named("", name))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"encoding": "ANSI"}, "windows-1252"),
        *[({"encoding": name}, "not a known") for name in ("rot13", "hex", "idna", "nope", "")],
        *[({"encoding": name}, "neighbours") for name in ("utf-7", "iso2022_jp", "hz")],
        ({"encoding": "cp864"}, "ASCII"),
        ({"encoding": "latin1", "bom": True}, "only UTF-8"),
        ({"format": "json", "encoding": "latin1"}, "only to format csv, fixed or text"),
        ({"format": "bytes", "trailer": "T"}, "only to format csv, fixed or text"),
        ({"lineEnd": "lf"}, "csv.lineEnd"),
        ({"preamble": "{lines}"}, "cannot be known here"),
        ({"preamble": r"H\n"}, "double quotes"),
        ({"preamble": "x" * 30_000, "maxObjectBytes": "64 KiB"}, "a third of maxObjectBytes"),
        ({"format": "text", "preamble": "{records}"}, "needs format csv or fixed"),
        ({"trailer": "{sum.n}"}, "needs a declared column"),
        ({"trailer": "{sum.n}", "columns": [{"name": "n"}]}, "of type int64"),
        ({"trailer": "{sum.n:x}", "columns": [AMOUNT]}, "only fill, alignment"),
        ({"trailer": "{sum.n:09d}", "columns": [AMOUNT]}, "has decimal places"),
        ({"trailer": "{sum.n:,.2f}", "columns": [AMOUNT]}, "put it in"),
        (
            {"trailer": "{sum.n}", "columns": [AMOUNT | {"output": {"decimalMark": ","}}]},
            "put it in",
        ),
        ({"encoding": "ascii", "trailer": "é"}, "trailer: holds"),
        ({"encoding": "ascii", "csv": {"delimiter": "§"}}, "csv.delimiter: holds"),
        ({"encoding": "ascii", "csv": {"null": "∅"}}, "csv.null: holds"),
        ({"encoding": "ascii", "columns": [{"name": "é"}]}, r"columns\[0\].name: holds"),
        ({"encoding": "ascii", "columns": [{"name": "a", "value": "é"}]}, "value: holds"),
        ({"csv": {"null": "a,b"}}, "cannot hold the delimiter"),
        ({"csv": {"null": None}}, "needs quotes"),
        ({"csv": {"null": "\\", "escape": "backslash"}}, "a backslash cannot"),
        ({"csv": {"delimiter": "\\", "escape": "backslash"}}, "a backslash cannot"),
        ({"format": "fixed"}, "needs columns"),
        (fixed({}), "width: is required"),
        (fixed({"width": 1}, extraFields="append"), "no place for"),
        (fixed({"width": 3}, encoding="utf-16"), "multiple of 2"),
        (fixed({"width": 3, "pad": "·"}), "as many bytes as a space"),
        (fixed({"width": 3, "type": "int64", "pad": 0, "align": "left"}), "change the number"),
        (fixed({"width": 3, "pad": 0}), "set align"),
        (fixed({"width": 14, "type": "timestamp"}), "no value fits"),
        (fixed({"width": 1, "value": "ab"}), "value: takes 2 bytes"),
        (fixed({"width": 1, "type": "bool", "output": {"values": ["Y", "no"]}}), "values: takes"),
        (fixed({"width": 1}, trailer="{random:8}"), "takes 32 bytes"),
        (fixed({"width": 65_535}, maxObjectBytes="64 KiB"), "no room for a line"),
    ],
)
def test_a_wrong_layout_stops_the_start(settings, expected):
    with pytest.raises((ValidationError, ConfigError), match=expected):
        output_for("csv", **settings)


@pytest.mark.parametrize("text", ["NULL", "null", r"\N", "~", "0", ""])
def test_null_is_read_from_yaml_as_it_is_typed(tmp_path, monkeypatch, text):
    monkeypatch.setenv("PASSWORD", "secret")
    (path := tmp_path / "config.yaml").write_text(
        "destinations:\n- id: a\n  type: sftp\n  host: sftp.example.com\n  username: u\n"
        f"  password: PASSWORD\n  hostKey: SHA256:{'A' * 43}\n  format: csv\n"
        f"  csv:\n    null: {text}\n"
    )
    assert load(path).destinations[0].csv.null == text


@pytest.mark.parametrize(
    "naming", [{"fileName": "A.DAT"}, {"fileName": "a.asc"}, {"extension": "dat"}]
)
def test_a_fixed_width_file_with_a_name_of_its_own_is_not_compressed(naming):
    assert output_for("fixed", **ONE_TEXT["fixed"]).extension == ".txt.gz"
    assert output_for("fixed", **ONE_TEXT["fixed"], **naming).compression == "none"


@pytest.mark.parametrize(
    ("section", "fields", "names"),
    [
        ("Preamble and trailer", ("Customer", "Amount"), ("Müller", "Zoë")),
        ("Fixed width", ("customer", "amount"), ("Miller", "Zoe")),
    ],
)
def test_the_manuals_examples(section, fields, names):
    settings = yaml.safe_load(example("layouts.md", "yaml", section))
    rows = [dict(zip(fields, row, strict=True)) for row in zip(names, (12.5, -0.05), strict=True)]
    expected = example("layouts.md", "text", section).replace("\n", "\r\n")
    assert file(settings["format"], rows, **settings) == expected.encode(settings["encoding"])
