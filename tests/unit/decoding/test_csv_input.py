"""CSV and TSV bodies give the clean result, or an error that names the remedy."""

import pytest

from app.config.columns import Column
from app.errors import (
    ClientError,
    InvalidRecordError,
    MalformedError,
    TooLargeError,
    UnsupportedError,
)
from app.records.base import Rejects
from tests.support.bodies import decode, objects

CLEAN = [{"id": "007", "city": "Zürich"}, {"id": "2", "city": "São Paulo"}]
TEXT = "id,city\n007,Zürich\n2,São Paulo\n"
DECLARED = [Column(name="id"), Column(name="city")]


def read(body, parameters="", **options):
    return objects(decode(body, f"text/csv; {parameters}", **options)[""])


@pytest.mark.parametrize(
    ("body", "parameters"),
    [
        (TEXT, ""),
        (TEXT.rstrip(), ""),
        ("\ufeff" + TEXT, "charset=UTF-8"),
        (TEXT.replace("\n", "\r\n"), "header=present"),
        (TEXT.replace("\n", "\r"), ""),
        (TEXT.replace("\n", "\r\r\n"), ""),
        ("\n,\n" + TEXT.replace("\n", "\n\n,\n  \n,,,\n"), ""),
        (TEXT.replace("\n", ",,\n"), ""),
        (TEXT.replace(",", ", "), ""),
        ('id, "city"\n007,Zürich\n"2", São Paulo\n', ""),
        (TEXT.replace(",", ";"), 'delimiter=";"'),
        (TEXT.replace(",", ";"), "Delimiter=semicolon"),
        (TEXT.replace(",", "\t"), "delimiter=tab"),
        (TEXT.replace(",", "||"), 'delimiter="||"'),
        ("\ufeffsep=;\r\n" + TEXT.replace(",", ";"), ""),
        ('The "2027 report\n\n' + TEXT, "skipLines=1"),
        ('"id","city"\n"007", "Zürich" \n2,"São Paulo"', ""),
        (TEXT.encode("cp1252"), "charset=windows-1252"),
        (TEXT.encode("utf-16"), "charset=utf-16"),
        (("\ufeff" + TEXT).encode("utf-16-be"), "charset=utf-16be"),
    ],
)
def test_ways_of_saving_give_the_clean_result(body, parameters):
    assert read(body, parameters) == CLEAN


@pytest.mark.parametrize(
    ("body", "remedy"),
    [
        (TEXT.replace(",", ";"), "delimiter=semicolon"),
        (TEXT.replace(",", "\t"), "delimiter=tab"),
        (TEXT.replace(",", "|"), "delimiter=pipe"),
        ('"id";"city"\n"1";"Bern"\n', "delimiter=semicolon"),
        ("id;price, net;city\n1;2,5;Bern\n", "delimiter=semicolon"),
        ("Report\n" + TEXT.replace(",", ";"), "delimiter=semicolon"),
        ("Report\n" + TEXT, "skipLines=1"),
        ("# Report\n# 2027\n" + TEXT, "skipLines=2"),
        ("Report,Sales\nYear,2027\n\na,b,c\n1,2,3\n4,5,6\n", "skipLines=3"),
        ("Report,\n,\n" + TEXT, "skipLines=2"),
        (",city\n1,Bern\n", "header cell 1 is blank"),
        ("id,city,id\n1,2,3\n", "repeats a name, in cells 1 and 3"),
        ('id,city\n1,"Bern\n2,Rome\n', "line 2 has a quote that is never closed"),
        ('id,city\n1,"Bern\n2,"Rome"\n', "line 2 has a quote that is not closed"),
        ('"id"x,city\n1,2\n', "quoted=false"),
        (TEXT.encode("utf-16"), "charset=utf-16"),
        (TEXT.encode("utf-16-le"), "charset=utf-16-le"),
        ("größe,id\n1,2\n".encode("cp1252"), "charset=windows-1252"),
        (b"PK\x03\x04\x14\x00", "workbook"),
    ],
)
def test_what_would_be_misread_is_refused_whatever_the_error_count(body, remedy):
    with pytest.raises(MalformedError, match=remedy):
        read(body, rejects=Rejects(100))


@pytest.mark.parametrize(
    ("body", "parameters", "remedy"),
    [
        (TEXT, "delimiter=semicolon", "delimiter=comma"),
        ("\ufeff" + TEXT, "charset=latin-1", "charset=utf-8"),
        (b"a\n\x81\n", "charset=cp1252", "not valid cp1252"),
        ("Report, 2027\na,b,c\n1,2,3\n", "", "skipLines=1"),
    ],
)
def test_a_parameter_that_does_not_suit_the_body_is_named(body, parameters, remedy):
    with pytest.raises(MalformedError, match=remedy):
        read(body, parameters)


@pytest.mark.parametrize(
    "parameter", ["delimeter=tab", "delimiter=;", "header=no", "skipLines=-1", "charset=elvish"]
)
def test_a_wrong_parameter_is_refused(parameter):
    with pytest.raises(UnsupportedError, match=parameter.partition("=")[0]):
        read(TEXT, parameter)


def test_tsv_splits_at_tabs():
    assert objects(decode(TEXT.replace(",", "\t"), "text/tab-separated-values")[""]) == CLEAN


def test_cells_keep_their_text():
    body = 'a,b,c,d\n,"",NA, 0x10 \n"x\r\ny","""",5" disk,\\n\x00\n'
    assert read(body) == [
        {"a": None, "b": "", "c": "NA", "d": " 0x10 "},
        {"a": "x\r\ny", "b": '"', "c": '5" disk', "d": "\\n\x00"},
    ]


