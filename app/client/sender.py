"""Reads files in the calling thread, and posts their batches from several others.

Invariants:
- At most `parallel` batches are in flight, so memory does not grow with a file.
- A file's second batch waits for its first, so a wrong option lands nothing of that file.
- A file is never split if `fileName` can repeat, as its parts would replace or block one another.
- After an error no batch is started. Those in flight are awaited, to report whether they landed.
"""

import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import IO

from ..errors import ClientError, SftpostError, TooLargeError
from .batch import LONGEST_RECORD, Document, InputBatch, InputLayout, Ranges
from .display import Advance, warn
from .http import ServiceClient, ServiceRequest
from .report import FileProgress, Report, refusal, rejection, same_path_warning, with_options
from .threads import RequestThreads


@dataclass
class Sender:
    """Sends the files of a `Report`, and records the outcome in it."""

    service: ServiceClient
    report: Report
    advance: Advance
    batch_bytes: int
    parallel: int | None
    """By default 4, or 1 for a queue, whose file has the batches in the order of their arrival."""
    whole: bool
    """Whether each file must be exactly one batch."""
    file_name: str | None
    """The value of X-File-Name, in which `{name}` stands for the input file's name."""

    def __post_init__(self) -> None:
        self._name_repeats = self._one_by_one = False
        self._landed_at: dict[str, str] = {}
        """With `_name_repeats`, the label of the input that landed at each path."""
        self._threads = RequestThreads(self.service, self.parallel or 4, self.report.errors)
        self._lock = threading.Lock()
        self._largest_landed = 1024
        """Bytes. After a 413 for a larger batch, later batches are cut to this size."""

    def run(self) -> None:
        self._threads.run(self._send_files)

    def _send_files(self) -> None:
        try:
            self._name_repeats = self.file_name is None and self._needs_whole_files()
        except SftpostError as error:
            self._fail(str(error))
        self.whole |= self._name_repeats
        if self.whole:
            self.batch_bytes = max(self.batch_bytes, LONGEST_RECORD)
        for progress in self.report.files:
            if not self.report.errors:
                self._send_file(progress)

    def _needs_whole_files(self) -> bool:
        """If the service refuses to say, the first batch is refused too, and reports why."""
        status = self.service.send(ServiceRequest({}, [], "GET", "")).parsed
        if status.file_name_repeats and any(Ranges().minus(f.wanted) for f in self.report.files):
            raise SftpostError("the destination's fileName needs whole files; remove --only")
        if status.queue and status.queue.get("limitBytes"):
            self.report.expect_queue()
            self._one_by_one = not self.parallel
        return status.file_name_repeats

    def _send_file(self, progress: FileProgress) -> None:
        try:
            with progress.source.open() as (layout, file):
                self._start_batches(progress, layout, file)
        except SftpostError as error:
            hints = error.hints if isinstance(error, ClientError) else ()
            self._fail(f"{progress.source.label}: {with_options(str(error), hints)}")
        except OSError as error:
            self._fail(f"{progress.source.label}: {error.strerror}")

    def _batches(self, progress: FileProgress, layout: InputLayout) -> Iterator[InputBatch]:
        if isinstance(layout, Document) and Ranges().minus(progress.wanted):
            raise SftpostError("the file is sent whole, so --only cannot choose lines of it")
        progress.unit, end = layout.unit, 1
        batches: Iterable[InputBatch] = layout.batches(lambda: self.batch_bytes)
        if self.whole:
            batches = list(islice(batches, 2))
            if len(batches) > 1:
                hint = "raise --batch-size and the service's maxBodyBytes"
                raise TooLargeError(f"one batch holds only {self.batch_bytes} bytes of it; {hint}")
        for batch in batches:
            end = batch.span.stop
            yield from progress.wanted.select(batch)
        progress.end = end

    def _start_batches(self, progress: FileProgress, layout: InputLayout, file: IO[bytes]) -> None:
        counted = 0
        for index, batch in enumerate(self._batches(progress, layout)):
            if index == 1 or self._one_by_one:
                self._threads.wait()
            read = len(batch.data) if progress.source.size is None else file.tell() - counted
            counted += read
            if not self._threads.start(partial(self._work, progress, batch, read)):
                return

    def _work(self, progress: FileProgress, batch: InputBatch, bytes_read: int) -> None:
        self._deliver(progress, batch)
        if len(batch.data) > self._largest_landed:  # a 413 made us split it
            self.batch_bytes = min(self.batch_bytes, self._largest_landed)
        if not self.report.errors:
            self.advance(bytes_read, self.report.records)

    def _deliver(self, progress: FileProgress, batch: InputBatch) -> None:
        """Posts a batch, or after a 413 each of its halves."""
        headers, label = {"Content-Type": batch.layout.content_type}, progress.source.label
        if self.file_name is not None:
            headers["X-File-Name"] = self.file_name.replace("{name}", progress.source.name)
        request = ServiceRequest(headers, batch.layout.body(batch.data))
        progress.pending[batch.span] = request
        response = self.service.send(request)
        if response.is_success and response.parsed.records is not None:
            with self._lock:
                self.report.add(progress, batch.span, response)
                self._largest_landed = max(self._largest_landed, len(batch.data))
                for file in response.parsed.files if self._name_repeats else ():
                    if (other := self._landed_at.setdefault(file.path, label)) != label:
                        self._fail(same_path_warning(other, label, file.path))
            for problem in response.parsed.rejected:
                warn(f"rejected {rejection(label, batch, problem)}")
            return
        stays_whole = self.whole or request.may_have_landed or request.repeated
        if response.status != 413 or stays_whole or len(batch.starts) < 2:
            raise SftpostError(refusal(label, batch, response))
        del progress.pending[batch.span]
        for half in batch.split(len(batch.starts) // 2):
            if not self.report.errors:
                self._deliver(progress, half)

    def _fail(self, message: str) -> None:
        self.report.errors[message] = None
