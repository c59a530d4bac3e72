"""Relays one file: opens it, stores the id of its reading, hands it over, and saves the outcome."""

import asyncio
import posixpath
from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from .. import logs
from ..decoding.base import ReadContext
from ..errors import (
    Cause,
    ClientError,
    GeneratedNameTakenError,
    InvalidRecordError,
    SftpostError,
    is_unconfirmed,
)
from ..receipts import FileSink, Outcome, Receipt, RelayedFile
from ..state.file_state import FileState, new_reading_id
from ..state.history import ActiveRun, escape_surrogates
from .ack_tracker import FileRead, PendingCheckpoint
from .blocks import encoding_of
from .context import SourceContext
from .listing import Glob, ListedFile, is_within
from .reader import Download, OpenedFile
from .relay_content import LocalCopy, SourceContent

_MAX_REFUSALS = 10


def path_below(globs: Sequence[tuple[str, Glob]], path: str) -> str:
    """`path` without the fixed part of the first glob that matches. A named file keeps its name."""
    below = [(path[len(root) :].lstrip("/"), glob) for root, glob in globs if is_within(path, root)]
    matching = [rest for rest, glob in below if glob.matches(rest)]
    return next(iter(matching or [rest for rest, _ in below]), "") or posixpath.basename(path)


class Refusals:
    """Decides, within one pass, whether the destination has failed one file or would fail all.

    A server gives the same response for a name that it dislikes as for a full disk. So each refused
    file is reported and retried alone, until 10 new ones in a row have been refused.
    """

    def __init__(self, context: SourceContext, run: ActiveRun) -> None:
        self.in_a_row = 0
        self._failing, self._run = context.unreadable, run

    def blame(self, file: ListedFile, error: SftpostError) -> bool:
        """Reports the file and returns True, if the error may be about that file alone."""
        if not isinstance(error, GeneratedNameTakenError):
            if error.cause not in (Cause.SERVER, Cause.PERMISSION):
                return False
            self.in_a_row += file.path not in self._failing
            if self.in_a_row > _MAX_REFUSALS:
                return False
        # Compare only the causes, as the message may hold a temporary name that is always new.
        if self._failing.record_failure(file.path, error.cause):
            self._run.add_unusable(file.name, f"the destination refused it: {error}")
        return True


