"""The settings of a source."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    PlainValidator,
    ValidationInfo,
    field_validator,
    model_validator,
)

from .. import paths
from ..units import MIB, TIB
from .columns import ColumnRules
from .credentials import Credential
from .source_format import APPENDABLE_FORMATS, FileSettings
from .sql_names import sql_name_error
from .ssh import SshSettings
from .types import Id, Port, Settings, Size, Text, between


def _whole_folders(prefix: str) -> str:
    if prefix and not prefix.endswith("/"):
        raise ValueError("must end in /")
    if fault := paths.prefix_fault(prefix, 0):
        raise ValueError(fault)
    return prefix


FolderPrefix = Annotated[str, AfterValidator(_whole_folders)]
"""The folder that a source's or a token's records are confined to."""


class MoveTo(Settings):
    move_to: Text
    """The folder that files go into, absolute or under the user's home."""


def _after_read(given: Any, info: ValidationInfo) -> str | MoveTo:
    if isinstance(given, dict):
        return MoveTo.model_validate(given, context=info.context)
    if given not in ("keep", "delete"):
        raise ValueError("must be keep, delete or {moveTo: FOLDER}")
    return str(given)


_AfterRead = Literal["keep", "delete"] | MoveTo
AfterRead = Annotated[_AfterRead, PlainValidator(_after_read, json_schema_input_type=_AfterRead)]


class Table(ColumnRules):
    destination: Id | None = None
    """Where its rows go; by default the source's destination."""
    column_names: Literal["any", "sql"] = "sql"
    """sql allows only names that a warehouse takes without quotes."""
    max_error_count: Annotated[int, between(0, 1_000_000)] = 1000
    """How many bad rows a load may leave out, unless its control file says."""


class ControlFiles(Settings):
    directory: Text
    """The folder in which .ctl files arrive."""
    api_key: Credential
    """What userAPIKey must be."""
    delete_after_days: Annotated[float, between(0, 36500)] | None = None
    """Removes data and control files this long after they were loaded."""
    tables: Annotated[dict[str, Table], Field(min_length=1)]
    """What targetTableName may name."""

    @field_validator("tables")
    @classmethod
    def _names_are_fit(cls, tables: dict[str, Table]) -> dict[str, Table]:
        faults = [f"{name!r} {fault}" for name in tables if (fault := sql_name_error(name))]
        if len({name.lower() for name in tables}) < len(tables):
            faults.append("two names differ only in letter case")
        if faults:
            raise ValueError("; ".join(faults))
        return tables


class SourceSettings(FileSettings):
    """Which files are read, when, and what becomes of them."""

    id: Id
    """The source's name in URLs, logs, metrics and the saved state."""
    destination: Id | None = None
    """Where its records go. Only tables that name their own need none."""
    prefix: FolderPrefix = ""
    """Goes before every prefix that its records get at the destination; ends in /."""
    record_prefixes: bool = False
    """Whether a record's own __destination.prefix chooses its folder, as in a request."""
    paths: Annotated[list[Text], Field(min_length=1)]
    """Globs, taken in order. ** recurses, and a folder means all below it."""
    path_regex: re.Pattern[str] | None = None
    """Keeps only the files in whose full path it is found."""
    mode: Literal["watch", "tail", "once"] = "watch"
    """watch reads each new or changed file, tail follows growth, once reads on request."""
    start_from: Literal["beginning", "now"] = "beginning"
    """now skips what is there at the first start."""
    poll_interval_secs: Annotated[float, between(0.01, 86400)] = 1
    """The pause between two listings."""
    minimum_age_secs: Annotated[float, between(0, 86400)] = 30
    """How long a file's size and time must stand still before it is read."""
    after_read: AfterRead = "keep"
    """What happens to a file once all its records were acknowledged."""
    allow_empty: bool = False
    """Whether a run succeeds, with a warning, when a path is missing or matches no file."""
    parallel_files: Annotated[int, between(1, 64)] = 10
    """How many files are fetched at once. Records are still delivered in order."""
    read_ahead_bytes: Annotated[Size, between(MIB, TIB, size=True)] = 64 * MIB
    """Memory for records that await acknowledgement. Half of it is the most in one output file."""
    connect_timeout_secs: Annotated[float, between(0.1, 600)] = 30
    """How long connecting and signing in may take."""
    stall_after_secs: Annotated[float, between(0.1, 600)] = 30
    """How long the server may take to answer a call."""
    control_files: ControlFiles | None = None
    """Reads a data file only when a control file names it."""

    @property
    def destinations(self) -> list[str]:
        tables = self.control_files.tables.values() if self.control_files else ()
        names = [self.destination, *(table.destination for table in tables)]
        return list(dict.fromkeys(filter(None, names)))

    @property
    def removes_files(self) -> bool:
        """Whether files that were read are ever deleted or moved."""
        expires = self.control_files and self.control_files.delete_after_days is not None
        return self.after_read != "keep" or bool(expires)

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        tail, loads = self.mode == "tail", self.control_files
        routed = loads and all(table.destination for table in loads.tables.values())
        places = [*self.paths, *([loads.directory] if loads else [])]
        places += [self.after_read.move_to] if isinstance(self.after_read, MoveTo) else []
        faults = [
            (not self.destination and not routed, "destination is required"),
            (
                tail and not self.appendable,
                f"mode tail needs format {', '.join(APPENDABLE_FORMATS)}",
            ),
            (tail and self.after_read != "keep", "a tailed file is never finished: drop afterRead"),
            (tail and loads, "mode tail cannot be used with controlFiles"),
            (
                loads and (self.columns or self.max_error_count),
                "with controlFiles, columns and maxErrorCount belong to each table",
            ),
            (self.format == "delimited" and not self.delimiter, "format delimited needs delimiter"),
            (
                any(path.partition("/")[0] == "~" for path in places),
                "a path starts with ~; leave that out, as relative paths start from the home",
            ),
            (
                any("://" in path for path in self.paths),
                "paths holds a URL; give host, username and the credential as settings",
            ),
        ]
        if found := [fault for wrong, fault in faults if wrong]:
            raise ValueError("; ".join(found))
        return self


class SftpSource(SourceSettings, SshSettings):
    type: Literal["sftp"]


class FtpAccount(Settings):
    host: Text
    """The server's name or address."""
    port: Port | None = None
    """By default 21, or 990 for implicit TLS."""
    username: Text
    """The user to sign in as."""
    password: Credential | None = None
    """The user's password; anonymous needs none."""

    @field_validator("host")
    @classmethod
    def _bare_host(cls, host: str) -> str:
        if re.search(r"[\s/@]|^[^:]*:[^:]*$", host):
            raise ValueError("must be a name or address alone, with no ftp://, user or port")
        return host


class FtpSource(SourceSettings, FtpAccount):
    type: Literal["ftp"]


class FtpsSource(SourceSettings, FtpAccount):
    type: Literal["ftps"]
    tls: Literal["explicit", "implicit"] = "explicit"
    """explicit upgrades with AUTH TLS; implicit speaks TLS from the first byte."""
    ca_file: Path | None = None
    """The certificates to trust, in PEM, in place of the system's."""
    verify: bool = True
    """False accepts any certificate, and so any impostor."""


AnySource = Annotated[SftpSource | FtpSource | FtpsSource, Field(discriminator="type")]
