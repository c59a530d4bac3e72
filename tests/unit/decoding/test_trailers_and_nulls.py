"""`skipLastLines` and `nullValues`."""

import gzip
import random

import pytest

from app.decoding import trailer
from app.errors import TooLargeError
from tests.support.source_files import parts_of, reading_for, records_in
from tests.support.source_reading import assert_resumes, records
from tests.unit.decoding.test_xlsx import workbook

ROWS = [{"id": "1", "n": "5"}, {"id": "2", "n": "6"}]


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize(
    "after",
    [b"", b"\n", b"\n\n \n", b"\n,\n,\n", b"\n\x1a", b"\n\n\x1a\n", b'\n"",""\n', b"\n\0\0"],
)
def test_blank_lines_after_a_trailer_are_not_counted(line_end, after):
    data = (b'id,n\n1,5\n2,6\nTotal,11\n"End of 5" file' + after).replace(b"\n", line_end)
    assert records("csv", data, skipLastLines=2) == ROWS


def test_a_blank_line_above_a_trailer_may_be_counted_or_not():
    for count in (1, 2):
        assert records("csv", b"id,n\n1,5\n2,6\n\n2 rows\n", skipLastLines=count) == ROWS


def test_a_trailer_in_other_formats():
    assert records("ndjson", b'{"a":1}\nEOF 1\n\n', skipLastLines=1) == [{"a": 1}]
    assert records("text", b"a\rb\rT\r", skipLastLines=1) == [{"_raw": "a"}, {"_raw": "b"}]
    assert records("text", b"a\nb||T||\n", skipLastLines=1, delimiter="||") == [{"_raw": "a\nb"}]
    wide = gzip.compress("id,n\r\n1,5\r\n2,6\r\nΣ\r\n".encode("utf-16"))
    assert records("csv", wide, "a.gz", skipLastLines=1, encoding="utf-16") == ROWS
    assert records("csv", b"id,n\n0 rows\n", skipLastLines=1) == []


@pytest.mark.parametrize("kind", ["csv", "text"])
def test_a_resumed_file_still_loses_only_its_trailer(kind):
    data = b"id\r\n" + b"".join(b"%0999d\r\n" % n for n in range(1500)) + b"T\r\n1500\r\n"
    blocks = assert_resumes(kind, data, skipLastLines=2, header=True)
    assert [int(*record.values()) for record in records_in(blocks)] == list(range(1500))


def test_the_trailer_is_the_same_however_the_text_is_cut(monkeypatch):
    monkeypatch.setattr(trailer, "BLOCK_BYTES", 1)
    chance = random.Random(1)
    for _ in range(500):
        text = b"".join(chance.choices([b"a", b"b", b" ", b"\n", b"\r\n", b"\r"], k=12))
        count, lines = chance.randint(1, 3), text.splitlines(keepends=True)
        while lines and lines[-1].isspace():
            lines.pop()
        kept = trailer.Trailer(count).strip(bytes([byte]) for byte in text)
        assert b"".join(kept) == b"".join(lines[:-count]), text


def skips_a_record(kind, data, **options):
    reading = reading_for(kind, **{"skipLastLines": 1, **options})
    parts_of(data, reading)
    return reading.skipped_record.is_set()


@pytest.mark.parametrize(
    ("rows", "trailers"),
    [
        ("1,Ann,5|2,,6|3,Cy,7.50", ["Total,,18.50", ",,18.50", "3", "END,OF,FILE", "T,3,18.50"]),
        ("Ann,2027-01-04,5|Bo,2027-01-05,6", ["Total,,11", "Rows,2,11"]),
        ("D,1,5|D,2,6|D,3,7", ["T,3,18"]),
        ("6,1,5|6,2,6|6,3,7", ["9,3,18"]),
        ("A-1,5,1|A-2,6,1", ["Summe,11,2"]),
        ("Ann,Oslo,5|Bo,Rome,6", ["Total,,11"]),
    ],
)
def test_a_skipped_record_is_noticed_but_a_trailer_is_not(rows, trailers):
    columns = [{"name": name, "width": 10} for name in "abc"]
    for last in ["", *trailers]:
        table = [line.split(",") for line in ["a,b,c", *rows.split("|"), last] if line]
        csv = "".join(";".join(f'"{cell}"' for cell in row) + "\r\n" for row in table)
        fixed = "".join("".join(cell.ljust(10) for cell in row) + "\n" for row in table)
        assert skips_a_record("csv", f"sep=;\n{csv}".encode()) == (not last), last
        assert skips_a_record("fixed", fixed.encode(), skipLines=1, columns=columns) == (not last)
        assert skips_a_record("xlsx", workbook(table)) == (not last), last


def test_a_skipped_record_in_other_files():
    assert skips_a_record("ndjson", b'{"a":1}\n{"a":2}\n')
    assert not skips_a_record("ndjson", b'{"a":1}\n{"count":1}\n')
    assert not skips_a_record("ndjson", b'{"a":1}\nEOF\n')
    assert not skips_a_record("csv", b"name,n\nAnn,5\nBo,6\nTotal,11\n")
    assert not skips_a_record("csv", b'id,n\n1,"a\nb"\n"End of 5" file\n')
    assert skips_a_record("csv", b"id,n\n1,5\n2,6\nTotal,11\n", skipLastLines=2)


def test_a_trailer_has_a_limit(monkeypatch):
    monkeypatch.setattr(trailer, "MAX_LINE_BYTES", 2**20)
    with pytest.raises(TooLargeError, match="skipLastLines"):
        records("text", b"a\n" + b"x" * 2**22, skipLastLines=1)


@pytest.mark.parametrize("delimiter", [",", "||"])  # Arrow's parser reads only the first
def test_only_a_whole_cell_without_quotes_is_null(delimiter):
    data = b'a,b\nNULL,"NULL"\n\\N,null\nNULLS,""\n'.replace(b",", delimiter.encode())
    options = {"delimiter": delimiter, "nullValues": ["NULL", "\\N"]}
    expected = [(None, "NULL"), (None, "null"), ("NULLS", "")]
    assert [tuple(row.values()) for row in records("csv", data, **options)] == expected


def test_a_row_of_null_markers_is_a_record_but_an_empty_row_is_not():
    columns = [{"name": "a", "type": "int64"}, {"name": "b", "type": "date"}]
    found = records("csv", b"a,b\n-9,NULL\n,\n1,\n", nullValues=["NULL", -9], columns=columns)
    assert found == [{"a": None, "b": None}, {"a": 1, "b": None}]
    assert records("csv", b"a\nNULL\n\n", nullValues=["NULL"]) == [{"a": None}]


def test_a_header_may_be_a_null_marker():
    found = records("csv", b"NA,EU\n1,NA\nNA,EU\n", nullValues=["NA"])
    assert found == [{"NA": "1", "EU": None}]
