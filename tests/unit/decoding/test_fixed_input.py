"""Sources with `format: fixed`."""

import random

import pytest

from app.config.source_format import FileSettings
from tests.support.source_files import originals_in, written
from tests.support.source_reading import assert_resumes, blocks_of, outcome, records

COLUMNS = [
    {"name": "name", "width": 8},
    {"name": "n", "type": "int64", "width": 4},
    {"name": "city", "width": 6},
]
ROWS = [{"name": "Ann", "n": 12, "city": "Rome"}, {"name": "Bo", "n": None, "city": None}]
LINES = b"Ann       12Rome  \nBo                \n"
DECIMAL = {"type": "decimal(8,2)", "width": 10}
LAYOUT = [
    {"name": "kind", "value": "D", "width": 2},
    {"name": "left", "width": 12},
    {"name": "right", "width": 12, "align": "right", "pad": "*"},
    {"name": "code", "width": 4, "align": "right", "pad": "0"},
    {"name": "filler", "value": "", "width": 3},
    {"name": "count", "type": "int64", "width": 6, "pad": "0"},
    {"name": "ratio", "type": "float64", "width": 8, "output": {"decimalMark": ","}},
    {"name": "cents", **DECIMAL, "pad": "0", "output": {"decimalMark": ""}},
    {"name": "price", **DECIMAL, "pad": "0", "output": {"decimalMark": ","}},
    {"name": "plain", **DECIMAL, "align": "left", "pad": "_"},
    {"name": "paid", "type": "bool", "width": 2, "output": {"values": ["Y", "N"]}},
    {"name": "bit", "type": "bool", "width": 2, "pad": "0", "output": {"values": ["1", "0"]}},
    {"name": "day", "type": "date", "width": 9, "pad": "0", "output": {"pattern": "%d%m%Y"}},
    {"name": "short", "type": "date", "width": 11, "output": {"pattern": "%-d.%-m.%Y"}},
    {"name": "at", "type": "timestamp", "width": 19, "output": {"pattern": "%F %T"}},
]


def _random_record(chance):
    amounts, days = [0.0, 0.05, -0.05, 12.5, -1200.0], ["2027-01-04", "2020-10-30"]
    choices = {
        "left": ["a", " a b", "é", "Müller", "0"],
        "right": ["a ", "é*é", "0"],
        "code": ["12", "A0", "0", "-5"],
        "count": [0, 10, -5, 999999],
        "ratio": [1.5, -0.25],
        **dict.fromkeys(["cents", "price", "plain"], amounts),
        **dict.fromkeys(["paid", "bit"], (True, False)),
        **dict.fromkeys(["day", "short"], days),
        "at": ["2027-01-04T09:30:00"],
    }
    return {name: chance.choice([*values, None]) for name, values in choices.items()}


@pytest.mark.parametrize("encoding", ["utf-8", "windows-1252", "utf-16", "cp500", "gb18030"])
def test_it_reads_what_a_destination_wrote_with_the_same_columns(encoding):
    chance, unit = random.Random(1), 2 if encoding == "utf-16" else 1
    sent = [_random_record(chance) for _ in range(60)]
    layout = {"columns": [c | {"width": c["width"] * unit} for c in LAYOUT], "encoding": encoding}
    file = written("fixed", sent, preamble="H\n", trailer="T{records}\n", **layout)
    found = records("fixed", file.data, file.name, skipLines=1, skipLastLines=1, **layout)
    assert found == [{"kind": "D", "filler": ""} | record for record in sent]


@pytest.mark.parametrize(
    "data",
    [
        b"Ann       12Rome\nBo",
        b"Ann       12Rome        \n\n  \nBo                      \n",
        b"\xef\xbb\xbf" + LINES.replace(b"\n", b"\r\n") + b"\x1a",
        LINES.replace(b"\n", b"\r"),
        LINES.replace(b"\nBo", b"\n\x1a\xef\xbb\xbfBo"),
    ],
)
def test_the_ways_in_which_editors_save_it(data):
    assert records("fixed", data, columns=COLUMNS) == ROWS


