"""However a file is cut, the service reads the same records, and each is traced to its line."""

import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from app.client.batch import JsonLines, Ranges, TextLines, json_layout
from app.client.csv_rows import CsvRows
from app.decoding.body import decode_body
from app.errors import MalformedError, TooLargeError
from app.records.base import Rejects

texts = st.text(alphabet='ab"\\,;[]{} \n\ré', max_size=8)
sizes = st.integers(2, 120)


def read_by_service(batch):
    groups = decode_body(batch.layout.body(batch.data), batch.layout.content_type)
    blocks = [block for records in groups.values() for block in records.json_lines(Rejects())]
    return [json.loads(line) for block in blocks for line in block.values()]


def check(layout, size, records, lines):
    whole = list(layout.batches(lambda: size))
    halves = [h for b in whole for h in (b.split(len(b.starts) // 2) if b.starts[1:] else [b])]
    for batches in (whole, halves):
        assert [record for batch in batches for record in read_by_service(batch)] == records
        assert [line for batch in batches for line in batch.lines] == lines
        spanned = [place for batch in batches for place in batch.span]
        assert spanned == list(range(1, len(spanned) + 1))


def in_chunks(text):
    data = text.encode()
    return [data[start : start + 7] for start in range(0, len(data), 7)]


@given(st.lists(st.none() | texts), st.sampled_from(["\n", "\r\n"]), sizes)
def test_ndjson(values, line_end, size):
    lines = [" " if value is None else json.dumps({"v": value}) for value in values]
    numbers = [number for number, value in enumerate(values, 1) if value is not None]
    records = [{"v": value} for value in values if value is not None]
    check(JsonLines(in_chunks(line_end.join(lines))), size, records, numbers)


@given(st.lists(st.text("ab ", max_size=3)), sizes)
def test_text_counts_blank_lines(lines, size):
    layout = TextLines(in_chunks("".join(f"{line}\n" for line in lines)))
    check(layout, size, [{"_raw": line} for line in lines], list(range(1, len(lines) + 1)))


@given(st.lists(texts), st.sampled_from([None, 1]), sizes)
def test_json_array(values, indent, size):
    records = [{"v": value} for value in values]
    text = iter(in_chunks("\n" + json.dumps(records, indent=indent)))
    check(json_layout(text, named_lines=False), size, records, list(range(1, len(records) + 1)))


@given(st.lists(st.none() | texts), st.sampled_from(["", "sep=,\r\n", "\r\n,\r\n"]), sizes)
def test_csv_with_quoted_line_breaks(values, top, size):
    out = io.StringIO(newline="")
    out.write(top)
    writer = csv.writer(out, quoting=csv.QUOTE_ALL)
    writer.writerow(["n", "long\nname"])
    records, lines = [], []
    for value in values:
        if value is not None:
            records.append({"n": "1", "long\nname": value})
            lines.append(len(out.getvalue().splitlines()) + 1)
        writer.writerow([] if value is None else ["1", value])
    check(CsvRows(in_chunks(out.getvalue()), {"delimiter": "comma"}), size, records, lines)


@pytest.mark.parametrize("size", [5, 20, 1000])
def test_a_quote_inside_a_bare_cell_opens_nothing(size):
    layout = CsvRows([b'a,b\n5" pipe,1\n "x\ny" ,2\n6" pipe,3'], {})
    records = [{"a": '5" pipe', "b": "1"}, {"a": "x\ny", "b": "2"}, {"a": '6" pipe', "b": "3"}]
    check(layout, size, records, [2, 3, 5])


@pytest.mark.parametrize("top", ["tags\n", '"tags"\r\n', "\ufeff\ntags\r"])
def test_one_column_stays_one_whichever_rows_start_a_batch(top):
    values = ["x", "y", *["a|b"] * 20]
    layout = CsvRows([(top + "\n".join(values)).encode()], {})
    first = len(top.splitlines()) + 1
    check(layout, 24, [{"tags": value} for value in values], list(range(first, first + 22)))


@pytest.mark.parametrize("bad", [0, 5, 150_000])
def test_a_fault_in_an_array_names_its_record(bad):
    rows = [b'{"n": %d, "a": [1, 2]}' % n for n in range(150_010)]
    rows[bad] = b'{"n": oops}'
    data = b"[\n" + b",\n".join(rows) + b"]"
    chunks = [data[start : start + 2**20] for start in range(0, len(data), 2**20)]

    with pytest.raises(MalformedError, match=f"^record {bad + 1}: malformed"):
        list(json_layout(iter(chunks), named_lines=False).batches(lambda: 100_000))


def test_an_endless_line_is_given_up():
    endless = iter(lambda: b"x" * 2**20, None)
    with pytest.raises(TooLargeError, match="line 1 is longer than 64 MiB"):
        next(JsonLines(endless).batches(lambda: 2**20))


@given(st.sets(st.integers(1, 40), min_size=1), sizes)
def test_spans_select_their_lines_and_survive_being_spelled(wanted, size):
    spans = Ranges.parse(str(Ranges(range(n, n + 1) for n in wanted)))
    batches = list(JsonLines([b'{"n":%d}\n' % n for n in range(1, 41)]).batches(lambda: size))

    def chosen(spans):
        return {r["n"] for b in batches for part in spans.select(b) for r in read_by_service(part)}

    assert chosen(spans) == wanted
    assert chosen(Ranges.parse(str(Ranges().minus(spans)))) == set(range(1, 41)) - wanted


@pytest.mark.parametrize("top", ["", "\n\n", "title\nsep=,\n"])
@pytest.mark.parametrize("rows", [["a", "b;c", "sep=;", " ", "d;e"], ["a,b", "c;d;e,f", "g;h;i,j"]])
def test_without_a_header_no_batch_is_judged_by_its_own_first_row(top, rows):
    parameters = {"delimiter": "comma", "header": "absent", "skiplines": str(top.count("title"))}
    layout = CsvRows(in_chunks(top + "".join(f"{row}\n" for row in rows)), parameters)
    records = [{f"column{n}": v for n, v in enumerate(row.split(","), 1)} for row in rows]
    first = top.count("\n") + 1
    check(layout, 2, records, list(range(first, first + len(rows))))


def test_without_a_header_a_ragged_row_is_refused_wherever_the_cut_falls():
    layout = CsvRows([b"a,b\nc,d\ne,f,g\n"], {"delimiter": "comma", "header": "absent"})
    *_, last = layout.batches(lambda: 6)
    assert last.data == b"e,f,g\n"
    with pytest.raises(MalformedError, match="3 cells"):
        read_by_service(last)
