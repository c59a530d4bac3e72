"""The settings that every type of source has."""

import re
from collections.abc import Iterator
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from .. import paths
from ..units import MIB, TIB
from .arrivals import ArrivalSettings
from .loads import ControlFiles
from .source_format import APPENDABLE_FORMATS, FileSettings
from .types import Between, Id, Size, Text


def _whole_folders(prefix: str) -> str:
    if prefix and not prefix.endswith("/"):
        raise ValueError("must end in /")
    if error := paths.prefix_problem(prefix, 0):
        raise ValueError(error)
    return prefix


FolderPrefix = Annotated[str, AfterValidator(_whole_folders)]
"""The folder that a source's or a token's records are confined to."""


class SourceSettings(ArrivalSettings, FileSettings):
    """Which files are read, when, and what becomes of them."""

    id: Id
    """The source's name in URLs, logs, metrics and the saved state."""
    destination: Id | None = None
    """The id of the destination that gets its records. Required, unless every table in
    `controlFiles` names its own."""
    prefix: FolderPrefix = ""
    """A folder, ending in `/`, put before the path of all files that its records land in. With
    `acme/`, they land under `acme/2027/01/04/09/`."""
    record_prefixes: bool = False
    """Whether a record's own `__destination.prefix` chooses its folder, below `prefix`."""
    paths: Annotated[list[Text], Field(min_length=1)]
    """Globs, absolute or under the user's home. `**` matches any number of folders, and a folder
    means everything below it. Files are read in the order of the globs, then by path."""
    path_regex: re.Pattern[str] | None = None
    """Keeps only the files in whose full path this is found."""
    mode: Literal["watch", "tail", "once"] = "watch"
    """`watch` reads each file once, and again in full if its size or time changes. `tail` reads
    what is appended, in the formats `ndjson`, `csv`, `tsv`, `delimited`, `fixed`, `text` and
    `chunks`. `once` is like `watch`, but runs only on `sftpost pull` or
    `POST /v1/sources/{id}/runs`."""
    start_from: Literal["beginning", "now"] = "beginning"
    """`now` skips, and never removes, what is on the server when the source first starts."""
    poll_interval_secs: Annotated[float, Between(0.01, 86400)] = 1
    """The time between two listings. Raise it for folders with many thousands of files, or with
    hundreds on an FTP server without `MLSD`, such as vsftpd. Each poll asks such a server for the
    size and time of every matching file."""
    minimum_age_secs: Annotated[float, Between(0, 86400)] = 30
    """How long a file's size and modification time must stay the same before it is read. The wait
    keeps a paused upload from being read as a complete file."""
    skip_identical: bool = False
    """Whether a file is passed over if the same content was already delivered, under any name or
    date. `afterRead` still applies to it."""
    allow_empty: bool = False
    """Whether `pull`, or a run started through the API, succeeds with a warning when a path is
    missing or matches no file. Otherwise it fails."""
    parallel_files: Annotated[int, Between(1, 64)] = 10
    """How many files of up to 4 MiB are downloaded at once. Larger ones stream one at a time.
    Records are delivered in order either way. With `format: file`, it counts files of any size."""
    read_ahead_bytes: Annotated[Size, Between(MIB, TIB, size=True)] = 64 * MIB
    """Memory for records that were read and have not landed. The destination lands its open files
    each time half of this has been read, so raise it for larger files."""
    connect_timeout_secs: Annotated[float, Between(0.1, 600)] = 30
    """How long connecting and authenticating may take."""
    stall_after_secs: Annotated[float, Between(0.1, 600)] = 30
    """How long the server may take to respond to each later call."""
    control_files: ControlFiles | None = None
    """Reads a data file only when a control file that the partner uploads names it."""

    @property
    def destinations(self) -> list[str]:
        tables = self.control_files.tables.values() if self.control_files else ()
        names = [self.destination, *(table.destination for table in tables)]
        return list(dict.fromkeys(filter(None, names)))

    @property
    def polls(self) -> bool:
        """Whether `serve` reads every `pollIntervalSecs`."""
        return self.mode != "once" and not self.schedule

    @property
    def warns_if_empty(self) -> bool:
        """Whether it is worth a warning that one of `paths` matches no file."""
        return True

    @property
    def removes_files(self) -> bool:
        """Whether any files are ever deleted or moved."""
        return self.removes_delivered or self.on_failure != "keep"

    @property
    def removes_delivered(self) -> bool:
        """Whether files that were read are ever deleted or moved."""
        expires = self.control_files and self.control_files.delete_after_days is not None
        return self.after_read != "keep" or bool(expires)

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        if errors := "; ".join(self._conflicts()):
            raise ValueError(errors)
        return self

    def _conflicts(self) -> Iterator[str]:
        tail, loads = self.mode == "tail", self.control_files
        if not (self.destination or (loads and all(t.destination for t in loads.tables.values()))):
            yield "destination is required"
        if tail and not self.appendable:
            yield f"mode tail needs format {', '.join(APPENDABLE_FORMATS)}"
        yield from self._arrival_conflicts()
        if tail and loads:
            yield "mode tail cannot be used with controlFiles"
        if loads and (self.columns or self.max_error_count):
            yield "with controlFiles, columns and maxErrorCount belong to each table"
        yield from self.format_conflicts(loads.tables if loads else {}, tail=tail)
        if self.format == "delimited" and not self.delimiter:
            yield "format delimited needs delimiter"
        remote_paths = [*self.paths, *([loads.directory] if loads else [])]
        remote_paths += [*self.move_folders, *self.exclude]
        if any(path.partition("/")[0] == "~" for path in remote_paths):
            yield "a path starts with ~; leave that out, as relative paths start from the home"
        if any("://" in path for path in self.paths):
            yield "paths holds a URL; give host, username and the credential as settings"

    def _arrival_conflicts(self) -> Iterator[str]:
        tail, loads = self.mode == "tail", self.control_files
        for name in ("after_read", "on_failure", "marker", "skip_identical") if tail else ():
            if getattr(self, name) != (field := SourceSettings.model_fields[name]).default:
                yield f"a tailed file is never finished: drop {field.alias}"
        if self.marker and loads:
            yield "a control file is the marker of the files that it names: drop marker"
        if self.schedule and self.mode == "once":
            yield "mode once reads only on request: drop mode or schedule"
        if self.schedule and "poll_interval_secs" in self.model_fields_set:
            yield "schedule replaces pollIntervalSecs: drop one of them"
