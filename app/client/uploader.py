"""Sends whole files, several at once, and says which have landed."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import IO
from urllib.parse import quote

from ..errors import Cause, SftpostError
from .display import Advance
from .http import INTERRUPTED, UNREACHABLE, ServiceClient, ServiceRequest
from .local_files import LocalFile, Selection, UnchangedFile
from .report import counts_line, explain, resent_warning, same_path_warning
from .threads import RequestThreads

_COMMON_CAUSES = (
    *(UNREACHABLE, "unauthorized", "forbidden", "not_found"),
    *(Cause.HOST_KEY, Cause.SIGN_IN, Cause.CONNECTION),
)
"""Failures that every other file would meet too, so that no more files are started."""


@dataclass
class PutReport:
    """The outcome of one `put`."""

    noun = "files"
    selection: Selection
    requests: dict[LocalFile, ServiceRequest] = field(default_factory=dict)
    landed: dict[LocalFile, str] = field(default_factory=dict)
    """Each file's path as the service gave it, with any prefix and added ending."""
    queued: dict[LocalFile, str] = field(default_factory=dict)
    """Those that got a 202, each with its delivery's id."""
    due_at: str | None = None
    failed: dict[LocalFile, str] = field(default_factory=dict)
    errors: dict[str, None] = field(default_factory=dict)
    """An ordered set of the errors that stopped the command."""

    @property
    def is_success(self) -> bool:
        is_complete = len(set(self.landed.values())) + len(self.queued) == len(self.selection.files)
        return is_complete and not self.selection.failures

    @property
    def accepted(self) -> int:
        return len(self.landed) + len(self.queued)

    def summary(self) -> Iterator[str]:
        missing = self._missing()
        in_doubt = sum(missing.values())
        failed = len(missing) - in_doubt + len(self.selection.failures)
        others = {
            "may be queued" if self.queued else "may have landed": in_doubt,
            "failed": failed,
            "skipped": len(self.selection.skipped),
        }
        counts = "".join(f", {count:,} {word}" for word, count in others.items() if count)
        yield counts_line(len(self.landed), len(self.queued) or None, "file", self.due_at) + counts
        yield from (f"  {path}" for path in sorted(self.landed.values()))
        yield from sorted(f"  {file.path} (delivery {id_})" for file, id_ in self.queued.items())

    def warnings(self) -> Iterator[str]:
        yield from (f"skipped {message}" for message in self.selection.skipped)
        if resent := sum(
            self.requests[file].may_have_landed for file in [*self.landed, *self.queued]
        ):
            yield resent_warning(resent, self.noun)
        yield from [*self.selection.failures, *self.errors]
        owners: dict[str, LocalFile] = {}
        for file, path in self.landed.items():  # the destination's `fileName` may repeat
            if (owner := owners.setdefault(path, file)) != file:
                yield same_path_warning(owner.label, file.label, path)
        for file, in_doubt in self._missing().items():
            if in_doubt or self.accepted or file in self.failed:
                state = "may have landed" if in_doubt else "did not land"
                if self.queued:
                    state = "may be queued" if in_doubt else "is not queued"
                yield ": ".join(filter(None, [f"{file.label} {state}", self.failed.get(file)]))

    def _missing(self) -> dict[LocalFile, bool]:
        """The files that got no 200 or 202, each with whether it may have landed all the same."""
        in_doubt = {
            f for f, sent in self.requests.items() if sent.may_have_landed or sent.left_files
        }
        done = self.landed | self.queued
        return {file: file in in_doubt for file in self.selection.files if file not in done}


@dataclass
class FileSender:
    """Sends the files of a `PutReport`, and records the outcome in it."""

    service: ServiceClient
    report: PutReport
    advance: Advance
    parallel: int

    def run(self) -> None:
        threads = RequestThreads(self.service, self.parallel, self.report.errors)
        threads.run(partial(self._start_all, threads))

    def _start_all(self, threads: RequestThreads) -> None:
        """Standard input is read in this thread, which gets Ctrl-C before the pipe's early end."""
        for file in self.report.selection.files:
            try:
                opened = file.open()
            except OSError as error:
                where = "" if file.source else " while copying it to TMPDIR"
                self.report.failed[file] = f"{error.strerror}{where}"
                continue
            if not threads.start(partial(self._put, file, opened)):
                opened.close()
                return

    def _put(self, file: LocalFile, opened: IO[bytes]) -> None:
        report, accepted_before = self.report, self.report.accepted
        body = UnchangedFile(opened, self._advance)
        headers, route = {"Content-Length": str(body.size)}, f"/files/{quote(file.path)}"
        request = report.requests[file] = ServiceRequest(headers, body, "PUT", route)
        try:
            with opened:
                response = self.service.send(request)
            if response.is_queued:
                report.queued[file], report.due_at = str(response.parsed.id), response.parsed.due_at
            elif response.is_success and response.parsed.files:
                report.landed[file] = response.parsed.files[0].path
            else:
                raise SftpostError(explain(response))
            self._advance(0)
        except SftpostError as error:
            is_common = request.cause in _COMMON_CAUSES and report.accepted == accepted_before
            if is_common or str(error) == INTERRUPTED:
                raise
            report.failed[file] = str(error)

    def _advance(self, size: int) -> None:
        self.advance(size, self.report.accepted)
