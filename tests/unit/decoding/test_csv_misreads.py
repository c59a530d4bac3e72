"""CSV that could be read wrongly without an error, and the advice that its errors give."""

import json
import re
from unittest.mock import patch

import pytest

from app.client.csv_rows import CsvRows
from app.client.report import with_options
from app.config.columns import Column
from app.decoding.csv import reader
from app.errors import MalformedError
from app.records.base import Rejects
from tests.support import source_files
from tests.support.bodies import decode, objects

TEXT = "id,city,amount\n1,Bern,10\n2,Rome,20\n3,Oslo,30\n"
CLEAN = [
    {"id": "1", "city": "Bern", "amount": "10"},
    {"id": "2", "city": "Rome", "amount": "20"},
    {"id": "3", "city": "Oslo", "amount": "30"},
]


def read(body, parameters="", **options):
    return objects(decode(body, f"text/csv; {parameters}", **options)[""])


def assert_hints_are_data(error):
    """Fails if a message was built with an f-string, which drops its hints."""
    assert not re.search("Content-Type|skipLines", with_options(error.reason, error.hints))


def follow_advice(body, parameters="", **options):
    """Applies every parameter that each error spells out. None if the advice runs out."""
    given = dict([parameters.split("=")] if parameters else [])
    for _ in range(4):
        try:
            return read(body, "; ".join(map("=".join, given.items())), **options)
        except MalformedError as error:
            assert "maxErrorCount" not in error.reason  # noqa: PT017
            assert_hints_are_data(error)
            given.update(re.findall(r"`; (\w+)=((?!NAME)[^`]+)`", error.reason))
    return None


def sent(body, size=12):
    layout = CsvRows([body.encode()], {})
    bodies = [b"".join(layout.body(batch.data)) for batch in layout.batches(lambda: size)]
    groups = [decode(data, layout.content_type) for data in bodies]
    return [row for group in groups for records in group.values() for row in objects(records)]


@pytest.mark.parametrize(
    "mark",
    ["~", "^", ":", "\x01", "\x1f", "¦", "#", "!", "*", "@", "$", "þ", " ", "~|~", "::", " | "],
)
def test_another_separator_is_refused_and_the_advised_one_reads_it(mark):
    body = TEXT.replace(",", mark)
    with pytest.raises(MalformedError, match="separated by"):
        read(body, rejects=Rejects(100))
    assert follow_advice(body) == CLEAN
    with pytest.raises(MalformedError) as refused:
        source_files.read("csv", body.encode())
    advised = re.search(r'`delimiter: (".*")`', str(refused.value))[1]
    assert source_files.read("csv", body.encode(), delimiter=json.loads(advised)) == CLEAN


def test_the_advice_of_send_is_quoted_for_a_shell():
    with pytest.raises(MalformedError) as refused:
        sent("id~amount\n1~2\n")
    assert "use --delimiter '~';" in with_options(str(refused.value), refused.value.hints)


@pytest.mark.parametrize(
    "column",
    [
        ["time (hh:mm)", "10:30", "11:45"],
        ["Time:", "10:30", "11:45"],
        ["og:url", "https://example.com", "https://example.org"],
        ["order #", "#1", "#2"],
        ["version", "^1.2", "~1.3"],
        ["name", "DOE^JOHN", "LEE^ANN"],
        ["full name", "Ann Lee", "Bob Ray"],
        ["e-mail", "a-b@example.com", "c-d@example.com"],
        ["m^2", "10", "20"],
    ],
)
def test_a_real_single_column_is_read(column):
    assert read("\n".join(column)) == [{column[0]: value} for value in column[1:]]


@pytest.mark.parametrize(
    "second",
    [
        TEXT,
        "\ufeff" + TEXT,
        "\x1a" + TEXT,
        "sep=,\n" + TEXT,
        TEXT.replace("id,city,amount", '\ufeff"id","city","amount"'),
        TEXT.replace("id,city", "ID,City"),
    ],
)
@pytest.mark.parametrize("block", [12, 30, 2**20])
def test_the_header_of_a_joined_export_is_no_record(second, block):
    with patch.object(reader, "BLOCK_BYTES", block):
        records = decode(TEXT + second)[""]
        assert (objects(records), list(records.numbers)) == (CLEAN * 2, [1, 2, 3, 4, 5, 6])
    assert sent(TEXT + second, block) == CLEAN * 2
    (first,) = source_files.parts_of(TEXT.encode(), source_files.reading_for("csv", growing=True))
    assert source_files.read("csv", (TEXT + second).encode(), resume=first.end) == CLEAN


