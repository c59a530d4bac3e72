"""The Prometheus series of destinations and sources. Each exists at zero from the start."""

from collections.abc import Callable, Iterable
from enum import StrEnum
from functools import partial
from typing import Any, TypeVar, cast

import prometheus_client
from prometheus_client import Counter, Gauge, Histogram

from .errors import Cause

M = TypeVar("M")

prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]

_WRITE_OPERATIONS = ("mkdir", "open", "write", "sync", "close", "chmod", "rename", "remove")
_OPERATIONS = ("connect", *_WRITE_OPERATIONS, "stat", "list", "read")
_OUTCOMES = ("landed", "queued", "replayed", "refused", "no_room", "failed")
_RETRY_REASONS = (Cause.CONNECTION, Cause.STALL, Cause.SERVER)

_SECONDS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_Durations = partial(Histogram, buckets=_SECONDS)
_Sizes = partial(Histogram, buckets=[4**power for power in range(5, 17)])


class RotationReason(StrEnum):
    """Why a file was finished."""

    SIZE = "size"
    INTERVAL = "interval"
    HOLD = "hold"
    BUFFER = "buffer"
    OPEN_FILES = "open_files"
    BATCH = "batch"
    FLUSH = "flush"
    SHUTDOWN = "shutdown"
    QUEUE = "queue"


class Metrics:
    """One process's registry, which makes each family on first use."""

    def __init__(self) -> None:
        self.registry = prometheus_client.CollectorRegistry()
        prometheus_client.ProcessCollector(registry=self.registry)
        self._families: dict[str, Any] = {}

    def series(self, cls: Callable[..., M], name: str, text: str, **labels: str) -> M:
        if name not in self._families:
            self._families[name] = cls(f"sftpost_{name}", text, [*labels], registry=self.registry)
        family = self._families[name]
        return cast("M", family.labels(**labels) if labels else family)


class DestinationMetrics:
    """The series of one destination."""

    def __init__(self, metrics: Metrics, destination: str) -> None:
        def one(cls: Callable[..., M], name: str, text: str, **labels: str) -> M:
            return metrics.series(cls, name, text, destination=destination, **labels)

        def counters(name: str, text: str, label: str, values: Iterable[str]) -> dict[str, Counter]:
            return {value: one(Counter, name, text, **{label: value}) for value in values}

        self.up = one(Gauge, "destination_up", "1 while the server can be reached and signed in to")
        self.stalled = one(Gauge, "stalled", "1 from a stall until the server answers again")
        self.stalls = counters("stalls", "Calls that got no answer", "operation", _OPERATIONS)
        self.retries = counters("retries", "Attempts repeated", "reason", _RETRY_REASONS)
        self.failures = counters("failures", "Failed attempts to connect or land", "cause", Cause)
        self.orphans = one(Gauge, "orphaned_temp_files", "Temporary files known to be left behind")
        self.orphans_removed = one(Counter, "orphaned_temp_files_removed", "Orphans removed")
        self.last_landing = one(Gauge, "last_landing_timestamp_seconds", "When a file last landed")
        self.last_sweep = one(Gauge, "last_sweep_timestamp_seconds", "When a sweep last ended")
        self.batches = counters("batches", "HTTP batches answered", "outcome", _OUTCOMES)
        self.records_rejected = one(Counter, "records_rejected", "Left out under maxErrorCount")
        self.records_landed = one(Counter, "records_landed", "Records in files that landed")
        self.bytes_landed = one(Counter, "bytes_landed", "Bytes of files that landed, as stored")
        self.files_landed = counters("files_landed", "Files that landed", "reason", RotationReason)
        text = "Records that were uploaded again, or landed though their caller got no 200"
        self.possible_duplicates = one(Counter, "possible_duplicate_records", text)
        text = "Deliveries that got their response while the journal could not record it"
        self.journal_missed = one(Counter, "journal_missed_deliveries", text)
        text = "Deliveries whose repeats get 503 until an admin says whether they arrived"
        self.awaiting_admin = one(Gauge, "unconfirmed_deliveries", text)
        self.held_requests = one(Gauge, "held_requests", "Requests that await their answer")
        self.open_files = one(Gauge, "open_files", "Files that are gathering records")
        self.buffer_bytes = one(Gauge, "buffer_bytes", "Bytes held that have not landed")
        self.buffer_limit = one(Gauge, "buffer_limit_bytes", "The bufferBytes setting")
        self.spool_bytes = one(Gauge, "spool_bytes", "Bytes of files that are in spoolDir")
        self.spool_limit = one(Gauge, "spool_limit_bytes", "The spoolBytes that it may use, or 0")
        self.hold_seconds = one(_Durations, "hold_seconds", "From accepting a batch to its answer")
        self.file_bytes = one(_Sizes, "file_bytes", "Sizes of files that landed")
        text = "Time for the server to answer a call"
        self.operation_seconds = {
            operation: one(_Durations, "sftp_operation_seconds", text, operation=operation)
            for operation in _OPERATIONS
        }


