"""What the columns step needs from a declared type."""

from collections.abc import Callable
from dataclasses import dataclass

import pyarrow as pa


class ConversionError(ValueError):
    """Says what was expected, and never holds the value."""


@dataclass(frozen=True)
class ColumnType:
    """Text reaches a type in two steps: to its plain spelling, and from that to a value.

    Arrow's own casts read `0x10` as 16 and wrap long decimals, so they only see plain text.
    """

    type: pa.DataType
    expected: str
    plain: str | None
    """A regular expression for text that is spelled plainly already."""
    normalise: Callable[[str], str]
    """The plain spelling of any text. Raises ValueError if it is not exactly such a value."""
    convert: Callable[[pa.Array], pa.Array] | None = None
    """Turns plain text into values, where a cast does not."""
    shortcut: Callable[[pa.Array], pa.Array] | None = None
    """Respells the usual other spellings at once; the rest come out null, or not plain."""
    always_normalise: bool = False
    """Whether text that looks plain may mean something else, as it may under a pattern."""

    def values(self, texts: pa.Array) -> pa.Array:
        return self.convert(texts) if self.convert else texts.cast(self.type)
