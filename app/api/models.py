"""The bodies of responses. Class names and docstrings appear in the OpenAPI document."""

from datetime import UTC, datetime, timedelta
from typing import Literal

from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_camel

from ..errors import Hint

EPOCH = datetime.fromtimestamp(0, UTC)
MICROSECOND = timedelta(microseconds=1)


def as_time(microseconds: int | None) -> datetime | None:
    return EPOCH + microseconds * MICROSECOND if microseconds else None


class Model(BaseModel):
    """A model whose members are spelled in camelCase. A dataclass can stand in for one."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        from_attributes=True,
        use_attribute_docstrings=True,
    )


class File(Model):
    """A file that holds records of the batch."""

    path: str
    """Relative to the destination's directory."""
    records: int
    """This batch's share of the file; 0 for a file that was sent whole."""
    bytes: int
    """The whole file's size."""
    sha256: str
    """Of the whole file, as it is stored."""


class Rejected(Model):
    """A record that was left out of the batch."""

    record: int
    """Counted from 1."""
    field: str | None = None
    cause: str
    detail: str
    hints: list[Hint] = []


class Landed(Model):
    """The response to a batch that has landed."""

    id: str
    """The delivery's, for `/v1/deliveries/{id}`."""
    landed_at: datetime
    records: int
    files: list[File]
    rejected: list[Rejected] = []
    """Records left out under maxErrorCount."""


class Queued(Model):
    """The response to a batch or file that is stored in a queue, and has not landed."""

    id: str
    """The delivery's. `Location` is where to follow it."""
    state: Literal["queued"]
    records: int
    due_at: datetime | None = None
    """The scheduled time of its file. A repeat's response does not have it."""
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
    id: str | None = None
    """The delivery's, if the batch was accepted before it failed."""
    landed: list[File] = []
    """Files of a failed batch that stay on the server. Without a key, a resend repeats them."""
    unconfirmed: list[File] = []
    """Files of a failed batch that may be on the server."""


class LastError(Model):
    """The most recent failure."""

    time: datetime
    cause: str
    message: str


class JournalHealth(Model):
    """The journal of this replica, which all its destinations share."""

    storage: Literal["sqlite", "postgresql", "memory"]
    """With `memory`, a restart forgets every delivery and idempotency key."""
    up: bool
    """Whether it can be written."""
    full: bool
    """Whether new idempotency keys get 429, as `journal.maxBytes` is used up."""
    last_error: LastError | None


class QueueStatus(Model):
    """A destination's queue. All replicas that share the database report the same."""

    destination: str
    deliveries: int
    bytes: int
    """Before compression."""
    limit_bytes: int | None
    """Null if the destination has left the configuration, or has no queue now."""
    oldest_seconds: float
    overdue_seconds: float
    """How long ago the oldest delivery should have been sent."""
    next_run: datetime | None
    stuck_files: int
    """Files whose last attempt failed for a cause of their own, such as a taken name."""
    stranded: bool
    """Whether data is queued for a host, user or directory that is not configured now."""
    cause: str | None
    """Why something that is due has not landed, as a fixed word for programs."""
    detail: str | None
    """Only for an admin or a viewer, as it may name another token's file."""


class Queues(Model):
    """A list of queues."""

    queues: list[QueueStatus]


class DestinationStatus(Model):
    """A destination's health and load."""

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
    file_name_repeats: bool
    """Whether `fileName` can give two batches one name, so that a client must not split a file."""
    queue: QueueStatus | None
    journal: JournalHealth


class Destinations(Model):
    """A list of destinations."""

    destinations: list[DestinationStatus]
    journal: JournalHealth


class Probe(Model):
    """The response to a health check."""

    status: str


class SourceFile(Model):
    """What a run did with one file."""

    path: str
    state: Literal["read", "skipped", "failed", "interrupted", "removed"]
    """`removed`: a hosted source has deleted it for `keepDays`, or as it was replaced unread."""
    size: int
    records: int
    """Those that were acknowledged in this run."""
    rejected: int
    error: str | None
    same_as: str | None = None
    """If `skipIdentical` skipped it: the file that delivered the same content."""


class Load(Model):
    """A control file and the data files that it names."""

    control_file: str
    state: Literal["running", "loaded", "failed", "interrupted"]
    table: str | None
    upload_filename: str | None
    run_task_job: str | None
    user_name: str | None
    files: list[str]
    """The files that it names, without those that were already loaded."""
    records: int
    rejected: int
    error: str | None


class RejectedRow(Model):
    """A row of a source's file that was left out."""

    file: str
    line: int | None
    record: int | None
    field: str | None
    cause: str
    text: str | None
    """The row's first 2,000 bytes."""


class RunSummary(Model):
    """The totals of one pass over a source."""

    id: int
    trigger: Literal["poll", "request", "pull"]
    state: Literal["running", "succeeded", "failed", "interrupted"]
    started: datetime
    finished: datetime | None
    files_read: int
    files_skipped: int = 0
    """Those that `skipIdentical` passed over."""
    files_failed: int
    loads_failed: int
    records: int
    records_queued: int
    """Those of `records` that a destination has queued, and not landed yet."""
    records_rejected: int
    error: str | None
    warnings: list[str]


class Run(RunSummary):
    """Each list holds at most 1,000 entries; `skip` gives more."""

    files: list[SourceFile]
    """Failed files come first."""
    loads: list[Load]
    rejected: list[RejectedRow]


class Runs(Model):
    """A list of runs."""

    runs: list[Run]


class RunRequest(Model):
    """What a run is to do, besides reading new files. Any other body or member is ignored."""

    model_config = ConfigDict(strict=True)

    retry: bool = False
    """Whether to read failed files again, each from where it stopped."""


class SourceStatus(Model):
    """A source's health and progress."""

    id: str
    mode: str
    up: bool
    last_poll: datetime | None
    last_error: LastError | None
    warnings: list[str]
    """Paths that are missing or match no file."""
    pending_bytes: int
    failed_files: int
    """Files on the server now that could not be delivered."""
    awaiting_marker: int
    """Files that are not read yet, as their marker is missing or older than they are."""
    last_file: datetime | None
    """When a file last arrived."""
    late: bool
    """Whether a time of `expect` has passed without a file, and none has arrived since."""
    late_since: datetime | None
    """The first such time."""
    next_poll: datetime | None
    """The next time of `schedule`. It is in the past until that poll has finished."""
    last_run: RunSummary | None


class Sources(Model):
    """A list of sources."""

    sources: list[SourceStatus]
