"""Dates and numbers whose text does not settle their value."""

import json

import pytest

from app.errors import InvalidRecordError
from tests.support.bodies import NDJSON, conformed, texts


def value(text, *, as_json=None, **column):
    body, kind = (f'{{"v":{as_json}}}', NDJSON) if as_json else (f'v\n"{text}"\n', "text/csv")
    [row] = texts(conformed(body, kind, [{"name": "v", **column}]))
    return row["v"]


@pytest.mark.parametrize(
    ("pattern", "text"),
    [
        ("%d%m%Y", "1022027"),
        ("%Y%m%d", "2027111"),
        ("%d%m%y", "10227"),
        ("20%y%m%d", "2027111"),
        ("%Y%m%d %H%M", "20271001 101"),
        ("%Y-%m-%d %H%M%S", "2027-01-31 11111"),
        ("%d %b %Y %I%M%p", "1 Jan 2027 111PM"),
        ("%Y%m%d%H%M%S%z", "2027013109300+0100"),
    ],
)
def test_a_digit_that_is_missing_between_touching_fields_is_refused(pattern, text):
    for as_json in (None, json.dumps(text)):
        with pytest.raises(InvalidRecordError, match="lacks a digit"):
            value(text, as_json=as_json, type="timestamp", pattern=pattern)
    with pytest.raises(InvalidRecordError, match="lacks a digit"):
        value(text, type="date", pattern=pattern)


@pytest.mark.parametrize(
    ("pattern", "text", "moment"),
    [
        ("%d%m%Y", "01022027", "2027-02-01T00:00:00"),
        ("%Y%m%d", "00010101", "0001-01-01T00:00:00"),
        ("%d%m%y", " 010227 ", "2027-02-01T00:00:00"),
        ("%d%b%Y", "1FEB2027", "2027-02-01T00:00:00"),
        ("%Y%m%d %H:%M", "20270201 9:05", "2027-02-01T09:05:00"),
        ("%d/%m/%Y %H%M", "1/2/2027 0905", "2027-02-01T09:05:00"),
        ("%Y%m%dT%H%M%S%f%z", "20270201T090500123+0100", "2027-02-01T09:05:00.123000+01:00"),
        ("%Y%j", "2027032", "2027-02-01T00:00:00"),
    ],
)
def test_touching_fields_of_full_width_are_read(pattern, text, moment):
    assert value(text, type="timestamp", pattern=pattern) == moment


def test_a_field_out_of_range_does_not_lend_a_digit_to_the_fraction():
    with pytest.raises(InvalidRecordError):
        value("20270201250000123", type="timestamp", pattern="%Y%m%d%H%M%S%f")


@pytest.mark.parametrize("kind", ["int64", "decimal(20,2)"])
@pytest.mark.parametrize("text", ["4.00638E+12", "4E+12", "-1.23E+05", "4.00638e12"])
def test_scientific_notation_that_may_be_rounded_is_refused(kind, text):
    for as_json in (None, json.dumps(text)):
        with pytest.raises(InvalidRecordError, match="scientific notation"):
            value(text, as_json=as_json, type=kind)
    with pytest.raises(InvalidRecordError, match="scientific notation"):
        value(text.replace(".", ","), type=kind, decimalMark=",")
    assert float(value(text, as_json=text, type=kind)) == float(text)
    assert float(value(text, type="float64")) == float(text)


@pytest.mark.parametrize(
    ("text", "number"),
    [("1e3", "1000"), ("1e+05", "100000"), ("1.5e3", "1500"), ("4.006381E+06", "4006381")],
)
def test_scientific_notation_that_is_exact_is_read(text, number):
    assert value(text, type="int64") == number


def test_a_decimal_comma_is_not_advised_for_thousands():
    with pytest.raises(InvalidRecordError, match="thousands") as refused:
        value("1,250", type="float64")
    assert "decimalMark" not in str(refused.value)
