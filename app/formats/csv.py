"""CSV, from each field's exact text: which cells are quoted, escaped or refused."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from ..config.output import OutputSettings
from ..errors import ConfigError, InvalidRecordError
from ..records.arrow.kernels import as_array, bytes_of, join_texts, literal, true_indexes
from ..records.arrow.records import RowErrors
from ..records.arrow.types import Path
from ..records.base import Records, Rejects, Rows
from ..records.json.split_fields import unquoted
from ..templates import FileInfo
from .base import FileBody
from .charset import sharing_a_byte
from .formulas import escape_formulas, may_hold_formula, surround
from .table.base import Block, blocks_of
from .table.text import TextTable, only_rows

_ZERO = pa.scalar(0, pa.int32())
_LINE_BREAKS = "\n\v\f\r\x85\u2028\u2029"
_TEXT_TYPES = ("string", "json", "bytes")


class _EveryName:
    def __contains__(self, name: object) -> bool:
        return True


class Csv(TextTable):
    """The `csv` format."""

    base_extension = ".csv"

    def __init__(self, settings: OutputSettings, limit: int) -> None:
        super().__init__(settings, limit, _refused_characters(settings))
        self._options = options = settings.csv
        self._holds_json = options.quote == "strings" and not self._declared
        """Without declared types, rows hold each value as JSON, which shows whether it is text."""
        self.unit_growth = self._charset.growth
        self.can_defer = options.quote != "none" or self._refuses_only_input()
        self._backslash = "\\" if options.escape == "backslash" else ""
        self._separators = '"\r\n' + self._backslash + options.delimiter
        self._separators += sharing_a_byte(settings, options.delimiter)
        self._special = [char.encode() for char in self._separators]
        self._needs_quotes = (
            f"^(?:{_literal_regex(options.null)})?$|[{_literal_regex(self._separators)}]"
        )
        self._null_as_text = pc.JoinOptions("replace", options.null)
        self._numbers = {name for name, column in self._declared.items() if column.is_number}
        self._not_text = {n for n, c in self._declared.items() if c.type not in _TEXT_TYPES}
        self._charset.require("csv.delimiter", options.delimiter)
        self._charset.require("csv.null", options.null)
        if set(options.null).intersection(
            sharing_a_byte(settings, options.delimiter + self._backslash)
        ):
            raise ConfigError("csv.null: holds the byte of the delimiter or of a backslash")
        for index, name in enumerate(self._declared):
            if reason := self._name_problem(name):
                raise ConfigError(f"columns[{index}].name: {reason}")
        self._check_settings()

    def blocks(self, records: Records, rejects: Rejects) -> tuple[list[Block], bool]:
        parts: Iterable[Rows] = records.text_rows(rejects, _EveryName() if self._holds_json else ())
        if self._summed_floats or not self._charset.takes_all:
            parts = (self._writable(rows, rejects) for rows in parts)
        return [block for rows in parts for block in blocks_of(rows)], False

    def check_cells(self, name: str, cells: pa.Array, errors: RowErrors) -> None:
        self._check_values(name, unquoted(cells) if self._holds_json else cells, errors)
        null = self._options.null
        if self._options.quote == "none" and null and not (self._backslash and "\\" in null):
            reason = "equals csv.null, and with quote: none it would be read as null"
            self._refuse(errors, true_indexes(pc.equal(cells, literal(null))), name, reason)

    def check_file(self, file: FileInfo) -> None:
        self._frame.check_file(file, self._separators)
        for name, value in self._frame.client_values(file).items():
            cell = pa.array([value], pa.string())
            if self._options.formulas == "escape" and not escape_formulas(cell).equals(cell):
                raise InvalidRecordError(f"{{{name}}} would be a formula; choose another name")

    def name_key(self, name: str) -> str:
        return name.lower().removeprefix("'")  # `=a` is written as `'=a`

    def overhead(self, leaves: frozenset[Path]) -> int:
        names = [str(name) for (name,) in leaves]
        header = 2 * len("".join(names).encode()) if self._options.header else 0
        delimiter, null = (
            len(text.encode()) for text in (self._options.delimiter, self._options.null)
        )
        return 32 + header + max(1, len(names)) * (3 + 2 * delimiter + null)

    def empty_file(self, columns: pa.StructType, file: FileInfo) -> FileBody:
        for name in columns.names:
            if reason := self._name_problem(name):
                raise InvalidRecordError(f"its name {reason}", field=name)
        return super().empty_file(columns, file)

    def header(self, names: list[str]) -> tuple[bytes, int]:
        if not (self._options.header and names):
            return b"", 0
        (cells,) = self._cells([pa.array(names, pa.string())], [None])
        line = self._options.delimiter.join(cells.to_pylist()) + self._options.line_end
        return self._charset.encode(line.encode()), line.count("\n")

    def lines(self, rows: pa.StructArray) -> tuple[bytes, int]:
        if self._holds_json:
            *others, last = _map_columns(self._from_json, rows.flatten(), range(len(rows.type)))
        else:
            *others, last = self._cells(rows.flatten(), rows.type.names)
        # Most readers skip an empty line, and would lose the record.
        last = pc.coalesce(last, literal(self._options.null or ("" if others else '""')))
        cells = [
            *others,
            join_texts(last, self._options.line_end),
            literal(self._options.delimiter),
        ]
        data = bytes_of(pc.binary_join_element_wise(*cells, options=self._null_as_text))
        return self._charset.encode(data), data.count(b"\n") if self._frame.counts_lines else 0

    def _refuses_only_input(self) -> bool:
        """With `quote: none`, whether only a character in a record's JSON can get it refused."""
        patterns = "".join(column.output.pattern or "" for column in self._declared.values())
        is_apart = self._options.delimiter in set("\t|;").difference(patterns)
        return is_apart and len(self._declared) > 1 and not self._options.null

    def _name_problem(self, name: str) -> str | None:
        return self._charset.problem(name.encode()) if self._options.header else None

    def _writable(self, rows: Rows, rejects: Rejects) -> Rows:
        """Leaves out the records that cannot be written, and the columns whose names cannot."""
        errors, table = RowErrors(rows.numbers), rows.table
        for name, column in zip(table.column_names, table.columns, strict=True):
            if name not in self._declared and (reason := self._name_problem(name)):
                used = true_indexes(as_array(column).is_valid())
                self._refuse(errors, used, name, f"its name {reason}")
                table = table.drop_columns([name])
            else:
                self.check_cells(name, as_array(column), errors)
        if self._options.quote == "none" and len(self._declared) < 2:
            self._check_not_blank(Rows(table, rows.numbers), errors)
        return only_rows(Rows(table, rows.numbers), errors.report(rejects))

    def _check_not_blank(self, rows: Rows, errors: RowErrors) -> None:
        """In a file of one column, such a record would be an empty line, which readers skip."""
        filled = pa.repeat(pa.scalar(False), rows.count)
        empty = pa.repeat(pa.scalar(not self._options.null), rows.count)
        for column in map(as_array, rows.table.columns):
            lengths = pc.binary_length(column)
            filled = pc.or_(filled, pc.greater(lengths, _ZERO).fill_null(False))
            empty = pc.or_(empty, column.is_valid())
        reason = "has only empty values, which with quote: none could make an empty line"
        name = next(iter(rows.table.column_names), "")
        self._refuse(errors, true_indexes(pc.and_not(empty, filled)), name, reason)

    def _cells(self, columns: list[pa.Array], names: Sequence[str | None]) -> list[pa.Array]:
        """The columns as they are written: formulas escaped, and quotes added."""
        if self._options.formulas == "escape":
            texts = [index for index, name in enumerate(names) if name not in self._numbers]
            selected = [index for index in texts if may_hold_formula(columns[index])]
            columns = _map_columns(escape_formulas, columns, selected)
        quote, every = self._options.quote, list(range(len(columns)))
        if quote == "none":
            return _map_columns(self._with_backslashes, columns, every if self._backslash else [])
        if quote == "strings":
            always = [index for index in every if names[index] not in self._not_text]
        else:
            always = every if quote == "all" else []
        sometimes = self._columns_to_quote(columns, always)
        columns = _map_columns(partial(self._quoted, always=True), columns, always)
        return _map_columns(self._quoted, columns, sometimes)

    def _from_json(self, json: pa.Array) -> pa.Array:
        cells, is_text = unquoted(json), pc.match_substring_regex(json, r'^["{\[]')
        cells = escape_formulas(cells) if self._options.formulas == "escape" else cells
        return pc.if_else(is_text, self._quoted(cells, always=True), self._quoted(cells))

    def _with_backslashes(self, cells: pa.Array) -> pa.Array:
        if self._backslash and b"\\" in bytes_of(cells):
            return pc.replace_substring(cells, "\\", "\\\\")
        return cells

    def _quoted(self, cells: pa.Array, *, always: bool = False) -> pa.Array:
        cells = self._with_backslashes(cells)
        if b'"' in bytes_of(cells):
            cells = pc.replace_substring(cells, '"', (self._backslash or '"') + '"')
        if always:
            return join_texts('"', cells, '"')
        return surround(cells, pc.match_substring_regex(cells, self._needs_quotes), '"', '"')

    def _columns_to_quote(self, columns: list[pa.Array], always: list[int]) -> list[int]:
        """The columns, but for those quoted `always`, in which some cell may need quotes."""
        if not (others := sorted(set(range(len(columns))).difference(always))):
            return []
        empty = pc.equal(pc.binary_length(pa.chunked_array(columns)), _ZERO)
        empty, count = as_array(empty), len(columns[0])
        special = [*self._special, *filter(None, [self._options.null.encode()])]
        return [
            index
            for index in others
            if any(map(bytes_of(columns[index]).__contains__, special))
            or empty.slice(index * count, count).true_count
        ]


