"""How a source's files are written: format, compression and encryption."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ValidationInfo, field_validator

from ..errors import UnsupportedError
from ..units import KIB, MIB
from .checks import codec_name
from .columns import OWN_KEYS, ColumnRules
from .credentials import Credential
from .fixed_layout import layout_errors
from .types import Between, OnlyWith, Settings, Size, Text

SourceFormat = Literal[
    "ndjson", "json", "csv", "tsv", "delimited", "fixed", "xlsx", "text",
    "blob", "chunks", "parquet", "avro", "file",
]  # fmt: skip
Compression = Literal[
    "auto", "none", "gzip", "zstd", "lz4", "snappy", "bzip2", "xz", "zip", "tar"
]  # fmt: skip
CELL_FORMATS = ("csv", "tsv", "delimited")
APPENDABLE_FORMATS = ("ndjson", *CELL_FORMATS, "fixed", "text", "chunks")
_DELIMITED = (*CELL_FORMATS, "text")
_TEXT_TABLES = (*CELL_FORMATS, "fixed")
_WITH_LINES = (*_TEXT_TABLES, "xlsx", "text", "ndjson")
_WITHOUT_OFFSETS = ("json", "parquet", "avro", "xlsx")
_EmptyRows = Literal["skip", "keep"]


def _number_as_text(given: Any) -> Any:
    return str(given) if type(given) is int else given


def _null_text(given: Any) -> Any:
    if given is None:
        raise ValueError('must be text; put "NULL" or "null" in quotes')
    return _number_as_text(given)


class Decryption(Settings):
    """The key that decrypts a source's files."""

    private_key: Credential
    """Your OpenPGP private key."""
    passphrase: Credential | None = None
    """Unlocks `privateKey`."""
    signed_by: Credential | None = None
    """The partner's OpenPGP public key, or several. Every file, whatever its name, must then be an
    OpenPGP message with a good signature by one of them, or it fails and none of it is delivered.
    Without this, signatures are not verified."""


