"""Delivers what is due in one destination's queue, a file at a time and oldest first."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from zoneinfo import ZoneInfo

from ... import logs, paths
from ...backoff import Backoff
from ...config.output import OutputSettings
from ...delivery.deliverer import Deliverer
from ...delivery.upload import Upload
from ...errors import Cause, ClaimLostError, JournalDownError
from ...journal.intents import FileIntent
from ...journal.queue import jobs
from ...journal.queue.jobs import QueueJob, Setback
from ...journal.queue.rows import Kind
from ...journal.queue.runs import QueueSpec
from ...journal.schema import SECOND
from ...metrics import RotationReason
from ...templates import COUNTERS, FileInfo, parse_template
from ..failures import for_client
from ..naming import Stamp
from ..numbering import Numbering
from . import setbacks
from .building import BuiltFile
from .layouts import QueueLayout
from .pages import CHANGED

_PAUSE_FACTOR = 2
"""After a failure, the pause is at least this many times as long as the file took to make."""


@dataclass
class QueueRunner:
    """Any replica's may deliver, and one at a time does. Set `wanted` when there may be work."""

    _spec: QueueSpec
    _settings: OutputSettings
    _layout: QueueLayout
    _numbering: Numbering
    _deliverer: Deliverer
    _keeps_order: bool
    """Whether the order of all its files matters, as that of whole files and of requests does."""

    def __post_init__(self) -> None:
        self.wanted = asyncio.Event()
        self.is_draining = self.is_uploading = False
        self._journal = self._deliverer.journal.journal
        self._now = asyncio.get_running_loop().time
        names = parse_template(self._settings.file_name or "").names
        self._has_counter_in_name = not names.isdisjoint(COUNTERS)

    async def run(self) -> None:
        """Runs until it is cancelled."""
        backoff = Backoff(first=0.5, cap=8.0)
        while await self.wanted.wait():
            self.wanted.clear()
            try:
                if await self._deliver_all():
                    backoff.reset()
                    continue
            except JournalDownError:
                self.wanted.set()  # this process may still own the queue
            except Exception as error:  # noqa: BLE001 - the queue must go on
                logs.bug("could not deliver a queue", error, destination=self._spec.destination)
                self.wanted.set()
            finally:
                self.is_uploading = False
            await asyncio.sleep(backoff.next_delay())

    async def _deliver_all(self) -> bool:
        """False if the server cannot be reached."""
        journal = self._journal
        while True:
            outage = None if self.is_draining else await self._outage()
            choose = partial(jobs.next_job, spec=self._spec, id_=journal.new_id(), outage=outage)
            job = await journal.transact(
                partial(choose, key_life=journal.key_life, may_start=not self.is_draining)
            )
            if not job:
                return not outage
            if isinstance(job, QueueJob):
                self.is_uploading = False
                with suppress(ClaimLostError):
                    if setback := await self._attempt(job):
                        await journal.transact(
                            partial(jobs.record_failure, job=job, setback=setback)
                        )

    async def _outage(self) -> Setback | None:
        """No file is made while it could not be sent, so none takes a number or the spool."""
        if await self._deliverer.can_reach():
            return None
        last = self._deliverer.health.shared_error
        return (
            Setback(last.cause, last.message)
            if last
            else Setback(Cause.CONNECTION, "no connection")
        )

    async def _attempt(self, job: QueueJob) -> Setback | None:
        started = self._now()
        try:
            file = self._layout.name(job.partition, await self._stamp(job))
            may_replace = await self._may_replace(job, file)
            built = await self._layout.build(job, file)
        except (ClaimLostError, JournalDownError):
            raise
        except Exception as error:  # noqa: BLE001 - the other files must still be delivered
            setback = setbacks.not_built(for_client(error, self._spec.destination))
            return setback._replace(seconds=_PAUSE_FACTOR * (self._now() - started))
        seconds, self.is_uploading = _PAUSE_FACTOR * (self._now() - started), True
        upload = Upload(file, built.body, self._intent(job, built), built.records)
        upload.may_replace = may_replace
        try:
            result = await self._deliverer.deliver(upload)
        finally:
            await built.body.close()
        if (task := asyncio.current_task()) and task.cancelling():
            raise asyncio.CancelledError  # `ifUnconfirmed: fail` has turned it into an error
        if not result.error:
            self._deliverer.health.metrics.files_landed[RotationReason.QUEUE].inc()
            return None
        if isinstance(result.error, ClaimLostError | JournalDownError):
            raise result.error
        has_counter = self._has_counter_in_name and self._layout.chosen_name(job.partition) is None
        setback = setbacks.not_landed(
            result, built.first_delivery, has_counter=has_counter, keeps_order=self._keeps_order
        )
        return setback._replace(seconds=seconds)

    async def _stamp(self, job: QueueJob) -> Stamp:
        if job.is_scheduled and self._spec.schedule:
            time = self._spec.schedule.local_time(job.time // SECOND)
        else:
            time = datetime.fromtimestamp(job.time / SECOND, ZoneInfo(self._settings.timezone))
        first_seq, day = self._numbering.wanted(self._layout.chosen_name(job.partition), time)
        if first_seq is None and day is None:
            return Stamp(time, paths.random_id())
        take = partial(jobs.take_numbers, spec=self._spec, job=job, first_seq=first_seq, day=day)
        if not (numbers := await self._journal.transact(take)):
            raise ClaimLostError(CHANGED)
        return Stamp(time, paths.random_id(), *numbers)

    async def _may_replace(self, job: QueueJob, file: FileInfo) -> bool:
        if job.partition.kind == Kind.FILE or not job.is_scheduled:
            return job.partition.kind != Kind.GATHERED
        is_protected = partial(jobs.is_protected, job=job, path=file.path)
        return not await self._journal.database.read(is_protected)

    def _intent(self, job: QueueJob, built: BuiltFile) -> FileIntent:
        """It counts as keyed, so that no rename is sent unless the database has it."""
        intent, partition = self._deliverer.journal.new_intent(job.id), job.partition
        entry = intent.entry
        entry.intent.keyed, entry.skipped, entry.lease = True, False, job.lease
        entry.decided = "resend" if job.is_resend else None
        intent.queued_content = built.first_delivery, partition.id, built.end, built.records

        async def open_file() -> None:
            try:
                step = partial(jobs.open_file, job=job, entry=entry, end=built.end)
                is_open = await self._journal.transact(step)
            except JournalDownError:  # it may have committed, so the intent must be settled first
                is_open = False
            if not is_open:
                raise ClaimLostError(CHANGED)

        intent.before_first_commit = open_file
        return intent
