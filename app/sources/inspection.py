"""Examines a source and delivers nothing: for `sftpost check` and `sftpost schema`."""

from contextlib import aclosing
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from ..config.arrivals import parse_marker
from ..config.columns import MAX_PRECISION, Column, ColumnRules
from ..config.source import AnySource
from ..decoding.base import ReadContext
from ..decoding.csv.dialect import dialect_of
from ..errors import ClientError, SftpostError
from ..records.arrow.records import ArrowRecords
from ..records.arrow.to_text import is_bytes
from ..records.base import Records, Rejects
from ..remote.ssh import connect
from ..schema.apply import apply_schema
from ..schema.convert import constant_errors
from ..state.history import RejectedRecord
from ..units import show_count
from .blocks import decryption_errors
from .exclusions import marker_path
from .reader import BlockReader, OpenedFile
from .remote_calls import raise_if_server_failure
from .removal_check import PolledSource, check_removal
from .source import filesystem_for, strategy_for

_MAX_FILES = 100
_MAX_BYTES = 64 * 2**20

# Narrower than what the types accept: 007 and +49301234 are codes, not numbers, and
# 4.00638E+12 is a code that a spreadsheet has rounded.
_CELL_TYPES = {
    "bool": r"(?i)^(true|false)$",
    "int64": r"^-?(0|[1-9]\d*)$",
    "float64": r"^-?(0|[1-9]\d{0,14})(\.\d+)?(e[-+]\d+|E-\d+|E\+0?\d)?$",
    "date": r"^\d{4}-\d\d-\d\d$",
    "timestamp": r"^\d{4}-\d\d-\d\d[T ]\d\d:\d\d",
}
_STORED_TYPES = (
    (pa.types.is_boolean, ["bool"]),
    (pa.types.is_integer, ["int64", "float64"]),
    (pa.types.is_floating, ["float64"]),
    (pa.types.is_date, ["date"]),
    (pa.types.is_timestamp, ["timestamp"]),
    (pa.types.is_nested, ["json"]),
    (is_bytes, ["bytes"]),
)


def settings_errors(settings: AnySource) -> list[str]:
    """Checks the keys, the delimiter and the columns' values, which `app.config` cannot parse."""
    errors = [*decryption_errors(settings), *constant_errors(settings)]
    for name, table in settings.control_files.tables.items() if settings.control_files else ():
        errors += [f"controlFiles.tables.{name}.{error}" for error in constant_errors(table)]
    if settings.type == "sftp":
        errors += connect.key_errors(settings)
    if settings.format in ("csv", "tsv", "delimited"):
        try:
            dialect_of(settings)
        except ValueError as error:
            errors.append(f"delimiter: {error}")
    return errors


async def check_source(settings: AnySource) -> str:
    """Lists the server and returns a line for `sftpost check`, or raises."""
    async with aclosing(filesystem_for(settings)) as fs:
        listing = await strategy_for(settings).list_files(fs)
    if listing.truncated:
        raise SftpostError(listing.unreadable[listing.truncated[0]])
    if listing.unreadable:
        raise SftpostError(f"{min(listing.unreadable.values())}. Have the account's rights checked")
    if listing.missing and not settings.allow_empty:
        raise SftpostError(f"{listing.warnings[0]}. Correct the path, or set allowEmpty: true")
    count = len(listing.files)
    account = f"user {settings.username}" if settings.type == "hosted" else "signed in"
    found = [f"{account}, and {show_count(count, 'file')} {'matches' if count == 1 else 'match'}"]
    if settings.marker:
        marker = parse_marker(settings.marker)
        marked = sum(marker_path(marker, f.name) in listing.markers for f in listing.files.values())
        found[0] += f", {marked:,} with a marker"
    if isinstance(settings, PolledSource):
        found += await check_removal(settings, listing)
    return "; ".join([*found, *listing.warnings])


