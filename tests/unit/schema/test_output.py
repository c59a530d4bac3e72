"""A column's `output`, compared with what plain Python writes."""

import random
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

import pyarrow as pa
import pytest
from pydantic import ValidationError

from app.config.columns import Column
from app.errors import InvalidRecordError
from app.schema.output import cell_texts, total_text
from tests.support.tables import csv_rows, write_file

ZONES = ["UTC", "Europe/Berlin", "America/St_Johns", "Australia/Lord_Howe", "Pacific/Apia"]
CODES = "aAbBcCdDefFgGhHIjklmMpPrRSTuUVwWxXyYzZ"


def column(kind, **output):
    return Column.model_validate({"name": "v", "type": kind, "output": output})


def cells(kind, given, zone="UTC", **output):
    columns = [{"name": "v", "type": kind, "output": output}]
    batch = pa.table({"v": given}) if isinstance(given, pa.Array) else [{"v": v} for v in given]
    data = write_file("csv", batch, columns=columns, timezone=zone, compression="none")
    return [cell for (cell,) in csv_rows(data)[1:]]


def random_pattern(rng, codes):
    tokens = [f"%{rng.choice(['', '', '-', '_', '^'])}{code}" for code in rng.sample(codes, 8)]
    tokens = [f"%{token[-1]}" if token[-1] in "fzZ" else token for token in tokens]
    return "".join(token + rng.choice(["", "", " ", "%%", "年", "{x}", "}"]) for token in tokens)


def moments(rng):
    """Some from any century, and some around the clock changes of the zones in 2011."""
    first, span = datetime(1001, 1, 1, tzinfo=UTC), timedelta(days=365 * 8990)
    changes = [(3, 27, 1), (10, 30, 1), (3, 13, 3, 31), (4, 2, 15), (12, 30, 10)]
    steps = [timedelta(microseconds=n) for n in (-(10**6), -1, 0, 1, 1800 * 10**6)]
    near = [datetime(2011, *change, tzinfo=UTC) + step for change in changes for step in steps]
    return near + [first + span * rng.random() for _ in range(60)]


@pytest.mark.parametrize("zone", ZONES)
@pytest.mark.parametrize("seed", range(8))
def test_timestamps_are_those_of_python(zone, seed):
    rng = random.Random(f"{zone}{seed}")
    pattern, times = random_pattern(rng, CODES), moments(rng)
    values = pa.array([None, None, *times], pa.timestamp("us", "UTC"))[1:]
    local = [time.astimezone(ZoneInfo(zone)) for time in times]
    found = cell_texts(column("timestamp", pattern=pattern), values, zone).to_pylist()
    assert found == [None, *(time.strftime(pattern) for time in local)]
    if zone != "UTC":
        found = cell_texts(column("timestamp"), values, zone).to_pylist()
        assert found == [None, *(time.isoformat() for time in local)]


@pytest.mark.parametrize("seed", range(10))
def test_dates_are_those_of_python_in_any_zone(seed):
    rng = random.Random(seed)
    pattern, days = random_pattern(rng, CODES[:-2]), [time.date() for time in moments(rng)]
    found = cell_texts(column("date", pattern=pattern), pa.array(days), "America/St_Johns")
    assert found.to_pylist() == [day.strftime(pattern) for day in days]


@pytest.mark.parametrize("seed", range(30))
def test_decimals_and_their_total_are_those_of_python(seed):
    rng = random.Random(seed)
    precision = rng.randint(1, 38)
    scale = rng.randint(1, precision)
    units = [
        rng.choice([-1, 1]) * rng.randrange(10 ** rng.randint(0, precision)) for _ in range(50)
    ]
    units += [10**precision - 1] * 30
    *numbers, total = [Decimal(f"{n}E-{scale}") for n in [*units, sum(units)]]
    values = pa.array(numbers, pa.decimal128(precision, scale))
    for mark in (".", ",", ""):
        declared = column(f"decimal({precision},{scale})", decimalMark=mark)
        found = [*cell_texts(declared, values, "UTC").to_pylist(), total_text(declared, total)]
        marked = [f"{number:f}".replace(".", mark) for number in [*numbers, total]]
        assert found == (marked if mark else list(map(str, [*units, sum(units)])))


