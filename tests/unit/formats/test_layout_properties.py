"""Random values in random layouts, read back with Python's `csv`, its codecs, and slicing."""

import csv
import gzip
import io
import json
import re
from decimal import Decimal
from itertools import pairwise, product
from random import Random

import pytest

from app.errors import InvalidRecordError
from app.formats.table.chunks import DeferredChunk
from app.records.base import Rejects
from tests.support.tables import output_for, records_of, write_files

ENCODINGS = [
    *["utf-8", "utf-8-sig", "ascii", "cp1252", "koi8-r", "cp037", "utf-16", "utf-16-be", "utf-32"],
    *["shift_jis", "cp932", "euc_jp", "gb18030", "big5", "johab"],
]
WITHOUT_BOM = {"utf-8-sig": "utf-8", "utf-16": "utf-16-le", "utf-32": "utf-32-le"}
PIECES = [*"ab 0,;|\t\"'\\\r\n\x1a\x85\u2028é€я¥‾表ポ功\u0a0a\u0d00😀", "NULL", "\\N"]
LIMIT = 64 * 1024


def hostile_rows(random):
    def value():
        return random.choice(
            [None, *["".join(random.choices(PIECES, k=n)) for n in (0, 1, 1, 2, 4)]]
        )

    return [{"id": str(number), "a": value(), "b": value()} for number in range(1, 201)]


def written(kind, rows, **settings):
    """The file, and the rows that were not rejected."""
    rejects = Rejects(len(rows))
    (data,) = write_files(kind, rows, rejects=rejects, compression="none", **settings)
    bad = {str(error.record) for error in rejects.errors}
    assert all(error.field in ("a", "b") for error in rejects.errors)
    assert not [row for row in rows if row["id"] in bad and not (row["a"] or row["b"])]
    return data, [row for row in rows if row["id"] not in bad]


@pytest.mark.parametrize("quote", ["needed", "all", "strings", "none"])
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_no_value_leaves_its_csv_cell(encoding, quote):
    random = Random(encoding + quote)
    for escape in ("double", "backslash"):
        delimiter, null = random.choice(",;|\t"), random.choice(["", "NULL"])
        options = {"delimiter": delimiter, "quote": quote, "escape": escape, "null": null}
        columns = [{"name": "id", "type": "int64"}, {"name": "a"}, {"name": "b"}]
        settings = {"encoding": encoding, "csv": options, "columns": columns}
        data, kept = written("csv", rows := hostile_rows(random), **settings)
        dialect = {
            "delimiter": delimiter,
            "quoting": csv.QUOTE_NONE if quote == "none" else csv.QUOTE_MINIMAL,
            "escapechar": "\\" if escape == "backslash" else None,
            "doublequote": escape == "double",
        }
        cells = list(csv.reader(io.StringIO(data.decode(encoding), newline=""), **dialect))
        assert cells[1:] == [[null if v is None else v for v in row.values()] for row in kept]
        if encoding.startswith("utf") and quote != "none":
            assert kept == rows
        elif not encoding.startswith(("utf", "cp037")):  # as a reader that works on bytes sees it
            raw = csv.reader(io.StringIO(data.decode("latin1"), newline=""), **dialect)
            assert [
                [cell.encode("latin1").decode(encoding) for cell in row] for row in raw
            ] == cells


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_no_value_leaves_its_fixed_columns(encoding):
    codec = WITHOUT_BOM.get(encoding, encoding)
    unit = len(" ".encode(codec))
    columns = [
        {"name": "id", "type": "int64", "width": 3 * unit, "pad": "0"},
        {"name": "a", "width": 4 * unit, "pad": "_"},
        {"name": "b", "width": 5 * unit, "pad": "_", "align": "right"},
    ]
    rows = hostile_rows(Random(encoding))
    data, kept = written("fixed", rows, columns=columns, encoding=encoding, bom=False)
    assert len(data) == len(kept) * 14 * unit
    assert len(data.decode(codec).splitlines()) == len(kept)
    stream = io.BytesIO(data)
    for row in kept:
        number, a, b, end = (stream.read(width * unit).decode(codec) for width in (3, 4, 5, 2))
        expected = row["id"].zfill(3), row["a"] or "", row["b"] or "", "\r\n"
        assert (number, a.rstrip("_"), b.lstrip("_"), end) == expected


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_no_value_leaves_its_line_of_text(encoding):
    rows = [row | {"a": row["a"] or ""} for row in hostile_rows(Random(encoding))]
    data, kept = written("text", rows, field="a", encoding=encoding, lineEnd="crlf")
    expected = [row["a"].replace("\n", "\\n").replace("\r", "\\r") for row in kept]
    assert re.split("\r\n|\r|\n", data.decode(encoding)) == [*expected, ""]


