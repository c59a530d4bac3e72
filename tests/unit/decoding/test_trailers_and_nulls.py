"""`skipLastLines` and `nullValues`."""

import gzip
import random

import pytest

from app.decoding import trailer
from app.errors import TooLargeError
from tests.support.source_files import records_in
from tests.support.source_reading import assert_resumes, records

ROWS = [{"id": "1", "n": "5"}, {"id": "2", "n": "6"}]


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize("after", [b"", b"\n", b"\n\n \n", b"\n,\n,\n", b"\n\x1a", b"\n\n\x1a\n"])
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
