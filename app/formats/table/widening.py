"""The columns of a file that must hold rows of any types, as a queue's run does."""

import json
from collections.abc import Iterator

import pyarrow as pa
from pyarrow import types

from ...errors import InvalidRecordError, TooLargeError
from ...records.arrow.to_text import is_text, text_of, unwritable_rows
from ...records.arrow.types import Path, cast_nested, common_type
from ...records.limits import MAX_COLUMNS, count_leaves
from .base import written_type
from .schema import FileSchema

_CELLS_AT_ONCE = 2**20


class WideningColumns:
    """Numbers widen where no value changes. A field with any other mix of types becomes text."""

    def __init__(self) -> None:
        self.dtype: pa.StructType | None = None
        self._exact: frozenset[Path] = frozenset()
        """The fields with an integer that float64 might round."""

    def add(self, schema: FileSchema) -> bool:
        """Returns whether `dtype` has changed."""
        self._exact |= schema.integers
        dtype = schema.dtype
        if self.dtype is not None:
            dtype = common_type(self.dtype, dtype, self._resolve)
        if dtype == self.dtype:
            return False
        if count_leaves(dtype) > MAX_COLUMNS:
            reason = f"its batches have more than {MAX_COLUMNS} columns together"
            advice = "declare columns with extraFields: drop, or set maxObjectBytes to split it"
            raise TooLargeError(f"{reason}; {advice}")
        self.dtype = dtype
        return True

    def cast(self, rows: pa.StructArray) -> Iterator[pa.StructArray]:
        """In slices, as narrow rows may gain many empty cells."""
        dtype = written_type(self.dtype)
        step = _CELLS_AT_ONCE // count_leaves(dtype)
        for start in range(0, len(rows), step):
            yield cast_nested(rows.slice(start, step), dtype, to_text=_as_text)

    def _resolve(self, first: pa.DataType, second: pa.DataType, path: Path) -> pa.DataType:
        both = first, second
        numbers = [each for each in both if types.is_integer(each) or types.is_floating(each)]
        if len(numbers) < 2 or pa.uint64() in both:
            return pa.string()
        if all(map(types.is_integer, both)):
            return pa.int64()
        return pa.string() if path in self._exact else pa.float64()


def _as_text(values: pa.Array) -> pa.Array:
    """Also what JSON and ISO 8601 cannot write, as these values have been accepted already."""
    texts = text_of(values)
    if not (unwritable := {} if is_text(values.type) else dict(unwritable_rows(texts))):
        return texts
    every = texts.to_pylist()
    for row, reason in unwritable.items():
        try:
            every[row] = _loose_text(values[row])
        except (OverflowError, ValueError, KeyError):
            cause = f"a field has several types, and so becomes text, but {reason}"
            raise InvalidRecordError(f"{cause}; declare columns, or cancel its delivery") from None
    return pa.array(every, pa.string())


def _loose_text(value: pa.Scalar) -> str:
    if types.is_temporal(value.type):
        return str(value.cast(pa.string()))
    return json.dumps(value.as_py(), default=str, ensure_ascii=False, separators=(",", ":"))
