"""Detects the columns of a source's files, from a sample of them."""

from contextlib import AsyncExitStack, aclosing, closing
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from ..config.columns import MAX_PRECISION, Column, ColumnRules
from ..config.source import AnySource
from ..decoding.base import ReadContext
from ..errors import ClientError, RemoteError, SftpostError
from ..records.arrow.records import ArrowRecords
from ..records.arrow.to_text import is_bytes
from ..records.base import Records
from ..records.rejects import Rejects
from ..schema.apply import apply_schema
from .listing import ListedFile, concerns_server
from .loads.control_file import is_control_file
from .reader import BlockReader
from .site import list_files, store_for

MOST_FILES = 100
MOST_BYTES = 64 * 2**20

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


@dataclass
class Sample:
    files: int = 0
    records: int = 0
    size: int = 0
    is_everything: bool = True
    faults: list[str] = field(default_factory=list)
    _types: dict[str, list[str] | None] = field(default_factory=dict)
    """The types that all of a column's values fit, best first; None before any value."""

    @property
    def columns(self) -> dict[str, str]:
        return {name: types[0] if types else "string" for name, types in self._types.items()}

    def add(self, records: Records) -> None:
        self.records += len(records.numbers)
        self.size += records.size
        cells = isinstance(records, ArrowRecords) and records.untyped
        table = records.typed_rows(Rejects(len(records.numbers))).table
        for name, column in zip(table.column_names, table.columns, strict=True):
            values = column.drop_null()
            values = values.filter(pc.not_equal(values, "")) if cells else values
            known = self._types.setdefault(name, None)
            if len(values):
                types = _spelled(values) if cells else _stored(values.type)
                types = types if known is None else [kind for kind in known if kind in types]
                self._types[name] = [kind for kind in types if _fits(values, kind, cells=cells)]


async def sample(settings: AnySource) -> Sample:
    found = Sample()
    settings = settings.model_copy(update={"add_fields": {}})
    async with AsyncExitStack() as stack:
        store = await stack.enter_async_context(aclosing(store_for(settings)))
        reader = stack.enter_context(closing(BlockReader(settings, store, None)))
        listing = await list_files(store, settings)
        found.faults += listing.unreadable.values()
        for file in listing.files.values():
            if found.files >= MOST_FILES or found.size >= MOST_BYTES:
                found.is_everything = False
                break
            if not (settings.control_files and is_control_file(file.path)):
                await _read(file, reader, ReadContext(settings), found)
    if not found.columns:
        raise SftpostError("\n".join(["no columns were found", *found.faults, *listing.warnings]))
    return found


async def _read(file: ListedFile, reader: BlockReader, reading: ReadContext, found: Sample) -> None:
    try:
        opened = await reader.open(file, None, reading)
        async with aclosing(reader.blocks(opened, ColumnRules())) as blocks:
            async for block in blocks:
                for records in block.groups.values():
                    found.add(records)
                if found.size >= MOST_BYTES:
                    found.is_everything = False
                    break
        found.files += 1
    except SftpostError as error:
        if isinstance(error, RemoteError) and concerns_server(error):
            raise
        found.faults.append(f"{file.name}: {error}")


def _spelled(cells: pa.ChunkedArray) -> list[str]:
    spelled = {kind: pc.match_substring_regex(cells, form) for kind, form in _CELL_TYPES.items()}
    return [kind for kind, matches in spelled.items() if pc.all(matches).as_py()]


def _stored(kind: pa.DataType) -> list[str]:
    if pa.types.is_decimal(kind) and 0 <= kind.scale <= kind.precision <= MAX_PRECISION:
        return [f"decimal({kind.precision},{kind.scale})"]
    return next((types for test, types in _STORED_TYPES if test(kind)), [])


def _fits(values: pa.ChunkedArray, kind: str, *, cells: bool) -> bool:
    """Asks the step that will check them, so that what is printed is sure to be accepted."""
    records = ArrowRecords(pa.table({"value": values}), range(1, len(values) + 1), untyped=cells)
    try:
        apply_schema(records, ColumnRules(columns=[Column(name="value", type=kind)]), Rejects())
    except ClientError:
        return False
    return True
