"""What the destinations with a queue share, whether they take records or whole files."""

import asyncio
from collections.abc import Awaitable
from dataclasses import dataclass

from ...delivery.deliverer import Deliverer
from ...delivery.spool import Spool
from ...errors import SftpostError
from ...formats.encryption import Encryptor
from ...journal.queue.monitor import QueueMonitor
from ...journal.queue.runs import QueueSpec
from ...receipts import Outcome
from ...tasks import TaskSet
from ...threads import Offload
from ..destination import Destination
from ..failures import outcome_label
from .building import FileBuilder
from .intake import QueueIntake
from .runner import QueueRunner


@dataclass(frozen=True)
class QueueParts:
    """What `factory.py` gives such a destination."""

    spec: QueueSpec
    deliverer: Deliverer
    monitor: QueueMonitor
    spool: Spool
    offload: Offload
    disk: Offload

    def builder(self) -> FileBuilder:
        database = self.deliverer.journal.journal.database
        return FileBuilder(database, self.spool, self.offload, self.disk)


class QueuedDestination(Destination):
    """Responds once `QueueIntake` has stored the data. `QueueRunner` delivers it."""

    def __init__(
        self, parts: QueueParts, runner: QueueRunner, buffer_limit: int, encryptor: Encryptor | None
    ) -> None:
        super().__init__(parts.deliverer, buffer_limit)
        self._runner, self._encryptor, self._offload = runner, encryptor, parts.offload
        self._own = parts.deliverer.journal
        on_stored = bool if parts.spec.schedule else runner.wanted.set
        self._intake = QueueIntake(parts.spec, self._own, parts.monitor, on_stored)
        self._tasks, self._running = TaskSet(), TaskSet()
        self._held = 0
        self._metrics.spool_bytes.set_function(lambda: parts.spool.used)
        self._metrics.spool_limit.set(parts.spool.limit)
        parts.monitor.add(parts.spec, runner.wanted.set)

    @property
    def draining(self) -> bool:
        return self._runner.is_draining

    @property
    def held_requests(self) -> int:
        return self._held

    @property
    def open_files(self) -> int:
        return 0

    def start(self) -> None:
        super().start()
        self._running.start(self._runner.run())

    async def drain(self) -> None:
        """Waits for a file that is being uploaded. The rest stays queued."""
        self._runner.is_draining = True
        while self._held or self._runner.is_uploading:  # noqa: ASYNC110 - only at shutdown
            await asyncio.sleep(0.02)

    async def stop(self) -> None:
        self._runner.is_draining = True
        await self._running.cancel_and_wait()
        await self._tasks.cancel_and_wait()
        await self._deliverer.stop()
        if self._encryptor:
            await self._encryptor.close()

    async def _respond(self, accepting: Awaitable[Outcome]) -> Outcome:
        self._held += 1
        try:
            outcome = await accepting
        except SftpostError as error:
            outcome = Outcome(error.with_traceback(None))
        finally:
            self._held -= 1
        self._metrics.batches[outcome_label(outcome, is_new=not outcome.replayed)].inc()
        return outcome
