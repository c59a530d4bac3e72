"""The input formats: each one's media types, file endings and reader.

Importing this loads no reader, as pyarrow would slow the start of `send`, and the libraries of
Parquet, Avro and workbooks that of the service.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from email.message import Message
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Literal

from ..errors import UnsupportedError

if TYPE_CHECKING:
    from ..config.source_format import FileSettings, SourceFormat
    from .base import Reader

_CURL_DEFAULT = "application/x-www-form-urlencoded"
"""What curl sends unless it is told otherwise. It is read as JSON, but not advertised."""


@dataclass(frozen=True)
class Decoder:
    """One input format."""

    name: "SourceFormat | Literal['bytes', 'arrow']"
    media_types: tuple[str, ...] = ()
    """The Content-Types of its bodies. `send` and hints use the first."""
    endings: tuple[str, ...] = ()
    """The file endings by which `send` recognises it."""
    cheap_to_decode: bool = False
    """Whether decoding is about one pass over the bytes, and gives records of about their size."""
    is_binary: bool = False
    uses_child: bool = False
    """Whether decoding a body waits for a child process, which no shared thread may do."""

    @cached_property
    def read(self) -> "Reader":
        """The format's reader, which is imported at its first use."""
        if self.name == "parquet":
            from .parquet import reader as parquet

            return parquet.read
        if self.name == "avro":
            from .avro import reader as avro

            return avro.read
        if self.name == "xlsx":
            from .xlsx import reader as xlsx

            return xlsx.read
        from . import arrow, binary, fixed, lines
        from .csv import reader as csv
        from .json import reader as json

        readers: dict[str, Reader] = {
            "ndjson": lines.read,
            "json": json.read,
            "text": lines.read_plain,
            "bytes": binary.read_bytes,
            "blob": binary.read_blob,
            "chunks": binary.read_chunks,
            "csv": csv.read,
            "tsv": csv.read_tsv,
            "delimited": csv.read,
            "fixed": fixed.read,
            "arrow": arrow.read,
        }
        return readers[self.name]


_NDJSON = ("application/x-ndjson", "application/ndjson", "application/jsonl")
_BYTES = ("application/octet-stream",)
_PARQUET = ("application/vnd.apache.parquet", "application/x-parquet", "application/parquet")
_AVRO = ("application/avro", "application/vnd.apache.avro", "application/x-avro", "avro/binary")
_ALL = (
    Decoder("ndjson", _NDJSON, (".ndjson", ".jsonl"), cheap_to_decode=True),
    Decoder("json", ("application/json",), (".json",), cheap_to_decode=True),
    Decoder("text", ("text/plain",), (".txt", ".log"), cheap_to_decode=True),
    Decoder("bytes", _BYTES, cheap_to_decode=True, is_binary=True),
    Decoder("blob", cheap_to_decode=True, is_binary=True),
    Decoder("chunks", is_binary=True),
    Decoder("file", is_binary=True),  # relayed whole, so it has no reader
    Decoder("csv", ("text/csv", "application/csv"), (".csv",)),
    Decoder("tsv", ("text/tab-separated-values",), (".tsv", ".tab")),
    Decoder("delimited"),
    Decoder("fixed"),
    Decoder("xlsx", is_binary=True),
    Decoder("arrow", ("application/vnd.apache.arrow.stream",), is_binary=True),
    Decoder("parquet", _PARQUET, (".parquet",), is_binary=True, uses_child=True),
    Decoder("avro", _AVRO, (".avro",), is_binary=True, uses_child=True),
)
BY_NAME: dict[str, Decoder] = {decoder.name: decoder for decoder in _ALL}
BY_MEDIA_TYPE = {media_type: decoder for decoder in _ALL for media_type in decoder.media_types}
BY_ENDING = {ending: decoder for decoder in _ALL for ending in decoder.endings}


def decoder_of(settings: "FileSettings") -> Decoder:
    """The decoder for a source's files. Escaped blobs are stored one a line, as text is."""
    return BY_NAME["text" if settings.escaped and settings.format == "blob" else settings.format]


@lru_cache(maxsize=64)
def decoder_for(content_type: str) -> tuple[Decoder, Mapping[str, str]]:
    """The decoder for a Content-Type header, and the header's parameters."""
    header = Message()
    header["Content-Type"] = content_type or "application/json"
    try:
        (media_type, _), *parameters = header.get_params() or [("", "")]
    except (TypeError, ValueError):  # how the parser reports broken RFC 2231 continuations
        raise UnsupportedError("the parameters of Content-Type are malformed") from None
    decoder = BY_MEDIA_TYPE.get(media_type.lower().replace(_CURL_DEFAULT, "application/json"))
    if decoder is None:
        known = ", ".join(BY_MEDIA_TYPE)
        raise UnsupportedError(f"Content-Type {media_type!r} is not one of {known}")
    return decoder, {name: str(value) for name, value in parameters}