def _refused_characters(settings: OutputSettings) -> dict[str, str]:
    """A reader that works on bytes takes the second byte of some characters for a separator."""
    options = settings.csv
    refused: dict[str, str] = {}
    if options.escape == "backslash":
        reason = "has the byte of a backslash in this encoding, and csv.escape is backslash"
        refused |= dict.fromkeys(sharing_a_byte(settings, "\\"), reason)
    if options.quote == "none":
        reason = "has the delimiter's byte in this encoding, and csv.quote is none"
        refused |= dict.fromkeys(sharing_a_byte(settings, options.delimiter), reason)
        refused |= dict.fromkeys(_LINE_BREAKS, "is a line break, and csv.quote is none")
        refused[options.delimiter] = "is the delimiter, and csv.quote is none"
    return refused


def _literal_regex(text: str) -> str:
    return "".join(f"\\x{{{ord(char):x}}}" for char in text)


def _map_columns(
    change: Callable[[pa.Array], pa.Array], columns: list[pa.Array], selected: Sequence[int]
) -> list[pa.Array]:
    """Applies `change` to the selected columns as one array, as each call has a fixed cost."""
    if not selected:
        return columns
    cells, count = change(pa.concat_arrays([columns[index] for index in selected])), len(columns[0])
    changed = {index: cells.slice(at * count, count) for at, index in enumerate(selected)}
    return [changed.get(index, column) for index, column in enumerate(columns)]