class FileSettings(ColumnRules):
    """How the bytes of a source's files become records."""

    format: SourceFormat
    """The files' format. A record is a line of `text`, a whole file for `blob`, and `chunkBytes` of
    a file for `chunks`. `delimited` is CSV with the `delimiter` that you give. `fixed` takes its
    layout from each column's `width`. `file` hands each file whole to a destination with
    `format: file`."""
    field: Annotated[Text | None, OnlyWith("format", ("text", "blob", "chunks"))] = None
    """The field that gets each record's content: by default `_raw` for `text`, else `body`."""
    chunk_bytes: Annotated[
        Size, Between(1, 16 * MIB, size=True), OnlyWith("format", ("chunks",), harmless=64 * KIB)
    ] = 64 * KIB
    """The size of each record."""
    delimiter: Annotated[Text | None, OnlyWith("format", _DELIMITED)] = None
    """What separates cells, or the records of `text`. By default a comma for `csv`, a tab for `tsv`
    and a line break for `text`."""
    sheet: Annotated[
        Text | None, BeforeValidator(_number_as_text), OnlyWith("format", ("xlsx",))
    ] = None
    """The worksheet's name, or else its number among the visible ones, from 1. It is required if
    several visible worksheets have values."""
    width_unit: Annotated[Literal["bytes", "characters"] | None, OnlyWith("format", ("fixed",))] = (
        None
    )
    """What `width` counts. By default bytes of the `encoding`, and a line that could be counted
    either way, with different results, is a bad record."""
    header: Annotated[bool | None, OnlyWith("format", (*_DELIMITED, "xlsx"))] = None
    """Whether the first row names the columns; true by default, but false for `text`. `text` skips
    the header, and each later line that equals it, as in joined files. If the header is one word,
    such a line fails the file unless it starts with a byte order mark."""
    quoted: Annotated[bool | None, OnlyWith("format", CELL_FORMATS, harmless=True)] = None
    """Cells may be in quotes unless this is `false`. A quoted cell whose lines look like whole rows
    is taken for a stray quote and refused, unless this is `true`."""
    empty_rows: Annotated[_EmptyRows, OnlyWith("format", _TEXT_TABLES, harmless="skip")] = "skip"
    """Whether a row with no values is skipped, or kept as a record of nulls."""
    skip_lines: Annotated[
        int, Between(0, 1_000_000), OnlyWith("format", _WITH_LINES, harmless=0)
    ] = 0
    """How many lines, such as a title, come before the header or the first record."""
    skip_last_lines: Annotated[
        int, Between(0, 1000), OnlyWith("format", _WITH_LINES, harmless=0)
    ] = 0
    """How many lines, such as a trailer or totals, follow the last record. Blank lines at the very
    end of the file are not counted."""
    null_values: Annotated[
        list[Annotated[str, BeforeValidator(_null_text)]],
        OnlyWith("format", (*_TEXT_TABLES, "xlsx"), harmless=[]),
    ] = []
    """Texts that mean null, as in `[NULL, \\N]`. A cell must equal one exactly. In CSV, a cell in
    quotes is always text."""
    encoding: Annotated[
        Text | None, OnlyWith("format", (*_TEXT_TABLES, "text", "ndjson", "json"))
    ] = None
    """The text's character set, such as `windows-1252` or `utf-16`; UTF-8 by default."""
    framing: Annotated[
        Literal["none", "escapedLines"],
        OnlyWith("format", ("text", "ndjson", "blob"), harmless="none"),
    ] = "none"
    """`escapedLines` reads files that a destination wrote with `format: bytes`: one record on each
    line, with line breaks and backslashes escaped."""
    compression: Compression = "auto"
    """`auto` goes by the ending: `.gz`, `.zst`, `.lz4`, `.sz` or `.zip`, and unless the format is
    `blob` or `chunks`, also `.bz2`, `.xz`, `.tar`, `.tar.gz`, `.tgz` and the like. `tar` reads a
    tar archive with or without compression."""
    members: Text | None = None
    """A glob for the files to read in a zip or tar archive; by default all. It matches in either
    letter case, and without a `/` in any of the archive's folders. An archive in which nothing
    matches fails."""
    decrypt: Decryption | None = None
    """The key for files that end in `.pgp`, `.gpg` or `.asc`. As with `gpg --decrypt`, a message
    that is only signed is read too; a clear-signed file or a detached signature fails."""
    add_fields: dict[Text, Literal["path", "member", "modTime", "offset"]] = {}
    """Fields to add to each record: `{sftp_path: path}` adds the file's path as `sftp_path`.
    `member` is the path inside an archive, `modTime` the file's modification time, and `offset` the
    record's byte offset. `columns` need not list them. A record that already has such a field is
    rejected. A destination that writes each record exactly as it was read, as `format: bytes` does
    by default, omits these fields."""
    max_error_count: Annotated[int, Between(0, 1_000_000)] = 0
    """How many bad records of a file may be left out; each is kept in the run's report. One more
    fails the file, and so does a file with bad records and no good one."""

    @property
    def escaped(self) -> bool:
        return self.framing == "escapedLines"

    @property
    def appendable(self) -> bool:
        """Whether reading can start at a byte in the middle."""
        return self.format in APPENDABLE_FORMATS or self.escaped

    @property
    def may_be_fixed_input(self) -> bool:
        return self.format == "fixed"

    def format_conflicts(self, tables: Mapping[str, ColumnRules], *, tail: bool) -> Iterator[str]:
        """What does not go with the format. `tables` are those of `controlFiles`."""
        if tail and self.skip_last_lines:
            yield "a tailed file has no last lines: drop skipLastLines"
        if self.members and self.compression == "none":
            yield "members cannot be used with compression none"
        for name, rules in (tables or {"": self}).items():
            place = f"controlFiles.tables.{name}: " if name else ""
            if self.format == "fixed":
                columns = [c for c in rules.columns or () if c.field not in self.add_fields]
                yield from (place + error for error in layout_errors(columns, self.unit_bytes))
            elif any(column.has_layout for column in rules.columns or ()):
                yield f"{place}a column's width, align, pad and output need format fixed"

    @property
    def unit_bytes(self) -> int:
        """How much of a column's `width` a space takes."""
        codec = codec_name(self.encoding)
        if not codec or self.width_unit == "characters":
            return 1
        return len("  ".encode(codec)) - len(" ".encode(codec))  # without a BOM

    @field_validator("encoding")
    def _is_a_charset(cls, name: str | None) -> str | None:
        try:
            return name if codec_name(name) else None
        except UnsupportedError:
            raise ValueError("is not a known character set; try windows-1252 or utf-16") from None

    @field_validator("framing")
    def _has_its_own_separator(cls, framing: str, info: ValidationInfo) -> str:
        if framing != "none" and (info.data.get("delimiter") or info.data.get("encoding")):
            raise ValueError("cannot be used with delimiter or encoding")
        return framing

    @field_validator("add_fields")
    def _can_be_added(cls, fields: dict[str, str], info: ValidationInfo) -> dict[str, str]:
        if own := OWN_KEYS.intersection(fields):
            raise ValueError(f"{min(own)} is sftpost's own key")
        if "offset" in fields.values() and info.data.get("format") in _WITHOUT_OFFSETS:
            raise ValueError(f"the records of format {info.data['format']} have no offset")
        return fields
