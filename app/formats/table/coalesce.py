"""JSON batches that are bound for the same file become one table, and each gets its rows of it.

Much of what a table costs does not depend on its rows. Sharing one must change no answer, so it is
given up at the first doubt, and each batch is then prepared by itself.
"""

from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import TypeVar

import pyarrow as pa
import pyarrow.compute as pc

from ...config.output import OutputSettings
from ...errors import ClientError, InvalidRecordError
from ...records.base import Records
from ...records.json.records import JsonRecords
from ...records.json.to_table_arrow import read_with_arrow
from ...records.lines import Lines
from ...records.rejects import Rejects
from ...records.rows import Rows
from .base import TableFormat
from .chunks import MIXED_FRACTION, Prepare, TableChunk, TableSlice, json_converter

K = TypeVar("K")

_WORTH_SHARING = 2**13
"""Smaller groups do better waiting as text, as that gathers more of them."""


class _SameSchemaRecords(JsonRecords):
    def typed_rows(self, rejects: Rejects) -> Rows:
        """The exact reader would make text of a field whose type differs between the batches.

        An object that is always empty in one batch is text there, whatever the others put in it.
        """
        doubtful = any(map(_may_hold_empty_object, self.blocks))
        if doubtful or (rows := read_with_arrow(self.blocks, self.numbers)) is None:
            raise InvalidRecordError("the batches are not alike")
        return rows


def _may_hold_empty_object(lines: Lines) -> bool:
    return bool(pc.match_substring_regex(pa.scalar(lines.data, pa.binary()), r"\{\s*\}").as_py())


def may_share(settings: OutputSettings) -> bool:
    """Where columns are both checked and inferred, `_SameSchemaRecords` decides no type."""
    if settings.columns is None:
        return settings.column_names == "any"
    return settings.extra_fields != "append"


def share_table(
    groups: Mapping[K, Records], table: TableFormat, prepare: Prepare
) -> dict[K, TableSlice]:
    """A part for each of the groups that could share."""
    sharing = {
        key: records
        for key, records in groups.items()
        if isinstance(records, JsonRecords) and records.size > _WORTH_SHARING
    }
    if len(sharing) < 2:
        return {}
    counts = [len(records.numbers) for records in sharing.values()]
    ends = list(accumulate(counts, initial=0))
    texts = [b"".join(block.data for block in records.blocks) for records in sharing.values()]
    data = b"".join(texts)
    try:
        (whole,) = prepare(_SameSchemaRecords([Lines(data, range(1, ends[-1] + 1))]), Rejects())
    except ClientError as error:
        error.with_traceback(None)  # or a cycle would keep every body
        return {}
    if whole.layout.cells > len(data):  # no batch should pay for the columns of an unrelated one
        return {}
    if (
        whole.layout.names.clashes
        or whole.bound > table.room_for_row(whole.layout) // MIXED_FRACTION
    ):
        return {}
    sizes = _shares(whole.size, [records.size for records in sharing.values()])
    heights = _shares(whole.layout.height, counts)
    return {
        key: _part(whole, range(*span), height, size, text, prepare)
        for key, span, height, size, text in zip(
            sharing, pairwise(ends), heights, sizes, texts, strict=True
        )
    }


def _shares(total: int, weights: list[int]) -> list[int]:
    """Whole numbers in these proportions that add up to `total`."""
    ends = list(accumulate(weights, initial=0))
    return [total * end // ends[-1] - total * start // ends[-1] for start, end in pairwise(ends)]


def _part(
    whole: TableChunk, rows: range, height: int, size: int, text: bytes, prepare: Prepare
) -> TableSlice:
    layout = whole.layout.holding(height, whole.layout.largest, whole.layout.listed)
    return TableSlice(
        whole, rows, layout, size + len(text), Lines(text, rows), json_converter(prepare)
    )
