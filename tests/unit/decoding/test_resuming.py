"""Going on from a saved position, and files that are still growing."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.source_files import parts_of, read, reading_for, records_in, written

ROWS = [{"n": str(n), "text": f"é{n}" * 60} for n in range(6000)]
GROWING = {
    "csv": ("csv", '\ufeffTitle\r\na,b\r\n1,"é\r\n2"\r\n\r\n3,日本\r\n4,5\r\n', {"skipLines": 1}),
    "headless": ("csv", "1,2\n3,4\n5,66\n", {"header": False}),
    "ndjson": ("ndjson", '\ufeff{"a":"é"}\r\n\n{"a":12}\n{"a":"日本"}\n', {}),
    "text": ("text", "\ufeffhead\r\né\r\n\r\n日本\nlast\n", {"header": True}),
    "delimited text": ("text", "a<>é\n<><>日本<>", {"delimiter": "<>"}),
    "escaped": ("blob", "a\\\\nb\\n\n\n\\r\n", {"framing": "escapedLines"}),
    "chunks": ("chunks", "0123456789ab", {"chunkBytes": 4}),
    "utf-16 csv": ("csv", "a,b\r\né,😀\r\n3,4\r\n", {"encoding": "utf-16"}),
    "utf-16 text": ("text", "é\r\n😀\r\nlast\r\n", {"encoding": "utf-16"}),
    "ascii csv": ("csv", "a,b\n1,2\n3,4\n", {"encoding": "ascii"}),
}


@pytest.mark.parametrize(("kind", "text", "options"), GROWING.values(), ids=GROWING)
@settings(max_examples=25)
@given(steps=st.just([1] * 80) | st.lists(st.integers(0, 12), max_size=12))
def test_a_growing_file_gives_each_record_once_and_whole(kind, text, options, steps):
    data = text.encode(options.get("encoding", "utf-8"))
    expected = read(kind, data, **options)
    records, position, length = [], None, 0
    for step in [*steps, len(data), 0]:
        length += step
        reading = reading_for(kind, growing=True, resume=position, **options)
        parts = parts_of(data[:length], reading)
        assert not any(part.rejected for part in parts)
        records += records_in(parts)
        position = parts[-1].end if parts else position
    assert len(records) >= 2
    assert records == expected


def large_file(kind, options):
    if kind == "json" and options:
        return "".join(json.dumps(row) + "\n" for row in ROWS).encode(options["encoding"])
    if kind in ("text", "chunks"):
        kind = "csv"
    data = written(kind, ROWS, compression="none").data
    return data.decode().encode(options["encoding"]) if options else data


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {}) for kind in ("ndjson", "json", "csv", "text", "chunks", "parquet", "avro")),
        *((kind, {"encoding": "utf-16"}) for kind in ("ndjson", "json", "csv")),
        ("json", {"encoding": "utf-8-sig"}),
    ],
    ids=str,
)
def test_reading_goes_on_after_any_part(kind, options):
    data = large_file(kind, options)
    parts = parts_of(data, reading_for(kind, **options))
    assert len(parts) > 1
    if kind not in ("text", "chunks"):
        assert records_in(parts) == ROWS
    for index, part in enumerate(parts):
        rest = parts_of(data, reading_for(kind, resume=part.end, **options), step=99_991)
        same = records_in(rest) == records_in(parts[index + 1 :])
        assert same, index
        if kind in ("parquet", "avro"):  # a block's key is made of its positions
            assert [each.end for each in rest] == [each.end for each in parts[index + 1 :]]


@pytest.mark.parametrize("kind", ["blob", "json"])
def test_a_file_that_is_one_record_is_not_read_twice(kind):
    (part,) = parts_of(b'{"a":1}', reading_for(kind))
    assert parts_of(b'{"a":1}', reading_for(kind, resume=part.end)) == []


def test_lines_and_offsets_count_on_from_the_position():
    data = b"one\r\ntwo\r\nthree\r\n"
    (first,) = parts_of(data[:7], reading_for("text", growing=True))
    (rest,) = parts_of(data, reading_for("text", resume=first.end))
    assert [rest.locate(number)[1:4] for number in (1, 2)] == [(2, 5, b"two"), (3, 10, b"three")]
