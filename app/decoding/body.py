"""A request body: a file that is read to its end, and whose blocks are joined into one batch."""

import threading
from collections.abc import Iterable, Sequence

from ..config.columns import Column
from ..records.base import MAX_PREFIXES, Records, Rejects
from ..records.json.records import LineRecords
from ..units import MIB
from .base import DEFAULT_SETTINGS, ReadContext, RecordBlock, too_many_prefixes
from .registry import decoder_for

_NEVER = threading.Event()
"""A body is decoded even if its client disconnects. One event for all saves 2 µs a request."""


def decode_body(
    chunks: Iterable[bytes],
    content_type: str,
    prefix: str = "",
    rejects: Rejects | None = None,
    *,
    columns: Sequence[Column] | None = None,
    keep_originals: bool = False,
    max_bytes: int = 64 * MIB,
) -> dict[str, Records]:
    """The body's records by prefix. `ReadContext` describes the arguments."""
    decoder, parameters = decoder_for(content_type)
    # The arguments are positional, as keywords would slow a small body measurably.
    common = DEFAULT_SETTINGS, lambda: prefix, columns, keep_originals, rejects or Rejects()
    context = ReadContext(*common, "body", parameters, max_bytes, _NEVER)
    return join_blocks(decoder.read(chunks, context))


def join_blocks(blocks: Iterable[RecordBlock]) -> dict[str, Records]:
    """The records of all the blocks, by prefix. Only JSON and text give a body several blocks."""
    groups: dict[str, Records] = {}
    for block in blocks:
        if not groups:
            groups = block.groups
            continue
        for prefix, records in block.groups.items():
            add_group(groups, prefix, records)
    return groups


def add_group(groups: dict[str, Records], prefix: str, records: Records) -> None:
    """Appends lines of JSON or text to those that have the same prefix."""
    if (earlier := groups.setdefault(prefix, records)) is not records:
        assert isinstance(earlier, LineRecords)
        assert isinstance(records, LineRecords)
        earlier.extend(records)
    elif len(groups) > MAX_PREFIXES:
        raise too_many_prefixes(records.numbers[0])
