"""Builds a destination, with the uploader and the policies that its settings call for."""

import asyncio
import posixpath
from urllib.parse import urlsplit
from zoneinfo import ZoneInfo

from ..config.destination import AnyDestination, AnyServerDestination
from ..config.http_destination import HttpDestination
from ..config.queue import QueueSettings
from ..config.schedule import Schedule
from ..delivery.deliverer import Deliverer
from ..delivery.health import Health
from ..delivery.server.check import check_server
from ..delivery.server.connect import OpenSession, open_session
from ..delivery.server.uploader import ServerUploader
from ..delivery.spool import Spool
from ..journal.destination import DestinationJournal
from ..journal.journal import Journal
from ..journal.queue.monitor import QueueMonitor
from ..journal.queue.rows import Kind, PartitionName
from ..journal.queue.runs import QueueSpec
from ..metrics import DestinationMetrics, Metrics
from ..threads import Offload, WorkQueue
from .destination import Destination
from .file_destination import FileDestination
from .options import DestinationOptions
from .ordering import AnyOrder, StartInOrder, StrictOrder
from .queue.destination import QueueParts
from .queue.files import QueuedFiles
from .queue.naming import STORED_PREFIX
from .queue.records import QueuedRecords
from .record_destination import RecordDestination
from .rotation import FilesPerBatch, OneFilePerBatch, RotationPolicy


def build_destination(
    settings: AnyDestination,
    metrics: Metrics,
    spool: Spool,
    queues: QueueMonitor,
    *,
    offload: Offload | None = None,
    open_session: OpenSession = open_session,
) -> Destination:
    """A simulation replaces the threads with `offload`, and the network with `open_session`."""
    health = Health(settings.id, DestinationMetrics(metrics, settings.id))
    offload, disk = offload or WorkQueue(), offload or asyncio.to_thread
    if isinstance(settings, HttpDestination):
        deliverer = _http_deliverer(settings, health, queues.journal, offload)
    else:
        deliverer = _server_deliverer(settings, health, queues.journal, open_session)
    if settings.queue:
        spec = _queue_spec(settings, settings.queue, deliverer)
        share = spool.share(getattr(settings, "spool_bytes", None))
        parts = QueueParts(spec, deliverer, queues, share, offload, disk)
        if settings.type != "http" and settings.format == "file":
            return QueuedFiles(settings, parts)
        keeps_order = settings.type == "http" or settings.file_per_batch
        return QueuedRecords(_options(settings), parts, keeps_order=keeps_order)
    if isinstance(settings, HttpDestination):
        return RecordDestination(_options(settings), deliverer, StrictOrder(deliverer, offload))
    if settings.format == "file":
        return FileDestination(settings, deliverer, spool, offload, disk)
    order = StartInOrder if settings.replaces else AnyOrder
    return RecordDestination(_options(settings), deliverer, order(deliverer, offload))


async def check_destination(settings: AnyDestination) -> str:
    """For `sftpost check`: says what worked, or raises a `RemoteError` with a hint."""
    if settings.type == "s3":
        from ..delivery.s3.uploader import check_bucket  # botocore is slow to import

        return await check_bucket(settings)
    if not isinstance(settings, HttpDestination):
        return await check_server(settings)
    from ..delivery.http import check_http  # httpx is slow to import

    return await check_http(settings)


def _server_deliverer(
    settings: AnyServerDestination, health: Health, journal: Journal, open_session: OpenSession
) -> Deliverer:
    where = *_account(settings), posixpath.normpath(settings.directory)
    own = DestinationJournal(journal, settings.id, where)
    if settings.type == "s3":
        from ..delivery.s3.uploader import S3Uploader  # botocore is slow to import

        uploader: ServerUploader = S3Uploader(settings, health, own)
    else:
        uploader = ServerUploader(settings, health, own, open_session)
    return Deliverer(uploader, health, own, settings.parallel_files, settings.retry_for_secs)


def _account(settings: AnyServerDestination) -> tuple[str, ...]:
    """With `directory`, what a destination's keys and queued data belong to."""
    if settings.type == "directory":
        return ()
    if settings.type == "s3":
        return (settings.endpoint or "").lower(), settings.bucket
    return settings.host.lower(), settings.username


def _http_deliverer(
    settings: HttpDestination, health: Health, journal: Journal, offload: Offload
) -> Deliverer:
    from ..delivery.http import HttpUploader  # httpx is slow to import

    url = urlsplit(settings.url)  # its query may hold a token, which can change
    own = DestinationJournal(journal, settings.id, (url.hostname or "", url.path))
    # A queue retries by itself, and nothing can be cancelled while a request is being retried.
    retry_for_secs = 0 if settings.queue else settings.retry_for_secs
    return Deliverer(HttpUploader(settings, health, offload), health, own, 1, retry_for_secs)


def _options(settings: AnyDestination) -> DestinationOptions:
    common = settings.buffer_bytes, settings.stall_after_secs
    is_queued = bool(settings.queue)
    if isinstance(settings, HttpDestination):
        output = settings.body_format
        return DestinationOptions(output, FilesPerBatch(), *common, True, is_queued=is_queued)
    return DestinationOptions(
        settings.file_settings,
        OneFilePerBatch() if settings.file_per_batch else RotationPolicy(),
        *common,
        separates_record_types=bool(settings.control_file) or settings.uses("recordType"),
        prefix=settings.prefix_template,
        hold_secs=settings.hold,
        interval_secs=settings.file_interval_secs,
        file_name_repeats=settings.file_name_repeats,
        replaces=settings.replaces,
        is_queued=is_queued,
    )


def _queue_spec(settings: AnyDestination, queue: QueueSettings, deliverer: Deliverer) -> QueueSpec:
    own = deliverer.journal
    schedule = Schedule(queue.schedule, ZoneInfo(settings.timezone)) if queue.schedule else None
    empty = PartitionName(Kind.GATHERED, STORED_PREFIX, "") if queue.when_empty == "send" else None
    read_clock = own.journal.database.store.read_clock
    return QueueSpec(settings.id, own.place, queue.max_bytes, schedule, empty, read_clock)
