"""Converts the batches that are queued for a thread in one call, to share a table's fixed cost.

It adds no delay, and does not change any batch's result.
"""

import asyncio
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from .. import logs
from ..errors import ClientError
from ..formats.base import Chunk
from ..formats.pipeline import OutputPipeline
from ..records.base import BLOCK_BYTES, Batch, Records, Rejects
from ..records.limits import UNRESERVED_BYTES, NeedsMemoryError, run_within
from ..tasks import TaskSet
from ..threads import WORKERS, Offload
from .options import BatchOptions, DestinationOptions
from .validation import BatchValidator, ValidatedBatch

T = TypeVar("T")

_MAX_GROUP_BYTES = 2 * BLOCK_BYTES
_MAX_GROWTH = 16
"""A group of batches may grow to this many times its size, and still fit a file and the buffer."""


@dataclass(eq=False, slots=True)
class _Job:
    decode: Callable[[], Batch]
    size: int
    options: BatchOptions
    future: "asyncio.Future[ValidatedBatch]"


_Results = dict[_Job, ValidatedBatch | Exception]
_Progress = tuple[_Results, dict[_Job, Batch]]
"""The batches that are done, and those that are left."""


@dataclass
class BatchCoalescer:
    """A queue of batches, and the worker tasks that take them to a thread in groups."""

    _options: DestinationOptions
    _output: OutputPipeline
    _validator: BatchValidator
    _offload: Offload

    def __post_init__(self) -> None:
        self._enabled = self._output.can_coalesce and self._options.rotation.shares_files
        smallest_limit = min(self._options.buffer_bytes, self._options.max_object_bytes)
        self._group_bytes = min(_MAX_GROUP_BYTES, smallest_limit // _MAX_GROWTH)
        self._queue: deque[_Job] = deque()
        self._tasks = TaskSet()
        self._workers = 0

    def takes(self, size: int) -> bool:
        return self._enabled and 2 * size <= self._group_bytes

    async def convert(
        self, decode: Callable[[], Batch], size: int, options: BatchOptions
    ) -> ValidatedBatch:
        """What `decode` returns must be about `size` bytes, as many batches are decoded at once."""
        future: asyncio.Future[ValidatedBatch] = asyncio.get_running_loop().create_future()
        self._queue.append(_Job(decode, size, options, future))
        if self._workers < WORKERS - 1:  # the last thread is left for encoding
            self._workers += 1
            self._tasks.start(self._work())
        return await future

    async def wait(self) -> None:
        """Returns when every queued batch has its result."""
        await self._tasks.wait()

    async def _work(self) -> None:
        while self._queue:
            await self._run(self._take_group())
        self._workers -= 1

    def _take_group(self) -> list[_Job]:
        jobs, capacity = [], self._group_bytes
        while self._queue and self._queue[0].size <= capacity:
            if not (job := self._queue.popleft()).future.cancelled():
                jobs.append(job)
                capacity -= job.size
        return jobs

    async def _run(self, jobs: list[_Job]) -> None:
        step = partial(self._convert_group, jobs)
        while jobs:
            try:
                results, left = await self._offload(step)
            except Exception as error:  # noqa: BLE001 - raised where each future is awaited
                results, left = dict.fromkeys(jobs, error), {}
            jobs, step = list(left), partial(self._convert_each, {}, left)
            _resolve_futures(results)

    def _convert_group(self, jobs: list[_Job]) -> _Progress:
        results: _Results = {}
        batches = {}
        for job in jobs:
            if isinstance(batch := _result_or_error(job.decode), Exception):
                results[job] = batch
            else:
                batches[job] = batch
        shared = self._run_unreserved(partial(self._convert_together, batches))
        # After an error each batch is converted alone, and only the one that caused it fails.
        if not isinstance(shared, Exception):
            results |= shared
        elif not isinstance(shared, ClientError | NeedsMemoryError):
            logs.bug("could not convert batches together; converting each alone", shared)
        return self._convert_each(results, batches)

    def _convert_each(self, results: _Results, batches: dict[_Job, Batch]) -> _Progress:
        """Returns early once the tables are large, so that the buffer can count them first."""
        capacity, left = self._group_bytes, {}
        for job, batch in batches.items():
            if job in results:
                continue
            if capacity < 0:
                left[job] = batch
                continue
            validate = partial(self._validator.validate, batch, job.options)
            results[job] = result = self._run_unreserved(validate)
            capacity -= result.cost if isinstance(result, ValidatedBatch) else 0
        return results, left

    def _run_unreserved(self, work: Callable[[], T]) -> T | Exception:
        return _result_or_error(partial(run_within, UNRESERVED_BYTES, self._options, work))

    def _convert_together(self, batches: dict[_Job, Batch]) -> dict[_Job, ValidatedBatch]:
        """Raises if any batch is refused, because the shared table would keep its columns."""
        by_file: defaultdict[tuple[str, str], dict[tuple[_Job, str], Records]] = defaultdict(dict)
        for job, batch in batches.items():
            for prefix, records in batch.groups.items():
                by_file[job.options.tenant_prefix + prefix, batch.record_type][job, prefix] = (
                    records
                )
        chunks: defaultdict[_Job, dict[str, Chunk]] = defaultdict(dict)
        for groups in by_file.values():
            for (job, prefix), chunk in self._output.coalesce(groups).items():
                chunks[job][prefix] = chunk
        results, capacity = {}, _MAX_GROWTH * self._group_bytes
        for job, own_chunks in chunks.items():
            # A copy that allows no bad record, so that `_convert_each` does not count one twice.
            strict = replace(batches[job], rejects=Rejects(0, batches[job].rejects.errors))
            results[job] = self._validator.validate(strict, job.options, own_chunks)
            if (capacity := capacity - results[job].cost) < 0:
                return {}
        return results


def _result_or_error(work: Callable[[], T]) -> T | Exception:
    """An expected error loses its traceback, which would keep every batch of the group alive."""
    try:
        return work()
    except ClientError as error:
        return error.with_traceback(None).copy()
    except NeedsMemoryError as error:
        return error.with_traceback(None)
    except Exception as error:  # noqa: BLE001 - raised where the job's future is awaited
        return error


def _resolve_futures(results: _Results) -> None:
    """Also empties `results`, which would otherwise keep the tables in memory."""
    for job, result in results.items():
        if job.future.cancelled():
            continue
        if isinstance(result, Exception):
            job.future.set_exception(result)
        else:
            job.future.set_result(result)
    results.clear()
