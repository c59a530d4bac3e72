"""Which CSV cells get an apostrophe, so that a spreadsheet does not run them."""

import base64

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.tables import csv_rows, write_file

FORMULAS = [
    *["=1+1", "-LOG10(100)", "+SUM (A1)", "+A1&B1", "-2+3", "-A1*rate", "-cmd|x!A0"],
    *["=", "=A1", '="a,b"', "+=1+1", "@SUM(1)", "@SUM\n(A1:A9)", "+NOW ()", "-ZÄHLENWENN(A:A;1)"],
    *["\t=1", "\r=1", "\n=1", "  =1+1", "\xa0=1", "\ufeff=1", "\u200b=1", "\x00=1", " -2+3"],
    *["\uff1d1+1", "\uff0bSUM\uff08A1\uff09", "\uff0d2+3", "\uff20SUM(1)", "\u3000=1"],
    *["+cmd|x", "-2+3+cmd|' /C calc'!A0", "@ cmd | ' /C calc' ! A0", "-A1!B", "+[a.xls]S!$A$1"],
    *["+'file:///data.ods'#$S.A1", '- see +HYPERLINK ("http://example.com")', "-1\n+é("],
    *["+A1+B1", "+A1", "-$B$2", "+A1:B2", "-2*3", "-2^2", "- 2 + 3", "-(1+2)/3", "+1-2", "--1+1"],
    *['+"a"&"b"', "-1=1", "-a1<>b1", "@1+1", "-1.5e3*2%", "-2,5+3"],
]
ORDINARY = [
    *["-5", "+1 (555) 010-0199", "@alice", "@bob thanks!", "- item"],
    *["+5", "-1e-5", "-1.5E+10", "-1,234.50", "-1.234,50", "-1 234", "-5%", "-$5.00", "-5 °C"],
    *["+1-555-010-0199", "+49 30/1234567", "+44 (0)20 7946 0000", "+1-555-010-0199 x12"],
    *["-", "--", "---", "+", "@", "+/-", "->", "-->", "+1", "-Infinity", "-PT1.500S", "--dry-run"],
    *["-0044-03-15", "+012027-01-04", "+05:30", "-33.86,+151.21", "2027-01-04", "a=b", "'=1", " x"],
    *["@ab1-cd2", "@scope/name", "@alice@example.com", "@bob thanks! See you", "@alice | sales"],
    *["- salt & pepper", "- 2-3 cups", "- item (optional)", "--level=3", "-項目(任意)", ""],
    *["+A1/B1==", "+2+3", "-2-3", "+A1+Bw", "+A1+\r\nB1/2\r\n"],  # base64
]


def cells(values, **options):
    table = pa.table({"a": pa.array(values, pa.string())})
    data = write_file("csv", table, compression="none", csv=options)
    return [cell for (cell,) in csv_rows(data)[1:]]


@pytest.mark.parametrize("value", FORMULAS)
def test_a_formula_is_escaped_as_a_cell_and_as_a_column_name(value):
    data = write_file("csv", [{value: value}], compression="none")
    assert csv_rows(data) == [["'" + value]] * 2


@pytest.mark.parametrize("value", ORDINARY)
def test_an_ordinary_value_is_unchanged(value):
    assert cells([value]) == [value]


@given(st.lists(st.sampled_from([*FORMULAS, *ORDINARY, None]), min_size=1, max_size=5))
def test_other_cells_make_no_difference(values):
    expected = ["'" + value if value in FORMULAS else value or "" for value in values]
    assert cells(values) == cells(values, quote="all") == expected


def test_a_formula_is_found_among_negative_numbers():
    assert cells(["", None, "-1.5", "-10-5"]) == ["", "", "-1.5", "'-10-5"]


def test_formulas_can_be_kept():
    assert cells(FORMULAS, formulas="keep") == FORMULAS


# Random bytes seldom give base64 that looks like arithmetic, so half the values are made from it.
arithmetic = st.text("AB12+/", max_size=31).map(
    lambda text: base64.b64decode(f"+{text}".ljust(32, "1"))
)
starting_with_a_sign = st.binary(max_size=90).map(lambda data: b"\xf8" + data)


@given(arithmetic | starting_with_a_sign)
def test_any_base64_is_unchanged(data):
    encoders = (base64.b64encode, base64.urlsafe_b64encode, base64.encodebytes)
    padded = [encode(data[:size]).decode() for encode in encoders for size in range(len(data) + 1)]
    values = padded + [text.rstrip("=") for text in padded]
    assert cells(values) == values
