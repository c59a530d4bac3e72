"""Writes Arrow values as exact text or as JSON, a whole array at a time.

A value that cannot be written, such as NaN, becomes an error marker: text that starts with a
control character, which valid JSON never contains. The marker stays in the text of the enclosing
lists and objects, where `unwritable_rows` finds it.
"""

from base64 import b64encode
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from uuid import UUID

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from ..json.split_fields import unquoted
from .kernels import bytes_of, int64, join_texts, literal, map_selected, true_indexes
from .types import null_mask, offsets_and_items

MIXED = pa.opaque(pa.string(), "mixed", "sftpost")
"""Values that no one Arrow type holds, such as those of an Avro union, each stored as JSON.

It differs from Arrow's JSON type only in `text_of`, which gives a string without its quotes.
"""

REPEATED_KEY = "holds a map that repeats a key, of whose values readers would keep only one"
_MARKER = "\x01"
_NOT_FINITE, NOT_A_TIME, _NOT_JSON, REPEATED_KEY_MARKER = (
    f"{_MARKER}<{name}>" for name in ("not finite", "not a time", "not JSON", "repeated key")
)
_REASONS = {
    REPEATED_KEY_MARKER: REPEATED_KEY,
    _NOT_FINITE: "holds NaN or Infinity, which JSON cannot; send null or a string instead",
    NOT_A_TIME: "holds a time outside the years 1 to 9999, which ISO 8601 cannot write",
    _NOT_JSON: "has Arrow's JSON type, but is not valid JSON",
}
_ESCAPED = b'\\"' + bytes(range(32))  # the backslash first
_UNESCAPED = bytes(set(range(256)) - set(_ESCAPED))
_MAX_TRANSLATE_BYTES = 2**23
"""`bytes.translate` finds escapes fastest, but would hold the GIL too long for more than this."""
_DAY_SECS = 86_400
_FIRST_DAY, _LAST_DAY = -719_162, 2_932_896  # the years 1 to 9999, in days since 1970
_FRACTION_DIGITS = {"s": 0, "ms": 3, "us": 6, "ns": 9}
NAME_OVERHEAD = len('"":,')
_ESCAPE_GROWTH = len("\\u0001") - 1
_NOT_ESCAPED_IN_HEX = bytes(range(32, 256)) + b"\b\t\n\f\r"


def is_text(dtype: pa.DataType) -> bool:
    return dtype in (pa.string(), pa.large_string(), pa.string_view())


def is_bytes(dtype: pa.DataType) -> bool:
    fixed = types.is_fixed_size_binary(dtype)
    return fixed or dtype in (pa.binary(), pa.large_binary(), pa.binary_view())


def text_of(values: pa.Array) -> pa.Array:
    """Each value as text. That is its JSON, but without quotes and escapes. Null stays null."""
    for matches, write in _WRITERS:
        if matches(values.type):
            return write(values)
    return values.cast(pa.string())


def json_parts(values: pa.Array, texts: pa.Array | None = None) -> list[pa.Array | str]:
    """Arguments for `join_texts` that give each value's JSON. `texts` replaces `text_of`."""
    if types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if texts is None:
        texts = values.storage if values.type == MIXED else text_of(values)
        if types.is_floating(values.type):
            texts = mark_invalid(texts, pc.is_finite(values.cast(pa.float64())), _NOT_FINITE)
    if is_text(dtype := values.type):
        texts = _escaped(texts)
    is_quoted = is_text(dtype) or is_bytes(dtype) or types.is_temporal(dtype) or dtype == pa.uuid()
    parts = ['"', texts, '"'] if is_quoted else [texts]
    if not texts.null_count:
        return parts
    return [pc.coalesce(join_texts(*parts) if len(parts) > 1 else texts, literal("null"))]


def json_objects(members: Iterable[tuple[str, list[pa.Array | str]]], end: str = "}") -> pa.Array:
    """JSON objects, from at least one name and its `json_parts`."""
    parts: list[pa.Array | str] = []
    pending, comma = "{", ""
    for name, values in members:
        pending += f"{comma}{msgspec.json.encode(name).decode()}:"
        comma = ","
        for part in values:
            if isinstance(part, str):
                pending += part
            else:
                parts += [pa.scalar(pending, pa.string()), part]
                pending = ""
    return join_texts(*parts, pending + end)


