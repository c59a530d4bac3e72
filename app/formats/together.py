"""JSON batches that are bound for the same file become one table, and each gets its rows of it.

Much of what a table costs does not depend on its rows. Sharing one must change no answer, so it is
given up at the first doubt, and each batch is then prepared by itself.
"""

from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import TypeVar

from ..config.destination import PoolSettings
from ..config.output import OutputSettings
from ..errors import RefusedError, UnfitError
from ..records.base import Records
from ..records.json_fast import fast_rows
from ..records.json_records import JsonRecords
from ..records.lines import Lines
from ..records.rejects import Rejects
from ..records.rows import Rows
from .table_pieces import Part, Prepare, TablePiece

K = TypeVar("K")

_WORTH_SHARING = 2**13
"""Smaller groups do better waiting as text, as that gathers more of them."""


class _Alike(JsonRecords):
    def typed_rows(self, rejects: Rejects) -> Rows:
        """The exact reader would make text of a field whose type differs between the batches."""
        if (rows := fast_rows(self.blocks, self.numbers)) is None:
            raise UnfitError("the batches are not alike")
        return rows


def may_share(settings: OutputSettings) -> bool:
    """Where columns are both checked and inferred, `_Alike` has no say in their types."""
    if isinstance(settings, PoolSettings) and not settings.merges_batches:
        return False
    if settings.columns is None:
        return settings.column_names == "any"
    return settings.extra_fields != "append"


def share_table(groups: Mapping[K, Records], prepare: Prepare) -> dict[K, Part]:
    """A part for each of the groups that could share."""
    sharing = {
        key: records
        for key, records in groups.items()
        if isinstance(records, JsonRecords) and records.size > _WORTH_SHARING
    }
    if len(sharing) < 2:
        return {}
    ends = list(accumulate((len(records.numbers) for records in sharing.values()), initial=0))
    data = b"".join(block.data for records in sharing.values() for block in records.blocks)
    try:
        (whole,) = prepare(_Alike([Lines(data, range(1, ends[-1] + 1))]), Rejects())
    except RefusedError:
        return {}
    if whole.layout.cells > len(data):  # no batch should pay for the columns of an unrelated one
        return {}
    return {key: _part(whole, *span) for key, span in zip(sharing, pairwise(ends), strict=True)}


def _part(whole: TablePiece, start: int, end: int) -> Part:
    layout, count = whole.layout, whole.count

    def share(total: int) -> int:
        return total * end // count - total * start // count

    own = layout.holding(share(layout.height), layout.largest, layout.listed)
    return Part(whole, range(start, end), own, share(whole.size))
