"""The settings of a destination: an SFTP server, or a URL that records are posted to."""

import re
import ssl
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator

from .. import paths
from ..units import GIB, KIB, MIB, TIB
from .checks import check_header_value, check_url
from .columns import ColumnRules
from .credentials import Credential, SecretRef, SecretValue, TextOrSecret
from .output import OutputSettings
from .ssh import SshSettings
from .types import Between, Id, MadeOf, Settings, Size, Text

_DEFAULT_HOLD_SECS = 3.0
PLACEHOLDER = re.compile(r"\{(\w+)\}")
_PLACEHOLDERS = ("name", "path", "records", "bytes", "sha256", "recordType")
_LONGEST_NAME = paths.ID_LENGTH + 33 + 32
"""Bytes of a file name with the longest `extension`, and a control file's after that."""
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_OWN_HEADERS = {
    "accept-encoding",
    "connection",
    "content-encoding",
    "content-length",
    "idempotency-key",
    "transfer-encoding",
    "x-destination-prefix",
}


class PoolSettings(OutputSettings):
    """When files are finished, and how much memory and time they may take until they land."""

    id: Id
    """The destination's name in URLs, logs and metrics."""
    prefix: str = "%Y/%m/%d/%H/"
    """What a file's path starts with, under `directory`, unless its records bring a prefix of their
    own. `%Y`, `%m`, `%d`, `%H` and `%M` stand for the UTC time at which the batch is accepted; no
    other `%` is allowed. In YAML, quote a value that starts with `%`."""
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

    @property
    def hold(self) -> float:
        if self.hold_secs is not None:
            return self.hold_secs
        has_interval = "file_interval_secs" in self.model_fields_set
        return self.file_interval_secs if has_interval else _DEFAULT_HOLD_SECS

    @field_validator("prefix")
    def _usable_prefix(cls, prefix: str) -> str:
        if re.search(r"%(?![YmdHM])", prefix):
            raise ValueError("may hold no % but %Y, %m, %d, %H and %M")
        if error := paths.prefix_problem(paths.fill_in_time(prefix), _LONGEST_NAME):
            raise ValueError(error)
        return prefix


def _is_quoted(given: Any) -> Any:
    if isinstance(given, dict) and any(key in _PLACEHOLDERS for key in given):
        raise ValueError('needs quotes around a placeholder, as in "{name}"')
    return given


def _fits_a_line(value: str | SecretValue) -> str | SecretValue:
    if isinstance(value, SecretValue):
        value.read()
    elif not value.isprintable():
        raise ValueError("must be one line of text")
    elif not set(PLACEHOLDER.findall(value)) <= set(_PLACEHOLDERS):
        raise ValueError("may hold only " + ", ".join(f"{{{name}}}" for name in _PLACEHOLDERS))
    return value


_Key = Annotated[str, Field(pattern=r"^[^=\x00-\x1f]+$"), MadeOf("one line of text without =")]
_Value = Annotated[TextOrSecret, BeforeValidator(_is_quoted), AfterValidator(_fits_a_line)]


class ControlFile(Settings):
    """A small file that tells the partner that a data file is complete."""

    directory: str | None = None
    """A folder under the destination's `directory`, made if missing; by default the data file's."""
    extension: Annotated[
        str,
        Field(pattern=r"^\.[A-Za-z0-9._-]{1,31}$"),
        MadeOf("a dot, then up to 31 letters, digits and _.-, as in .ctl"),
    ] = ".ctl"
    """Added to the data file's name to give the control file's name."""
    lines: dict[_Key, _Value] = {}
    """Written in order as `key=value`, each ending in LF; with none, the file is empty. In text,
    `{name}`, `{path}`, `{records}`, `{bytes}`, `{sha256}` and `{recordType}` stand for those of the
    data file. The value of a `{credential: ...}` is in no log, response or metric."""

    def uses(self, placeholder: str) -> bool:
        return any(isinstance(v, str) and f"{{{placeholder}}}" in v for v in self.lines.values())

    @field_validator("directory")
    def _under_directory(cls, folder: str | None) -> str | None:
        if folder in (None, "", "."):
            return folder and ""
        prefix = f"{str(folder).removesuffix('/')}/"
        if error := paths.prefix_problem(prefix, 0):
            raise ValueError(f"must be a folder under the destination's directory, but {error}")
        return prefix


