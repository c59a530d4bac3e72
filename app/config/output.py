"""What a destination's files hold: format, compression, encryption and size."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from ..templates import OF_THE_NAME, Template, parse_template
from ..units import GIB, KIB, MIB
from .columns import ColumnRules
from .credentials import Credential
from .encodings import output_encoding
from .types import (
    Between,
    MadeOf,
    NameTemplate,
    OnlyWith,
    Settings,
    Size,
    Text,
    TextTemplate,
    TimeZone,
)

FormatName = Literal["ndjson", "json", "parquet", "avro", "csv", "fixed", "text", "bytes", "file"]
CompressionName = Literal["none", "gzip", "snappy", "lz4", "zstd", "zip"]
Extension = Annotated[
    str, Field(pattern=r"^[A-Za-z0-9._-]{0,32}$"), MadeOf("up to 32 letters, digits and _.-")
]

NO_LIMIT = 2**60
"""A `maxObjectBytes` that no file reaches."""
LEVELS = {"gzip": (1, 9), "zip": (1, 9), "lz4": (0, 12), "zstd": (1, 19)}
_UNSUPPORTED_COMPRESSIONS = {"parquet": {"zip"}, "avro": {"zip", "lz4"}}
_LINE_ENDS = {"\r\n": "\r\n", "\\r\\n": "\r\n", "crlf": "\r\n", "\n": "\n", "\\n": "\n", "lf": "\n"}
_LAID_OUT = ("csv", "fixed", "text")
_PREAMBLE_FIELDS = (*OF_THE_NAME, "path", "records")


def _known_line_end(given: str) -> str:
    if given.lower() not in _LINE_ENDS:
        raise ValueError("must be crlf or lf")
    return _LINE_ENDS[given.lower()]


def _with_line_feeds(text: str) -> str:
    if text.lower().endswith(("\\n", "\\x1a")):
        raise ValueError('ends in an escape, which YAML reads only in double quotes: "...\\n"')
    return text.replace("\r\n", "\n")


LineEnd = Annotated[str, AfterValidator(_known_line_end)]
FrameText = Annotated[str, AfterValidator(_with_line_feeds)]


class CsvOptions(Settings):
    """How CSV files are written."""

    delimiter: str = ","
    """One character between cells, or `tab`."""
    header: bool = True
    """Whether each file starts with the column names. `false` needs `columns` to fix their
    order."""
    quote: Literal["needed", "all", "strings", "none"] = "needed"
    """`needed` quotes a cell that is empty or holds the delimiter, a quote or a line break. `all`
    quotes every cell. `strings` quotes all text, and leaves numbers and booleans bare.
    `none` gives a value with the delimiter or a line break a 422. Null is never quoted."""
    escape: Literal["double", "backslash"] = "double"
    """How a quote inside quotes is written: `""` or `\\"`. `backslash` doubles each backslash."""
    null: Annotated[str, Field(max_length=16)] = ""
    """The text for null, such as `NULL` or `\\N`. A value with the same text is quoted."""
    line_end: LineEnd = Field(default="crlf", validate_default=True)
    """What ends each row: `crlf` or `lf`."""
    formulas: Literal["escape", "keep"] = "escape"
    """`escape` puts `'` before a cell or column name that a spreadsheet could run as a formula. Use
    `keep` when a program loads the files."""

    @field_validator("delimiter")
    def _one_character(cls, given: str) -> str:
        char = "\t" if given.lower() in ("tab", "\\t") else given
        if len(char) != 1:
            raise ValueError('must be tab, or one character in quotes, such as ";" or "|"')
        if char in "\"'\r\n\0" or char.isalnum() or not (char.isascii() or char.isprintable()):
            raise ValueError("cannot be a letter, a digit, a quotation mark or a line break")
        return char

    @field_validator("null", mode="before")
    def _is_text(cls, given: Any) -> Any:
        if given is None:
            raise ValueError('needs quotes around its name and value, as in "null": "NULL"')
        return given

    @model_validator(mode="after")
    def _cells_stay_apart(self) -> Self:
        if not self.null.isprintable() or set(self.null) & {self.delimiter, '"', "'"}:
            raise ValueError("null cannot hold the delimiter, a quotation mark or a line break")
        if self.escape == "backslash" and "\\\\" in f"{self.null}\\ {self.delimiter}\\":
            raise ValueError(
                "with escape: backslash, a backslash cannot be the delimiter, end null, or be "
                "doubled in null"
            )
        return self


class Encryption(Settings):
    """The OpenPGP keys that files are encrypted and signed with."""

    public_key: Credential
    """The partner's public key, armored or binary. If it holds several, each can open the file."""
    sign_with: Credential | None = None
    """Your private key, to sign each file, from `gpg --export-secret-keys --armor NAME`."""
    passphrase: Credential | None = None
    """Unlocks `signWith`."""
    armor: bool = False
    """`true` writes text (ASCII armor) instead of binary."""