class JournalMetrics:
    """The series of the journal."""

    def __init__(self, metrics: Metrics) -> None:
        def one(cls: Callable[..., M], name: str, text: str) -> M:
            return metrics.series(cls, f"journal_{name}", text)

        self.up = one(Gauge, "up", "1 while the database can be written")
        self.full = one(Gauge, "full", "1 while new keys get 429, as maxBytes is used up")
        self.bytes = one(Gauge, "bytes", "The journal's size, as journal.maxBytes counts it")
        self.limit = one(Gauge, "limit_bytes", "The size at which the oldest deliveries go")
        self.commit_seconds = one(_Durations, "commit_seconds", "Time for one transaction")
        self.takeovers = one(Counter, "takeovers", "Expired leases that this process has ended")


class QueueMetrics:
    """The series of one destination's queue. Replicas that share a database report the same."""

    def __init__(self, metrics: Metrics, destination: str) -> None:
        def gauge(name: str, text: str) -> Gauge:
            return metrics.series(Gauge, f"queue_{name}", text, destination=destination)

        self.bytes = gauge("bytes", "Bytes that are queued, before compression")
        self.limit = gauge("limit_bytes", "The queue.maxBytes setting, or 0")
        self.deliveries = gauge("deliveries", "Batches or files that are queued")
        self.oldest = gauge("oldest_seconds", "How long the oldest has been queued")
        self.overdue = gauge("overdue_seconds", "How long ago the oldest should have been sent")
        self.stuck = gauge(
            "stuck_files", "Files whose last attempt failed for a cause of their own"
        )
        self.stranded = gauge("stranded", "1 if data is queued for a server that is not configured")
        self.next_run = gauge("next_run_timestamp_seconds", "The next scheduled time, or 0")


class SourceMetrics:
    """The series of one source."""

    def __init__(self, metrics: Metrics, source: str) -> None:
        def one(cls: type[M], name: str, text: str, **labels: str) -> M:
            return metrics.series(cls, f"source_{name}", text, source=source, **labels)

        self.up = one(Gauge, "up", "1 while the server can be reached and listed")
        self.last_poll = one(Gauge, "last_poll_timestamp_seconds", "When it was last listed")
        self.pending_bytes = one(Gauge, "pending_bytes", "Bytes found and not yet delivered")
        self.last_file = one(Gauge, "last_file_timestamp_seconds", "When a file last arrived")
        self.late = one(Gauge, "late", "1 from a time of expect with no file, until one arrives")
        self.failed_files = one(Gauge, "failed_files", "Files on the server that have failed")
        self.records = one(Counter, "records", "Records that the destination acknowledged")
        self.records_rejected = one(Counter, "records_rejected", "Left out under maxErrorCount")
        self.files = {
            outcome: one(Counter, "files", "Files that were read or failed", outcome=outcome)
            for outcome in ("read", "failed")
        }