def has_error_marker(data: bytes) -> bool:
    return _MARKER.encode() in data


def unwritable_rows(texts: pa.Array) -> Iterator[tuple[int, str]]:
    """The index and reason of each error marker. Not for unescaped strings, which may mimic one."""
    if has_error_marker(bytes_of(texts)):
        for marker, reason in _REASONS.items():
            for index in true_indexes(pc.match_substring(texts, marker)):
                yield index, reason


def one_line_json(text: str) -> str:
    """Checks JSON, and takes the white space out of it; raises ValueError if it is not JSON."""
    try:
        return msgspec.json.format(text, indent=-1)
    except (msgspec.DecodeError, RecursionError):
        raise ValueError from None


def mark_invalid(texts: pa.Array, valid: pa.Array, marker: str) -> pa.Array:
    return pc.if_else(valid, texts, literal(marker)) if valid.false_count else texts


def _escaped(texts: pa.Array) -> pa.Array:
    data = bytes_of(texts)
    if len(data) <= _MAX_TRANSLATE_BYTES:
        data = data.translate(None, _UNESCAPED)
    for character in [chr(byte) for byte in _ESCAPED if byte in data] if data else ():
        escape = msgspec.json.encode(character)[1:-1].decode()
        texts = pc.replace_substring(texts, character, escape)
    return texts


def each_as_text(values: pa.Array, write: Callable[..., str]) -> pa.Array:
    return pa.array([None if v is None else write(v) for v in values.to_pylist()], pa.string())


def _floats(values: pa.Array) -> pa.Array:
    texts = values.cast(pa.string())
    integral = pc.ascii_is_decimal(pc.ascii_ltrim(texts, "-"))
    if integral.true_count:
        texts = pc.if_else(integral, join_texts(texts, ".0"), texts)
    if b"n" in bytes_of(texts):
        texts = pc.replace_substring(pc.replace_substring(texts, "nan", "NaN"), "inf", "Infinity")
    return texts


def _decimals(values: pa.Array) -> pa.Array:
    texts = values.cast(pa.string())
    if not 0 <= values.type.scale <= 76 or b"E" not in bytes_of(texts):
        return texts
    return map_selected(texts, pc.match_substring(texts, "E"), lambda text: f"{Decimal(text):f}")


def _in_calendar(values: pa.Array, per_day: int) -> pa.Array:
    counts = values.view(pa.int32() if values.type.bit_width == 32 else pa.int64()).cast(pa.int64())
    first = int64(max(_FIRST_DAY * per_day, -(2**63)))
    last = int64(min((_LAST_DAY + 1) * per_day, 2**63) - 1)
    return pc.and_(pc.greater_equal(counts, first), pc.less_equal(counts, last))


def _dates(values: pa.Array) -> pa.Array:
    valid = _in_calendar(values, 1 if values.type == pa.date32() else _DAY_SECS * 1000)
    return mark_invalid(values.cast(pa.string()), valid, NOT_A_TIME)


def _timestamps(values: pa.Array) -> pa.Array:
    dtype = values.type
    valid = _in_calendar(values, _DAY_SECS * 10 ** _FRACTION_DIGITS[dtype.unit])
    if valid.false_count:
        values = pc.if_else(valid, values, pa.scalar(0, dtype))
    naive = values.view(pa.timestamp(dtype.unit)).cast(pa.string())
    utc = join_texts(naive, "Z" if dtype.tz else "")
    texts = utc if dtype.tz in (None, "UTC") else _in_zone(values, utc)
    return mark_invalid(pc.binary_replace_slice(texts, 10, 11, "T"), valid, NOT_A_TIME)


def _in_zone(values: pa.Array, utc: pa.Array) -> pa.Array:
    """Local time with its offset, or UTC if the offset would be rounded, as in zones of 1900."""
    local = values.cast(pa.string())
    local = pc.if_else(pc.match_substring_regex(local, r"^\d{4}-.*[+-]\d{4}$"), local, utc)
    try:
        exact = pc.equal(local.cast(values.type), values)
    except pa.ArrowInvalid:
        return utc
    local = pc.if_else(exact, local, utc)
    return pc.if_else(pc.ends_with(local, "Z"), local, pc.binary_replace_slice(local, -2, -2, ":"))


