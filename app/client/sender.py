"""Reads files in the calling thread, and posts their batches from several others.

Invariants:
- At most `parallel` batches are on their way, so memory does not grow with a file.
- A file's first batch goes alone, so a wrong option or header lands nothing of that file.
- After a fault no batch is started; those on their way are seen through, to learn their fate.
"""

import threading
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import IO

from ..errors import ClientError, SftpostError, TooLargeError
from ..remote.http_responses import Reply
from . import messages
from .batch import LONGEST_RECORD, InputBatch, InputLayout
from .display import Display
from .http import Request, ServiceClient
from .lines import Document
from .ranges import Ranges
from .report import FileProgress, Report


@dataclass(frozen=True)
class Plan:
    batch_bytes: int
    parallel: int
    whole: bool = False
    """Whether each file must be exactly one batch."""
    file_name: str | None = None
    """May hold `{name}`."""


class Sender:
    def __init__(self, service: ServiceClient, plan: Plan, tally: Report, display: Display) -> None:
        self._service = service
        self._plan = plan
        self._tally = tally
        self._display = display
        self._slots = threading.Semaphore(plan.parallel)
        self._lock = threading.Lock()
        self._size = max(plan.batch_bytes, LONGEST_RECORD) if plan.whole else plan.batch_bytes
        self._fits = 1024
        """The largest batch that has landed. A 413 for a smaller one is not about its size."""
        self._over = False

    def run(self) -> None:
        """Whatever happens is in the tally afterwards."""
        try:
            for account in self._tally.accounts:
                if not self._tally.faults:
                    self._send_file(account)
            for _ in range(self._plan.parallel):
                self._slots.acquire()
        except KeyboardInterrupt:
            self._fail("interrupted")
        with self._lock:
            self._over = True

    def _send_file(self, account: FileProgress) -> None:
        try:
            with account.source.open() as (layout, file):
                self._start_batches(account, self._batches(account, layout), file)
        except SftpostError as error:
            hints = error.hints if isinstance(error, ClientError) else ()
            self._fail(f"{account.source.label}: {messages.with_options(str(error), hints)}")
        except OSError as error:
            self._fail(f"{account.source.label}: {error.strerror}")

    def _batches(self, account: FileProgress, layout: InputLayout) -> Iterator[InputBatch]:
        if isinstance(layout, Document) and Ranges().minus(account.wanted):
            raise SftpostError("the file is sent whole, so --only cannot choose lines of it")
        account.unit, end = layout.unit, 1
        batches = layout.batches(lambda: self._size)
        if self._plan.whole:
            first = list(islice(batches, 2))
            if len(first) > 1:
                raise TooLargeError(
                    f"one batch holds only {self._size} bytes of it; "
                    "raise --batch-size and the service's maxBodyBytes"
                )
            batches = iter(first)
        for batch in batches:
            end = batch.span.stop
            yield from account.wanted.select(batch)
        account.end = end

    def _start_batches(
        self, account: FileProgress, batches: Iterator[InputBatch], file: IO[bytes]
    ) -> None:
        first, counted = None, 0
        for batch in batches:
            if first:
                first.join()
            self._slots.acquire()
            if self._tally.faults:
                self._slots.release()
                return
            read = len(batch.data) if account.source.size is None else file.tell() - counted
            counted += read
            # Daemons, so that an interrupt need not wait for an answer.
            thread = threading.Thread(target=self._work, args=(account, batch, read), daemon=True)
            thread.start()
            first = first or thread

    def _work(self, account: FileProgress, batch: InputBatch, bytes_read: int) -> None:
        try:
            self._deliver(account, batch)
            if len(batch.data) > self._fits:  # so it was halved
                self._size = min(self._size, self._fits)
            if not self._tally.faults:
                self._display.advance(bytes_read, self._tally.records)
        except SftpostError as error:
            self._fail(str(error))
        except BaseException:
            self._fail("sftpost failed")
            raise
        finally:
            self._slots.release()

    def _deliver(self, account: FileProgress, batch: InputBatch) -> None:
        reply = self._post(account, batch)
        if reply.is_success and reply.parsed.records is not None:
            self._landed(account, batch, reply)
            return
        sent = account.open[batch.span]
        stays_whole = self._plan.whole or sent.in_doubt or sent.repeated
        if reply.status != 413 or stays_whole or len(batch.starts) < 2:
            raise SftpostError(messages.refusal(account.source.label, batch, reply))
        with self._lock:
            if not self._over:
                del account.open[batch.span]
        for half in batch.split(len(batch.starts) // 2):
            if not self._tally.faults:
                self._deliver(account, half)

    def _post(self, account: FileProgress, batch: InputBatch) -> Reply:
        headers = {"Content-Type": batch.layout.content_type}
        if self._plan.file_name is not None:
            headers["X-File-Name"] = self._plan.file_name.replace("{name}", account.source.name)
        request = Request(headers, batch.layout.body(batch.data))
        with self._lock:
            if self._over:
                raise SftpostError("interrupted")
            account.open[batch.span] = request
        return self._service.post(request, self._display.retrying)

    def _landed(self, account: FileProgress, batch: InputBatch, reply: Reply) -> None:
        with self._lock:
            if self._over:
                return
            self._tally.add(account, batch.span, reply.parsed)
            self._fits = max(self._fits, len(batch.data))
        for fault in reply.parsed.rejected:
            self._display.warn(f"rejected {messages.rejection(account.source.label, batch, fault)}")

    def _fail(self, message: str) -> None:
        with self._lock:
            if not self._over:
                self._tally.faults[message] = None
