"""Batches that wait for a thread at the same time go to it together, so that they can share tables.

None waits for company, and each gets the answer that it would have got alone.
"""

import asyncio
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from ..errors import RefusedError
from ..formats.base import Piece
from ..formats.output import Output
from ..records.base import Batch, Records
from ..records.lines import BLOCK_BYTES
from ..records.rejects import Rejects
from ..threads import WORKERS, Offload
from .preparing import Prepared, Preparer, Wishes

_TOGETHER_BYTES = 2 * BLOCK_BYTES
_GROWTH = 16
"""Batches that go together may cost this many times the most that goes, which fits the buffer."""

_Answer = Prepared | Exception


@dataclass(eq=False, slots=True)
class _Job:
    decode: Callable[[], Batch]
    size: int
    wishes: Wishes
    result: "asyncio.Future[Prepared]"

    def answer(self, answer: _Answer) -> None:
        if self.result.cancelled():
            return
        if isinstance(answer, Exception):
            self.result.set_exception(answer)
        else:
            self.result.set_result(answer)


class Backlog:
    def __init__(
        self, preparer: Preparer, output: Output, offload: Offload, buffer_bytes: int
    ) -> None:
        self._preparer = preparer
        self._output = output
        self._offload = offload
        self._limit = min(_TOGETHER_BYTES, buffer_bytes // _GROWTH)
        self._waiting: deque[_Job] = deque()
        self._workers: set[asyncio.Task[None] | None] = set()

    def takes(self, size: int) -> bool:
        return self._output.shares_tables and 2 * size <= self._limit

    async def prepare(self, decode: Callable[[], Batch], size: int, wishes: Wishes) -> Prepared:
        """What `decode` gives must be about `size` bytes, as many batches are decoded at once."""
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
            if not (job := self._waiting.popleft()).result.cancelled():
                jobs.append(job)
                room -= job.size
        return jobs

    async def _answer(self, jobs: list[_Job]) -> None:
        """Empties `jobs`, so that nothing here keeps a table that its caller has let go of."""
        try:
            done, alone = await self._offload(partial(self._share, jobs))
        except Exception as error:  # noqa: BLE001 - callers await an answer
            done, alone = dict.fromkeys(jobs, error), {}
        jobs.clear()
        for job in list(done):
            job.answer(done.pop(job))
        # A small batch can make a huge table, so each is charged before the next is built.
        while alone:
            job = next(iter(alone))
            try:
                job.answer(
                    await self._offload(partial(self._preparer.prepare, alone.pop(job), job.wishes))
                )
            except Exception as error:  # noqa: BLE001 - callers await an answer
                job.answer(error)

    def _share(self, jobs: list[_Job]) -> tuple[dict[_Job, _Answer], dict[_Job, Batch]]:
        """The answers that are known, and the batches that must still be prepared alone."""
        done: dict[_Job, _Answer] = {}
        batches = {}
        for job in jobs:
            try:
                batches[job] = job.decode()
            except RefusedError as error:
                done[job] = error.with_traceback(None).copy()
            except Exception as error:  # noqa: BLE001 - callers await an answer
                done[job] = error
        try:
            done |= self._prepare_sharing(batches)
        except Exception as error:  # noqa: BLE001 - it comes again, for the batch that caused it
            error.with_traceback(None)  # or a cycle would keep every body
        return done, {job: batch for job, batch in batches.items() if job not in done}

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
        done, room = {}, _GROWTH * self._limit
        for job, own in parts.items():
            # Allowing no bad record, so that giving up leaves the batch's own count as it was.
            strict = replace(batches[job], rejects=Rejects(0, batches[job].rejects.errors))
            done[job] = self._preparer.prepare(strict, job.wishes, own)
            if (room := room - done[job].cost) < 0:
                return {}
        return done
