"""Workbooks that XlsxWriter wrote, some with the XML changed to what other programs write."""

import io
import random
import re
import zipfile
from datetime import date, datetime, time

import pytest
import xlsxwriter

from app.decoding.xlsx import rows as xlsx_rows
from app.errors import ClientError, MalformedError, TooLargeError
from tests.support.source_files import records_in
from tests.support.source_reading import assert_resumes, blocks_of, outcome, records

SHEET = "xl/worksheets/sheet1.xml"
TABLE = [["id", "name"], [1, "Ann"], [2, "Bo"]]
ROWS = [{"id": "1", "name": "Ann"}, {"id": "2", "name": "Bo"}]


def workbook(rows=(), more=None, at=(0, 0), **options):
    """A cell is a value, or a value and its number format. `more` gets the book and the sheet."""
    output = io.BytesIO()
    with xlsxwriter.Workbook(output, options) as book:
        sheet = book.add_worksheet("Data")
        for row, cells in enumerate(rows, at[0]):
            for column, cell in enumerate(cells, at[1]):
                value, code = cell if isinstance(cell, tuple) else (cell, None)
                sheet.write(row, column, value, code and book.add_format({"num_format": code}))
        if more:
            more(book, sheet)
    return output.getvalue()


def edited(data, pattern, replacement, part=SHEET):
    output = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(output, "w", 8) as new:
        for name in old.namelist():
            content = old.read(name)
            if name == part:
                content, count = re.subn(pattern, replacement, content)
                assert count
            new.writestr(name, content)
    return output.getvalue()


def column_of(cells, **options):
    return workbook([["v"], *([cell] for cell in cells)], **options)


def values(data, **options):
    return [record["v"] for record in records("xlsx", data, **options)]


@pytest.mark.parametrize("date_1904", [False, True])
def test_dates_and_times_in_both_systems(date_1904):
    moment = datetime.fromisoformat("2027-01-04T09:30:01")
    cells = {
        (date(2027, 1, 4), 14): "2027-01-04",
        (date(1904, 2, 28), "[$-407]d. mmmm yyyy;@"): "1904-02-28",
        (date(2027, 1, 5), 31): "2027-01-05",  # built into Japanese Excel
        (date(2027, 1, 6), "m/d/yy h:mm"): "2027-01-06T00:00:00",
        (moment, "DD.MM.YYYY"): "2027-01-04T09:30:01",
        (moment.replace(microsecond=250000), 22): "2027-01-04T09:30:01.250",
        (time(9, 30), "h:mm AM/PM"): "09:30:00",
        (0, "hh:mm"): "00:00:00",
        (1.5625, "[h]:mm"): "37:30:00",
    }
    assert values(column_of(cells, date_1904=date_1904)) == list(cells.values())


def test_numbers_and_text():
    cells = [
        (4006381333931, "4006381333931"),
        (0.1 + 0.7, "0.8"),
        (0.00001, "0.00001"),
        ((0.155, "0%"), "0.155"),
        ((1234.5, '[Red]#,##0.00 "days"'), "1234.5"),
        ((501, "00000"), "00501"),
        ((1067, "[$-407]00000;@"), "01067"),
        ((5011234, "00000\\-0000"), "005011234"),
        ((12345678, "000-00-0000"), "012345678"),
        (0, "0"),
        (False, "false"),
        ("007", "007"),
        (" a\r\nb _x000D_ 😀", " a\r\nb _x000D_ 😀"),
    ]
    for inline in (False, True):
        data = column_of([cell for cell, _ in cells], constant_memory=inline)
        assert values(data) == [text for _, text in cells]


def test_whole_numbers_stored_as_floats_and_long_ids():
    stored = [b"12.0", b"4.006381333931E12", b"1234567890123456789", b"1.23456789012345E+18"]
    data = column_of([7] * 4)
    data = edited(data, rb"<v>7</v>", lambda _: b"<v>%b</v>" % stored.pop(0))
    good, [bad] = outcome("xlsx", data, columns=[{"name": "v", "type": "int64"}])
    assert [record["v"] for record in good] == [12, 4006381333931, 1234567890123456789]
    assert bad.startswith("line 5, field 'v'")  # Excel has dropped this one's last digits


@pytest.mark.parametrize("cut", [b"4111111111111110", b"4.11111111111111E+15"])
def test_a_long_id_whose_last_digit_a_spreadsheet_replaced_with_0(cut):
    def stored(other):
        return edited(edited(column_of([7, 8]), b"<v>7<", b"<v>%b<" % cut), b"<v>8<", other)

    columns = [{"name": "v", "type": "int64"}]
    good, [bad] = outcome("xlsx", stored(b"<v>999999999999999<"), columns=columns)
    assert good == [{"v": 999999999999999}]
    assert bad.startswith("line 2, field 'v'")
    for exact in (b"<v>5555555555554444<", b"<v>5.555555555554444E15<"):  # as other programs write
        assert values(stored(exact)) == ["4111111111111110", "5555555555554444"]