class SftpDestination(PoolSettings, SshSettings):
    """A destination that uploads files to an SFTP server."""

    type: Literal["sftp"]
    """Selects SFTP."""
    directory: str = ""
    """The folder to write into: absolute, or under the user's home, which is the default. It must
    exist, and the user must be allowed to create files and folders in it and to rename there.
    Folders below it are made as needed."""
    in_flight: Annotated[int, Between(1, 64)] = 4
    """How many MiB of one file are sent before waiting for the server to confirm them."""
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

    @property
    def orphan_age(self) -> float:
        """At least four times the longest retry, so that no replica's live upload is removed."""
        return max(self.orphan_after_secs, 4 * (self.retry_for_secs + self.stall_after_secs))

    @field_validator("if_unconfirmed")
    def _has_a_rename_to_confirm(cls, choice: str, info: ValidationInfo) -> str:
        if choice != "resend" and info.data.get("rename") is False:
            raise ValueError("cannot be used with rename: false, where a retry always resends")
        return choice

    @field_validator("temp_directory")
    def _needs_rename(cls, folder: str | None, info: ValidationInfo) -> str | None:
        if folder is not None and info.data.get("rename") is False:
            raise ValueError("cannot be used with rename: false")
        if folder and folder.partition("/")[0] == "~":
            raise ValueError("cannot start with ~; give it absolute, or relative to directory")
        return folder


def _sendable(value: str | SecretRef | SecretValue) -> object:
    """Checks that a header can carry the value."""
    source = value.credential if isinstance(value, SecretValue) else value
    check_header_value(source if isinstance(source, str) else source.read().strip())
    return value


def _holds_certificates(path: Path) -> Path:
    try:
        ssl.create_default_context(cafile=path)
    except OSError:
        raise ValueError("must be a readable file of PEM certificates") from None
    return path


class HttpDestination(ColumnRules):
    """A destination that posts records to a URL."""

    type: Literal["http"]
    """Selects HTTP."""
    id: Id
    """The destination's name in URLs, logs and metrics."""
    url: Annotated[str, AfterValidator(check_url)] = Field(repr=False)
    """Where records are posted, as NDJSON: an `http` or `https` URL with no user name or password.
    Logs and responses show only its host and port."""
    token: Annotated[Credential, AfterValidator(_sendable)] | None = None
    """Sent as `Authorization: Bearer`."""
    headers: dict[str, Annotated[TextOrSecret, AfterValidator(_sendable)]] = Field({}, repr=False)
    """More request headers. They may replace `Content-Type`."""
    ca_file: Annotated[Path, AfterValidator(_holds_certificates)] | None = None
    """A PEM file of certificates to trust in place of the system's. They are always verified."""
    max_batch_bytes: Annotated[Size, Between(KIB, GIB, size=True)] = MIB
    """The largest request body, before compression. A longer record gets a 422."""
    compression: Literal["none", "gzip", "zstd"] = "none"
    """How each body is compressed; sent as `Content-Encoding`."""
    buffer_bytes: Annotated[Size, Between(4 * MIB, 32 * TIB, size=True)] = 256 * MIB
    """Memory for records that the receiving server has not yet acknowledged."""
    stall_after_secs: Annotated[int, Between(1, 3600)] = 30
    """How long the server may be silent, and how long a batch may wait for `bufferBytes`."""
    retry_for_secs: Annotated[float, Between(0, 3600)] = 30
    """How long a request is retried after its first failure."""

    @property
    def body_format(self) -> OutputSettings:
        """Uncompressed, because `maxBatchBytes` counts before the uploader compresses."""
        rules = {n: getattr(self, n) for n in self.model_fields_set & set(ColumnRules.model_fields)}
        body = {"compression": "none", "extension": "", "max_object_bytes": self.max_batch_bytes}
        # `model_copy` does not validate, as a body's size limit may be lower than a file's.
        return OutputSettings().model_copy(update=rules | body)

    @field_validator("headers")
    def _names_are_free(cls, headers: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        taken = _OWN_HEADERS | ({"authorization"} if info.data.get("token") else set())
        for name in headers:
            if not _HEADER_NAME.fullmatch(name):
                raise ValueError("a header's name holds no space or colon; write `Name: value`")
            if name.lower() in taken:
                raise ValueError(f"{name} is given twice, or is set by sftpost itself")
            taken.add(name.lower())
        return headers


AnyDestination = Annotated[SftpDestination | HttpDestination, Field(discriminator="type")]
