"""Arrow values as exact text and as JSON, a whole array at a time.

A value that cannot be written is marked by text that starts with a control character, which JSON
never holds unescaped.
The mark travels up through lists and objects, and `faults` finds its row.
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
from .kernels import bytes_of, join_texts, literal, map_selected, true_indexes
from .types import null_mask, offsets_and_items, running_total

MIXED = pa.opaque(pa.string(), "mixed", "sftpost")
"""Values that no one Arrow type holds, such as those of an Avro union, each stored as JSON.

It differs from Arrow's JSON type only in `text_of`, which gives a string without its quotes.
"""

REPEATED_KEY = "holds a map that repeats a key, of whose values readers would keep only one"
_MARK = "\x01"
_NOT_FINITE, _NOT_A_TIME, _NOT_JSON, REPEATED_KEY_MARKER = (
    f"{_MARK}<{name}>" for name in ("not finite", "not a time", "not JSON", "repeated key")
)
_REASONS = {
    REPEATED_KEY_MARKER: REPEATED_KEY,
    _NOT_FINITE: "holds NaN or Infinity, which JSON cannot; send null or a string instead",
    _NOT_A_TIME: "holds a time outside the years 1 to 9999, which ISO 8601 cannot write",
    _NOT_JSON: "has Arrow's JSON type, but is not valid JSON",
}
_ESCAPED = b'\\"' + bytes(range(32))  # the backslash first
_UNESCAPED = bytes(set(range(256)) - set(_ESCAPED))
_SIFTED_BYTES = 2**23
"""Sifting is the faster search, but holds the GIL from start to end."""
_DAY = 86_400
_FIRST_DAY, _LAST_DAY = -719_162, 2_932_896
_PLACES = {"s": 0, "ms": 3, "us": 6, "ns": 9}


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def is_bytes(kind: pa.DataType) -> bool:
    fixed = types.is_fixed_size_binary(kind)
    return fixed or kind in (pa.binary(), pa.large_binary(), pa.binary_view())


def is_quoted(kind: pa.DataType) -> bool:
    """Whether JSON holds such a value as a string."""
    return is_text(kind) or is_bytes(kind) or types.is_temporal(kind) or kind == pa.uuid()


def text_of(values: pa.Array) -> pa.Array:
    """Each value's text: JSON for all that JSON does not quote, and null for null."""
    for matches, write in _WRITERS:
        if matches(values.type):
            return write(values)
    return values.cast(pa.string())


def json_parts(values: pa.Array, texts: pa.Array | None = None) -> list[pa.Array | str]:
    """What gives each value's JSON when joined. `texts` stands in for `text_of(values)`."""
    if types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if texts is None:
        texts = values.storage if values.type == MIXED else text_of(values)
        if types.is_floating(values.type):
            texts = _marked(texts, pc.is_finite(values.cast(pa.float64())), _NOT_FINITE)
    if is_text(values.type):
        texts = _escaped(texts)
    parts = ['"', texts, '"'] if is_quoted(values.type) else [texts]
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
    return _MARK.encode() in data


def unwritable_rows(texts: pa.Array) -> Iterator[tuple[int, str]]:
    """Each row that could not be written, and why. Not for the bare text of strings."""
    if has_error_marker(bytes_of(texts)):
        for mark, reason in _REASONS.items():
            for index in true_indexes(pc.match_substring(texts, mark)):
                yield index, reason


def one_line_json(text: str) -> str:
    """Checks JSON, and takes the white space out of it; raises ValueError if it is not JSON."""
    try:
        return msgspec.json.format(text, indent=-1)
    except (msgspec.DecodeError, RecursionError):
        raise ValueError from None


def _marked(texts: pa.Array, good: pa.Array, mark: str) -> pa.Array:
    return pc.if_else(good, texts, literal(mark)) if good.false_count else texts


def _escaped(texts: pa.Array) -> pa.Array:
    data = bytes_of(texts)
    if len(data) <= _SIFTED_BYTES:
        data = data.translate(None, _UNESCAPED)
    for character in [chr(byte) for byte in _ESCAPED if byte in data] if data else ():
        escape = msgspec.json.encode(character)[1:-1].decode()
        texts = pc.replace_substring(texts, character, escape)
    return texts


def each_as_text(values: pa.Array, write: Callable[..., str]) -> pa.Array:
    return pa.array([None if v is None else write(v) for v in values.to_pylist()], pa.string())


