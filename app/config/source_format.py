"""How a source's files are written: format, compression and encryption."""

from typing import Annotated, Any, Literal

from pydantic import ValidationInfo, field_validator

from ..errors import UnsupportedError
from ..units import KIB, MIB
from .charsets import codec_name
from .columns import OWN_KEYS, ColumnRules
from .credentials import Credential
from .types import Settings, Size, Text, between

SourceFormat = Literal[
    "ndjson", "json", "csv", "tsv", "delimited", "text", "blob", "chunks", "parquet", "avro"
]
CELL_FORMATS = ("csv", "tsv", "delimited")
APPENDABLE_FORMATS = ("ndjson", *CELL_FORMATS, "text", "chunks")

_ONLY_WITH = {
    "field": ("text", "blob", "chunks"),
    "chunk_bytes": ("chunks",),
    "delimiter": (*CELL_FORMATS, "text"),
    "header": (*CELL_FORMATS, "text"),
    "quoted": CELL_FORMATS,
    "empty_rows": CELL_FORMATS,
    "skip_lines": (*CELL_FORMATS, "text", "ndjson"),
    "encoding": (*CELL_FORMATS, "text", "ndjson", "json"),
    "framing": ("text", "ndjson", "blob"),
}


class Decryption(Settings):
    private_key: Credential
    """Our OpenPGP private key."""
    passphrase: Credential | None = None
    """Unlocks privateKey."""


class FileSettings(ColumnRules):
    format: SourceFormat
    """What each file holds."""
    field: Text | None = None
    """The field that holds a record: by default _raw for text, body for blob and chunks."""
    chunk_bytes: Annotated[Size, between(1, 16 * MIB, size=True)] = 64 * KIB
    """The size of each record of the chunks format."""
    delimiter: Text | None = None
    """What separates cells, or the records of text."""
    header: bool | None = None
    """Whether the first row names the columns; for text, whether to skip the first line."""
    quoted: bool | None = None
    """Whether cells may be quoted, as by default. true also lets one span lines like whole rows."""
    empty_rows: Literal["skip", "keep"] = "skip"
    """Whether a row with no value is spacing, or a record of nulls."""
    skip_lines: Annotated[int, between(0, 1_000_000)] = 0
    """How many lines, such as a title, come before the header or the first record."""
    encoding: Text | None = None
    """The text's character set; by default UTF-8."""
    framing: Literal["none", "escapedLines"] = "none"
    """escapedLines reads what the bytes format wrote: a record a line, with its escapes undone."""
    compression: Literal["auto", "none", "gzip", "zstd", "lz4", "snappy", "zip"] = "auto"
    """auto goes by the ending: .gz, .zst, .lz4, .sz or .zip."""
    decrypt: Decryption | None = None
    """The key for files that end in .pgp, .gpg or .asc."""
    add_fields: dict[Text, Literal["path", "modTime", "offset"]] = {}
    """Fields to add to each record, and what each holds."""
    max_error_count: Annotated[int, between(0, 1_000_000)] = 0
    """How many bad records of a file may be left out and reported, rather than fail it."""

    @property
    def escaped(self) -> bool:
        return self.framing == "escapedLines"

    @property
    def appendable(self) -> bool:
        """Whether reading can start at a byte in the middle."""
        return self.format in APPENDABLE_FORMATS or self.escaped

    @field_validator(*_ONLY_WITH)
    @classmethod
    def _suits_format(cls, value: Any, info: ValidationInfo) -> Any:
        name = str(info.field_name)
        formats = _ONLY_WITH[name]
        unusual = value != cls.model_fields[name].default and (name, value) != ("quoted", True)
        if unusual and info.data.get("format", formats[0]) not in formats:
            raise ValueError(f"applies only to format {', '.join(formats)}")
        return value

    @field_validator("encoding")
    @classmethod
    def _is_a_charset(cls, name: str | None) -> str | None:
        try:
            return name if codec_name(name) else None
        except UnsupportedError:
            raise ValueError("is not a known character set; try windows-1252 or utf-16") from None

    @field_validator("framing")
    @classmethod
    def _has_its_own_separator(cls, framing: str, info: ValidationInfo) -> str:
        if framing != "none" and (info.data.get("delimiter") or info.data.get("encoding")):
            raise ValueError("cannot be used with delimiter or encoding")
        return framing

    @field_validator("add_fields")
    @classmethod
    def _can_be_added(cls, fields: dict[str, str], info: ValidationInfo) -> dict[str, str]:
        if own := OWN_KEYS.intersection(fields):
            raise ValueError(f"{min(own)} is sftpost's own key")
        if "offset" in fields.values() and info.data.get("format") in ("json", "parquet", "avro"):
            raise ValueError(f"the records of format {info.data['format']} have no offset")
        return fields
