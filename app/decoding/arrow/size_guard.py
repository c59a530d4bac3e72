"""Walks the messages of an Arrow IPC stream, to learn what it unpacks to before Arrow does.

Arrow allocates whatever size a compressed buffer claims, and pyarrow does not show the claim.
Field numbers are those of the format's Message.fbs.
"""

import struct
from collections.abc import Iterator

from ...errors import MalformedError, TooLargeError, UnsupportedError
from ...records.limits import expect_memory
from ...units import MIB, show_size

_CONTINUATION = b"\xff\xff\xff\xff"
_HEADER_TYPE, _HEADER, _BODY_LENGTH = 1, 2, 3
_DICTIONARY_BATCH, _RECORD_BATCH = 2, 3
_DICTIONARY_DATA = 1
_BUFFERS, _COMPRESSION = 2, 3
_BUFFER_BYTES = 16
_MAX_METADATA, _SCHEMA_GROWTH = 16 * MIB, 16


class _Table:
    """A table of a FlatBuffer. Reading outside the data raises `struct.error`."""

    def __init__(self, data: bytes, reference: int) -> None:
        self._data = data
        self._start = reference + self._read("<I", reference)
        self._fields = self._start - self._read("<i", self._start)

    def has(self, field: int) -> bool:
        return self._position(field) != self._start

    def number(self, field: int, code: str) -> int:
        return self._read(code, self._position(field)) if self.has(field) else 0

    def table(self, field: int) -> "_Table":
        return _Table(self._data, self._position(field))

    def pairs(self, field: int) -> Iterator[tuple[int, int]]:
        if not self.has(field):
            return iter(())
        start = self._position(field) + self.number(field, "<I")
        end = start + 4 + _BUFFER_BYTES * self._read("<I", start)
        return struct.iter_unpack("<qq", self._data[start + 4 : end])

    def _position(self, field: int) -> int:
        slot = 4 + 2 * field
        present = slot < self._read("<H", self._fields)
        return self._start + (self._read("<H", self._fields + slot) if present else 0)

    def _read(self, code: str, position: int) -> int:
        if position < 0:
            raise struct.error
        return int(struct.unpack_from(code, self._data, position)[0])


def unpacked_size(stream: bytes) -> int:
    """The size of all the stream's buffers once decompressed. Refuses one that is not whole."""
    if stream.startswith(b"ARROW1"):
        raise MalformedError("the body is an Arrow file; send the stream format (ipc.new_stream)")
    if not stream.startswith(_CONTINUATION[: len(stream)]):
        raise MalformedError("the body is not an Arrow IPC stream")
    try:
        return sum(_message_sizes(stream))
    except struct.error:
        raise MalformedError(
            "the Arrow stream is cut off or damaged; close its writer before sending it"
        ) from None


def _message_sizes(stream: bytes) -> Iterator[int]:
    start = 0
    while True:
        marker, length = struct.unpack_from("<4sI", stream, start)
        if marker != _CONTINUATION:
            raise struct.error
        start += 8 + length
        if not length:
            break
        _check_metadata(length, len(stream) - start)
        metadata = stream[start - length : start]
        message = _Table(metadata, 0)
        end = start + message.number(_BODY_LENGTH, "<Q")
        message_type = message.number(_HEADER_TYPE, "<B")
        if message_type in (_DICTIONARY_BATCH, _RECORD_BATCH):
            if b"ARROW:experimental_compression" in metadata:
                raise UnsupportedError("the Arrow stream uses compression from before Arrow 1.0")
            header = message.table(_HEADER)
            batch = header if message_type == _RECORD_BATCH else header.table(_DICTIONARY_DATA)
            yield from _buffer_sizes(batch, memoryview(stream)[start:end])
        start = end
    if start < len(stream):
        raise MalformedError("the body goes on after the end of the Arrow stream; send one stream")


def _check_metadata(length: int, left: int) -> None:
    """Limits a message's metadata, as Arrow builds a whole schema before we can count columns."""
    if left < 0:
        raise struct.error
    if length > _MAX_METADATA:
        limit = show_size(_MAX_METADATA)
        raise TooLargeError(f"the Arrow schema is larger than {limit}; send fewer columns")
    expect_memory(working=_SCHEMA_GROWTH * length)


def _buffer_sizes(batch: _Table, body: memoryview) -> Iterator[int]:
    compressed = batch.has(_COMPRESSION)
    for offset, length in batch.pairs(_BUFFERS):
        if offset < 0 or length < 0:
            raise struct.error
        claimed = struct.unpack_from("<q", body, offset)[0] if compressed and length else -1
        yield length if claimed < 0 else claimed  # -1 marks a buffer that was left as it is
