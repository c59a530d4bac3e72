"""The bodies of answers, as the OpenAPI document describes them."""

from datetime import datetime

from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_camel

from ..errors import Hint


class Model(BaseModel):
    model_config = ConfigDict(
        alias_generator=to_camel, validate_by_name=True, use_attribute_docstrings=True
    )


class File(Model):
    path: str
    """Relative to the destination's directory."""
    records: int
    """This batch's share of the file."""
    bytes: int
    """The whole file's size."""


class Rejected(Model):
    record: int
    """Counted from 1."""
    field: str | None = None
    cause: str
    detail: str
    hints: list[Hint] = []


class Landed(Model):
    records: int
    files: list[File]
    rejected: list[Rejected] = []
    """Records left out under maxErrorCount."""


class Problem(Model):
    """RFC 9457."""

    type: str
    title: str
    status: int
    detail: str
    cause: str | None = None
    """A fixed word for programs."""
    record: int | None = None
    """The record at fault, counted from 1."""
    field: str | None = None
    hints: list[Hint] = []
    """The Content-Type parameters that `detail` advises, for a client to word in its own way."""
    landed: list[File] = []
    """Files of a failed batch that stay on the server; a resend repeats their records."""
    unconfirmed: list[File] = []
    """Files of a failed batch that may be on the server."""


class LastError(Model):
    time: datetime
    cause: str
    message: str


class DestinationStatus(Model):
    id: str
    up: bool
    last_error: LastError | None
    last_landing: datetime | None
    open_files: int
    held_requests: int
    buffer_bytes: int
    buffer_limit_bytes: int
    orphaned_temp_files: int
    sweep: str
    """`on`, `pending`, or `off` or `failed` with the reason."""


class Destinations(Model):
    destinations: list[DestinationStatus]


class Probe(Model):
    status: str
