"""The settings of a destination that posts records to a URL."""

import re
import ssl
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, PlainValidator, ValidationInfo, field_validator

from ..units import GIB, KIB, MIB, TIB
from .columns import ColumnRules
from .credentials import Credential, SecretRef, SecretValue
from .destination import SftpDestination
from .output import OutputSettings
from .types import Id, Size, between
from .urls import check_header_value, check_url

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


def _sendable(secret: SecretRef) -> SecretRef:
    check_header_value(secret.read().strip())
    return secret


def _header_value(given: Any, info: ValidationInfo) -> str | SecretValue:
    if isinstance(given, dict):
        secret = SecretValue.model_validate(given, context=info.context)
        _sendable(secret.credential)
        return secret
    if isinstance(given, bool) or not isinstance(given, str | int):
        raise ValueError("must be text in quotes, or {credential: ...}")
    return check_header_value(str(given))


HeaderValue = Annotated[
    str | SecretValue, PlainValidator(_header_value, json_schema_input_type=str | int | SecretValue)
]


class _NdjsonBody(OutputSettings):
    """The format of a request body, whose size limit may be lower than a file's."""

    max_object_bytes: Size


class HttpDestination(ColumnRules):
    type: Literal["http"]
    """Selects HTTP."""
    id: Id
    """The destination's name in URLs, logs and metrics."""
    url: str = Field(repr=False)
    """Where NDJSON is posted. Logs and answers name only its host."""
    token: Annotated[Credential, AfterValidator(_sendable)] | None = None
    """Sent as Authorization: Bearer."""
    headers: dict[str, HeaderValue] = Field(default={}, repr=False)
    """More request headers; a value is text or {credential: ...}."""
    ca_file: Path | None = None
    """The certificates to trust for https, in place of the system's."""
    max_batch_bytes: Annotated[Size, between(KIB, GIB, size=True)] = MIB
    """The largest request body, before compression. A record must fit in it."""
    compression: Literal["none", "gzip", "zstd"] = "none"
    """The Content-Encoding of each body."""
    buffer_bytes: Annotated[Size, between(4 * MIB, 32 * TIB, size=True)] = 256 * MIB
    """Memory for records that have not been acknowledged."""
    stall_after_secs: Annotated[int, between(1, 3600)] = 30
    """How long the receiver may be silent, and how long a wait for buffer room may take."""
    retry_for_secs: Annotated[float, between(0, 3600)] = 30
    """How long a body is posted again after its first failure."""

    @property
    def body_format(self) -> OutputSettings:
        """Uncompressed, because `maxBatchBytes` counts before the uploader compresses."""
        rules = {n: getattr(self, n) for n in self.model_fields_set & set(ColumnRules.model_fields)}
        body = {"compression": "none", "extension": "", "max_object_bytes": self.max_batch_bytes}
        return _NdjsonBody.model_validate(rules | body, by_name=True)

    @field_validator("url")
    @classmethod
    def _can_be_posted_to(cls, url: str) -> str:
        check_url(url)
        return url

    @field_validator("headers")
    @classmethod
    def _names_are_free(cls, headers: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        taken = _OWN_HEADERS | ({"authorization"} if info.data.get("token") else set())
        for name in headers:
            if not _HEADER_NAME.fullmatch(name):
                raise ValueError("a header's name holds no space or colon; write `Name: value`")
            if name.lower() in taken:
                raise ValueError(f"{name} is given twice, or is set by sftpost itself")
            taken.add(name.lower())
        return headers

    @field_validator("ca_file")
    @classmethod
    def _holds_certificates(cls, path: Path | None) -> Path | None:
        try:
            if path:
                ssl.create_default_context(cafile=path)
        except OSError:
            raise ValueError("must be a readable file of PEM certificates") from None
        return path


AnyDestination = Annotated[SftpDestination | HttpDestination, Field(discriminator="type")]
