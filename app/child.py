"""Runs one function of ours in a child process, which unlike a thread can be limited and ended."""

import os
import pickle
import selectors
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import IO

from .errors import SftpostError, TryLaterError

_CHUNK_BYTES = 2**16
_LOOK_SECS = 0.1
_REFUSED = 3
"""The exit status after an `SftpostError`."""


class ChildError(TryLaterError):
    """The process failed, which need not be the fault of what it was given."""


def output_of(
    job: Callable[[], object],
    refusal: Callable[[str], Exception],
    *,
    stall_secs: float,
    abandoned: threading.Event | None = None,
    chunks: Iterable[bytes] = (),
    descriptors: Sequence[int] = (),
) -> Generator[bytes, None, None]:
    """What `job` writes to standard output, given `chunks` as standard input. It blocks.

    An `SftpostError` of the job is raised here as a `refusal`.
    """
    request = pickle.dumps(job)
    settings = {"RUST_BACKTRACE": "0", "ARROW_DEFAULT_MEMORY_POOL": "system"}
    try:
        child = subprocess.Popen(  # noqa: S603 - this very module
            [sys.executable, "-P", "-c", f"import {__name__} as child; child.serve_parent()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=descriptors,
            env={**os.environ, **settings, "PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,  # Ctrl-C must not end a file that shutdown waits for
        )
    except OSError as error:
        raise ChildError(f"could not start a child process: {error.strerror}") from None
    parts, said = [len(request).to_bytes(4), request, *chunks], b""
    feeder = threading.Thread(target=_feed, args=(child.stdin, parts))
    with child:
        feeder.start()
        try:
            for pipe, data in _heard(child, stall_secs, abandoned):
                if pipe is child.stdout:
                    yield data
                else:
                    said = (said + data)[-_CHUNK_BYTES:]
        except BaseException:
            child.kill()
            raise
        finally:
            feeder.join()
    complaint = said.decode(errors="replace").strip().rpartition("\n")[2]
    if child.returncode == _REFUSED:
        raise refusal(complaint)
    if child.returncode:
        ending = f"the child process ended with status {child.returncode}"
        raise ChildError(f"{ending}: {complaint[:200]}" if complaint else ending)


def _heard(
    child: "subprocess.Popen[bytes]", stall_secs: float, abandoned: threading.Event | None
) -> Iterator[tuple[object, bytes]]:
    """What comes out of each pipe, until both are closed."""
    with selectors.DefaultSelector() as selector:
        for pipe in filter(None, (child.stdout, child.stderr)):
            selector.register(pipe, selectors.EVENT_READ)
        since = time.monotonic()
        while selector.get_map():
            if abandoned and abandoned.is_set():
                raise ChildError("the child process is no longer needed")
            if time.monotonic() - since > stall_secs:
                raise ChildError(f"the child process gave nothing for {stall_secs:g} s")
            for key, _ in selector.select(_LOOK_SECS):
                if data := os.read(key.fd, _CHUNK_BYTES):
                    yield key.fileobj, data
                else:
                    selector.unregister(key.fileobj)
                since = time.monotonic()


def _feed(pipe: IO[bytes], parts: list[bytes]) -> None:
    with suppress(BrokenPipeError), pipe:  # the child's exit status tells
        pipe.writelines(parts)


def _read_exactly(count: int) -> bytes:
    """Unbuffered, as the job reads the rest of the input."""
    data = b""
    while len(data) < count and (more := os.read(0, count - len(data))):
        data += more
    return data


def serve_parent() -> None:
    """The child's side of `output_of`."""
    job = pickle.loads(_read_exactly(int.from_bytes(_read_exactly(4))))  # noqa: S301 - our parent's
    try:
        job()
    except SftpostError as error:
        sys.stderr.write(f"\n{error}")
        sys.exit(_REFUSED)
