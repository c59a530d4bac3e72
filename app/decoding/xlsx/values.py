"""The text of a cell's number, as far as its number format changes what the number means."""

import math
import re
from datetime import datetime, time, timedelta
from decimal import Decimal
from typing import Literal, NamedTuple

from openpyxl.styles.numbers import is_date_format, is_timedelta_format
from openpyxl.utils.datetime import WINDOWS_EPOCH

Kind = Literal["text", "number", "date", "error", "unreadable"]
Cell = tuple[Kind, str]
"""The text is ISO 8601 for a `date`, such as `#N/A` for an `error`, and why for `unreadable`."""

_NOT_CODES = re.compile(r'"[^"]*"|\[[^]]*\]|[\\_*].|general|am/pm|a/p', re.IGNORECASE)
_ZEROS = re.compile("[- ()]*(?:0[- ()]*){2,30}")
_MISSING_LEAP_DAY = 60
"""Excel counts 29 February 1900, which did not exist."""
_FIRST_GREGORIAN_DAY = datetime(1582, 10, 15)  # noqa: DTZ001
"""LibreOffice counts earlier days in the Julian calendar."""
_EXACT_INTEGERS = 2**53
_KEPT_DIGITS = 15
_DAY_MILLIS = 86_400_000
_MAX_CLOCK_DAYS = 366
"""A number this small in a format such as `h:mm` is a sum of hours, and not a day in 1900."""


class NumberStorage(NamedTuple):
    """How the program that saved a sheet stores dates and long numbers."""

    epoch: datetime
    is_libreoffice: bool
    """It has no 29 February 1900, and has dates before 1900."""
    keeps_digits: bool
    """Whether whole numbers have more than 15 digits. A spreadsheet stores zeros for the rest."""


class NumberFormat(NamedTuple):
    """What a format such as `dd.mm.yyyy` shows."""

    has_date: bool = False
    has_time: bool = False
    is_duration: bool = False
    digits: int = 0
    """For a format such as `00000` or `000-00-0000`, the digits that it fills with zeros."""

    @classmethod
    def of(cls, code: str) -> "NumberFormat":
        if is_timedelta_format(code):
            return cls(is_duration=True)
        letters = _NOT_CODES.sub("", code.partition(";")[0]).lower()
        if not is_date_format(letters):
            return cls(digits=letters.count("0") if _ZEROS.fullmatch(letters) else 0)
        has_time = "h" in letters or "s" in letters
        return cls("d" in letters or "y" in letters or not has_time, has_time)

    def cell(self, number: float, storage: NumberStorage) -> Cell:
        if not (self.has_date or self.has_time or self.is_duration):
            text = number_text(number, storage.keeps_digits)
            return "number", text.zfill(self.digits) if text.isdigit() else text
        try:
            return self._time(number, storage)
        except (OverflowError, ValueError):
            return "unreadable", "has a date format, but its number is no date"

    def _time(self, days: float, storage: NumberStorage) -> Cell:
        is_1900 = storage.epoch == WINDOWS_EPOCH
        lacks_day = is_1900 and 0 <= days < 1
        is_clock = self.has_time and (lacks_day if self.has_date else days < _MAX_CLOCK_DAYS)
        if self.is_duration or is_clock:
            return "text", clock_text(timedelta(days=days))
        if is_1900 and not storage.is_libreoffice and days < _MISSING_LEAP_DAY + 1:
            if not 1 <= days < _MISSING_LEAP_DAY:
                raise ValueError
            days += 1
        whole, part = divmod(days, 1)
        moment = storage.epoch + timedelta(whole, milliseconds=round(part * _DAY_MILLIS))
        if lacks_day or moment < _FIRST_GREGORIAN_DAY:
            raise ValueError
        return "date", moment_text(moment, self.has_time)


def number_text(number: float, keeps_digits: bool) -> str:
    """A fraction gets the 15 digits that Excel shows, so 0.1 + 0.2 is 0.3.

    A whole number that may have lost digits gets an exponent, which integer columns refuse.
    """
    if isinstance(number, int) or (number.is_integer() and abs(number) <= _EXACT_INTEGERS):
        if keeps_digits or abs(number) < 10**_KEPT_DIGITS:
            return str(int(number))
    elif not math.isfinite(number):
        raise ValueError
    text = format(number, f".{_KEPT_DIGITS}G")
    return format(Decimal(text), "f") if "E-0" in text else text


def moment_text(moment: datetime, shows_time: bool) -> str:
    """A time of day is kept even if the format hides it."""
    if not shows_time and moment.time() == time():
        return moment.date().isoformat()
    return moment.isoformat(timespec="milliseconds" if moment.microsecond else "seconds")


def clock_text(duration: timedelta) -> str:
    """Such as `09:30:00`, or `37:30:00` for more than a day."""
    seconds, millis = divmod(round(abs(duration) / timedelta(milliseconds=1)), 1000)
    text = f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"
    return "-" * (duration < timedelta()) + text + (f".{millis:03}" if millis else "")
