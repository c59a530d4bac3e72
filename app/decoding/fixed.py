"""Fixed-width files: cuts each line at the columns' widths, and removes the padding."""

import codecs
import re
from array import array
from bisect import bisect
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise

import pyarrow as pa
import pyarrow.compute as pc

from ..config.checks import codec_name
from ..config.columns import Column
from ..config.encodings import WITH_BOM
from ..config.fixed_layout import input_pattern
from ..errors import MalformedError
from ..records.arrow.kernels import join_texts, literal, true_indexes
from ..records.arrow.records import ArrowRecords, RowErrors
from ..records.base import Records
from ..templates import EXAMPLE_TIME
from . import lines
from .base import Blocks, ReadContext
from .lookalikes import is_like_records
from .tables import by_prefix

_CONTROL = re.compile(b"[\t\r]")
_IF_NO_RECORD = "if it is a header or a trailer, set skipLines or skipLastLines"
_IF_CHARACTERS = "set widthUnit to bytes or characters, whichever the widths count"
_MAX_BLOCK_CELLS = 2**20
"""A line that has lost its trailing spaces may have far more cells than bytes."""
_NULL = pa.scalar(None, pa.string())


def read(chunks: Iterable[bytes], context: ReadContext) -> Blocks:
    return lines.read_with(_Layout(context), chunks, context)


