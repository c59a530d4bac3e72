"""Batches that wait for a thread at the same time go to it together, so that they can share tables.

None waits for company, and each gets the answer that it would have got alone.
"""

import asyncio
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from ..formats.base import Piece
from ..formats.output import Output
from ..records.base import Batch, Records
from ..records.lines import BLOCK_BYTES
from ..records.rejects import Rejects
from ..threads import WORKERS, Offload
from .preparing import Prepared, Preparer, Wishes

_TOGETHER_BYTES = 2 * BLOCK_BYTES
_SHARE_OF_BUFFER = 16
"""A shared table is at most 9 times its input, so no part of it is too large for the buffer."""


@dataclass(eq=False, slots=True)
class _Job:
    decode: Callable[[], Batch]
    size: int
    wishes: Wishes
    result: "asyncio.Future[Prepared]"


class Backlog:
    def __init__(
        self, preparer: Preparer, output: Output, offload: Offload, buffer_bytes: int
    ) -> None:
        self._preparer = preparer
        self._output = output
        self._offload = offload
        self._limit = min(_TOGETHER_BYTES, buffer_bytes // _SHARE_OF_BUFFER)
        self._waiting: deque[_Job] = deque()
        self._workers: set[asyncio.Task[None] | None] = set()

    def takes(self, size: int) -> bool:
        return self._output.shares_tables and 2 * size <= self._limit

    async def prepare(self, decode: Callable[[], Batch], size: int, wishes: Wishes) -> Prepared:
        loop = asyncio.get_running_loop()
        result: asyncio.Future[Prepared] = loop.create_future()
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
            jobs.append(self._waiting.popleft())
            room -= jobs[-1].size
        return jobs

    async def _answer(self, jobs: list[_Job]) -> None:
        for job, outcome in (await self._offload(partial(self._prepare, jobs))).items():
            if job.result.cancelled():
                continue
            if isinstance(outcome, Exception):
                job.result.set_exception(outcome)
            else:
                job.result.set_result(outcome)

    def _prepare(self, jobs: list[_Job]) -> dict[_Job, Prepared | Exception]:
        """Never raises: each failure goes to the caller whose batch it is."""
        outcomes: dict[_Job, Prepared | Exception] = {}
        batches = {}
        for job in jobs:
            try:
                batches[job] = job.decode()
            except Exception as error:  # noqa: BLE001
                outcomes[job] = error
        with suppress(Exception):  # it comes again, for the batch that caused it
            outcomes |= self._prepare_sharing(batches)
        for job, batch in batches.items():
            try:
                if job not in outcomes:
                    outcomes[job] = self._preparer.prepare(batch, job.wishes)
            except Exception as error:  # noqa: BLE001
                outcomes[job] = error
        return {job: outcomes[job] for job in jobs}

    def _prepare_sharing(self, batches: dict[_Job, Batch]) -> dict[_Job, Prepared]:
        """All the batches that share tables, or none: a refused one must leave no column."""
        by_file: defaultdict[tuple[str, str], dict[tuple[_Job, str], Records]] = defaultdict(dict)
        for job, batch in batches.items():
            for prefix, records in batch.groups.items():
                by_file[job.wishes.tenant_prefix + prefix, batch.record_type][job, prefix] = records
        parts: defaultdict[_Job, dict[str, Piece]] = defaultdict(dict)
        for groups in by_file.values():
            for (job, prefix), part in self._output.prepare_together(groups).items():
                parts[job][prefix] = part
        done = {}
        for job, own in parts.items():
            # Allowing no bad record, so that giving up leaves the batch's own count as it was.
            strict = replace(batches[job], rejects=Rejects(0, batches[job].rejects.errors))
            done[job] = self._preparer.prepare(strict, job.wishes, own)
        return done
