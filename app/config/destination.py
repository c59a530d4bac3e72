"""The settings of a destination that lands files on a server."""

import posixpath
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic.alias_generators import to_camel

from .. import paths
from ..templates import BEFORE_THE_NAME, Template, parse_template
from ..units import GIB, KIB, MIB, TIB
from .control_file import ControlFile
from .ftp import FtpAccount, FtpsAccount
from .http_destination import HttpDestination
from .output import NO_LIMIT, OutputSettings
from .queue import OptionalQueue
from .s3 import S3Account
from .ssh import SshSettings
from .storage import key_folder, local_folder
from .types import Between, Id, MadeOf, OnlyWith, Size, Text, refuse_unquoted_template

_DEFAULT_HOLD_SECS = 3.0
_CONNECT_SECS = 30
_LONGEST_NAME = paths.ID_LENGTH + 33 + 32
"""Bytes of a file name with the longest `extension`, and a control file's after that."""
_WHOLE_FILES = OnlyWith("format", ("file",))
_FOR_RECORDS = (
    "columns",
    "column_names",
    "extra_fields",
    "max_error_count",
    "extension",
    "max_object_bytes",
)
_MIN_RANDOM_DIGITS = 8

SpoolBytes = Annotated[Size, Between(KIB, 32 * TIB, size=True)]


class PoolSettings(OutputSettings):
    """When files are finished, and how much memory and time they may take until they land."""

    id: Id
    """The destination's name in URLs, logs and metrics."""
    prefix: Annotated[str, BeforeValidator(refuse_unquoted_template)] = "%Y/%m/%d/%H/"
    """What a file's path starts with, under `directory`, unless its records bring a prefix of their
    own; by default `""` with `fileName` or `format: file`. It is a [template](names.md#templates)
    with the time at which the batch is accepted, `{epoch}`, `{recordType}` and, where each request
    is one file, `{random}`. In YAML, quote a value that starts with `%` or `{`."""
    buffer_bytes: Annotated[Size, Between(4 * MIB, 32 * TIB, size=True)] = 256 * MIB
    """Memory for records that have not landed, counted before compression. A file can reach
    `maxObjectBytes` only if all its records fit in this memory uncompressed."""
    file_interval_secs: Annotated[int, Between(5, 3600)] = 60
    """The longest that any record, posted or from a source, waits before its file is finished."""
    hold_secs: Annotated[float, Between(0, 3600)] | None = None
    """The longest that a posted batch waits for other batches to share its file. By default
    `fileIntervalSecs` if you set that, else 3. Keep it well below the timeouts of your clients and
    proxies, which are often 10 to 60 s."""
    file_per_batch: bool = False
    """Makes each batch exactly one file, at once, which the header `X-File-Name` may name. A batch
    past `maxObjectBytes` gets a 413, and one with several prefixes a 422."""
    parallel_files: Annotated[int, Between(1, 64)] = 8
    """How many files upload at once."""
    stall_after_secs: Annotated[int, Between(15, 120)] = 30
    """How long a call to the server may take, and how long a batch may wait for `bufferBytes`."""
    retry_for_secs: Annotated[float, Between(0, 3600)] = 30
    """How long an upload is retried after its first failure."""
    max_file_bytes: Annotated[Size, Between(1, 32 * TIB, size=True), _WHOLE_FILES] = 64 * GIB
    """The largest file that a client may send. A larger one gets a 413."""
    spool_bytes: Annotated[SpoolBytes | None, _WHOLE_FILES] = None
    """The most that this destination may take of the top level's `spoolBytes`; by default all."""
    queue: OptionalQueue = None
    """Stores each batch or file in the database, responds with 202, and delivers it
    [later](queue.md). `holdSecs` and `fileIntervalSecs` then have no effect."""

    @property
    def is_one_file_per_request(self) -> bool:
        return self.file_per_batch or self.format == "file"

    @property
    def is_scheduled(self) -> bool:
        return bool(self.queue and self.queue.schedule)

    @property
    def is_one_file_per_run(self) -> bool:
        """For each prefix and record type, however large it gets."""
        has_limit = "max_object_bytes" in self.model_fields_set
        return self.is_scheduled and not (has_limit or self.is_one_file_per_request)

    @property
    def file_settings(self) -> Self:
        """With the size limit that its files really have."""
        unlimited = {"max_object_bytes": NO_LIMIT}
        return self.model_copy(update=unlimited) if self.is_one_file_per_run else self

    @property
    def prefix_template(self) -> Template:
        has_default = self.file_name is None and self.format != "file"
        text = self.prefix if has_default or "prefix" in self.model_fields_set else ""
        return parse_template(text, lenient=True)

    @property
    def hold(self) -> float:
        if self.hold_secs is not None:
            return self.hold_secs
        has_interval = "file_interval_secs" in self.model_fields_set
        return self.file_interval_secs if has_interval else _DEFAULT_HOLD_SECS

    @field_validator("prefix")
    def _usable_prefix(cls, prefix: str) -> str:
        template = parse_template(prefix, lenient=True)
        template.check(BEFORE_THE_NAME)
        parse_template(re.sub("[{}]", "_", prefix))  # refuses a % that starts no time code
        if error := paths.prefix_problem(template.example(), _LONGEST_NAME):
            raise ValueError(error)
        return prefix