class _Layout:
    """Lines arrive in UTF-8, whatever the file's encoding. Widths here count ASCII characters."""

    def __init__(self, context: ReadContext) -> None:
        self._context, self._settings = context, context.settings
        self._columns = [column for column in context.declared if column.width]
        self.max_lines = _MAX_BLOCK_CELLS // len(self._columns)
        self._unit = self._settings.unit_bytes
        ends = accumulate((c.width or 0) // self._unit for c in self._columns)
        self._bounds = [0, *ends]
        self._spans, self._length = list(pairwise(self._bounds)), self._bounds[-1]
        codec = codec_name(self._settings.encoding) or "utf-8"
        self._codec = WITH_BOM.get(codec, codec)

    def parse(self, texts: list[bytes]) -> dict[str, Records]:
        plain: list[bytes] = []
        numbers, others = array("I"), {}
        keeps_blank = self._settings.empty_rows == "keep"
        for number, text in enumerate(texts, 1):
            line = text.lstrip(b"\x1a").removeprefix(codecs.BOM_UTF8)  # where files were joined
            if not (keeps_blank or line.strip()):
                continue
            try:
                if not line.isascii():
                    others[len(plain)], line = self._cells(line), b""
                elif len(line) != self._length:
                    self._check_length(line, len(line), len(line.rstrip(b" ")))
            except MalformedError as error:
                self._context.rejects.add(MalformedError(error.reason, record=number))
                continue
            plain.append(line)
            numbers.append(number)
        cells = self._cut(plain, others)
        sent = None
        if self._context.keep_originals:
            sent = pa.chunked_array([[texts[number - 1] for number in numbers]], pa.binary())
        return by_prefix(self._records(cells, numbers, sent), self._context)

    def is_like_records(self, line: bytes, before: list[bytes]) -> bool:
        def cells(text: bytes) -> list[str]:
            try:
                return self._cells(text)
            except MalformedError:
                return []

        return is_like_records(cells(line), list(map(cells, before)))

    def _check_length(self, line: bytes, length: int, filled: int, hint: str = "") -> None:
        """Trailing spaces may be missing or too many. `filled` is the length without them."""
        if length == self._length:
            return
        if _CONTROL.search(line):
            raise MalformedError("has a tab or a carriage return, so its columns cannot be counted")
        if filled > self._length:
            raise MalformedError(f"{self._sizes(length)}; {hint or _IF_NO_RECORD}")
        index = bisect(self._bounds, length) - 1
        if (
            length < self._length and filled > self._bounds[index]
        ):  # it ends inside a value's column
            column = self._columns[index]
            if column.field and not (column.is_left_aligned and column.pad == " "):
                hint = hint or f"if its values are on the left, set its align; {_IF_NO_RECORD}"
                reason = f"{self._sizes(length)}, so it ends inside column {column.name!r}"
                raise MalformedError(f"{reason}; {hint}")

    def _sizes(self, length: int) -> str:
        unit, total = self._settings.width_unit or "bytes", self._length * self._unit
        return f"has {length * self._unit} {unit}, and the widths add up to {total}"

    def _cells(self, line: bytes) -> list[str]:
        """Cuts one line. `_cut` is faster, but only for ASCII."""
        try:
            text = line.decode()
        except UnicodeDecodeError:
            raise MalformedError("is not valid UTF-8; set encoding") from None
        data, trimmed, unit = text.encode(self._codec), text.rstrip(" "), self._unit
        by_characters = [text[start:end] for start, end in self._spans]
        if self._settings.width_unit == "characters" or len(data) == unit * len(text):
            self._check_length(line, len(text), len(trimmed))
            return by_characters
        is_unstated = self._settings.width_unit is None
        length, hint = len(data) // unit, _IF_CHARACTERS if is_unstated else ""
        self._check_length(line, length, length - len(text) + len(trimmed), hint)
        try:
            cells = [data[unit * a : unit * b].decode(self._codec) for a, b in self._spans]
        except UnicodeDecodeError:
            reason = "has a character whose bytes lie in two columns"
            raise MalformedError(f"{reason}; {hint or 'correct the widths'}") from None
        if is_unstated and length != self._length and _stripped(cells) != _stripped(by_characters):
            raise MalformedError(f"has characters of several bytes, and is not full; {hint}")
        return cells

    def _cut(self, plain: list[bytes], others: dict[int, list[str]]) -> list[pa.Array]:
        """Each column's cells. `others` has those of the lines that are empty in `plain`."""
        whole = pa.array(plain, pa.binary())
        columns = [pc.binary_slice(whole, *span).view(pa.string()) for span in self._spans]
        if not others:
            return columns
        is_other = pa.array([index in others for index in range(len(plain))], pa.bool_())
        pairs = zip(columns, zip(*others.values(), strict=True), strict=True)
        return [pc.replace_with_mask(c, is_other, pa.array(own, pa.string())) for c, own in pairs]

    def _records(
        self, cells: list[pa.Array], numbers: Sequence[int], sent: pa.ChunkedArray | None
    ) -> ArrowRecords:
        errors, values = RowErrors(numbers), {}
        for index in true_indexes(self._spells_names(cells)):
            reason = "is the column's name; to pass over a header, set skipLines"
            errors.add(index, self._columns[0].name, reason)
        for column, padded in zip(self._columns, cells, strict=True):
            texts = _unpadded(padded, column)
            if column.field:
                texts = _without_nulls(texts, padded, self._settings.null_values)
                values[column.field] = _as_input(texts, column)
            elif column.value and column.type == "string":
                constant = _unpadded(pa.array([column.value], pa.string()), column)[0]
                for index in true_indexes(
                    pc.not_equal(texts, constant).fill_null(constant.is_valid)
                ):
                    errors.add(index, column.name, f"is not {column.value!r}; {_IF_NO_RECORD}")
        records = ArrowRecords(pa.table(values), numbers, untyped=True, sent=sent)
        return records.take(errors.report(self._context.rejects))

    def _spells_names(self, cells: list[pa.Array]) -> pa.Array:
        """Finds the lines that have each column's name in it, as far as the name fits."""
        # With only initials, such as `YN` for the columns `yes` and `no`, it may be a record.
        has_word = any(1 < len(c.name) <= (c.width or 0) // self._unit for c in self._columns)
        found = pa.repeat(has_word and len(cells) > 1, len(cells[0]))
        for column, texts, (start, end) in zip(self._columns, cells, self._spans, strict=True):
            if not found.true_count:
                break
            name = literal(column.name[: end - start].lower().strip())
            found = pc.and_(found, pc.equal(pc.utf8_lower(pc.ascii_trim(texts, " ")), name))
        return found


def _stripped(cells: list[str]) -> list[str]:
    return [cell.rstrip(" ") for cell in cells]


def _unpadded(cells: pa.Array, column: Column) -> pa.Array:
    """The values, or null where there is only padding or only spaces."""
    pad, is_left = column.pad, column.is_left_aligned
    is_blank = pc.equal(pc.binary_length(pc.ascii_ltrim(cells, " ")), 0)
    if pad.isalnum() and column.type in ("date", "timestamp"):  # the value may start or end in it
        size = len(EXAMPLE_TIME.strftime(input_pattern(column) or "%F"))
        if column.type == "date" or input_pattern(column):
            texts = pc.utf8_slice_codeunits(cells, *((0, size) if is_left else (-size,)))
            is_padding = pc.equal(pc.binary_length(pc.utf8_trim(cells, pad)), 0)
            return pc.if_else(is_blank if pad.isdigit() else is_padding, _NULL, texts)
    if pad == "0" and not is_left:  # a sign stays in front, and so does the zero of 0 and 0.5
        texts = pc.replace_substring_regex(cells, r"^(?:0+([^0-9.,])|([-+]?)0+([0-9]))", r"\1\2\3")
    else:
        texts = (pc.utf8_rtrim if is_left else pc.utf8_ltrim)(cells, pad)
    is_empty = pc.equal(pc.binary_length(texts), 0)
    texts = pc.if_else(is_empty, literal(pad) if pad.isdigit() else _NULL, texts)
    return pc.if_else(is_blank, _NULL, texts)


def _without_nulls(texts: pa.Array, padded: pa.Array, null_values: Sequence[str]) -> pa.Array:
    """A null value may also be written with its padding, as the date `00000000` is."""
    if not null_values:
        return texts
    nulls = pa.array(null_values, pa.string())
    is_null = pc.or_(pc.is_in(texts, nulls), pc.is_in(pc.ascii_trim(padded, " "), nulls))
    return pc.if_else(is_null, _NULL, texts)


def _as_input(texts: pa.Array, column: Column) -> pa.Array:
    """Undoes the column's `output`. What does not have that form is left for its type to refuse."""
    output, mark = column.output, column.output.decimal_mark or column.decimal_mark
    if output.values:
        written = _unpadded(pa.array(output.values, pa.string()), column)
        return pc.coalesce(pa.array(["true", "false"]).take(pc.index_in(texts, written)), texts)
    if output.decimal_mark == "":
        parts = pc.extract_regex(texts, r"^ *(?P<sign>[-+]?)(?P<digits>[0-9]+) *$")
        sign, digits = parts.flatten()
        digits = pc.ascii_lpad(digits, column.scale + 1, "0")
        scaled = pc.binary_replace_slice(digits, -column.scale, -column.scale, mark)
        return pc.coalesce(join_texts(sign, scaled), texts)
    return texts
