"""CSV, cut between rows by the service's own grammar. Each batch repeats the top of the file."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from email.utils import quote
from itertools import chain

from ..decoding.csv_cells import CellReader
from ..decoding.csv_dialect import delimiter_name, from_parameters
from ..decoding.csv_grammar import count_lines, grammar_for
from ..decoding.csv_reader import CsvReader, Position
from ..decoding.text_window import TextWindow
from ..records.rejects import Rejects
from .batch import Batch, BatchSize, Layout, cut


class CsvRows(Layout):
    def __init__(self, chunks: Iterable[bytes], parameters: Mapping[str, str]) -> None:
        """`parameters` are those of the media type, and name the delimiter."""
        self.content_type = _content_type(parameters)
        self._parameters = parameters
        self._dialect = from_parameters(parameters, ",")
        self._chunks = iter(chunks)
        self._head = b""
        self._names: list[str] = []

    def batches(self, size: BatchSize) -> Iterator[Batch]:
        seen: list[bytes] = []
        if (start := self._first_row(seen)) is None:
            return
        self._dialect = replace(self._dialect, delimiter=start.delimiter)
        self._names = list(start.names)
        self._head = self._beyond_doubt(b"".join(seen)[: start.offset])
        self.head_lines = start.line - 1
        if not self._dialect.header:
            self.content_type = _content_type({**self._parameters, **_settled(start)})
        text = TextWindow(chain(seen, self._chunks), None, 0, growing=False)
        text.skip(start.offset)
        yield from cut(self, text, size, self._whole_rows)

    def starts(self, data: bytes) -> list[int]:
        rows = grammar_for(self._dialect).rows(data, 1, final=True)
        cells = CellReader(self._dialect, self._names, keep_originals=False)
        return [row.start for row in cells.records_among(rows)]

    def body(self, data: bytes) -> list[bytes]:
        return [self._head, data]

    def count_lines(self, data: bytes) -> int:
        return count_lines(data)

    def _first_row(self, seen: list[bytes]) -> Position | None:
        """Reads past any title and header, noting in `seen` the chunks that this took."""

        def noted() -> Iterator[bytes]:
            for chunk in self._chunks:
                seen.append(chunk)
                yield chunk

        block = next(CsvReader(self._dialect, Rejects(sys.maxsize)).blocks(noted()), None)
        return block.start if block else None

    def _beyond_doubt(self, head: bytes) -> bytes:
        """Quotes a lone header cell, or the service would seek a delimiter in each batch's rows."""
        name = self._names[0].encode()
        is_lone = name and len(self._names) == 1 and self._dialect.header
        if not (is_lone and self._dialect.quoted) or b'"' in name:
            return head
        above, _, below = head.rpartition(name)
        return head if b'"' in below else b'%b"%b"%b' % (above, name, below)

    def _whole_rows(self, data: bytes, line: int, final: bool) -> int:
        grammar = grammar_for(self._dialect)
        plain = grammar.plain_length(data)
        if plain == len(data) or (plain > len(data) // 2 and not final):
            return plain
        rest = grammar.rows(data[plain:], line + count_lines(data[:plain]), final=final)
        return plain + max((row.end for row in rest), default=0)


def _settled(start: Position) -> dict[str, str]:
    """What the file's top showed, so that no batch is judged by its own first rows."""
    return {
        "delimiter": delimiter_name(start.delimiter),
        "skiplines": str(start.line - 1),
        "cells": str(len(start.names)),
    }


def _content_type(parameters: Mapping[str, str]) -> str:
    return "text/csv" + "".join(f'; {name}="{quote(value)}"' for name, value in parameters.items())
