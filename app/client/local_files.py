"""Finds the files that `put` sends, and reads each so that a change to it cannot go unnoticed."""

import io
import os
import re
import stat
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from operator import attrgetter
from typing import IO

from ..errors import ConfigError, SftpostError
from ..paths import prefix_problem
from .http import STEP_BYTES

_version = attrgetter("st_size", "st_mtime_ns", "st_ctime_ns")


@dataclass(frozen=True, slots=True)
class LocalFile:
    """A file to send, or standard input if `source` is None."""

    source: str | None
    path: str
    """Its path at the destination."""
    size: int = 0

    @property
    def label(self) -> str:
        return self.source or "standard input"

    def open(self) -> IO[bytes]:
        """A pipe is copied to a temporary file, because a retry has to read it again."""
        if self.source:  # O_NONBLOCK, or a pipe that has taken the file's place would block
            return io.FileIO(os.open(self.source, os.O_RDONLY | os.O_NONBLOCK))
        stdin = io.FileIO(0, closefd=False)
        if stat.S_ISREG(os.fstat(0).st_mode) and not stdin.tell():
            return stdin
        with tempfile.TemporaryFile() as copy:
            while data := os.read(0, STEP_BYTES):
                copy.write(data)
            return io.FileIO(os.dup(copy.fileno()))


class UnchangedFile:
    """A file's bytes, for each attempt. Raises before the last of them if the file has changed.

    It does not use sendfile, with which a later write would still change bytes that were sent
    and checked, but are waiting in the socket's buffer.
    """

    def __init__(self, file: IO[bytes], advance: Callable[[int], None]) -> None:
        self._descriptor, self._advance, self._offset = file.fileno(), advance, 0
        self._opened = os.fstat(self._descriptor)
        self.size = self._opened.st_size

    def __iter__(self) -> Iterator[bytes]:
        self._advance(-self._offset)
        self._offset = 0
        for offset in range(0, self.size or 1, STEP_BYTES):
            wanted = min(STEP_BYTES, self.size - offset)
            try:  # a byte more at the end, as a file in /proc is longer than its size says
                data = os.pread(self._descriptor, wanted + (offset + wanted == self.size), offset)
                now = os.fstat(self._descriptor)
            except OSError as error:  # which the client would take for a failed connection
                raise SftpostError(error.strerror) from None
            if len(data) != wanted or _version(now) != _version(self._opened):
                raise SftpostError(
                    "it changed while it was being sent; send it once it is complete"
                )
            yield data
            self._offset += wanted
            self._advance(wanted)


class Selection:
    """What the command line names, with folders searched. Raises `ConfigError` if it is wrong."""

    def __init__(self, given: list[str], name: str | None) -> None:
        self.files: list[LocalFile] = []
        self.skipped: list[str] = []
        """A message for each entry of a folder that is left out on purpose."""
        self.failures: list[str] = []
        """A message for each file that should have landed and did not."""
        if "-" in given and not (name and sys.stdin):
            raise ConfigError("standard input is closed" if name else "standard input needs --name")
        if name is not None and "-" not in given and len(given) > 1:
            raise ConfigError("--name takes one PATH, or - for standard input")
        for source in given:
            path = os.path.basename(source.rstrip("/"))
            path = "" if path in (".", "..") else path
            is_renamed = source == "-" or len(given) == 1
            self._add_given(source, name if name is not None and is_renamed else path)
        self._refuse_collisions()

    def _add_given(self, source: str, path: str) -> None:
        try:
            status = None if source == "-" else os.stat(source)
        except OSError as error:
            raise ConfigError(f"{source}: {error.strerror}") from None
        if status and stat.S_ISDIR(status.st_mode):
            self._search(source, path.rstrip("/"))
            return
        if status and not stat.S_ISREG(status.st_mode):
            raise ConfigError(f"{source}: not a regular file; pipe it to - with --name")
        file = LocalFile(source, path, status.st_size) if status else LocalFile(None, path)
        if problem := _path_problem(path):
            raise ConfigError(f"{file.label}: {problem}; give another with --name")
        self.files.append(file)

    def _search(self, top: str, top_path: str) -> None:
        """Follows links, as `scp -r` does. Each entry on the stack has the folders above it."""
        stack: list[tuple[str, str, tuple[os.stat_result, ...]]] = [(top, top_path, ())]
        while stack:
            source, path, above = stack.pop()
            try:
                if above and os.path.basename(source).startswith("."):
                    self.skipped.append(f"{source}: it is hidden")
                elif stat.S_ISREG((status := os.stat(source)).st_mode):
                    if problem := _path_problem(path):
                        self.failures.append(f"{source}: {problem}")
                    else:
                        self.files.append(LocalFile(source, path, status.st_size))
                elif not stat.S_ISDIR(status.st_mode):
                    self.skipped.append(f"{source}: it is not a regular file")
                elif any(os.path.samestat(status, folder) for folder in above):
                    self.skipped.append(f"{source}: it leads back to a folder that holds it")
                elif names := sorted(os.listdir(source), reverse=True):
                    join, above = os.path.join, (*above, status)
                    stack += [(join(source, name), join(path, name), above) for name in names]
                else:
                    self.skipped.append(f"{source}: it is an empty folder")
            except OSError as error:
                self.failures.append(f"{source}: {error.strerror}")

    def _refuse_collisions(self) -> None:
        """Sorted by their parts, a path comes just before its equals and the paths below it."""
        for one, other in pairwise(sorted(self.files, key=lambda file: file.path.split("/"))):
            if f"{other.path}/".startswith(f"{one.path}/"):
                raise ConfigError(f"{one.label} and {other.label} both need the path {one.path}")


def _path_problem(path: str) -> str | None:
    if re.search(r"[\ud800-\udfff]", path):
        return "its path is not valid UTF-8"
    problem = prefix_problem(path, 0) if path.rpartition("/")[2] else "has no file name"
    return problem and f"the path {path!r} {problem}"