def _base64(values: pa.Array) -> pa.Array:
    return each_as_text(values, lambda value: b64encode(value).decode())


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
    first = pa.scalar(max(_FIRST_DAY * per_day, -(2**63)), pa.int64())
    last = pa.scalar(min((_LAST_DAY + 1) * per_day, 2**63) - 1, pa.int64())
    return pc.and_(pc.greater_equal(counts, first), pc.less_equal(counts, last))


def _dates(values: pa.Array) -> pa.Array:
    good = _in_calendar(values, 1 if values.type == pa.date32() else _DAY * 1000)
    return _marked(values.cast(pa.string()), good, _NOT_A_TIME)


def _timestamps(values: pa.Array) -> pa.Array:
    kind = values.type
    good = _in_calendar(values, _DAY * 10 ** _PLACES[kind.unit])
    if good.false_count:
        values = pc.if_else(good, values, pa.scalar(0, kind))
    utc = join_texts(values.view(pa.timestamp(kind.unit)).cast(pa.string()), "Z" if kind.tz else "")
    texts = utc if kind.tz in (None, "UTC") else _in_zone(values, utc)
    return _marked(pc.binary_replace_slice(texts, 10, 11, "T"), good, _NOT_A_TIME)


def _in_zone(values: pa.Array, utc: pa.Array) -> pa.Array:
    """Local time and its offset; UTC where that is not the same instant, as in 1900's zones."""
    local = values.cast(pa.string())
    local = pc.if_else(pc.match_substring_regex(local, r"^\d{4}-.*[+-]\d{4}$"), local, utc)
    try:
        exact = pc.equal(local.cast(values.type), values)
    except pa.ArrowInvalid:
        return utc
    local = pc.if_else(exact, local, utc)
    return pc.if_else(pc.ends_with(local, "Z"), local, pc.binary_replace_slice(local, -2, -2, ":"))


def _durations(values: pa.Array) -> pa.Array:
    counts, digits = values.view(pa.int64()), _PLACES[values.type.unit]
    seconds = pc.ascii_lpad(pc.ascii_ltrim(counts.cast(pa.string()), "-"), digits + 1, "0")
    if digits:
        seconds = pc.binary_replace_slice(seconds, -digits, -digits, ".")
    negative = pc.less(counts, pa.scalar(0, pa.int64()))
    return join_texts(pc.if_else(negative, literal("-PT"), literal("PT")), seconds, "S")


def _structs(values: pa.Array) -> pa.Array:
    names = [field.name for field in values.type]
    members = zip(names, map(json_parts, values.flatten()), strict=True)
    texts = json_objects(members) if names else literal("{}")
    return pc.if_else(values.is_valid(), texts, pa.scalar(None, pa.string()))


def _enclosed(lists: pa.Array, items: pa.Array, brackets: str) -> pa.Array:
    offsets = running_total(pc.list_value_length(lists).cast(pa.int32()))
    regrouped = pa.ListArray.from_arrays(offsets, items, mask=lists.is_null())
    return join_texts(brackets[0], pc.binary_join(regrouped, literal(",")), brackets[1])


def _lists(values: pa.Array) -> pa.Array:
    return _enclosed(values, join_texts(*json_parts(offsets_and_items(values)[1])), "[]")


def _maps(values: pa.Array) -> pa.Array:
    """An object if the keys are strings; else a list of keys and values."""
    offsets, entries = offsets_and_items(values)
    pairs = pa.ListArray.from_arrays(
        offsets,
        pa.StructArray.from_arrays(entries.flatten(), ["key", "value"]),
        mask=null_mask(values),
    )
    if not is_text(values.type.key_type):
        return _lists(pairs)
    keys, items = entries.flatten()
    return _enclosed(pairs, join_texts(*json_parts(keys), ":", *json_parts(items)), "{}")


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


_WRITERS: list[tuple[Callable[[pa.DataType], bool], Callable[[pa.Array], pa.Array]]] = [
    (types.is_string, lambda values: values),
    (types.is_floating, _floats),
    (types.is_decimal, _decimals),
    (types.is_date, _dates),
    (types.is_timestamp, _timestamps),
    (types.is_duration, _durations),
    (is_bytes, _base64),
    (types.is_struct, _structs),
    (types.is_map, _maps),
    (types.is_nested, _lists),
    (types.is_dictionary, lambda values: text_of(values.dictionary_decode())),
    (lambda kind: isinstance(kind, pa.BaseExtensionType), _extension),
]
