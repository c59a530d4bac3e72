"""Files with a record a line, and files that cannot be cut."""

import io
from collections.abc import Iterable, Iterator
from itertools import accumulate

from ..decoding.text_input import TextWindow
from .batch import LONGEST_RECORD, BatchSize, InputBatch, InputLayout, cut, too_long


class TextLines(InputLayout):
    content_type = "text/plain"

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._text = TextWindow(chunks)

    def batches(self, size: BatchSize) -> Iterator[InputBatch]:
        return cut(self, self._text, size, _whole_lines)

    def starts(self, data: bytes) -> list[int]:
        lines = io.BytesIO(data).readlines()
        offsets = accumulate(map(len, lines), initial=0)
        return [at for line, at in zip(lines, offsets, strict=False) if self._is_record(line)]

    def _is_record(self, line: bytes) -> bool:
        return True


class JsonLines(TextLines):
    content_type = "application/x-ndjson"

    def _is_record(self, line: bytes) -> bool:
        return not line.isspace()


def _whole_lines(data: bytes, _: int, final: bool) -> int:
    return len(data) if final else data.rfind(b"\n") + 1


class Document(InputLayout):
    """One JSON object or envelope, or bytes."""

    def __init__(self, chunks: Iterable[bytes], content_type: str) -> None:
        self.content_type = content_type
        self._chunks = chunks

    def batches(self, size: BatchSize) -> Iterator[InputBatch]:
        limit = max(size(), LONGEST_RECORD)
        held = io.BytesIO()
        for chunk in self._chunks:
            held.write(chunk)
            if held.tell() > limit:
                raise too_long("the file cannot be cut between records, and", limit)
        if data := held.getvalue():
            yield InputBatch(self, data, 1, range(1, self.count_lines(data) + 1))

    def starts(self, data: bytes) -> list[int]:
        return []