def test_joined_exports_without_a_header_lose_each_bom():
    rows = read('\ufeff1,a\n\ufeff2,b\n\ufeff"3",c\n', "header=absent")
    assert [row["column1"] for row in rows] == ["1", "2", "3"]


def test_a_second_header_that_cannot_be_skipped_is_refused():
    with pytest.raises(MalformedError, match="line 5 is a second header"):
        read(TEXT + "city,id,amount\nLima,4,40\n", rejects=Rejects(100))
    with pytest.raises(MalformedError, match="line 3 repeats the header"):
        read("word\nthe\nword\n")
    assert read("word\nthe\n\ufeffword\nend\n") == [{"word": "the"}, {"word": "end"}]
    assert read("a,b\na,1\nb,b\n") == [{"a": "a", "b": "1"}, {"a": "b", "b": "b"}]


@pytest.mark.parametrize("mark", ["\t", ",", ";"])
@pytest.mark.parametrize(("closing", "key"), [("Oslo", "city"), ("30", "amount")])
def test_a_stray_quote_does_not_swallow_rows(mark, closing, key):
    body = TEXT.replace(",", mark).replace("Bern", '"Bern').replace(closing, closing + '"')
    delimiter = "delimiter=" + {"\t": "tab", ",": "comma", ";": "semicolon"}[mark]
    with pytest.raises(MalformedError, match="joins lines 2 to 4"):
        read(body, delimiter, rejects=Rejects(100))
    expected = [CLEAN[0] | {"city": '"Bern'}, CLEAN[1], CLEAN[2] | {key: closing + '"'}]
    assert follow_advice(body, delimiter) == expected


def test_a_cell_may_span_lines_like_rows_once_quoted_is_set():
    body, records = 'a\tb\n1\t"x\n2\ty"\n', [{"a": "1", "b": "x\n2\ty"}]
    assert read(body, "delimiter=tab; quoted=true") == records
    assert source_files.read("tsv", body.encode(), quoted=True) == records
    with pytest.raises(MalformedError, match="quoted: false"):
        source_files.read("tsv", body.encode())


@pytest.mark.parametrize("cell", ["1 Main St\nSpringfield, IL", "Hi,\nthanks", "a\nb,c", "x\ny"])
def test_ordinary_cells_of_several_lines_are_read(cell):
    assert read(f'id,note\n1,"{cell}"\n') == [{"id": "1", "note": cell}]


@pytest.mark.parametrize("mark", [",", ";", "\t", "|"])
def test_rows_or_the_header_may_end_in_a_delimiter(mark):
    header, _, rows = TEXT.partition("\n")
    for body in (header + "\n" + rows.replace("\n", ",\n"), f"{header},\n{rows}"):
        assert follow_advice(body.replace(",", mark)) == CLEAN
        assert sent(body) == CLEAN


@pytest.mark.parametrize(
    "body",
    [
        "id,name,note\n1,Lee, Ann,\n2,Ray, Bob,\n",
        "id,price,note\n1,2,5,\n2,3,75,\n",
        "id,tags,note\n1,a,b,\n",
        "amount\n1,5\n2,5\n",
        "name\nLee,Ann\nRay,Bob\n",
        "id,name\n1,Lee,Ann\n2,Bob\n",
        "id,name\n1,Lee,Ann\n2,Ray,Bob\n3,Doe,Jo\n",
        "name,\nAnn,x\nBob,y\n",
        "id,name\n1,Ann\n2,Bob\n\nsku,qty,price\nA,1,2\nB,3,4\n",
        "id,name\n1,Ann\nid,name,age\n2,Bob,3\n3,Jo,4\n",
        "name,city,name\nAnn,Bern,Lee\n",
        'id,note\n1,"a"\n2,"5" disk"\n',
        '{"id":1,"city":"Bern"}\n{"id":2,"city":"Rome"}\n',
        '<?xml version="1.0"?>\n<orders/>\n',
        "id\x1fcity\x1e1\x1fBern\x1e",
        "id,city\n1,Zürich\n2,Genève\n".encode() + b"3,K\xf6ln\n",
        "id,city\n1,Москва\n".encode("cp1251"),
    ],
)
def test_no_advice_is_spelled_out_that_would_lose_or_change_a_record(body):
    assert follow_advice(body) is None


