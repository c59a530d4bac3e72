"""Cuts CSV between rows, with the tokenizer that the service uses."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from email.utils import quote
from itertools import chain

from ..decoding.base import ReadContext
from ..decoding.csv.dialect import delimiter_name, from_parameters
from ..decoding.csv.reader import CsvReader
from ..decoding.csv.to_table import CellReader
from ..decoding.csv.tokenizer import Row, count_lines, tokenizer_for
from .batch import BatchSize, InputBatch, TextLines


class CsvRows(TextLines):
    """CSV, of which each batch repeats the title and the header."""

    def __init__(self, chunks: Iterable[bytes], parameters: Mapping[str, str]) -> None:
        """`parameters` are those of the media type, and name the delimiter."""
        self._seen: list[bytes] = []
        """The chunks that were read to find the header. Cutting starts with them again."""
        self._chunks = iter(chunks)
        super().__init__(chain(self._seen, self._chunks))
        self.content_type = _content_type(parameters)
        self._parameters = parameters
        self._dialect = from_parameters(parameters, ",")
        self._head = b""
        self._names: list[str] = []

    def batches(self, size: BatchSize) -> Iterator[InputBatch]:
        reader = CsvReader(self._dialect, ReadContext())
        if (block := next(reader.blocks(self._recording()), None)) is None:
            return
        start = block.start
        self._dialect = replace(self._dialect, delimiter=start.delimiter)
        self._names = list(start.names)
        head = b"".join(self._seen)[: start.offset]
        self._head = self._unambiguous_head(head, reader.header) if reader.header else head
        self.head_lines = start.line - 1
        if not self._dialect.header:
            # Send what the first rows showed, or the service would guess it anew for each batch.
            found = {
                "delimiter": delimiter_name(start.delimiter),
                "skiplines": str(self.head_lines),
                "cells": str(len(start.names)),
            }
            self.content_type = _content_type({**self._parameters, **found})
        self._text.skip(start.offset)
        yield from super().batches(size)

    def starts(self, data: bytes) -> list[int]:
        rows = tokenizer_for(self._dialect).rows(data, 1, final=True)
        cells = CellReader(self._dialect, self._names, keep_originals=False)
        return [row.start for row in cells.records_among(rows)]

    def body(self, data: bytes) -> list[bytes]:
        return [self._head, data]

    def count_lines(self, data: bytes) -> int:
        return count_lines(data)

    def _recording(self) -> Iterator[bytes]:
        for chunk in self._chunks:
            self._seen.append(chunk)
            yield chunk

    def _unambiguous_head(self, head: bytes, header: Row) -> bytes:
        """Rewrites the header so that the service need not judge it by each batch's first rows.

        It gets as many cells as the rows have, and a lone name gets quotes.
        """
        tokenizer, text = tokenizer_for(self._dialect), header.text
        delimiter = self._dialect.delimiter.encode()
        extra = len(tokenizer.cells(text)) - len(self._names)
        text = text.rpartition(tokenizer.separator)[0] if extra > 0 else text + delimiter * -extra
        if len(self._names) == 1 and self._dialect.quoted and b'"' not in text:
            text = b'"%b"' % text
        above, _, line_end = head.rpartition(header.text)
        return above + text + line_end

    def _whole_length(self, data: bytes, line: int, final: bool) -> int:
        tokenizer = tokenizer_for(self._dialect)
        plain = tokenizer.plain_length(data)
        if plain == len(data) or (plain > len(data) // 2 and not final):
            return plain
        rest = tokenizer.rows(data[plain:], line + count_lines(data[:plain]), final=final)
        return plain + max((row.end for row in rest), default=0)


def _content_type(parameters: Mapping[str, str]) -> str:
    return "text/csv" + "".join(f'; {name}="{quote(value)}"' for name, value in parameters.items())
