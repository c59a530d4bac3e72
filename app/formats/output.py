"""Puts a destination's format, columns and wrappers together."""

from collections.abc import Callable, Mapping
from typing import Any

from ..columns import conform, conform_together
from ..config.output import OutputSettings
from ..records.base import Records
from ..records.rejects import Rejects
from .avro import Avro
from .base import Content, Format, Piece
from .csv import Csv
from .json import JsonArray, Ndjson
from .parquet import Parquet
from .postponing import Postponer
from .table_format import TableFormat
from .table_pieces import TablePiece
from .text import Bytes, Text
from .together import K, may_share, share_table
from .wrappers import wrappers_for

_FORMATS: dict[str, Callable[[OutputSettings, int], Format[Any]]] = {
    "ndjson": Ndjson,
    "json": JsonArray,
    "csv": Csv,
    "parquet": Parquet,
    "avro": Avro,
    "text": Text,
    "bytes": Bytes,
}


class Output:
    def __init__(self, settings: OutputSettings) -> None:
        self._rules = settings
        self._wrappers = wrappers_for(settings)
        limit = settings.max_object_bytes
        for wrapper in reversed(self._wrappers):
            limit = wrapper.inner_limit(limit)
        self.format = _FORMATS[settings.format](settings, limit)
        self.extension = self.format.extension + "".join(w.extension for w in self._wrappers)
        if settings.extension is not None:
            self.extension = settings.extension and "." + settings.extension.removeprefix(".")
        checked = settings.columns is not None or settings.column_names != "any"
        self.is_light = not self.format.tabular and not checked
        """Whether preparing costs little more than a pass over the bytes."""
        self.shares_tables = self.format.tabular and may_share(settings)
        self._postponer = None
        if isinstance(self.format, TableFormat):
            self._postponer = Postponer(settings, self.format, self._prepare_now)

    def shaped(self, groups: dict[str, Records]) -> dict[str, Records]:
        """A batch's groups, after the part of `prepare` that is cheaper for all of them at once."""
        return conform_together(groups, self._rules)

    def prepare(self, records: Records, rejects: Rejects) -> list[Piece]:
        if self._postponer:
            return [*self._postponer.prepare(records, rejects)]
        return self._prepare_now(records, rejects)

    def cells_of(self, pieces: list[Piece]) -> int:
        """How many cells, empty ones included, were built for these pieces alone."""
        return sum(piece.cells for piece in pieces if isinstance(piece, TablePiece))

    def prepare_together(self, groups: Mapping[K, Records]) -> Mapping[K, Piece]:
        """Only if `shares_tables`. The groups that it leaves out still need `prepare`."""
        return share_table(groups, self._prepare_now)

    def _prepare_now(self, records: Records, rejects: Rejects) -> list[Any]:
        records = conform(records, self._rules, rejects)
        return [piece for piece in self.format.prepare(records, rejects) if piece.count]

    def wrap(self, content: Content, name: str) -> Content:
        for wrapper in self._wrappers:
            content = wrapper.wrap(content, name)
        return content
