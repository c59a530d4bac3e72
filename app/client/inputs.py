"""A file to send: what its name says of it, and its bytes once unpacked and in UTF-8.

The readers of compressed data and CSV are imported on use, as they are slow to load.
"""

import io
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO

from ..compression.endings import COMPRESSIONS
from ..decoding.text_input import read_text, with_line_feeds
from ..errors import ConfigError
from .batch import MIB, InputLayout
from .json_text import json_layout
from .lines import Document, TextLines

FORMATS = ("ndjson", "json", "csv", "tsv", "text", "bytes")

_ENDINGS = {
    ".ndjson": "ndjson",
    ".jsonl": "ndjson",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".txt": "text",
    ".log": "text",
}


@dataclass(frozen=True)
class InputFormat:
    """How to read every file; None leaves it to the file's name."""

    format: str | None = None
    packing: str | None = None
    charset: str | None = None
    csv: Mapping[str, str] = field(default_factory=dict)
    """Parameters of the media type text/csv."""


class Input:
    def __init__(self, given: str, reading: InputFormat) -> None:
        """Raises `ConfigError` if it cannot be sent. `-` is standard input."""
        self._path = path = None if given == "-" else Path(given)
        if not (path or sys.stdin):
            raise ConfigError("standard input is closed")
        self._reading = reading
        self.label = given if path else "standard input"
        self.size = _size_of(path) if path else None
        # A record of bytes is the file as it is.
        packed = (
            COMPRESSIONS.get(path.suffix.lower()) if path and reading.format != "bytes" else None
        )
        self.name = (path.stem if packed else path.name) if path else "stdin"
        """Without its folder and the ending of its compression."""
        format_ = reading.format or (
            _ENDINGS.get(Path(self.name).suffix.lower()) if path else "json"
        )
        if format_ is None:
            raise ConfigError(f"{given}: its name does not tell its format; use --format")
        if reading.csv and format_ not in ("csv", "tsv"):
            raise ConfigError(f"{self.label}: options for CSV need a .csv file or --format csv")
        self._format = format_
        self._packing = reading.packing or packed or "none"
        if self._packing == "zip" and self.size is None:
            raise ConfigError(f"{self.label}: a zip archive cannot be read from a pipe")

    @contextmanager
    def open(self) -> Iterator[tuple[InputLayout, IO[bytes]]]:
        """Also gives the file itself, whose position shows how far the reading is."""
        with (
            io.FileIO(self._path or sys.stdin.fileno(), closefd=bool(self._path)) as file,
            open(file.fileno(), "rb", closefd=False) as view,  # a decompressor may close this
        ):
            yield self._layout(self._unpacked(view)), file

    def _unpacked(self, file: IO[bytes]) -> Iterator[bytes]:
        if self._packing == "none":
            return iter(partial(file.read, MIB), b"")
        if self._packing == "zip":
            from ..compression.unzip import unzip

            return unzip(file)
        from ..compression.reading import decompress

        return decompress(self._packing, file)

    def _layout(self, chunks: Iterator[bytes]) -> InputLayout:
        if self._format == "bytes":
            return Document(chunks, "application/octet-stream")
        text = read_text(chunks, self._reading.charset, "send")
        if self._format in ("csv", "tsv"):
            from .csv_rows import CsvRows

            usual = "tab" if self._format == "tsv" else "comma"
            return CsvRows(text, {"delimiter": usual, **self._reading.csv})
        if self._format == "text":
            return TextLines(with_line_feeds(text, is_json=False))
        return json_layout(text, named_lines=self._format == "ndjson")


def _size_of(path: Path) -> int | None:
    """None for a pipe, which must be opened only once."""
    try:
        if path.is_fifo() or path.is_char_device():
            return None
        with path.open("rb") as file:
            return file.seek(0, io.SEEK_END)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