@dataclass
class SchemaSample:
    """The columns of the records that were read so far."""

    files: int = 0
    records: int = 0
    size: int = 0
    is_everything: bool = True
    errors: list[str] = field(default_factory=list)
    bad_records: int = 0
    first_bad: RejectedRecord | None = None
    is_padded: bool = False
    """Whether the files have fixed width, where a column's `align` may not be set yet."""
    _types: dict[str, list[str] | None] = field(default_factory=dict)
    """The types that all of a column's values fit, best first; None before any value."""

    @property
    def columns(self) -> dict[str, str]:
        return {name: types[0] if types else "string" for name, types in self._types.items()}

    async def add_file(self, reader: BlockReader, opened: OpenedFile) -> None:
        async with aclosing(reader.blocks(opened, ColumnRules())) as blocks:
            async for block in blocks:
                self.bad_records += len(block.rejected)
                self.first_bad = self.first_bad or next(iter(block.rejected), None)
                for records in block.groups.values():
                    self._add(records)
                if self.size >= _MAX_BYTES:
                    self.is_everything = False
                    break
        self.files += 1

    def _add(self, records: Records) -> None:
        self.records += len(records.numbers)
        self.size += records.size
        cells = isinstance(records, ArrowRecords) and records.untyped
        table = records.typed_rows(Rejects(len(records.numbers))).table
        for name, column in zip(table.column_names, table.columns, strict=True):
            values = column.drop_null()
            values = pc.ascii_trim(values, " ") if self.is_padded else values
            values = values.filter(pc.not_equal(values, "")) if cells else values
            known = self._types.setdefault(name, None)
            if len(values):
                types = _cell_types(values) if cells else _stored_types(values.type)
                types = types if known is None else [dtype for dtype in known if dtype in types]
                self._types[name] = [dtype for dtype in types if _fits(values, dtype, cells=cells)]


async def sample(settings: AnySource) -> SchemaSample:
    result, strategy = SchemaSample(is_padded=settings.format == "fixed"), strategy_for(settings)
    settings = settings.model_copy(update={"add_fields": {}})
    async with (
        aclosing(filesystem_for(settings)) as fs,
        aclosing(BlockReader(settings, fs, None)) as reader,
    ):
        listing = await strategy.list_files(fs)
        result.errors += listing.unreadable.values()
        for file in strategy.data_files(listing):
            if result.files >= _MAX_FILES or result.size >= _MAX_BYTES:
                result.is_everything = False
                break
            try:
                await result.add_file(reader, await reader.open(file, None, ReadContext(settings)))
            except SftpostError as error:
                raise_if_server_failure(error)
                result.errors.append(f"{file.name}: {error}")
    if bad := result.first_bad:
        count = show_count(result.bad_records, "bad record")
        result.errors.append(f"{count}, the first in {bad.file}, {bad.describe()}")
    if not result.columns:
        raise SftpostError("\n".join(["no columns were found", *result.errors, *listing.warnings]))
    return result


def _cell_types(cells: pa.ChunkedArray) -> list[str]:
    matching = {dtype: pc.match_substring_regex(cells, form) for dtype, form in _CELL_TYPES.items()}
    return [dtype for dtype, matches in matching.items() if pc.all(matches).as_py()]


def _stored_types(dtype: pa.DataType) -> list[str]:
    if pa.types.is_decimal(dtype) and 0 <= dtype.scale <= dtype.precision <= MAX_PRECISION:
        return [f"decimal({dtype.precision},{dtype.scale})"]
    return next((types for test, types in _STORED_TYPES if test(dtype)), [])


def _fits(values: pa.ChunkedArray, dtype: str, *, cells: bool) -> bool:
    """Asks `apply_schema`, so that the printed columns are sure to accept these values."""
    records = ArrowRecords(pa.table({"value": values}), range(1, len(values) + 1), untyped=cells)
    try:
        apply_schema(records, ColumnRules(columns=[Column(name="value", type=dtype)]), Rejects())
    except ClientError:
        return False
    return True
