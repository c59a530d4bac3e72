"""A file to send: its format, judged by its name, and its bytes, decompressed and in UTF-8."""

import io
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO

from ..compression.endings import COMPRESSIONS
from ..decoding.registry import BY_ENDING, BY_NAME
from ..decoding.text_input import read_text, with_line_feeds
from ..errors import ConfigError
from ..units import MIB
from .batch import Document, InputLayout, TextLines, json_layout

FORMATS = ("ndjson", "json", "csv", "tsv", "text", "bytes", "parquet", "avro")


@dataclass
class Input:
    """One file, or `-` for standard input. An option that is None is left to the file's name."""

    given: str
    format: str | None = None
    compression: str | None = None
    charset: str | None = None
    csv: Mapping[str, str] = field(default_factory=dict)
    """Parameters of the media type text/csv."""

    def __post_init__(self) -> None:
        """Raises `ConfigError` if it cannot be sent."""
        self._path = path = None if self.given == "-" else Path(self.given)
        if not (path or sys.stdin):
            raise ConfigError("standard input is closed")
        self.label = self.given if path else "standard input"
        self.size = _size_of(path) if path else None
        ending = path.suffix.lower() if path else ""
        # The bytes format sends a compressed file as it is.
        compression = None if self.format == "bytes" else COMPRESSIONS.get(ending)
        self.name = (path.stem if compression else path.name) if path else "stdin"
        """The file's name, without its folder and the ending of its compression."""
        by_name = BY_ENDING.get(Path(self.name).suffix.lower()) if path else BY_NAME["json"]
        if not (decoder := BY_NAME[self.format] if self.format else by_name):
            raise ConfigError(f"{self.given}: its name does not tell its format; use --format")
        if self.csv and decoder.name not in ("csv", "tsv"):
            raise ConfigError(f"{self.label}: options for CSV need a .csv file or --format csv")
        self._decoder = decoder
        self._compression = self.compression or compression or "none"
        if self._compression == "zip" and self.size is None:
            raise ConfigError(f"{self.label}: a zip archive cannot be read from a pipe")

    @contextmanager
    def open(self) -> Iterator[tuple[InputLayout, IO[bytes]]]:
        """Also gives the file itself, whose position shows how much has been read."""
        with (
            io.FileIO(self._path or sys.stdin.fileno(), closefd=bool(self._path)) as file,
            open(file.fileno(), "rb", closefd=False) as view,  # a decompressor may close this
        ):
            yield self._layout(self._unpacked(view)), file

    def _unpacked(self, file: IO[bytes]) -> Iterator[bytes]:
        if self._compression == "none":
            return iter(partial(file.read, MIB), b"")
        from ..compression.reading import decompress  # slow to load

        return decompress(self._compression, file)

    def _layout(self, chunks: Iterator[bytes]) -> InputLayout:
        if self._decoder.is_binary:
            return Document(chunks, self._decoder)
        text = read_text(chunks, self.charset, "send")
        if self._decoder.name in ("csv", "tsv"):
            from .csv_rows import CsvRows  # slow to load

            usual = "tab" if self._decoder.name == "tsv" else "comma"
            return CsvRows(text, {"delimiter": usual, **self.csv})
        if self._decoder.name == "text":
            return TextLines(with_line_feeds(text, is_json=False))
        return json_layout(text, named_lines=self._decoder.name == "ndjson")


def _size_of(path: Path) -> int | None:
    """None for a pipe, which must be opened only once."""
    try:
        if path.is_fifo() or path.is_char_device():
            return None
        with path.open("rb") as file:
            return file.seek(0, io.SEEK_END)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