def _octal_digits(given: Any) -> Any:
    return str(given) if type(given) is int else given


def _can_repeat(name: str, *distinct: str) -> bool:
    """Whether the template has none of `distinct`, no counter, and not enough of `{random}`."""
    template = parse_template(name)
    return not any(
        field in (*distinct, "seq")
        or (field == "daySeq" and template.has_full_date)
        or (field == "random" and format("a" * 32, spec).count("a") >= _MIN_RANDOM_DIGITS)
        for field, spec in template.fields
    )


class ServerDestination(PoolSettings):
    """Where and how files land on a server, whatever its protocol."""

    directory: str = ""
    """The folder to write into: absolute, or under the user's home, which is the default. It must
    exist, and the user must be allowed to create files and folders in it and to rename there.
    Folders below it are made as needed. Separate folders with `/`, on a Windows server too."""
    in_flight: Annotated[int, Between(1, 64)] = 4
    """How many MiB of one file are sent before waiting for the server to confirm them. It has
    no effect on FTP."""
    rename: bool = True
    """Files are uploaded under a temporary name and then renamed. `false` writes straight to the
    final name, so **the partner can see part of a file**, and a crash can leave one. Use it if the
    server cannot rename, or takes each file as soon as it is closed."""
    if_unconfirmed: Literal["resend", "assumeLanded", "fail"] = "resend"
    """What to do when a rename got no response and the file is under neither name. `resend` uploads
    it again, so the partner may get it twice. `assumeLanded` reports success, so the partner may
    never get it. `fail` responds with 503, and a person must ask the partner. With `rename: false`,
    only `resend` is allowed."""
    temp_directory: Text | None = None
    """Keeps unfinished files here, not beside their final names. A relative folder is under
    `directory` and is made if missing; an absolute one must exist. It must be on the same disk as
    `directory`. Not with `rename: false`."""
    control_file: ControlFile | None = None
    """A small file that lands after each data file, and before the response, to tell the partner
    that the data file is complete."""
    orphans: Literal["remove", "report", "ignore"] = "remove"
    """What to do with temporary files that a crash left on the server."""
    orphan_after_secs: Annotated[int, Between(300, 30 * 86400)] = 7200
    """The age at which a temporary file counts as left by a crash. It is raised, if need be, to
    four times the sum of `retryForSecs` and `stallAfterSecs`."""
    if_exists: Literal["fail", "replace"] = "fail"
    """What happens if a file has the name already. `fail` gives a 409 for a client's name, and a
    503 for one from `fileName`; queued data [stays queued](queue.md#a-name-that-is-taken).
    `replace` puts the new file in its place."""
    temp_extension: (
        Annotated[
            str,
            Field(pattern=r"^\.[A-Za-z0-9._-]{1,31}$"),
            MadeOf("a dot, then up to 31 letters, digits and _.-, as in .part"),
        ]
        | None
    ) = None
    """Unfinished files end in this and are not hidden. By default they start with a dot and end in
    `.tmp`. Not with `rename: false`."""
    file_mode: (
        Annotated[
            str,
            Field(pattern=r"^0?[0-7]{3}$"),
            MadeOf("three octal digits, as in 664"),
            BeforeValidator(_octal_digits),
        ]
        | None
    ) = None
    """The permissions of each data and control file, set before its rename. By default the server
    chooses."""

    @property
    def templates(self) -> list[Template]:
        return super().templates + (self.control_file.templates if self.control_file else [])

    @property
    def file_name_repeats(self) -> bool:
        return self.file_name is not None and _can_repeat(self.file_name)

    @property
    def replaces(self) -> bool:
        """Files that are gathered without a schedule never do, as their names must differ."""
        return self.if_exists == "replace" and (self.is_one_file_per_request or self.is_scheduled)

    @property
    def connect_timeout_secs(self) -> float:
        return min(_CONNECT_SECS, self.stall_after_secs)

    @property
    def orphan_age(self) -> float:
        """At least four times the longest retry, so that no replica's live upload is removed."""
        return max(self.orphan_after_secs, 4 * (self.retry_for_secs + self.stall_after_secs))

    @field_validator("if_unconfirmed")
    def _has_a_rename_to_confirm(cls, choice: str, info: ValidationInfo) -> str:
        if choice != "resend" and info.data.get("rename") is False:
            raise ValueError("cannot be used with rename: false, where a retry always resends")
        return choice

    @field_validator("temp_directory", "temp_extension")
    def _needs_rename(cls, folder: str | None, info: ValidationInfo) -> str | None:
        if folder is not None and info.data.get("rename") is False:
            raise ValueError("cannot be used with rename: false")
        if folder and folder.partition("/")[0] == "~":
            raise ValueError("cannot start with ~; give it absolute, or relative to directory")
        return folder

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        if errors := "; ".join(
            [*self._conflicts(), *self._empty_file_problems(), *self._collisions()]
        ):
            raise ValueError(errors)
        return self

    def _conflicts(self) -> Iterator[str]:
        name = self.file_name
        if self.format == "file":
            for unused in filter(self.model_fields_set.__contains__, _FOR_RECORDS):
                yield f"{to_camel(unused)} does not apply to format file"
            if self.uses("records"):
                yield "controlFile has {records}, which cannot be known of a whole file"
        elif name and parse_template(name).names & {"name", "stem"}:
            yield "fileName has {name} or {stem}, which only format file can know"
        if name and self.extension is not None:
            yield "fileName is the whole name, ending included; remove extension"
        if name and self.temp_extension and name.lower().endswith(self.temp_extension.lower()):
            yield "fileName ends in tempExtension, as only an unfinished file may"

    def _empty_file_problems(self) -> Iterator[str]:
        if not (self.queue and self.queue.when_empty == "send"):
            return
        if self.format == "file":
            yield "queue.whenEmpty: send does not apply to format file"
        elif self.uses("recordType") or "recordType" in self.prefix_template.names:
            yield "queue.whenEmpty: send has no {recordType} for its file; remove one of the two"

    def _collisions(self) -> Iterator[str]:
        """Gathered files need different names, as no client controls when they are finished."""
        if self.is_one_file_per_request:
            return
        control, advice = self.control_file, "or set filePerBatch: true"
        if "random" in self.prefix_template.names:
            yield f"prefix cannot know {{random}} while batches share files; remove it, {advice}"
        if self.is_one_file_per_run:
            return
        if self.queue:
            advice = "or remove maxObjectBytes" if self.is_scheduled else "or set queue.schedule"
        if self.file_name_repeats:
            fields = "{random} or {seq}"
            yield f"fileName can repeat, so files would collide; add {fields}, {advice}"
        if control and control.name and _can_repeat(control.name, "name", "stem"):
            yield f"controlFile.name can repeat, so files would collide; add {{stem}}, {advice}"


