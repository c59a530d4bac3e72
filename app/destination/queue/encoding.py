"""Turns pages of stored records into the bytes of one file, before its compression."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import pyarrow as pa

from ...errors import ClientError, InvalidRecordError
from ...formats.base import FileWriter
from ...formats.lines import LineFormat
from ...formats.pipeline import OutputPipeline
from ...formats.table.base import TableFormat, written_type
from ...formats.table.chunks import TableChunk
from ...formats.table.encoder import FilePlan
from ...formats.table.widening import WideningColumns
from ...records.base import Records, Rejects
from ...records.json.records import JsonRecords
from ...templates import FileInfo
from .content import Content, FilePart, merged, records_of, unpack
from .pages import Page


class UnfitError(InvalidRecordError):
    """Stored data that the present settings refuse. Its message quotes no record."""

    @classmethod
    def of(cls, delivery: int, what: str) -> "UnfitError":
        advice = "Change them back, or download and cancel it"
        return cls(f"the delivery {delivery:016x} {what}, as the settings have changed. {advice}")


@dataclass
class PreparedPage:
    """A page's records as the chunks of a format."""

    chunks: list[Any]
    no_records: Records | None = None
    """For a batch that has none: it may still name the columns."""


def prepare_page(output: OutputPipeline, page: Page, blocks: Mapping[int, bytes]) -> PreparedPage:
    """Thread-safe. Records that cannot be converted together are converted item by item."""
    own = [
        (item.delivery, unpack(blocks[item.position]))
        for item in page.items
        if item.position in blocks
    ]
    if own and not page.records:
        return PreparedPage([], _records(*own[0]))
    try:
        chunks = [c for each in merged(c for _, c in own) for c in _prepare(output, 0, each)]
    except ClientError:
        chunks = [chunk for delivery, each in own for chunk in _prepare(output, delivery, each)]
    return PreparedPage(
        _joined(list(_between(output, chunks, page.skip, page.skip + page.records)))
    )


class RecordEncoder:
    """Writes one file, as long as all records fit the columns that it was started with.

    After that it only widens `columns`, so that the next encoder can write them all.
    """

    def __init__(
        self, output: OutputPipeline, file: FileInfo, plan: FilePlan, columns: WideningColumns
    ) -> None:
        self.has_new_columns = False
        self._output, self._file, self._plan, self._columns = output, file, plan, columns
        self._writer: FileWriter[Any] | None = None
        self._no_records: Records = JsonRecords([])

    def write(self, page: PreparedPage) -> list[bytes]:
        format_, columns = self._output.format, self._columns
        self._no_records = page.no_records or self._no_records
        if isinstance(format_, TableFormat):
            changes = [columns.add(chunk.schema) for chunk in page.chunks]
            self.has_new_columns |= bool(self._writer) and any(changes)
            if self.has_new_columns or not page.chunks:
                return []
            writer = self._writer or format_.writer(written_type(columns.dtype), self._plan)
            parts = (
                rows for c in page.chunks for array in c.arrays for rows in columns.cast(array)
            )
        elif page.chunks:
            assert isinstance(format_, LineFormat)
            writer, parts = self._writer or format_.writer(self._file), (c for c in page.chunks)
        else:
            return []
        self._writer = writer
        return [data for part in parts for data in writer.write(part)]

    def finish(self) -> list[bytes]:
        if self._writer:
            return self._writer.finish()
        return self._output.empty_file(self._no_records, self._file).parts


def _records(delivery: int, content: Content) -> Records:
    if isinstance(content, FilePart):
        raise UnfitError.of(delivery, "is a whole file, and the destination takes records")
    return records_of(content)


def _prepare(output: OutputPipeline, delivery: int, content: Content) -> list[Any]:
    records = _records(delivery, content)
    try:
        return output.prepare_now(records, Rejects())
    except ClientError:
        raise UnfitError.of(delivery, "has a record that is refused now") from None


def _between(output: OutputPipeline, chunks: Sequence[Any], start: int, end: int) -> Iterator[Any]:
    """The records from `start`, counted from 0, and before `end`."""
    for chunk in chunks:
        count = chunk.count
        if start <= 0 and count <= end:
            yield chunk
        elif max(start, 0) < min(end, count):
            yield from output.format.part_of(chunk, max(start, 0), min(end, count))
        start, end = start - count, end - count


def _joined(chunks: list[Any]) -> list[Any]:
    """Small tables of one type become one, as each array takes a kilobyte for each column."""
    if len(chunks) < 2 or not isinstance(chunks[0], TableChunk):
        return chunks
    joined = []
    for _, group in groupby(chunks, lambda chunk: (chunk.schema.dtype, chunk.schema.integers)):
        first, *others = group
        arrays = [array for chunk in (first, *others) for array in chunk.arrays]
        joined.append(replace(first, arrays=[pa.concat_arrays(arrays)]) if others else first)
    return joined
