"""What a destination's files hold: format, compression, encryption and size."""

from typing import Annotated, Any, Literal

from pydantic import Field, ValidationInfo, field_validator

from ..units import GIB, KIB, MIB
from .columns import ColumnRules
from .credentials import Credential
from .csv import CsvOptions
from .types import Settings, Size, Text, between, made_of

FormatName = Literal["ndjson", "json", "parquet", "avro", "csv", "text", "bytes"]
CompressionName = Literal["none", "gzip", "snappy", "lz4", "zstd", "zip"]
Extension = Annotated[
    str, Field(pattern=r"^[A-Za-z0-9._-]{0,32}$"), made_of("up to 32 letters, digits and _.-")
]

LEVELS = {"gzip": (1, 9), "zip": (1, 9), "lz4": (0, 12), "zstd": (1, 19)}
_NOT_INSIDE = {"parquet": {"zip"}, "avro": {"zip", "lz4"}}
_ONLY_WITH = {
    "field": ("text", "bytes"),
    "newlines": ("bytes",),
    "csv": ("csv",),
}


class Encryption(Settings):
    public_key: Credential
    """The partner's OpenPGP public key."""
    sign_with: Credential | None = None
    """Our OpenPGP private key, to sign each file."""
    passphrase: Credential | None = None
    """Unlocks signWith."""
    armor: bool = False
    """Writes ASCII armor rather than binary."""


class OutputSettings(ColumnRules):
    format: FormatName = "ndjson"
    """What each file holds."""
    field: Text | None = None
    """The field that each line holds: by default _raw for text, __source.bytes for bytes."""
    newlines: Literal["escape", "refuse"] = "escape"
    """What the bytes format does with a record that holds a line break."""
    csv: CsvOptions = CsvOptions()
    """How CSV files are written."""
    compression: CompressionName = "gzip"
    """How each file is compressed. If not set, the ending of X-File-Name or extension decides."""
    compression_level: int | None = None
    """Trades speed for size: gzip and zip 1 to 9, lz4 0 to 12, zstd 1 to 19."""
    encrypt: Encryption | None = None
    """Encrypts each file with OpenPGP, after compression."""
    extension: Extension | None = None
    """Replaces the usual ending of file names."""
    max_object_bytes: Annotated[Size, between(64 * KIB, 64 * GIB, size=True)] = 64 * MIB
    """The largest file, as stored."""

    @field_validator(*_ONLY_WITH)
    @classmethod
    def _suits_format(cls, value: Any, info: ValidationInfo) -> Any:
        formats = _ONLY_WITH[str(info.field_name)]
        if value is not None and info.data.get("format", formats[0]) not in formats:
            raise ValueError(f"applies only to format {' or '.join(formats)}")
        return value

    @field_validator("csv")
    @classmethod
    def _columns_can_be_told(cls, options: CsvOptions, info: ValidationInfo) -> CsvOptions:
        """Inferred columns differ from file to file, and only a header would say how."""
        if not options.header and not info.data.get("columns", True):
            raise ValueError("header: false needs columns, which fix each cell's place")
        return options

    @field_validator("compression")
    @classmethod
    def _fits_inside(cls, name: str, info: ValidationInfo) -> str:
        refused = _NOT_INSIDE.get(info.data.get("format", ""), set())
        if name in refused:
            allowed = [n for n in ("none", "gzip", "snappy", "lz4", "zstd") if n not in refused]
            raise ValueError(f"{info.data['format']} has no {name}; use {', '.join(allowed)}")
        return name

    @field_validator("compression_level")
    @classmethod
    def _level_exists(cls, level: int | None, info: ValidationInfo) -> int | None:
        name = info.data.get("compression")
        if level is None or name is None:
            return level
        if name not in LEVELS:
            raise ValueError(f"compression {name} has no levels")
        low, high = LEVELS[name]
        if not low <= level <= high:
            raise ValueError(f"must be from {low} to {high} for {name}")
        return level