def test_widths_count_bytes_or_characters_and_a_doubtful_line_is_refused():
    expected = [{"name": "Müller", "n": 12, "city": "Rome"}]
    by_bytes, by_characters = "Müller   12Rome  ", "Müller    12Rome  "
    assert records("fixed", by_bytes.encode(), columns=COLUMNS) == expected
    for line, unit in [(by_bytes.strip(), "bytes"), (by_characters, "characters")]:
        assert records("fixed", line.encode(), columns=COLUMNS, widthUnit=unit) == expected
        good, [bad] = outcome("fixed", line.encode(), columns=COLUMNS)
        assert (good, "set widthUnit" in bad) == ([], True)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"Cy        1", "has 11 bytes, and the widths add up to 18, so it ends inside column 'n'"),
        (b"Cy        12Hamburg", "has 19 bytes"),
        (b"Cy\t  12Rome", "has a tab"),
        (b"C\xe9        12Rome  ", "is not valid UTF-8; set encoding"),
        ("Abcdefgé 12Rome  ".encode(), "bytes lie in two columns"),
        (b"NAME       NCITY  ", "to pass over a header, set skipLines"),
    ],
)
def test_a_bad_line_is_named_and_the_others_are_read(line, cause):
    good, [bad] = outcome("fixed", LINES + b"\n" + line + b"\n" + LINES, columns=COLUMNS)
    assert (good, bad.startswith("line 4"), cause in bad) == (ROWS * 2, True, True), bad


def test_a_constant_keeps_a_trailer_from_being_read_as_a_record():
    columns = [{"name": "kind", "value": "D", "width": 1}, {"name": "id", "width": 3}]
    good, [bad] = outcome("fixed", b"D007\nT001\n", columns=columns)
    assert good == [{"kind": "D", "id": "007"}]
    assert bad.startswith("line 2, field 'kind': is not 'D'")


def test_the_initials_of_the_columns_are_no_header():
    columns = [{"name": "yes", "width": 1}, {"name": "no", "width": 1}]
    assert records("fixed", b"YN", columns=columns) == [{"yes": "Y", "no": "N"}]


def test_a_tailed_file_waits_for_the_end_of_its_line():
    [first] = blocks_of("fixed", LINES[:-3], columns=COLUMNS, growing=True)
    assert records("fixed", LINES, columns=COLUMNS, growing=True, resume=first.end) == ROWS[1:]


def test_null_values_blank_lines_and_originals():
    columns = [{"name": "day", "type": "date", "pattern": "%Y%m%d", "width": 8}, COLUMNS[1]]
    options = {"columns": columns, "nullValues": ["00000000", "NULL"], "emptyRows": "keep"}
    assert records("fixed", b"00000000NULL\n\n", **options) == [{"day": None, "n": None}] * 2
    blocks = blocks_of("fixed", LINES, columns=COLUMNS, keep_originals=True)
    assert originals_in(blocks) == LINES.splitlines()


def test_it_resumes_and_cuts_short_lines_of_a_wide_layout_into_small_blocks():
    lines = b"".join(b"%0999d\r\n" % n for n in range(1500))
    assert_resumes("fixed", lines, columns=[{"name": "id", "width": 999}])
    wide = [{"name": f"c{n}", "width": 1} for n in range(200)]
    blocks = blocks_of("fixed", b"a\n" * 6000, columns=wide)
    assert [len(*(r.numbers for r in b.groups.values())) for b in blocks] == [5242, 758]


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        (None, "needs columns"),
        ([{"name": "a"}], "needs a width"),
        ([{"name": "a", "width": 3, "pad": "0"}], "set align"),
        ([{"name": "a", "width": 4, "type": "date", "output": {"pattern": "%d%m"}}], "read back"),
    ],
)
def test_a_layout_that_cannot_be_read_is_refused(columns, cause):
    settings = FileSettings.model_validate({"format": "fixed", "columns": columns})
    [error] = settings.format_conflicts({}, tail=False)
    assert cause in error