@pytest.mark.parametrize(
    "body",
    [
        "Report\n" + TEXT,
        "Report\n" + TEXT.replace(",", "~"),
        "Report,,\n,,\n" + TEXT,
        "sep=;\nReport\n" + TEXT.replace(",", ";"),
        "Report\n2 January\n" + TEXT.replace(",", ";"),
        "Account,Main\nYear,2027\n\n" + TEXT,
    ],
)
def test_the_advice_for_a_title_gives_the_clean_result(body):
    assert follow_advice(body) == CLEAN


def test_a_sep_line_holds_though_it_is_skipped():
    assert read("sep=;\nReport\na;b,c\n1;2\n", "skipLines=2") == [{"a": "1", "b,c": "2"}]


def test_advice_under_declared_columns_makes_no_header_a_record():
    columns = [Column(name=name) for name in CLEAN[0]]
    assert follow_advice(TEXT.replace("id,city,amount", "nr,ort,betrag"), columns=columns) is None
    assert follow_advice(TEXT.partition("\n")[2], columns=columns) == CLEAN
    assert follow_advice("Sales,by,town\n" + TEXT, columns=columns) == CLEAN
    assert follow_advice(TEXT.replace("id", "ID"), "header=absent", columns=columns) == CLEAN


@pytest.mark.parametrize(("good", "bad"), [("1,a\n", "2,b,c\n"), ("x,a\n", "y,b,c\n")])
def test_ragged_rows_below_good_ones_are_no_title(good, bad):
    rejects = Rejects(100)
    assert len(read("id,name\n" + good * 20 + bad * 80, rejects=rejects)) == 20
    assert len(rejects.errors) == 80
    assert not any("skipLines" in error.reason for error in rejects.errors)


@pytest.mark.parametrize(
    "body", ["Net Weight\n5 kg\n7 kg\n", "date of birth\n5 Jan 1990\n", "Type\nother\ntype\n"]
)
def test_words_in_one_column_are_records(body):
    name, *values = body.splitlines()
    assert read(body) == [{name: value} for value in values]


def test_rows_that_equal_a_header_of_numbers_are_records():
    assert read("0,1\n1,0\n0,1\n") == [{"0": "1", "1": "0"}, {"0": "0", "1": "1"}]
    assert read("\ufeff0,1\n5,6\n" * 2) == [{"0": "5", "1": "6"}] * 2


@pytest.mark.parametrize("rows", [1, 5000])
def test_a_joined_export_with_other_columns_is_refused(rows):
    body = "id,amt\n" + "1,2\n" * rows + "\ufeffid,amount\n3,4\n"
    with pytest.raises(MalformedError, match="second header"):
        read(body, rejects=Rejects(100))


def test_a_stray_quote_in_the_header_is_refused():
    body = 'id\t"size\n1\tx\n2\t5"\n3\ty\n'
    with pytest.raises(MalformedError, match="joins lines 1 to 3"):
        read(body, "delimiter=tab")
    assert len(follow_advice(body, "delimiter=tab")) == 3


def test_a_record_with_a_missing_number_is_not_advised_as_the_header():
    assert follow_advice("name,code\nAnn,n/a,x\nBob,1,y\nCy,2,z\n") is None


def test_marks_inside_the_cells_of_a_file_without_a_header_are_text():
    assert len(read("1|DOE^JOHN^A\n2|ROE^JANE^B\n", "header=absent; delimiter=pipe")) == 2
    assert len(read("https://example.com/~a\nhttps://example.com/~b\n", "header=absent")) == 2
