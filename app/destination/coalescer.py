"""Batches that wait for a thread at the same time go to it together, so that they can share tables.

None waits for company, and each gets the answer that it would have got alone.
"""

import asyncio
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from ..config.destination import PoolSettings
from ..errors import ClientError
from ..formats.base import Chunk
from ..formats.pipeline import OutputPipeline
from ..records.base import Batch, Records
from ..records.growth import UNRESERVED_BYTES, NeedsMemoryError, run_within
from ..records.lines import BLOCK_BYTES
from ..records.rejects import Rejects
from ..threads import WORKERS, Offload
from .validation import BatchOptions, BatchValidator, ValidatedBatch

T = TypeVar("T")

_TOGETHER_BYTES = 2 * BLOCK_BYTES
_GROWTH = 16
"""A group of batches may grow to this many times its size, and still fit a file and the buffer."""


@dataclass(eq=False, slots=True)
class _Job:
    decode: Callable[[], Batch]
    size: int
    wishes: BatchOptions
    result: "asyncio.Future[ValidatedBatch]"


_Answers = dict[_Job, ValidatedBatch | Exception]
_Progress = tuple[_Answers, dict[_Job, Batch]]
"""The batches that are done, and those that are left."""


class BatchCoalescer:
    def __init__(
        self,
        preparer: BatchValidator,
        output: OutputPipeline,
        offload: Offload,
        settings: PoolSettings,
    ) -> None:
        self._preparer = preparer
        self._output = output
        self._offload = offload
        self._settings = settings
        smallest = min(settings.buffer_bytes, settings.max_object_bytes)
        self._limit = min(_TOGETHER_BYTES, smallest // _GROWTH)
        self._waiting: deque[_Job] = deque()
        self._workers: set[asyncio.Task[None] | None] = set()

    def takes(self, size: int) -> bool:
        return self._output.shares_tables and 2 * size <= self._limit

    async def prepare(
        self, decode: Callable[[], Batch], size: int, wishes: BatchOptions
    ) -> ValidatedBatch:
        """What `decode` gives must be about `size` bytes, as many batches are decoded at once."""
        loop = asyncio.get_running_loop()
        result: asyncio.Future[ValidatedBatch] = loop.create_future()
        self._waiting.append(_Job(decode, size, wishes, result))
        if len(self._workers) < WORKERS - 1:  # the last thread is left for encoding
            self._workers.add(loop.create_task(self._work()))
        return await result

    async def _work(self) -> None:
        while self._waiting:
            await self._answer(self._take())
        self._workers.discard(asyncio.current_task())

    def _take(self) -> list[_Job]:
        jobs, room = [], self._limit
        while self._waiting and self._waiting[0].size <= room:
            if not (job := self._waiting.popleft()).result.cancelled():
                jobs.append(job)
                room -= job.size
        return jobs

    async def _answer(self, jobs: list[_Job]) -> None:
        step = partial(self._prepare, jobs)
        while jobs:
            try:
                answers, left = await self._offload(step)
            except Exception as error:  # noqa: BLE001 - callers await an answer
                answers, left = dict.fromkeys(jobs, error), {}
            jobs, step = list(left), partial(self._prepare_alone, {}, left)
            _hand_out(answers)

    def _prepare(self, jobs: list[_Job]) -> _Progress:
        answers: _Answers = {}
        batches = {}
        for job in jobs:
            if isinstance(batch := _attempt(job.decode), Exception):
                answers[job] = batch
            else:
                batches[job] = batch
        shared = self._attempt_unreserved(partial(self._prepare_sharing, batches))
        if not isinstance(shared, Exception):  # it comes again, for the batch that caused it
            answers |= shared
        return self._prepare_alone(answers, batches)

    def _prepare_alone(self, answers: _Answers, batches: dict[_Job, Batch]) -> _Progress:
        """A small batch can make a huge table, so it stops for the buffer to count what it made."""
        room, left = self._limit, {}
        for job, batch in batches.items():
            if job in answers:
                continue
            if room < 0:
                left[job] = batch
                continue
            work = partial(self._preparer.prepare, batch, job.wishes)
            answers[job] = made = self._attempt_unreserved(work)
            room -= made.cost if isinstance(made, ValidatedBatch) else 0
        return answers, left

    def _attempt_unreserved(self, work: Callable[[], T]) -> T | Exception:
        return _attempt(partial(run_within, UNRESERVED_BYTES, self._settings, work))

    def _prepare_sharing(self, batches: dict[_Job, Batch]) -> dict[_Job, ValidatedBatch]:
        """All the batches that share tables, or none: a refused one must leave no column."""
        by_file: defaultdict[tuple[str, str], dict[tuple[_Job, str], Records]] = defaultdict(dict)
        for job, batch in batches.items():
            for prefix, records in batch.groups.items():
                by_file[job.wishes.tenant_prefix + prefix, batch.record_type][job, prefix] = records
        parts: defaultdict[_Job, dict[str, Chunk]] = defaultdict(dict)
        for groups in by_file.values():
            for (job, prefix), part in self._output.prepare_together(groups).items():
                parts[job][prefix] = part
        done, room = {}, _GROWTH * self._limit
        for job, own in parts.items():
            # Allowing no bad record, so that giving up leaves the batch's own count as it was.
            strict = replace(batches[job], rejects=Rejects(0, batches[job].rejects.errors))
            done[job] = self._preparer.prepare(strict, job.wishes, own)
            if (room := room - done[job].cost) < 0:
                return {}
        return done


def _attempt(work: Callable[[], T]) -> T | Exception:
    try:
        return work()
    except ClientError as error:
        # Its frames hold it, and lead to every other batch.
        return error.with_traceback(None).copy()
    except NeedsMemoryError as error:
        return error.with_traceback(None)
    except Exception as error:  # noqa: BLE001 - callers await an answer
        return error


def _hand_out(answers: _Answers) -> None:
    """Empties `answers`, which would keep tables that their callers have let go of."""
    for job, answer in answers.items():
        if job.result.cancelled():
            continue
        if isinstance(answer, Exception):
            job.result.set_exception(answer)
        else:
            job.result.set_result(answer)
    answers.clear()
