"""`addFields`: adds to each record where it came from."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, datetime
from itertools import repeat

import msgspec
import pyarrow as pa

from ..config.columns import Column, ColumnRules
from ..decoding.base import Locate
from ..errors import InvalidRecordError
from ..records.arrow.records import ArrowRecords
from ..records.base import Lines, Records, Rejects
from ..records.json.records import JsonRecords
from ..state.history import escape_surrogates
from .listing import ListedFile

_ADDED_TYPES = {"path": "string", "member": "string", "modTime": "timestamp", "offset": "int64"}
_NAME_TAKEN = "is in the record already; give addFields another name"
_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def with_added_columns(rules: ColumnRules, fields: Mapping[str, str]) -> ColumnRules:
    """Declared columns need not list the added fields."""
    if not rules.columns:
        return rules
    declared = {name for column in rules.columns for name in (column.name, column.field)}
    added = [Column(name=n, type=_ADDED_TYPES[fields[n]]) for n in fields if n not in declared]
    return rules.model_copy(update={"columns": rules.columns + added})


class AddedFields:
    """Copies a file's path or time, or a record's offset, into each of its records."""

    def __init__(self, fields: Mapping[str, str], file: ListedFile, member: str | None) -> None:
        time = None
        if file.modified is not None:
            time = datetime.fromtimestamp(file.modified, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        self._fields = fields
        self._values = {"path": escape_surrogates(file.name), "member": member, "modTime": time}
        self._keys = {name: msgspec.json.encode(name) for name in fields}

    def add(self, records: Records, locate: Locate, rejects: Rejects) -> Records:
        if isinstance(records, ArrowRecords):
            return self._to_table(records, locate)
        blocks = [self._without_clashes(block, rejects) for block in records.json_lines(rejects)]
        return JsonRecords([self._to_lines(block, locate) for block in blocks if block.count])

    def _to_table(self, records: ArrowRecords, locate: Locate) -> ArrowRecords:
        columns = dict(zip(records.table.column_names, records.table.columns, strict=True))
        for name, what in self._fields.items():
            if name in columns:
                raise InvalidRecordError(_NAME_TAKEN, field=name)
            if what == "offset":
                columns[name] = pa.array([locate(n).offset for n in records.numbers], pa.int64())
            else:
                value = pa.scalar(self._values[what], pa.string())
                columns[name] = pa.repeat(value, len(records.numbers))
        return replace(records, table=pa.table(columns))

    def _to_lines(self, block: Lines, locate: Locate) -> Lines:
        encode = msgspec.json.encode
        members = [
            [b"%b:%b" % (self._keys[name], encode(locate(n).offset)) for n in block.numbers]
            if what == "offset"
            else repeat(b"%b:%b" % (self._keys[name], encode(self._values[what])))
            for name, what in self._fields.items()
        ]
        lines = []
        for line, *added in zip(block.values(), *members, strict=False):
            start = line.rstrip()[:-1].rstrip()
            lines.append(b"%b%b%b}" % (start, b"," * (start[-1:] != b"{"), b",".join(added)))
        return Lines.of(lines, block.numbers)

    def _without_clashes(self, block: Lines, rejects: Rejects) -> Lines:
        def check(line: bytes) -> bytes:
            if taken := self._keys.keys() & _members(line).keys():
                raise InvalidRecordError(_NAME_TAKEN, field=min(taken))
            return line

        # Parse the lines only if one may hold such a key, as it is or escaped.
        needles = (b"\\u", b"\\/", *self._keys.values())
        return block.convert(check, rejects) if any(s in block.data for s in needles) else block
