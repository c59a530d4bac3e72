"""Puts a destination together from its settings."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from ..config.http_destination import AnyDestination, HttpDestination
from ..delivery.health import Health
from ..delivery.sftp.uploader import SftpUploader, dialler
from ..metrics import DestinationMetrics, Metrics
from ..threads import Offload, WorkQueue
from .destination import Destination

T = TypeVar("T")


def build_destination(settings: AnyDestination, metrics: Metrics) -> Destination:
    health = Health(settings.id, DestinationMetrics(metrics, settings.id))
    offload = WorkQueue()
    if isinstance(settings, HttpDestination):
        from ..delivery.http import HttpUploader  # httpx is slow to import

        poster = HttpUploader(settings, health, offload)
        return Destination(settings.pool, poster, health, _InOrder(offload))
    lander = SftpUploader(settings, health, dialler(settings, health), offload)
    return Destination(settings, lander, health, offload)


class _InOrder:
    """Offloads work and gives results in the order asked, so no small batch overtakes a large."""

    def __init__(self, offload: Offload) -> None:
        self._offload = offload
        self._turn = asyncio.Lock()

    async def __call__(self, work: Callable[[], T], /) -> T:
        result = asyncio.ensure_future(self._offload(work))
        try:
            async with self._turn:
                return await result
        finally:
            result.cancel()
