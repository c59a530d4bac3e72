"""The content of a queued delivery, in a form that can be sent again."""

from collections.abc import AsyncIterator
from functools import partial

import msgspec

from ...errors import NotQueuedError
from ...journal.database import Database
from ...journal.queue.reading import contents, items_of, prefixes_of
from ...journal.queue.rows import Item
from ...records.arrow.records import ArrowRecords
from ...records.base import Rejects
from ...threads import WorkQueue
from .content import Content, FilePart, StoredBytes, StoredLines, StoredTable, records_of, unpack
from .naming import STORED_PREFIX

_ARROW = "application/vnd.apache.arrow.stream"
_offload = WorkQueue()


async def download(database: Database, delivery: int) -> tuple[str, AsyncIterator[bytes]]:
    """Its media type and bytes. They end in an error if it lands or is cancelled meanwhile."""
    items, prefixes = await database.read(
        lambda t: (items_of(t, delivery), prefixes_of(t, delivery))
    )

    async def load(item: Item | None) -> Content:
        if not (item and (blocks := await database.read(partial(contents, page=[item])))):
            reason = "is not in the queue, which keeps only what has not landed"
            raise NotQueuedError(f"the content of the delivery {delivery:016x} {reason}")
        return await _offload(partial(unpack, blocks[item.position]))

    media_type = _media_type(await load(next(iter(items), None)))

    async def read() -> AsyncIterator[bytes]:
        for item in items:
            prefix = prefixes.get(item.partition, "") if len(prefixes) > 1 else STORED_PREFIX
            own_prefix = None if STORED_PREFIX in prefix else prefix
            yield await _offload(partial(_as_sent, await load(item), own_prefix, item is items[0]))

    return media_type, read()


def _media_type(content: Content) -> str:
    if isinstance(content, FilePart | StoredBytes):
        return "application/octet-stream"
    if isinstance(content, StoredLines) and content.field:
        return "text/plain"
    is_typed = isinstance(content, StoredTable) and not (content.untyped or content.texts)
    return _ARROW if is_typed else "application/x-ndjson"


def _as_sent(content: Content, prefix: str | None, is_first: bool) -> bytes:
    if isinstance(content, FilePart | StoredBytes) or (
        isinstance(content, StoredLines) and content.field
    ):
        return content.data
    parts = [records := records_of(content)]
    if isinstance(records, ArrowRecords):
        if _media_type(content) == _ARROW:
            messages = [records.table.schema] * is_first + records.table.to_batches()
            return b"".join(message.serialize() for message in messages)
        parts = [ArrowRecords(rows.table, rows.numbers) for rows in records.text_rows(Rejects())]
    blocks = [block for part in parts for block in part.json_lines(Rejects())]
    if prefix is None:
        return b"".join(block.data for block in blocks)
    start = msgspec.json.encode({"__destination": {"prefix": prefix}})[:-1]
    rests = (line.strip()[1:].lstrip() for block in blocks for line in block.values())
    return b"".join(start + b"," * (rest != b"}") + rest + b"\n" for rest in rests)
