"""The streaming CSV reader: any chunks, any block size, and resuming."""

import csv
import io
import json
from dataclasses import asdict
from itertools import chain, islice, repeat
from unittest.mock import patch

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from app.config.source_format import FileSettings
from app.decoding.base import Position, ReadContext
from app.decoding.csv import reader as csv_reader
from app.decoding.csv.dialect import Dialect, dialect_of
from app.decoding.csv.reader import CsvReader
from app.decoding.csv.tokenizer import Tokenizer
from app.errors import ClientError, MalformedError
from app.records.base import Rejects


def rows_of(blocks):
    return [list(row.values()) for block in blocks for row in block.records.table.to_pylist()]


def in_chunks(data, size):
    return [data[start : start + size] for start in range(0, len(data), size)]


def outcome(data, dialect):
    rejects = Rejects(1000)
    try:
        blocks = list(
            CsvReader(dialect, ReadContext(keep_originals=True, rejects=rejects)).blocks([data])
        )
    except ClientError as error:
        return str(error)
    return (
        rows_of(blocks),
        [(n, block.locate(n).line) for block in blocks for n in block.records.numbers],
        [row for block in blocks for row in block.records.sent.to_pylist()],
        [str(error) for error in rejects.errors],
    )


@given(
    st.lists(st.lists(st.text('ab ,;"\r\né\ufeff\0', min_size=1), min_size=3, max_size=3)),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.integers(1, 40),
    st.integers(4, 60),
)
def test_what_python_writes_is_read_back(rows, quoting, chunk, block):
    text = io.StringIO()
    csv.writer(text, quoting=quoting).writerows([["x", "y", "z"], *rows])
    with patch.object(csv_reader, "BLOCK_BYTES", block):
        blocks = CsvReader(Dialect(), ReadContext(rejects=Rejects())).blocks(
            in_chunks(text.getvalue().encode(), chunk)
        )
        assert rows_of(blocks) == rows


@pytest.mark.slow
@settings(max_examples=600)
@given(
    st.sampled_from([b"x\n0\n", b"x,y\n0,0\n", b"x,y,\n0,0,\n"]),
    st.lists(
        st.sampled_from([*b'a , , " "" \n \n \r \r\n \xff \0'.split(b" "), b" "]), max_size=30
    ),
    st.builds(Dialect, quoted=st.booleans(), keep_empty_rows=st.booleans()),
    st.integers(4, 60),
)
@example(b"x\n0\n", [b'""\n""a'], Dialect(), 4)
@example(b"x\n0\n", [b"\xff\n\xff\xff\xff"], Dialect(), 4)
@example(b"x,y,\n0,0,\n", [b'1,2,""\n'], Dialect(), 60)
def test_the_fast_path_agrees_with_the_exact_one(top, pieces, dialect, block):
    data = top + b"".join(pieces)
    with patch.object(Tokenizer, "plain_length", return_value=0):
        exact = outcome(data, dialect)
    with patch.object(csv_reader, "BLOCK_BYTES", block):
        fast = outcome(data, dialect)
    # Of two faults that each refuse the file, either may be met first.
    assert fast == exact or (isinstance(fast, str) and isinstance(exact, str))


@pytest.mark.parametrize("block", [2**12, 2**20])
@pytest.mark.parametrize(
    ("first", "bad", "ending"),
    [
        (b'"a",b', b'"5" disk,b', 'is written ""'),
        (b"a,b", b'"a","5" disk', 'is written ""'),
        (b"a,b", b'"5" disk,b', "add `; quoted=false` to Content-Type"),
        ("é,b".encode(), b"\xe9,b", "so correct that line"),
        (b"a,b", b"\xe9,b", "add `; charset=windows-1252` to Content-Type"),
    ],
)
def test_a_hint_depends_on_the_row_and_the_first_rows_only(first, bad, ending, block):
    data = b"x,y\n%b\n%b%b\n" % (first, (b"0" * 999 + b",0\n") * 300, bad)
    with patch.object(csv_reader, "BLOCK_BYTES", block):
        *_, [error] = outcome(data, Dialect())
    assert error.endswith(ending)


def test_an_endless_file_is_read_as_it_comes():
    endless = chain([b"a,b\n"], repeat(b'1,"x\ny"\n' * 1000))
    blocks = list(islice(CsvReader(Dialect(), ReadContext(rejects=Rejects())).blocks(endless), 3))
    assert all(block.end.offset - block.start.offset <= 2**20 for block in blocks)
    last = blocks[-1]
    assert last.locate(last.end.count).line == 2 * last.end.count
    assert last.locate(last.end.count).offset == last.end.offset - 8


@pytest.mark.parametrize("charset", [None, "utf-16", "cp1252"])
@pytest.mark.parametrize("step", [1, 7])
def test_a_growing_file_gives_each_whole_row_once(charset, step):
    text = 'Title\r\nsep=;\r\nid;city\r\n1;"Zü\r\nrich"\r\n\r\n2;"a ""b"""\r\n3;Köln\r\n4;unfinis'
    data = text.encode(charset or "utf-8-sig")
    source = FileSettings.model_validate({"format": "csv", "skipLines": 1, "encoding": charset})
    stored, seen = None, []
    for size in [*range(0, len(data), step), len(data)]:
        resume = stored and Position(**json.loads(stored))
        context = ReadContext(source, rejects=Rejects(), resume=resume, growing=True)
        for block in CsvReader(dialect_of(source), context).blocks(
            [data[context.first_byte : size]]
        ):
            lines = [block.locate(n).line for n in block.records.numbers]
            seen += zip(block.records.numbers, lines, rows_of([block]), strict=True)
            stored = json.dumps(asdict(block.end))
    assert seen == [(1, 4, ["1", "Zü\r\nrich"]), (2, 7, ["2", 'a "b"']), (3, 8, ["3", "Köln"])]


def test_the_last_block_ends_where_the_file_does():
    [block] = CsvReader(Dialect(), ReadContext(rejects=Rejects())).blocks([b"a,b\n1,2"])
    assert block.end.offset == 7


@pytest.mark.parametrize(
    ("data", "setting"),
    [
        (b"a;b\n1;2\n", 'delimiter: ";"'),
        (b"Title\na,b\n1,2\n", "skipLines: 1"),
        (b"a,b\n\xe9,1\n", "encoding: windows-1252"),
        (b"1,1\n", "header: false"),
    ],
)
def test_a_source_is_told_its_own_setting(data, setting):
    with pytest.raises(MalformedError, match=f"set `{setting}` on the source"):
        list(CsvReader(Dialect(origin="source"), ReadContext(rejects=Rejects())).blocks([data]))