def _durations(values: pa.Array) -> pa.Array:
    counts, digits = values.view(pa.int64()), _FRACTION_DIGITS[values.type.unit]
    seconds = pc.ascii_lpad(pc.ascii_ltrim(counts.cast(pa.string()), "-"), digits + 1, "0")
    if digits:
        seconds = pc.binary_replace_slice(seconds, -digits, -digits, ".")
    negative = pc.less(counts, int64(0))
    return join_texts(pc.if_else(negative, literal("-PT"), literal("PT")), seconds, "S")


def _structs(values: pa.Array) -> pa.Array:
    names = values.type.names
    members = zip(names, map(json_parts, values.flatten()), strict=True)
    texts = json_objects(members) if names else literal("{}")
    return pc.if_else(values.is_valid(), texts, pa.scalar(None, pa.string()))


def _lists(values: pa.Array) -> pa.Array:
    """Also maps: a JSON object if the keys are strings, and else a list of keys and values."""
    offsets, items = offsets_and_items(values)
    if types.is_map(values.type) and is_text(values.type.key_type):
        keys, items = items.flatten()
        texts, brackets = join_texts(*json_parts(keys), ":", *json_parts(items)), "{}"
    else:
        if types.is_map(values.type):
            items = pa.StructArray.from_arrays(items.flatten(), ["key", "value"])
        texts, brackets = join_texts(*json_parts(items)), "[]"
    lists = pa.ListArray.from_arrays(offsets, texts, mask=null_mask(values))
    return join_texts(brackets[0], pc.binary_join(lists, literal(",")), brackets[1])


def _checked_json(text: str) -> str:
    try:
        return one_line_json(text)
    except ValueError:
        return _NOT_JSON


def _extension(values: pa.Array) -> pa.Array:
    if isinstance(values.type, pa.JsonType):
        return each_as_text(values.storage, _checked_json)
    if values.type == MIXED:
        return unquoted(values.storage)
    if values.type == pa.uuid():
        return each_as_text(values.storage, lambda value: str(UUID(bytes=value)))
    return pc.if_else(values.is_valid(), join_texts(*json_parts(values.storage)), None)


def name_bytes(values: pa.Array) -> int:
    """A lower bound on the bytes that the names of nested fields take in JSON."""
    return sum(
        (len(part) - part.null_count) * sum(len(name) + NAME_OVERHEAD for name in part.type.names)
        for part in _nested_arrays(values)
        if types.is_struct(part.type)
    )


def escape_bytes(values: pa.Array) -> int:
    """The bytes that JSON adds by escaping control characters, which take six bytes each."""
    texts = (bytes_of(part) for part in _nested_arrays(values) if types.is_string(part.type))
    return _ESCAPE_GROWTH * sum(len(text.translate(None, _NOT_ESCAPED_IN_HEX)) for text in texts)


def _nested_arrays(values: pa.Array) -> Iterator[pa.Array]:
    """The array and its descendants. Skips a map's entry struct, whose names JSON omits."""
    yield values
    children = []
    if types.is_struct(values.type):
        children = values.flatten()
    elif values.type.num_fields:
        _, items = offsets_and_items(values)
        children = items.flatten() if types.is_map(values.type) else [items]
    for child in children:
        yield from _nested_arrays(child)


_WRITERS: list[tuple[Callable[[pa.DataType], bool], Callable[[pa.Array], pa.Array]]] = [
    (types.is_string, lambda values: values),
    (types.is_floating, _floats),
    (types.is_decimal, _decimals),
    (types.is_date, _dates),
    (types.is_timestamp, _timestamps),
    (types.is_duration, _durations),
    (is_bytes, lambda values: each_as_text(values, lambda value: b64encode(value).decode())),
    (types.is_struct, _structs),
    (types.is_nested, _lists),
    (types.is_dictionary, lambda values: text_of(values.dictionary_decode())),
    (lambda dtype: isinstance(dtype, pa.BaseExtensionType), _extension),
]