class OutputSettings(ColumnRules):
    """How records become the bytes of a file."""

    format: FormatName = "ndjson"
    """The files' format. `text` and `bytes` write one field of each record on each line.
    `fixed` is fixed width. `file` takes whole files, through `PUT`, in place of records."""
    field: Annotated[Text | None, OnlyWith("format", ("text", "bytes"))] = None
    """The field that each line holds. By default `_raw` (a line of posted text) for `text`, and
    `__source.bytes` (the record exactly as it was sent) for `bytes`."""
    newlines: Annotated[Literal["escape", "refuse"], OnlyWith("format", ("bytes",))] = "escape"
    """`escape` writes a line break in a record as `\\n` or `\\r`, and a backslash as two, so that
    the bytes can be restored. `refuse` gives such a record a 422."""
    csv: Annotated[CsvOptions, OnlyWith("format", ("csv",))] = CsvOptions()
    """The delimiter, header, quoting and line ends of CSV files."""
    encoding: Annotated[
        str, BeforeValidator(output_encoding), OnlyWith("format", _LAID_OUT, harmless="utf-8")
    ] = "utf-8"
    """The files' character encoding, such as `windows-1252`, `ascii` or `utf-16`. A record with a
    character that it lacks gets a 422."""
    bom: Annotated[bool | None, OnlyWith("format", _LAID_OUT, harmless=False)] = None
    """Whether each file starts with a byte order mark. By default only for the encodings
    `utf-8-sig`, `utf-16` and `utf-32`."""
    line_end: LineEnd | None = None
    """`crlf` or `lf`, for the formats `fixed` (by default `crlf`) and `text` (by default `lf`). CSV
    has `csv.lineEnd`."""
    preamble: Annotated[
        Annotated[FrameText, TextTemplate(_PREAMBLE_FIELDS)] | None, OnlyWith("format", _LAID_OUT)
    ] = None
    """Lines at the top of each file, above the header. `\\n` becomes the file's line end, and one
    is added if the last line has none."""
    trailer: Annotated[
        Annotated[FrameText, TextTemplate((*_PREAMBLE_FIELDS, "lines", "sum"))] | None,
        OnlyWith("format", _LAID_OUT),
    ] = None
    """Text after each file's last record. `\\n` becomes the file's line end, and none is added."""
    compression: CompressionName = "gzip"
    """How each file is compressed. If you do not set it, [the name's ending](names.md#endings) may
    choose another, and `format: file` has `none`. `zip` makes an archive with one entry. Parquet
    and Avro compress inside the file and have no `zip`; Avro has no `lz4` either."""
    compression_level: int | None = None
    """Higher is smaller and slower: 1 to 9 for `gzip` and `zip`, 1 to 19 for `zstd`, 0 to 12 for
    `lz4`. By default 0 for `lz4`; for the others, sftpost chooses."""
    encrypt: Encryption | None = None
    """Encrypts each file with OpenPGP, after compression, and adds `.pgp` to its name."""
    extension: Extension | None = None
    """Replaces the whole ending of file names, `.gz` and `.pgp` included; `""` gives none."""
    max_object_bytes: Annotated[Size, Between(64 * KIB, 64 * GIB, size=True)] = 64 * MIB
    """The largest file as stored, after compression and encryption. With `queue.schedule`, files
    are split only if you set it."""
    file_name: Annotated[str, NameTemplate(OF_THE_NAME)] | None = None
    """Each file's whole name, ending included, unless a client sends `X-File-Name`. `{name}` and
    `{stem}` are those of the incoming file, and need `format: file`. A name can repeat, and so
    needs `filePerBatch`, `format: file` or `queue.schedule`, unless it has `{random}`, `{seq}`, or
    `{daySeq}` with a full date."""
    first_seq: Annotated[int, Between(0, 10**18)] = 1
    """The least value of the [counter](names.md#counters) `{seq}`. Set it to go on from the last
    number that the partner got from another tool."""
    entry_name: Annotated[str, NameTemplate(OF_THE_NAME)] | None = None
    """The name of the one entry of `compression: zip`; by default the file's, without `.zip`."""
    timezone: TimeZone = "UTC"
    """The IANA zone, such as `Europe/Berlin`, of every time that the destination writes. Name a
    city, because `EST` and `MST` have no daylight saving time."""

    @property
    def templates(self) -> list[Template]:
        """All that are filled in for each file."""
        texts = self.file_name, self.entry_name, self.preamble, self.trailer
        return [parse_template(text) for text in texts if text]

    @property
    def file_line_end(self) -> str:
        if self.format == "csv":
            return self.csv.line_end
        return self.line_end or ("\r\n" if self.format == "fixed" else "\n")

    @property
    def cell_zone(self) -> str | None:
        return self.timezone if self.format in ("csv", "fixed") else None

    @property
    def writes_originals(self) -> bool:
        """Whether each record is written exactly as it arrived."""
        return self.field == "__source.bytes" or (self.format == "bytes" and not self.field)

    def uses(self, field: str) -> bool:
        return any(field in template.names for template in self.templates)

    @model_validator(mode="after")
    def _writes_its_columns(self) -> Self:
        if self.renames and self.format in ("text", "bytes"):
            raise ValueError(
                f"format {self.format} writes one field, so no column has from or value"
            )
        return self

    @field_validator("csv")
    def _has_header_or_columns(cls, options: CsvOptions, info: ValidationInfo) -> CsvOptions:
        """Inferred columns differ from file to file, and only a header would say how."""
        if not options.header and not info.data.get("columns", True):
            raise ValueError("header: false needs columns, which fix each cell's place")
        return options

    @field_validator("format")
    def _fixed_has_columns(cls, name: str, info: ValidationInfo) -> str:
        if name == "fixed" and not info.data.get("columns", True):
            raise ValueError("fixed needs columns, each with a width")
        if name == "fixed" and info.data.get("extra_fields") == "append":
            raise ValueError("fixed has no place for extraFields: append; use drop or refuse")
        return name

    @field_validator("bom")
    def _is_unicode(cls, bom: bool | None, info: ValidationInfo) -> bool | None:
        if bom and not info.data.get("encoding", "utf-8").startswith("utf-"):
            raise ValueError("only UTF-8, UTF-16 and UTF-32 have a byte order mark")
        return bom

    @field_validator("line_end")
    def _has_lines(cls, end: str | None, info: ValidationInfo) -> str | None:
        if end and info.data.get("format", "text") not in ("fixed", "text"):
            raise ValueError("applies only to format fixed or text; CSV has csv.lineEnd")
        return end

    @field_validator("preamble", "trailer")
    def _text_can_know(cls, text: str | None, info: ValidationInfo) -> str | None:
        """A text file is compressed as its records arrive, and has no columns."""
        unknown = "records" if info.field_name == "preamble" else "sum."
        for name in parse_template(text or "").names:
            if info.data.get("format") == "text" and name.startswith(unknown):
                raise ValueError(f"{{{name}}} needs format csv or fixed here")
        return text

    @field_validator("compression")
    def _format_supports_it(cls, name: str, info: ValidationInfo) -> str:
        refused = _UNSUPPORTED_COMPRESSIONS.get(info.data.get("format", ""), set())
        if name in refused:
            allowed = [n for n in ("none", "gzip", "snappy", "lz4", "zstd") if n not in refused]
            raise ValueError(f"{info.data['format']} has no {name}; use {', '.join(allowed)}")
        return name

    @field_validator("compression_level")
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
