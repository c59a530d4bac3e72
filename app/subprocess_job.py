"""Runs a function in a child process, which has its own GIL and can be limited and killed."""

import atexit
import os
import selectors
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import IO

from .errors import RetryableError, SftpostError
from .units import KIB

_CHUNK_BYTES = 64 * KIB
_POLL_SECS = 0.1
_SFTPOST_ERROR_STATUS = 3
_Child = tuple[subprocess.Popen[bytes], Connection]


class ChildError(RetryableError):
    """The child process crashed, stalled or could not start. Its input may be valid."""


def output_of(
    job: Callable[[], object],
    error_type: Callable[[str], Exception],
    *,
    stall_secs: float,
    abandoned: threading.Event | None = None,
    chunks: Iterable[bytes] = (),
    descriptors: Sequence[int] = (),
) -> Generator[bytes, None, None]:
    """Runs `job` in a new process with `chunks` as its stdin, and yields its stdout. It blocks.

    An `SftpostError` of the job is raised here as `error_type`. Setting `abandoned` or closing the
    generator kills the process. The thread that feeds stdin is joined in every case.
    """
    child, connection = _start("run_one_job", subprocess.PIPE, descriptors)
    writer = threading.Thread(target=_write_input, args=(connection, job, child.stdin, chunks))
    stderr = b""
    with child:
        writer.start()
        try:
            for pipe, data in _read_pipes(child, stall_secs, abandoned):
                if pipe is child.stdout:
                    yield data
                else:
                    stderr = (stderr + data)[-_CHUNK_BYTES:]
        except BaseException:
            child.kill()
            raise
        finally:
            writer.join()
    last_line = stderr.decode(errors="replace").strip().rpartition("\n")[2]
    if child.returncode == _SFTPOST_ERROR_STATUS:
        raise error_type(last_line)
    if child.returncode:
        message = f"the child process ended with status {child.returncode}"
        raise ChildError(f"{message}: {last_line[:200]}" if last_line else message)


class Worker:
    """One long-lived child process for short jobs, because starting one takes about 0.1 s.

    It starts with the first job, is replaced after a failure, and ends when this process does.
    """

    def __init__(self, stall_secs: float) -> None:
        self._stall_secs = stall_secs
        self._lock = threading.Lock()
        self._running: _Child | None = None
        atexit.register(self._stop)

    def run(self, job: Callable[[], bytes], abandoned: threading.Event) -> bytes:
        """Blocks until `job` has run. Its `SftpostError` is raised here."""
        with self._lock:
            if self._running and self._running[0].poll() is not None:
                self._stop()
            try:
                result = self._exchange(job, abandoned)
            except (OSError, EOFError):
                self._stop()
                raise ChildError("the child process ended before it had finished") from None
            except BaseException:
                self._stop()
                raise
        if isinstance(result, SftpostError):
            raise result
        return result

    def _exchange(
        self, job: Callable[[], bytes], abandoned: threading.Event
    ) -> bytes | SftpostError:
        self._running = self._running or _start("run_jobs", subprocess.DEVNULL, ())
        _, connection = self._running
        connection.send(job)
        since = time.monotonic()
        while not connection.poll(_POLL_SECS):
            _check_progress(since, self._stall_secs, abandoned)
        result: bytes | SftpostError = connection.recv()
        return result

    def _stop(self) -> None:
        if self._running:
            (child, connection), self._running = self._running, None
            connection.close()
            child.kill()
            child.wait()


def _start(function: str, streams: int, descriptors: Sequence[int]) -> _Child:
    """Starts a Python process that calls `function` of this module, and a connection to it."""
    environment = {"RUST_BACKTRACE": "0", "ARROW_DEFAULT_MEMORY_POOL": "system"}
    try:
        ours, theirs = Pipe()
        with theirs:
            code = f"import {__name__} as child; child.{function}({theirs.fileno()})"
            child = subprocess.Popen(  # noqa: S603 - a fixed command
                [sys.executable, "-P", "-c", code],
                stdin=streams,
                stdout=streams,
                stderr=streams,
                pass_fds=[theirs.fileno(), *descriptors],
                env={**os.environ, **environment, "PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # Ctrl-C must not kill a job that shutdown waits for
            )
    except OSError as error:
        raise ChildError(f"could not start a child process: {error.strerror}") from None
    return child, ours


def _check_progress(since: float, stall_secs: float, abandoned: threading.Event | None) -> None:
    if abandoned and abandoned.is_set():
        raise ChildError("the child process is no longer needed")
    if time.monotonic() - since > stall_secs:
        raise ChildError(f"the child process gave nothing for {stall_secs:g} s")


def _read_pipes(
    child: subprocess.Popen[bytes], stall_secs: float, abandoned: threading.Event | None
) -> Iterator[tuple[object, bytes]]:
    """Yields (pipe, data) from stdout and stderr, until both are closed."""
    with selectors.DefaultSelector() as selector:
        for pipe in filter(None, (child.stdout, child.stderr)):
            selector.register(pipe, selectors.EVENT_READ)
        since = time.monotonic()
        while selector.get_map():
            _check_progress(since, stall_secs, abandoned)
            for key, _ in selector.select(_POLL_SECS):
                if data := os.read(key.fd, _CHUNK_BYTES):
                    yield key.fileobj, data
                else:
                    selector.unregister(key.fileobj)
                since = time.monotonic()


def _write_input(
    connection: Connection, job: object, stdin: IO[bytes], chunks: Iterable[bytes]
) -> None:
    with suppress(ConnectionError), connection, stdin:  # the exit status reports an early exit
        connection.send(job)
        stdin.writelines(chunks)


def run_one_job(descriptor: int) -> None:
    """The child's side of `output_of`."""
    job = Connection(descriptor).recv()
    try:
        job()
    except SftpostError as error:
        sys.stderr.write(f"\n{error}")
        sys.exit(_SFTPOST_ERROR_STATUS)


def run_jobs(descriptor: int) -> None:
    """The child's side of `Worker`. It returns when the parent has closed the connection."""
    with suppress(EOFError, ConnectionError), Connection(descriptor) as parent:
        while True:
            try:
                parent.send(parent.recv()())  # no variable keeps the job's bytes while it waits
            except SftpostError as error:
                parent.send(error)
