"""Builds a destination, with the uploader and the policies that its settings call for."""

import asyncio
import posixpath
from urllib.parse import urlsplit

from ..config.destination import AnyDestination
from ..config.http_destination import HttpDestination
from ..delivery.deliverer import Deliverer
from ..delivery.health import Health
from ..delivery.server.check import check_server
from ..delivery.server.connect import OpenSession, open_session
from ..delivery.server.uploader import ServerUploader
from ..delivery.spool import Spool
from ..journal.destination import DestinationJournal
from ..journal.journal import Journal
from ..metrics import DestinationMetrics, Metrics
from ..threads import Offload, WorkQueue
from .destination import Destination
from .file_destination import FileDestination
from .options import DestinationOptions
from .ordering import AnyOrder, StartInOrder, StrictOrder
from .record_destination import RecordDestination
from .rotation import FilesPerBatch, OneFilePerBatch, RotationPolicy


def build_destination(
    settings: AnyDestination,
    metrics: Metrics,
    spool: Spool,
    journal: Journal,
    *,
    offload: Offload | None = None,
    open_session: OpenSession = open_session,
) -> Destination:
    """A simulation replaces the threads with `offload`, and the network with `open_session`."""
    health = Health(settings.id, DestinationMetrics(metrics, settings.id))
    offload, disk = offload or WorkQueue(), offload or asyncio.to_thread
    if isinstance(settings, HttpDestination):
        return _http_destination(settings, health, journal, offload)
    where = settings.host.lower(), settings.username, posixpath.normpath(settings.directory)
    own = DestinationJournal(journal, settings.id, where)
    uploader = ServerUploader(settings, health, own, open_session)
    deliverer = Deliverer(uploader, health, own, settings.parallel_files, settings.retry_for_secs)
    if settings.format == "file":
        return FileDestination(settings, deliverer, spool, offload, disk)
    options = DestinationOptions(
        output=settings,
        rotation=OneFilePerBatch() if settings.file_per_batch else RotationPolicy(),
        buffer_bytes=settings.buffer_bytes,
        buffer_timeout_secs=settings.stall_after_secs,
        separates_record_types=bool(settings.control_file) or settings.uses("recordType"),
        prefix=settings.prefix_template,
        hold_secs=settings.hold,
        interval_secs=settings.file_interval_secs,
        file_name_repeats=settings.file_name_repeats,
        replaces=settings.replaces,
    )
    order = StartInOrder if settings.replaces else AnyOrder
    return RecordDestination(options, deliverer, order(deliverer, offload))


async def check_destination(settings: AnyDestination) -> str:
    """For `sftpost check`: says what worked, or raises a `RemoteError` with a hint."""
    if not isinstance(settings, HttpDestination):
        return await check_server(settings)
    from ..delivery.http import check_http  # httpx is slow to import

    return await check_http(settings)


def _http_destination(
    settings: HttpDestination, health: Health, journal: Journal, offload: Offload
) -> Destination:
    from ..delivery.http import HttpUploader  # httpx is slow to import

    uploader = HttpUploader(settings, health, offload)
    url = urlsplit(settings.url)  # its query may hold a token, which can change
    own = DestinationJournal(journal, settings.id, (url.hostname or "", url.path))
    deliverer = Deliverer(uploader, health, own, 1, settings.retry_for_secs)
    options = DestinationOptions(
        output=settings.body_format,
        rotation=FilesPerBatch(),
        buffer_bytes=settings.buffer_bytes,
        buffer_timeout_secs=settings.stall_after_secs,
        separates_record_types=True,
    )
    return RecordDestination(options, deliverer, StrictOrder(deliverer, offload))