def test_totals_of_whole_numbers():
    assert total_text(column("int64"), -(10**40) - 1) == str(-(10**40) - 1)
    assert total_text(column("decimal(4,2)", decimalMark=","), 0) == "0,00"


def test_numbers_in_a_file_have_their_places_and_are_not_taken_for_formulas():
    given = [-12.5, "-0.00", 1e3, "-0.05"]
    assert cells("decimal(6,2)", given) == ["-12.50", "0.00", "1000.00", "-0.05"]
    assert cells("decimal(6,2)", given, decimalMark=",") == ["-12,50", "0,00", "1000,00", "-0,05"]
    assert cells("decimal(6,2)", given, decimalMark="") == ["-1250", "0", "100000", "-5"]
    assert cells("decimal(12,10)", [0, -1e-9]) == ["0.0000000000", "-0.0000000010"]
    floats = ["-1.10", "-1.5e-7", "-1E+5", "-1E5"]
    assert cells("float64", floats, decimalMark=",") == ["-1,10", "-1,5e-7", "-1E+5", "-1E5"]


def test_booleans():
    assert cells("bool", [True, "no", None], values=["J", "N"]) == ["J", "N", ""]


def test_a_timestamp_keeps_its_offset_unless_the_destination_has_a_zone():
    given = ["2027-01-04T10:00:00+05:30"]
    assert cells("timestamp", given) == given
    assert cells("timestamp", given, "Europe/Berlin") == ["2027-01-04T05:30:00+01:00"]
    assert cells("timestamp", given, pattern="%H%M") == ["0430"]
    assert cells("timestamp", given, "Asia/Tokyo", pattern="%s") == ["1799037000"]
    assert cells("timestamp", [None], "Asia/Tokyo") == [""]


def test_a_year_always_has_four_digits():
    days = pa.array([date.min, date(999, 12, 31), date.max])
    assert cells("date", days, pattern="%Y%m%d") == ["00010101", "09991231", "99991231"]


@pytest.mark.parametrize(
    ("kind", "values", "zone"),
    [
        ("timestamp", ["9999-12-31T23:00:00Z"], "Europe/Berlin"),
        ("timestamp", ["0001-01-01T00:00:00Z"], "America/New_York"),
        ("timestamp", pa.array([2**63 - 1], pa.timestamp("us", "UTC")), "Europe/Berlin"),
        ("date", pa.array([-(2**31)], pa.date32()), "UTC"),
    ],
)
def test_a_time_outside_the_calendar_is_refused(kind, values, zone):
    with pytest.raises(InvalidRecordError, match="outside the years 1 to 9999"):
        cells(kind, values, zone, pattern="%H")


@pytest.mark.parametrize(
    ("kind", "output", "message"),
    [
        ("string", {"pattern": "%Y"}, "only to type date or timestamp"),
        ("date", {"pattern": "yyyyMMdd"}, "needs strftime codes"),
        ("date", {"pattern": "%Y%Q"}, "starts no time code"),
        ("date", {"pattern": "%Y%z"}, "no time zone"),
        ("date", {"pattern": "%Y\n"}, "line break"),
        ("int64", {"decimalMark": ","}, "needs type float64"),
        ("float64", {"decimalMark": ""}, "needs a type decimal"),
        ("string", {"values": ["Y", "N"]}, "only to type bool"),
        ("bool", {"values": ["Y"]}, "two different texts"),
        ("bool", {"values": [1, "1"]}, "two different texts"),
        ("bool", {"values": [1.0, 0.0]}, "valid string"),
    ],
)
def test_an_output_that_cannot_work_is_refused(kind, output, message):
    with pytest.raises(ValidationError, match=message):
        column(kind, **output)
