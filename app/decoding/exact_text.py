"""Text for the values of Parquet and Avro files that no Arrow type holds."""

import struct
from decimal import Decimal

MAX_DECIMAL_PRECISION = 76
"""The most digits of Arrow's decimals."""
INTERVAL = struct.Struct("<3I")
"""Months, days and milliseconds."""
_MAX_PLAIN_SCALE = 1000


def decimal_of(unscaled: bytes, scale: int) -> Decimal:
    """Builds the value from text, as Decimal's arithmetic would round to 28 digits."""
    return Decimal(f"{int.from_bytes(unscaled, signed=True)}E{-scale}")


def decimal_text(unscaled: bytes, scale: int) -> str:
    """A JSON number with every digit. An extreme scale is written as an exponent."""
    return format(decimal_of(unscaled, scale), "f" if abs(scale) <= _MAX_PLAIN_SCALE else "E")


def interval_text(data: bytes) -> str:
    """An ISO 8601 duration. Months and days stay apart from seconds, as their lengths vary."""
    months, days, millis = INTERVAL.unpack(data)
    return f"P{months}M{days}DT{millis // 1000}.{millis % 1000:03}S"
