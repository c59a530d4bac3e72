"""Files with a record a line, and files that cannot be cut."""

import io
from collections.abc import Iterable, Iterator
from itertools import accumulate

from ..decoding.registry import Decoder
from ..decoding.text_input import TextWindow
from ..errors import TooLargeError
from .batch import LONGEST_RECORD, BatchSize, InputBatch, InputLayout, cut


class TextLines(InputLayout):
    """Text, of which every line is a record."""

    content_type = "text/plain"
    _counts_blanks = True

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._text = TextWindow(chunks)

    def batches(self, size: BatchSize) -> Iterator[InputBatch]:
        return cut(self, self._text, size, _whole_lines)

    def starts(self, data: bytes) -> list[int]:
        lines = io.BytesIO(data).readlines()
        offsets = accumulate(map(len, lines), initial=0)
        return [
            at
            for line, at in zip(lines, offsets, strict=False)
            if line.strip() or self._counts_blanks
        ]


class JsonLines(TextLines):
    """NDJSON, in which a blank line is not a record."""

    content_type = "application/x-ndjson"
    _counts_blanks = False


def _whole_lines(data: bytes, _: int, final: bool) -> int:
    return len(data) if final else data.rfind(b"\n") + 1


class Document(InputLayout):
    """A file that is sent whole: one JSON object or envelope, bytes, Parquet or Avro."""

    def __init__(self, chunks: Iterable[bytes], decoder: Decoder) -> None:
        self.content_type, self.is_binary = decoder.media_types[0], decoder.is_binary
        self._chunks = chunks

    def batches(self, size: BatchSize) -> Iterator[InputBatch]:
        limit = max(size(), LONGEST_RECORD)
        held = io.BytesIO()
        for chunk in self._chunks:
            held.write(chunk)
            if held.tell() > limit:
                raise TooLargeError(
                    f"the file cannot be cut between records, and is longer than {limit >> 20} "
                    "MiB; check --format, or raise --batch-size and the service's maxBodyBytes"
                )
        if data := held.getvalue():
            yield InputBatch(self, data, 1, range(1, self.count_lines(data) + 1))

    def starts(self, data: bytes) -> list[int]:
        return []