@pytest.mark.parametrize("compression", ["none", "gzip"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "cp1252", "utf-16", "gb18030"])
@pytest.mark.parametrize("kind", ["csv", "fixed", "text"])
def test_each_file_of_a_split_batch_has_its_own_counts_and_total(kind, encoding, compression):
    random = Random(kind + encoding + compression)
    rows = [
        {"a": "ß" + random.randbytes(random.randrange(40)).hex(), "n": f"{cents / 100:.2f}"}
        for cents in random.choices(range(-(10**6), 10**7), k=6000)
    ]
    columns = [{"name": "a"}, {"name": "n", "type": "decimal(8,2)"}]
    settings = {"preamble": "H{records}\n", "trailer": "T {records} {lines} {sum.n:>20}\n"}
    if kind == "fixed":
        columns = [columns[0] | {"width": 160}, columns[1] | {"width": 20}]
    if kind == "text":
        settings = {"preamble": "H", "trailer": "T {records} {lines}\n", "field": "a"}
    settings |= {"columns": columns, "encoding": encoding, "compression": compression}
    cuts = [0, *sorted(random.sample(range(1, 400), 6)), len(rows)]
    batches = [rows[start:end] for start, end in pairwise(cuts)]
    files = write_files(kind, *batches, maxObjectBytes=LIMIT, **settings)
    assert len(files) > 1
    assert max(map(len, files)) <= LIMIT
    seen = []
    for data in files:
        lines = (
            (gzip.decompress(data) if compression == "gzip" else data).decode(encoding).splitlines()
        )
        records = [re.split("[ ,]+", line) for line in lines[2 if kind == "csv" else 1 : -1]]
        expected = ["T", str(len(records)), str(len(lines))]
        if kind != "text":
            expected.append(str(sum(Decimal(amount) for _, amount in records)))
            assert lines[0] == f"H{len(records)}"
        assert lines[-1].split() == expected
        seen += [record[0] for record in records]
    assert seen == [row["a"] for row in rows]


@pytest.mark.parametrize("seed", range(5))
def test_totals_of_either_sign_stay_within_their_width(seed):
    random = Random(seed)
    values = [random.randrange(-99, 200) for _ in range(300)]
    columns = [{"name": "a", "type": "int64", "width": 3, "pad": "0"}]
    batches = [[{"a": value} for value in values[at : at + 50]] for at in range(0, 300, 50)]
    settings = {"columns": columns, "trailer": "{sum.a}", "compression": "none"}
    files = [data.split(b"\r\n") for data in write_files("fixed", *batches, **settings)]
    assert {len(line) for lines in files for line in lines} == {3}
    assert all(sum(map(int, lines[:-1])) == int(lines[-1]) for lines in files)
    assert [int(line) for lines in files for line in lines[:-1]] == values


@pytest.mark.parametrize("kind", ["csv", "text"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32"])
def test_a_record_near_the_limit_is_refused_or_fits_with_its_frame(kind, encoding):
    largest = LIMIT // len(" ".encode(WITHOUT_BOM.get(encoding, encoding)))
    rows = [{"_raw": "x" * size} for size in range(largest - 1500, largest, 50)]
    rejects = Rejects(len(rows))
    frame = {"preamble": "H" * 300, "trailer": "T" * 300 + "{records}", "encoding": encoding}
    files = write_files(
        kind, rows, rejects=rejects, maxObjectBytes=LIMIT, compression="none", **frame
    )
    assert rejects.errors
    assert len(files) == len(rows) - len(rejects.errors)
    assert LIMIT - 1000 < max(map(len, files)) <= LIMIT


FIELDS = {
    "s": ({}, ["", "ab", "abcd", "éé", "éé€", "a\n", "\t", "|", "\x7f", "😀", "表", "\\n", 12345]),
    "i": ({"type": "int64"}, [0, -99, -100, 999, 1000, "12", "1e3"]),
    "d": ({"type": "decimal(9,1)"}, [1, 9.9, -1, 10, -10, 100, "-.5", "1e2", " 5", "99.50"]),
    "c": ({"type": "decimal(9,1)", "output": {"decimalMark": ""}}, [1, 99.9, -9.9, -10, 100]),
    "b": ({"type": "bool"}, [True, False]),
    "t": ({"type": "date", "output": {"pattern": "%b"}}, ["2027-05-01", "0001-01-01"]),
    "m": ({"type": "date", "output": {"pattern": "%B"}}, ["2027-05-01", "2027-06-01"]),
    "f": ({"type": "float64"}, [1.5, 1e100]),
}


@pytest.mark.parametrize("kind", ["fixed", "csv"])
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "cp932"])
def test_a_small_batch_is_deferred_only_if_it_would_be_accepted(kind, encoding):
    deferred = 0
    for name, (column, values) in FIELDS.items():
        columns = [{"name": name, **column}, {"name": "other"}]
        settings = {"encoding": encoding, "csv": {"quote": "none", "delimiter": "|"}}
        if kind == "fixed":
            columns = [each | {"width": 4 if name == "b" else 3} for each in columns]
            settings = {"encoding": encoding, "trailer": "{sum.i:+3}" if name == "i" else ""}
        warm = output_for(kind, columns=columns, **settings)
        warm.prepare(records_of([{}]), Rejects())
        for value, ensure_ascii in product([*values, None], (True, False)):
            body = json.dumps({name: value}, ensure_ascii=ensure_ascii).encode()
            try:
                (chunk,) = warm.prepare(records_of(body), Rejects())
            except InvalidRecordError:
                continue
            if isinstance(chunk, DeferredChunk):
                deferred += 1
                assert write_files(kind, body, columns=columns, **settings)
    assert deferred > 30
