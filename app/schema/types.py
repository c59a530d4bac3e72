"""How text is converted to a declared column type."""

from collections.abc import Callable
from dataclasses import dataclass

import pyarrow as pa


class ConversionError(ValueError):
    """A value cannot be converted exactly. The message says why, and never quotes the value."""


@dataclass(frozen=True)
class ColumnType:
    """Converts text in two steps: to its canonical spelling, and from that to a value.

    Arrow's casts only ever see canonical text, as they read `0x10` as 16 and wrap long decimals.
    """

    dtype: pa.DataType
    expected: str  # describes the type in error messages
    canonical: str | None  # a regex for text that is canonical already
    normalise: Callable[[str], str]
    """Returns the canonical spelling. Raises ValueError if the text is not exactly such a value."""
    convert: Callable[[pa.Array], pa.Array] | None = None  # replaces the cast to `dtype`
    normalise_array: Callable[[pa.Array], pa.Array] | None = None
    """A fast `normalise` for common spellings. Others come out null or not canonical."""
    always_normalise: bool = False  # with a date pattern, even canonical text may mean another day

    def values(self, texts: pa.Array) -> pa.Array:
        return self.convert(texts) if self.convert else texts.cast(self.dtype)
