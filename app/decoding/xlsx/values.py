"""The text of a cell's number, as far as its number format changes what the number means."""

import math
import re
from datetime import datetime, time, timedelta
from decimal import Decimal
from typing import Literal, NamedTuple

from openpyxl.styles.numbers import is_date_format, is_timedelta_format
from openpyxl.utils.datetime import WINDOWS_EPOCH, from_excel

Kind = Literal["text", "number", "date", "error", "unreadable"]
Cell = tuple[Kind, str]
"""The text is ISO 8601 for a `date`, such as `#N/A` for an `error`, and why for `unreadable`."""

_NOT_CODES = re.compile(r'"[^"]*"|\[[^]]*\]|[\\_*].|general|am/pm|a/p', re.IGNORECASE)
_ZEROS = re.compile("0{2,30}")
_MISSING_LEAP_DAY = 60
"""Excel counts 29 February 1900, which did not exist."""
_EXACT_INTEGERS = 2**53
_MAX_CLOCK_DAYS = 366
"""A number this small in a format such as `h:mm` is a sum of hours, and not a day in 1900."""


class NumberFormat(NamedTuple):
    """What a format such as `dd.mm.yyyy` shows."""

    has_date: bool = False
    has_time: bool = False
    is_duration: bool = False
    digits: int = 0
    """For a format such as `00000`, as for postal codes, the digits that it fills with zeros."""

    @classmethod
    def of(cls, code: str) -> "NumberFormat":
        if is_timedelta_format(code):
            return cls(is_duration=True)
        letters = _NOT_CODES.sub("", code.partition(";")[0]).lower()
        if not is_date_format(letters):
            return cls(digits=len(code) if _ZEROS.fullmatch(code) else 0)
        has_time = "h" in letters or "s" in letters
        return cls("d" in letters or "y" in letters or not has_time, has_time)

    def cell(self, number: float, epoch: datetime) -> Cell:
        if not (self.has_date or self.has_time or self.is_duration):
            text = number_text(number)
            return "number", text.zfill(self.digits) if text.isdigit() else text
        try:
            return self._time(number, epoch)
        except (OverflowError, ValueError):
            return "unreadable", "has a date format, but its number is no date"

    def _time(self, days: float, epoch: datetime) -> Cell:
        is_1900 = epoch == WINDOWS_EPOCH
        is_clock = self.has_time and days < (_MAX_CLOCK_DAYS if not self.has_date else is_1900)
        if self.is_duration or is_clock:
            return "text", clock_text(timedelta(days=days))
        if is_1900 and (days < 1 or int(days) == _MISSING_LEAP_DAY):
            raise ValueError
        moment = from_excel(days, epoch)
        assert moment is not None
        if isinstance(moment, time):  # the first day of the 1904 system
            moment = datetime.combine(epoch, moment)
        return "date", moment_text(moment, self.has_time)


def number_text(number: float) -> str:
    """A fraction gets the 15 digits that Excel shows, so 0.1 + 0.2 is 0.3.

    A float past 2**53 has lost digits. It keeps its exponent, which integer columns refuse.
    """
    if isinstance(number, int):
        return str(number)
    if not math.isfinite(number):
        raise ValueError
    if number.is_integer() and abs(number) <= _EXACT_INTEGERS:
        return str(int(number))
    text = format(number, ".15G")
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
