"""The Arrow types that are accepted, their plain equivalents, and their decoded size."""

from collections import Counter
from collections.abc import Iterable
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from ...errors import InvalidRecordError, TooLargeError
from ...records.arrow.types import cached_by_type, cast_exactly
from ...records.limits import MAX_DEPTH, check_columns, count_leaves

_VIEWS = {pa.string_view(): pa.string(), pa.binary_view(): pa.binary()}
_DICTIONARY_REUSE = 64
"""Each batch counts 1/64 of its dictionary's size, as the dictionary is validated for each."""


def plain_schema(schema: pa.Schema, *, dictionaries: bool = False) -> pa.Schema:
    """The same types, without dictionaries, views, metadata or a promise of no nulls.

    `dictionaries` keeps dictionaries, as Arrow can cast one of views only to one of strings.
    """
    return _plain_schemas(pa.struct(schema))[dictionaries]


@cached_by_type
def _plain_schemas(fields: pa.StructType) -> list[pa.Schema]:
    check_columns(count_leaves(fields))
    return [
        pa.schema(_plain_fields(fields, None, 0, dictionaries)) for dictionaries in (False, True)
    ]


def _plain_fields(
    fields: Iterable[pa.Field], column: str | None, depth: int, dictionaries: bool
) -> list[pa.Field]:
    plain = [
        pa.field(f.name, _plain(f.type, column or f.name, depth, dictionaries)) for f in fields
    ]
    for name, count in Counter(field.name for field in plain).items():
        if count > 1:
            raise InvalidRecordError(
                f"the Arrow schema has two fields named {name!r}", field=column
            )
    return plain


def _plain(dtype: pa.DataType, column: str, depth: int, dictionaries: bool) -> pa.DataType:
    if depth > MAX_DEPTH:
        raise TooLargeError(f"nests more than {MAX_DEPTH} levels deep", field=column)
    inner = partial(_plain, column=column, depth=depth + 1, dictionaries=dictionaries)
    if types.is_struct(dtype):
        return pa.struct(_plain_fields(dtype, column, depth + 1, dictionaries))
    if types.is_map(dtype):
        return pa.map_(inner(dtype.key_type), inner(dtype.item_type))
    if types.is_list(dtype) or types.is_large_list(dtype) or types.is_fixed_size_list(dtype):
        return pa.list_(inner(dtype.value_type))
    if isinstance(dtype, pa.BaseExtensionType):
        if dtype == pa.uuid():
            return dtype
        if isinstance(dtype, pa.JsonType):
            return pa.json_()
        return pa.bool_() if dtype == pa.bool8() else inner(dtype.storage_type)
    leaf = _plain_leaf(dtype, column)
    return (
        pa.dictionary(dtype.index_type, leaf)
        if dictionaries and types.is_dictionary(dtype)
        else leaf
    )


def _plain_leaf(dtype: pa.DataType, column: str) -> pa.DataType:
    value = dtype.value_type if types.is_dictionary(dtype) else dtype
    if types.is_nested(value) or types.is_interval(value) or hasattr(value, "storage_type"):
        reason = f"Arrow type {dtype} is not supported; cast it to a list, a struct or a plain type"
        raise InvalidRecordError(reason, field=column)
    if types.is_timestamp(value) and value.tz:
        try:
            pc.local_timestamp(pa.array([0], value))
        except pa.ArrowInvalid:
            raise InvalidRecordError(f"time zone {value.tz!r} is not known", field=column) from None
    return _VIEWS.get(value, value)


class DecodedSize:
    """Adds up what arrays would take in plain types, without building that.

    Safe on arrays that have passed only Arrow's quick validation.
    """

    def __init__(self) -> None:
        self.size = 0
        """Bytes beyond those of the buffers themselves."""
        self.cells = 0
        self.names = 0
        """The bytes of field names, counted once for each value."""

    def add(self, name: str, values: pa.Array) -> None:
        dtype = values.type
        self.cells += len(values)
        self.names += len(values) * (len(name) + 4)
        if isinstance(dtype, pa.BaseExtensionType):
            self.add("", values.storage)
        elif types.is_struct(dtype):
            for index, field in enumerate(dtype):
                self.add(field.name, values.field(index))
        elif types.is_nested(dtype):
            self.add("", values.values)
        elif types.is_dictionary(dtype):
            self.size += _decoded_size(values)
        elif dtype in _VIEWS:
            self.size += pc.sum(_view_lengths(values), min_count=0).as_py()


def _decoded_size(values: pa.DictionaryArray) -> int:
    dictionary = values.dictionary
    if types.is_null(dictionary.type):
        return 0
    size = dictionary.get_total_buffer_size() // _DICTIONARY_REUSE
    if dictionary.type in _VIEWS:
        lengths = _view_lengths(dictionary)
        size += pc.sum(lengths, min_count=0).as_py()
    elif dictionary.type in (pa.string(), pa.binary(), pa.large_string(), pa.large_binary()):
        lengths = pc.abs(pc.binary_length(dictionary))
    else:
        return int(size + len(values) * dictionary.type.bit_width // 8)
    for start in range(0, len(values), 2**20):
        size += pc.sum(lengths.take(values.indices.slice(start, 2**20)), min_count=0).as_py()
    return int(size)


def _view_lengths(views: pa.Array) -> pa.Array:
    """Each view starts with its length. Many views may show the same bytes."""
    if not len(views):
        return pa.array([], pa.int64())
    words = pa.Array.from_buffers(pa.uint32(), 4 * len(views), [None, views.buffers()[1]])
    lengths = pc.list_element(pa.FixedSizeListArray.from_arrays(words, 4), 0).cast(pa.int64())
    return pc.if_else(views.is_valid(), lengths, pa.scalar(0, pa.int64()))


def in_schema(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    if batch.schema.equals(schema, check_metadata=True):
        return batch
    pairs = zip(batch.columns, schema.types, strict=True)
    columns = [cast_exactly(column, dtype) for column, dtype in pairs]
    return pa.RecordBatch.from_arrays(columns, schema=schema)