def test_early_dates_as_excel_and_libreoffice_count_them():
    excel = column_of([(days, 14) for days in (2, 60, 61, -212, 0)])
    good, bad = outcome("xlsx", excel)
    assert ([record["v"] for record in good], len(bad)) == (["1900-01-02", "1900-03-01"], 3)
    good, [_] = outcome("xlsx", edited(excel, b'"xl"', b'"Calc"', "xl/workbook.xml"))
    dates = ["1900-01-01", "1900-02-28", "1900-03-01", "1899-06-01"]
    assert [record["v"] for record in good] == dates


def test_real_and_typed_values_share_a_column():
    day = {"name": "v", "type": "date", "pattern": "%d/%m/%Y"}
    data = column_of([(date(2027, 2, 1), 14), "01/02/2027"])
    assert values(data, columns=[day]) == ["2027-02-01"] * 2
    amount = {"name": "v", "type": "float64", "decimalMark": ","}
    assert values(column_of([1.25, "1,25"]), columns=[amount]) == [1.25] * 2


def test_formulas_give_their_stored_result_and_errors_are_bad_records():
    def formulas(_, sheet):
        for row, result in enumerate([3, 0, "x", "#N/A", "#DIV/0!"], 1):
            sheet.write_formula(row, 0, "=B1", None, result)
        sheet.write(6, 0, -1, _.add_format({"num_format": 14}))

    good, bad = outcome("xlsx", workbook([["v"]], formulas), nullValues=["#N/A"])
    assert [record["v"] for record in good] == ["3", "0", "x", None]
    assert bad == [
        "line 6, field 'v': cell A6 is #DIV/0!; correct it, or add that to nullValues",
        "line 7, field 'v': cell A7 has a date format, but its number is no date",
    ]


def test_a_formula_that_was_never_calculated_is_not_read_as_zero_or_null():
    data = workbook([["id", "v"], [1, "=1+2"]])
    for never in (
        data,
        edited(data, b"<v>0</v></c></row></sheetData>", b"<v/></c></row></sheetData>"),
    ):
        good, [bad] = outcome("xlsx", never)
        assert (good, "B2 has a formula whose result was not stored" in bad) == ([], True)
    assert records("xlsx", data, columns=[{"name": "id"}], extraFields="drop") == [{"id": "1"}]
    saved = edited(data, b' fullCalcOnLoad="1"', b"", "xl/workbook.xml")
    assert values(saved) == ["0"]
    assert values(edited(saved, rb"><f>1\+2</f><v>0", b' t="str"><f>""</f><v>')) == [None]


def test_a_cell_that_is_merged_downwards_belongs_to_each_row():
    def merge(book, sheet):
        sheet.merge_range("A2:A4", "North", book.add_format())
        sheet.merge_range("B5:C5", "closed", book.add_format())
        sheet.write_column("B2", ["a", "b"])

    found = records("xlsx", workbook([["region", "shop", "note"]], merge))
    expected = [("North", "a", None), ("North", "b", None), (None, "closed", None)]
    assert [tuple(record.values()) for record in found] == expected


def test_a_worksheet_must_be_chosen_only_if_several_visible_ones_have_values():
    output = io.BytesIO()
    with xlsxwriter.Workbook(output) as book:
        chart = book.add_chart({"type": "bar"})
        chart.add_series({"values": "=Lists!$A$2"})
        book.add_chartsheet().set_chart(chart)
        for name in ("Lists", "Empty", "Orders ", "2027"):
            sheet = book.add_worksheet(name)
            sheet.write_column("A1", [] if name == "Empty" else ["v", name])
        book.get_worksheet_by_name("Lists").hide()
    data = output.getvalue()
    for sheet, name in [("orders", "Orders "), (2027, "2027"), (3, "2027")]:
        assert values(data, sheet=sheet) == [name]
    assert values(data, sheet="Lists") == ["Lists"]
    with pytest.raises(MalformedError, match="no worksheet 'Chart1'; set sheet to one of 'Lists'"):
        values(data, sheet="Chart1")
    with pytest.raises(MalformedError, match="several worksheets; set sheet to one of 'Lists'"):
        values(data)
    data = edited(data, b'name="2027"', b'name="2027" state="veryHidden"', "xl/workbook.xml")
    assert values(data) == ["Orders "]
    data = edited(data, b'name="Orders "', b'name="Orders " state="hidden"', "xl/workbook.xml")
    with pytest.raises(MalformedError, match="no visible worksheet has a value"):
        values(data)
    assert values(workbook()) == []