def test_quotes_can_be_ordinary_characters():
    assert read('a,b\n"x,y" z\n', "quoted=false") == [{"a": '"x', "b": 'y" z'}]


def test_a_quoted_header_settles_that_there_is_one_column():
    assert read('"a;b"\n1;2\n3;4\n') == [{"a;b": "1;2"}, {"a;b": "3;4"}]


def test_empty_rows_can_be_records():
    assert read("a,b\n,\n\n1,\n", "emptyRows=keep") == [
        {"a": None, "b": None},
        {"a": "1", "b": None},
    ]
    assert read("a\n\n1\n\n", "emptyRows=keep") == [{"a": None}, {"a": "1"}, {"a": None}]


@pytest.mark.parametrize("body", ["", "\ufeff", "\r\n\r\n", "a,b", "a,b\n,\n"])
def test_a_body_without_rows_is_an_empty_batch(body):
    (records,) = decode(body).values()
    assert not records.numbers


def test_bad_rows_are_left_out_with_their_numbers_and_lines():
    body = b'a,b\n1,"x\ny"\n\n2\n3,4,5\n"6"x,7\n8,\xff\n9,ok\n'
    rejects = Rejects(4)
    records = decode(body, rejects=rejects)[""]
    assert [row["a"] for row in objects(records)] == ["1", "9"]
    assert list(records.numbers) == [1, 6]
    assert [(error.record, error.reason[:25]) for error in rejects.errors] == [
        (2, "line 5 has 1 cell, not 2;"),
        (3, "line 6 has 3 cells, not 2"),
        (4, "line 7 has text after a c"),
        (5, "line 8 is not valid UTF-8"),
    ]
    with pytest.raises(MalformedError, match="record 2: line 5"):
        decode(body)


def test_without_a_header_the_declared_columns_name_the_cells():
    rows = TEXT.partition("\n")[2]
    assert read(rows, "header=absent", columns=DECLARED) == CLEAN
    assert read("1,2\n", "header=absent") == [{"column1": "1", "column2": "2"}]
    with pytest.raises(MalformedError, match="header=absent"):
        read(rows, columns=DECLARED)
    with pytest.raises(MalformedError, match="header=present"):
        read(TEXT, "header=absent", columns=DECLARED)


def test_header_cells_match_declared_names_despite_case_and_spaces():
    assert read(TEXT.replace("id,city", "ID, City"), columns=DECLARED) == CLEAN
    assert read("ID,id\n1,2\n", columns=DECLARED) == [{"ID": "1", "id": "2"}]


def test_a_column_gives_each_row_its_prefix_and_is_not_written():
    groups = decode("n,__destination.prefix,__source.bytes\n1,b/,x\n2,,x\n3,a/,x\n4,b/,x\n")
    assert {prefix: objects(records) for prefix, records in groups.items()} == {
        "b/": [{"n": "1"}, {"n": "4"}],
        "": [{"n": "2"}],
        "a/": [{"n": "3"}],
    }
    assert list(groups["b/"].numbers) == [1, 4]
    assert objects(decode("__destination.prefix\na/\na/\n")["a/"]) == [{}, {}]
    with pytest.raises(InvalidRecordError, match="prefix must be a string"):
        decode("n,__destination\n1,a/\n")


@pytest.mark.parametrize("tail", ["", "4,a/,x,ragged\n"])
def test_each_row_keeps_its_own_slice_of_the_body(tail):
    body = 'n,__destination.prefix,t\r\n1,a/,"x\r\ny"\r\n\r\n2,b/,\r\n,,\r\n"3",a/,z\r\n' + tail
    records = decode(body, keep_originals=True, rejects=Rejects(1))["a/"]
    [(values, numbers)] = records.originals(Rejects())
    assert (values, list(numbers)) == ([b'1,a/,"x\r\ny"', b'"3",a/,z'], [1, 3])


def test_a_field_of_each_row_can_be_written_alone():
    records = decode('a,b\n1,"é ""x"""\n2,\n')[""]
    assert [values for values, _ in records.field_values("b", Rejects())] == [
        ['é "x"'.encode(), b""]
    ]
    with pytest.raises(InvalidRecordError, match="missing"):
        list(records.field_values("c", Rejects()))


def test_a_cell_of_several_megabytes_is_read():
    cell = 'a "line"\n' * 400_000
    quoted = cell.replace('"', '""')
    assert read(f'a,b\n"{quoted}",1\n2,3\n') == [{"a": cell, "b": "1"}, {"a": "2", "b": "3"}]


@pytest.mark.parametrize(
    ("make", "limit"),
    [
        (lambda: ",".join(f"c{n}" for n in range(2001)) + "\n", "2000 columns"),
        (lambda: "a,b\n1,2\n" + "x," * 100_000, "2000 columns"),
        (lambda: "n" * 5000 + "\n1\n", "4096 bytes"),
        (lambda: 'a,b\n1,"' + "x\n" * 9_000_000, "16 MiB"),
        (lambda: "n" * 4000 + "\n" + "1\n" * 200_000, "column names"),
        (lambda: "__destination.prefix\n" + "\n".join(map(str, range(1025))), "1024 prefixes"),
    ],
)
def test_limits(make, limit):
    with pytest.raises(TooLargeError, match=limit):
        decode(make())


def test_messages_hold_no_cell():
    for body in ("secret,secret\n1,2\n", "a,b\nsecret\n", 'a\n"secret', "secret;x\n1;2\n"):
        with pytest.raises(ClientError) as refused:
            decode(body)
        assert "secret" not in str(refused.value)