class FileRelay:
    """Call `open`, then one of `send`, `skip` and `fail`, and at last `aclose`."""

    def __init__(
        self, context: SourceContext, sink: FileSink, run: ActiveRun, file: ListedFile, path: str
    ) -> None:
        """`path` is the file's path below its glob."""
        self.file = file
        encoding = encoding_of(posixpath.basename(path), context.settings)
        self.path = posixpath.join(posixpath.dirname(path), encoding.inner_name)
        self.digest: bytes | None = None
        """With `skipIdentical`: of the content, once it is open."""
        self.is_finished = False
        """Whether it has been delivered or skipped, or has failed for good."""
        self._context, self._sink, self._run = context, sink, run
        self._is_encrypted = encoding.encrypted
        self._content: SourceContent | None = None
        self._is_sent, self._has_outcome = False, asyncio.Event()
        start = FileState(*file.version, "partial")
        download, reading = Download(context.fs, file), ReadContext(context.settings)
        self._opened = OpenedFile(download, reading, None, start)

    @property
    def offset(self) -> int:
        """How far the download has got."""
        return self._content.offset if self._content else 0

    def needs_copy(self, max_in_memory: int) -> bool:
        """Whether it has to be written to `stateDir` before it can be sent."""
        is_hashed = self._context.settings.skip_identical and self.file.size > max_in_memory
        return self._is_encrypted or is_hashed

    async def open(self) -> None:
        """Downloads a small file, and one that must be decrypted or compared before it is sent."""
        context, settings = self._context, self._context.settings
        if escape_surrogates(self.path) != self.path:
            raise InvalidRecordError("its name is not UTF-8; rename it")
        known = context.states.get(self.file.path)
        known = None if known and known.is_begun else known  # another format has read a part
        opened = self._opened = await context.reader.open(self.file, known, self._opened.context)
        data, opened.data = opened.data, None
        if self._is_encrypted or (settings.skip_identical and data is None):
            self._content = copy = LocalCopy(opened.download, context.reader.spool)
            await copy.fill(data)
            if self._is_encrypted:
                await copy.decrypt(opened.context)
        else:
            self._content = SourceContent(opened.download, data)
        self.digest = await self._content.digest() if settings.skip_identical else None
        if self.digest and known and known.content == self.digest and known.status == "partial":
            # The same content was uploaded again. Only the earlier key shows whether it has landed.
            opened.start = replace(opened.start, reading=known.reading)

    async def send(self, refusals: Refusals) -> None:
        """Returns when the outcome is known. Raises if the source could not give the file."""
        content, start, states = self._content, self._opened.start, self._context.states
        assert content
        key, earlier = start.reading or new_reading_id(), states.get(self.file.path)
        self._opened.start = replace(start, reading=key, content=self.digest)
        states.save(self.file.path, self._opened.start)
        if earlier and earlier.reading not in ("", key):
            states.after_sync(partial(self._sink.release_key, earlier.reading))
        await states.sync()
        self._run.begin()
        read, self._is_sent = self._begin(), True
        content.on_progress = self._show_progress
        file = RelayedFile(
            self.path, self._context.settings.prefix, key, not start.reading, content
        )
        receipt = self._sink.relay(file)
        receipt.when_settled(partial(self._on_outcome, read, receipt, refusals))
        await self._has_outcome.wait()
        if content.failure and not self.is_finished:
            raise content.failure

    def skip(self, same_as: str) -> None:
        read = self._begin()
        read.report.same_as = escape_surrogates(same_as)
        self._finish(read, self._as_read())

    def fail(self, error: Exception) -> None:
        """The file is not tried again until it or a setting changes."""
        read = self._begin()
        read.report.error = escape_surrogates(str(error))
        if not isinstance(error, SftpostError):
            fields = {"source": self._context.settings.id, "path": self.file.path}
            logs.bug("could not relay a file", error, **fields)
            read.report.error = "sftpost failed; its log has the details"
        self._finish(read, self._opened.start.as_failed(self._context.clock.time()))

    async def aclose(self) -> None:
        """If the destination is still at work, a small file lands and a large one does not."""
        if self._content:
            self._content.abandon()
            await self._content.aclose()
            if not self._is_sent or self._has_outcome.is_set():
                self._content.data = None

    def _begin(self) -> FileRead:
        return self._context.checkpoints.begin(self._opened, self._run, None)

    def _show_progress(self) -> None:
        self._context.checkpoints.pending_bytes[self.file.path] = max(
            0, self.file.size - self.offset
        )

    def _on_outcome(
        self, read: FileRead, receipt: Receipt, refusals: Refusals, outcome: Outcome
    ) -> None:
        assert self._content
        error, start, checkpoints = outcome.error, self._opened.start, self._context.checkpoints
        if not error:
            refusals.in_a_row = 0
            self._finish(read, self._as_read(), receipt)
        elif is_unconfirmed(error):
            read.report.error = escape_surrogates(f"the destination did not confirm it: {error}")
            self._finish(read, start.as_unconfirmed())
        elif isinstance(error, ClientError):
            read.report.error = escape_surrogates(f"the destination refused it: {error}")
            self._finish(read, start.as_failed(self._context.clock.time()))
        else:  # a failed receipt makes the whole source wait for the destination
            is_alone = self._content.has_failed or refusals.blame(self.file, error)
            checkpoints.pending_bytes[self.file.path] = self.file.size
            checkpoints.add(
                PendingCheckpoint(read, None, None if is_alone else receipt, is_last=True)
            )
        self._has_outcome.set()

    def _as_read(self) -> FileState:
        start, now = self._opened.start, self._context.clock.time()
        fingerprint = start.fingerprint or self._opened.download.fingerprint
        state = replace(start.at_start(), status="read", time=now, fingerprint=fingerprint)
        return replace(state, content=self.digest)

    def _finish(self, read: FileRead, state: FileState, receipt: Receipt | None = None) -> None:
        last = PendingCheckpoint(read, state, receipt, is_last=True)
        if state.status == "read" and (key := self._opened.start.reading):
            last.on_synced = partial(self._sink.release_key, key)
        self.is_finished = True
        self._context.checkpoints.add(last)
        self._context.unreadable.clear(self.file.path)