def test_the_table_may_lie_anywhere_whatever_size_the_sheet_states():
    def far_away(book, sheet):
        sheet.write_blank(1_048_575, 16_383, None, book.add_format({"bold": True}))
        sheet.write_rich_string("E7", "A", book.add_format({"bold": True}), "nn")

    spaced = [
        ["id", None, "name"],
        [],
        [1, None, "Ann"],
        [" "],
        ["id", None, "name"],
        [2, "", "Bo"],
    ]
    assert records("xlsx", workbook(spaced, far_away, at=(4, 2))) == ROWS
    plain = workbook(TABLE)
    assert records("xlsx", edited(plain, b'ref="A1:B3"', b'ref="A1"')) == ROWS
    assert records("xlsx", edited(plain, rb' r="\w+"', b"")) == ROWS
    prefixed = edited(edited(plain, rb"<(/?)(?=\w)", rb"<\1x:"), b"xmlns=", b"xmlns:x=")
    assert records("xlsx", prefixed) == ROWS


def test_titles_and_totals():
    data = workbook([["Orders"], [], *TABLE, [], ["Total", "=A4+A5"]])
    assert records("xlsx", data, skipLines=2, skipLastLines=1) == ROWS
    assert records("xlsx", data, skipLines=1, skipLastLines=2) == ROWS
    columns = [{"name": "ID"}, {"name": "Name"}]
    for options in ({}, {"columns": columns}):
        with pytest.raises(MalformedError, match="row 3 is the real header, set `skipLines: 2`"):
            records("xlsx", data, **options)
    assert records("xlsx", workbook(TABLE), columns=columns)[0] == {"ID": "1", "Name": "Ann"}
    assert records("xlsx", workbook(TABLE[2:]), header=False) == [{"column1": "2", "column2": "Bo"}]


def _archive(name):
    output = io.BytesIO()
    with zipfile.ZipFile(output, "w") as archive:
        archive.writestr(name, workbook(TABLE))
    return output.getvalue()


def test_what_is_not_a_table_in_a_workbook_is_named():
    plain, entities = workbook(TABLE), b'<!DOCTYPE w [<!ENTITY a "aa">]><worksheet'
    strict = b"http://purl.oclc.org/ooxml/spreadsheetml/main"
    for data, cause in [
        (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(504), "old .xls workbook, or has a password"),
        (b"id,name\n1,Ann\n", "set `format: csv`"),
        (b"<html><table>", "HTML or XML"),
        (_archive("content.xml"), "OpenDocument"),
        (_archive("a.xlsx"), "set `compression: zip`"),
        (edited(plain, rb"http://[^\"]*2006/main", strict, "xl/workbook.xml"), "Strict Open XML"),
        (plain[:-30], "cut off or damaged"),
        (edited(plain, b"</sheetData>.*", b""), "cut off or damaged"),
        (edited(plain, b"<worksheet", entities), "DOCTYPE"),
        (workbook([["a", "b", "a"]]), "repeats a name, in A1 and C1"),
        (workbook([*TABLE, [3, "Cy", 4]]), "cell C4 has a value, but its column has no name"),
    ]:
        with pytest.raises(ClientError, match=cause):
            records("xlsx", data)
    assert records("xlsx", _archive("a.xlsx"), "x.zip") == ROWS
    with pytest.raises(MalformedError, match="set `format: xlsx`"):
        records("csv", plain)


def test_a_zip_bomb_is_refused_unread():
    with pytest.raises(TooLargeError, match="more than 200 times its size"):
        records("xlsx", edited(workbook(TABLE), b"<sheetData>", b"<sheetData>" + b" " * 2**25))


def test_it_resumes_after_any_block():
    data = workbook([["id", "text"], *([n, "x" * 30_000] for n in range(80))])
    blocks = assert_resumes("xlsx", data)
    assert [int(record["id"]) for record in records_in(blocks)] == list(range(80))
    assert blocks[-1].locate(1)[:2] == (71, 72)


@pytest.mark.slow
def test_a_large_workbook_is_read_in_a_child_whose_memory_is_limited(monkeypatch):
    monkeypatch.setattr(xlsx_rows, "_SMALL_BYTES", 0)
    assert records("xlsx", workbook(TABLE)) == ROWS
    noise = random.Random(1).randbytes(2**17).hex().encode()
    wide = edited(
        workbook(TABLE), b'<c r="B3"', b'<c a="%b"/>' % noise + b'<c s=""/>' * 2**19 + b"<c"
    )
    with pytest.raises(MalformedError, match="96 MiB of memory"):
        blocks_of("xlsx", wide)
