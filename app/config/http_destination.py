"""The settings of a destination that posts records to a URL."""

import re
import ssl
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, ValidationInfo, field_validator

from ..units import GIB, KIB, MIB, TIB
from .checks import check_header_value, check_url
from .columns import ColumnRules
from .credentials import Credential, SecretRef, SecretValue, TextOrSecret
from .output import OutputSettings
from .proxy import Proxy
from .queue import OptionalQueue, QueueSettings
from .types import Between, Id, Size, TimeZone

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


def _sendable(value: str | SecretRef | SecretValue) -> object:
    """Checks that a header can carry the value."""
    source = value.credential if isinstance(value, SecretValue) else value
    check_header_value(source if isinstance(source, str) else source.read().strip())
    return value


def holds_certificates(path: Path) -> Path:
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
    ca_file: Annotated[Path, AfterValidator(holds_certificates)] | None = None
    """A PEM file of certificates to trust in place of the system's. They are always verified."""
    proxy: Proxy | None = None
    """A SOCKS5 or HTTP proxy to connect through. An HTTP proxy gets `CONNECT` for `http` too."""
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
    queue: OptionalQueue = None
    """Stores each batch in the database, responds with 202, and posts it [later](queue.md)."""
    timezone: TimeZone = "UTC"
    """The IANA zone, such as `Europe/Berlin`, of `queue.schedule`."""

    @property
    def body_format(self) -> OutputSettings:
        """Uncompressed, because `maxBatchBytes` counts before the uploader compresses."""
        rules = {n: getattr(self, n) for n in self.model_fields_set & set(ColumnRules.model_fields)}
        body = {"compression": "none", "extension": "", "max_object_bytes": self.max_batch_bytes}
        # `model_copy` does not validate, as a body's size limit may be lower than a file's.
        return OutputSettings().model_copy(update=rules | body)

    @field_validator("queue")
    def _posts_only_records(cls, queue: QueueSettings) -> QueueSettings:
        if queue.when_empty == "send":
            raise ValueError("whenEmpty: send makes a file, so it does not apply to type http")
        return queue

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