class SftpDestination(ServerDestination, SshSettings):
    """A destination that uploads files to an SFTP server."""

    type: Literal["sftp"]
    """Selects SFTP."""


class FtpDestination(ServerDestination, FtpAccount):
    """A destination that uploads files to a plain FTP server."""

    type: Literal["ftp"]
    """Selects plain FTP, which encrypts nothing."""


class FtpsDestination(ServerDestination, FtpsAccount):
    """A destination that uploads files to an FTP server with TLS."""

    type: Literal["ftps"]
    """Selects FTP over TLS."""


class DirectoryDestination(ServerDestination):
    """A destination that writes files into a local or mounted folder."""

    type: Literal["directory"]
    """Selects a folder of this machine."""
    directory: Annotated[str, AfterValidator(local_folder)]
    """The folder to write into. It must exist. Folders below it are made as needed."""

    @field_validator("temp_directory")
    def _absolute_if_outside(cls, folder: str | None, info: ValidationInfo) -> str | None:
        """No relative path may leave `directory`."""
        if folder and ".." in folder.split("/"):
            return posixpath.normpath(posixpath.join(info.data.get("directory", ""), folder))
        return folder


class S3Destination(ServerDestination, S3Account):
    """A destination that uploads files to a bucket."""

    type: Literal["s3"]
    """Selects Amazon S3, or a store with its API."""
    directory: Annotated[str, AfterValidator(key_folder)] = ""
    """A folder in the bucket, which every key starts with. It need not exist."""
    in_flight: Annotated[int, Between(1, 64)] = 4
    """How many parts of 8 MiB upload at once, over all files."""

    @field_validator("rename", "temp_directory", "temp_extension", "file_mode")
    def _only_for_files(cls, value: object) -> object:
        if value not in (None, True):
            raise ValueError("does not apply to type s3, where an object appears only when whole")
        return value


AnyServerDestination = (
    SftpDestination | FtpDestination | FtpsDestination | DirectoryDestination | S3Destination
)
AnyDestination = Annotated[AnyServerDestination | HttpDestination, Field(discriminator="type")]
