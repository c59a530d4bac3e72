"""The bytes of a queue's blocks: records as they were decoded, or part of a whole file.

They are stored, so every later release must read them. A block is one of the structs below as
MessagePack, after a byte that says whether zstd has compressed it.
"""

import threading
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import compress, groupby

import msgspec
import pyarrow as pa
import zstandard

from ...records.arrow.records import ArrowRecords
from ...records.base import Lines, Records, Rejects
from ...records.json.records import JsonRecords
from ...records.raw import BytesRecord, TextRecords
from ...schema.validated_json import ValidatedJson
from ...units import KIB

_PLAIN, _ZSTD = b"\x00", b"\x01"
_COMPRESSED_FROM = 4 * KIB


class _Stored(msgspec.Struct, array_like=True):
    count: int


class FilePart(_Stored, tag="file"):
    """Consecutive bytes of a whole file."""

    data: bytes


class StoredBytes(_Stored, tag="bytes"):
    """The one record of an `application/octet-stream` batch."""

    data: bytes


class StoredLines(_Stored, tag="lines"):
    """JSON objects or, with `field`, lines of text."""

    data: bytes
    field: str | None = None
    sent: bytes | None = None
    """The records as they arrived, separated by NUL bytes, if the format writes those."""


class StoredTable(_Stored, tag="table"):
    """`ArrowRecords`, whose tables are Arrow IPC streams."""

    table: bytes
    untyped: bool
    texts: bytes | None
    sent: bytes | None


class StoredChecked(_Stored, tag="checked"):
    """JSON from a source that has `columns`, which give its fields their types."""

    lines: StoredLines
    tables: list[StoredTable]
    declared: list[str]


Content = FilePart | StoredBytes | StoredLines | StoredTable | StoredChecked
_encode, _decode = msgspec.msgpack.encode, msgspec.msgpack.Decoder(Content).decode


class _Zstd(threading.local):
    def __init__(self) -> None:
        self.compress = zstandard.ZstdCompressor(level=1, write_checksum=True).compress
        self.decompress = zstandard.ZstdDecompressor().decompress


_zstd = _Zstd()


def pack(content: Content) -> tuple[bytes, int]:
    """The block, and its size before compression."""
    data = _encode(content)
    size = len(content.data) if isinstance(content, FilePart) else len(data)
    return (_PLAIN + data if size < _COMPRESSED_FROM else _ZSTD + _zstd.compress(data)), size


def unpack(block: bytes) -> Content:
    data = memoryview(block)[1:]
    content: Content = _decode(_zstd.decompress(data) if block.startswith(_ZSTD) else data)
    return content


def contents_of(records: Records, rejected: Collection[int], *, originals: bool) -> list[Content]:
    """Parts of about 1 MiB, without the records that have the numbers `rejected`.

    With `originals`, each record's bytes as they arrived are kept too.
    """
    if isinstance(records, ArrowRecords):
        return [_table(block) for block in _rows_without(records, rejected).blocks()]
    if isinstance(records, BytesRecord):
        return [StoredBytes(1, data) for (data,), _ in records.originals(Rejects()) if not rejected]
    field = records.field if isinstance(records, TextRecords) else None
    blocks = records.blocks if isinstance(records, TextRecords) else records.json_lines(Rejects())
    sent = None
    if originals and not field:
        sent = iter([value for values, _ in records.originals(Rejects()) for value in values])
    lines = [_lines(block, field, sent, rejected) for block in blocks]
    if not isinstance(records, ValidatedJson):
        return [each for each in lines if each.count]
    tables = [_table(_rows_without(part, rejected)) for part in records.converted]
    if not (lines := [each for each in lines if each.count]):
        return []
    joined = _joined(lines)
    return [StoredChecked(joined.count, joined, tables, list(records.declared))]


def empty_content(records: Records) -> Content:
    """For a batch that makes a file with no records. A table keeps its columns."""
    return _table(records) if isinstance(records, ArrowRecords) else StoredLines(0, b"")


def merged(contents: Iterable[Content]) -> Iterator[Content]:
    """Joins neighbours that are lines of one kind, as converting has a cost for each call."""

    def kind(content: Content) -> object:
        is_lines = isinstance(content, StoredLines)
        return isinstance(content, StoredLines) and (is_lines, content.field, content.sent is None)

    for is_lines, group in groupby(contents, kind):
        if is_lines:
            yield _joined([each for each in group if isinstance(each, StoredLines)])
        else:
            yield from group


def records_of(content: StoredBytes | StoredLines | StoredTable | StoredChecked) -> Records:
    if isinstance(content, StoredBytes):
        return BytesRecord(content.data)
    if isinstance(content, StoredTable):
        return _arrow_records(content, 1)
    if isinstance(content, StoredLines):
        blocks = [Lines(content.data, range(1, content.count + 1))] if content.count else []
        if content.field:
            return TextRecords(blocks, content.field)
        return JsonRecords(blocks, None if content.sent is None else [content.sent])
    source, converted, first = records_of(content.lines), [], 1
    for table in content.tables:
        converted.append(_arrow_records(table, first))
        first += table.count
    return ValidatedJson(source, source.json_lines(Rejects()), converted, content.declared, None)


def _lines(
    block: Lines, field: str | None, sent: Iterator[bytes] | None, rejected: Collection[int]
) -> StoredLines:
    own = None if sent is None else [next(sent) for _ in block.numbers]
    if rejected and not all(kept := [number not in rejected for number in block.numbers]):
        block = Lines.of(list(compress(block.values(), kept)), range(sum(kept)))
        own = own and list(compress(own, kept))
    return StoredLines(block.count, block.data, field, None if own is None else b"\0".join(own))


def _joined(parts: Sequence[StoredLines]) -> StoredLines:
    sent = None if parts[0].sent is None else b"\0".join(part.sent or b"" for part in parts)
    data = b"".join(part.data for part in parts)
    return StoredLines(sum(part.count for part in parts), data, parts[0].field, sent)


def _rows_without(records: ArrowRecords, rejected: Collection[int]) -> ArrowRecords:
    if not rejected:
        return records
    kept = [index for index, number in enumerate(records.numbers) if number not in rejected]
    return records.take(pa.array(kept, pa.uint32()))


def _table(records: ArrowRecords) -> StoredTable:
    texts = _to_ipc(pa.table(dict(records.texts))) if records.texts else None
    sent = None if records.sent is None else _to_ipc(pa.table({"sent": records.sent}))
    return StoredTable(len(records.numbers), _to_ipc(records.table), records.untyped, texts, sent)


def _arrow_records(stored: StoredTable, first: int) -> ArrowRecords:
    numbers = range(first, first + stored.count)
    records = ArrowRecords(_from_ipc(stored.table), numbers, stored.untyped)
    if stored.texts:
        texts = _from_ipc(stored.texts)
        records = replace(records, texts=dict(zip(texts.column_names, texts.columns, strict=True)))
    return replace(records, sent=_from_ipc(stored.sent)[0]) if stored.sent else records


def _to_ipc(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    data: bytes = sink.getvalue().to_pybytes()
    return data


def _from_ipc(data: bytes) -> pa.Table:
    options = pa.ipc.IpcReadOptions(use_threads=False)
    return pa.ipc.open_stream(data, options=options).read_all()
