"""Keeps a file's decoded blocks from its check until its delivery: in memory, and then on disk."""

import asyncio
import errno
import io
import os
import pickle
import shutil
import struct
import tempfile
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from .. import logs
from ..config.columns import ColumnRules
from ..errors import Cause, ServerRefusalError
from ..state.history import escape_surrogates
from ..units import KIB, MIB
from .blocks import CheckedBlock

_KEPT_FREE_BYTES = 32 * MIB
"""Left for the positions and the journal. Of the rest, a spool takes at most half."""
_BLOCK_OVERHEAD_BYTES = 4 * KIB
_REJECTED_ROW_BYTES = KIB
_SIZES = struct.Struct("<QQ")
"""Of a block as it is stored, and before it was compressed; 0 if it was not."""
_CODEC = pa.Codec("zstd", compression_level=1)


class BlockSpool:
    """A queue of blocks. Add them all, and then take them.

    Its file has no name, so a crash leaves nothing behind, and no other program can change it.
    """

    def __init__(self, folder: Path | None, memory_bytes: int) -> None:
        self.has_overflowed = False
        """Whether the disk could not take a block. The spool is then empty, and keeps no more."""
        self._folder = folder
        self._memory_left = memory_bytes
        self._in_memory: deque[CheckedBlock] = deque()
        self._file: IO[bytes] | None = None
        self._size = self._read_at = 0
        self._rules: dict[int, ColumnRules] = {}

    async def add(self, block: CheckedBlock, path: str, *, compress: bool) -> None:
        """`compress` keeps a compressed file from taking many times its size."""
        if self.has_overflowed:
            return
        rejected_bytes = _REJECTED_ROW_BYTES * len(block.rejected)
        self._memory_left -= block.weight + rejected_bytes + _BLOCK_OVERHEAD_BYTES
        if self._memory_left >= 0:
            self._in_memory.append(block)
            return
        try:
            await asyncio.to_thread(self._write, block, compress)
        except OSError as error:
            message = "stateDir has no room for a file's records, so it is downloaded twice"
            logs.warning(message, path=escape_surrogates(path), detail=error.strerror)
            self.has_overflowed = True
            await self.aclose()

    async def take(self, path: str) -> CheckedBlock:
        if self._in_memory:
            return self._in_memory.popleft()
        with disk_errors(path):
            return await asyncio.to_thread(self._read)

    async def aclose(self) -> None:
        self._in_memory.clear()
        if self._file:
            await asyncio.to_thread(self._file.close)  # freeing a large file takes long

    def _write(self, block: CheckedBlock, compress: bool) -> None:
        pickled = io.BytesIO()
        _Pickler(pickled, self._rules).dump(block)
        data = pickled.getbuffer()
        stored = memoryview(_CODEC.compress(data, asbytes=True)) if compress else data
        free = shutil.disk_usage(self._folder or tempfile.gettempdir()).free
        self._size += len(stored)
        if free - len(stored) - _KEPT_FREE_BYTES < self._size:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        self._file = self._file or tempfile.TemporaryFile(dir=self._folder, buffering=0)  # noqa: SIM115
        for part in memoryview(_SIZES.pack(len(stored), len(data) if compress else 0)), stored:
            written = 0
            while written < len(part):
                written += self._file.write(part[written:])

    def _read(self) -> CheckedBlock:
        stored_size, size = _SIZES.unpack(self._next_bytes(_SIZES.size))
        data = self._next_bytes(stored_size)
        data = _CODEC.decompress(data, size, asbytes=True) if size else data
        block: CheckedBlock = _Unpickler(io.BytesIO(data), self._rules).load()
        return block

    def _next_bytes(self, size: int) -> bytes:
        assert self._file
        self._read_at += size
        return os.pread(self._file.fileno(), size, self._read_at - size)


@contextmanager
def disk_errors(path: str) -> Iterator[None]:
    """Turns an `OSError` into an error that is reported for the file, which is then retried."""
    try:
        yield
    except OSError as error:
        reason = f"could not use the disk in stateDir for {path}: {error.strerror or error}"
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            reason += ". This file can be read only from a copy there; free some space"
        raise ServerRefusalError(reason, Cause.SERVER) from None


class _Pickler(pickle.Pickler):
    """Leaves settings in `rules`, as they may hold credentials."""

    def __init__(self, file: IO[bytes], rules: dict[int, ColumnRules]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._rules = rules

    def persistent_id(self, value: object) -> int | None:
        if ColumnRules not in type(value).__mro__:  # pydantic's `isinstance` is slow
            return None
        self._rules[id(value)] = value  # type: ignore[assignment]
        return id(value)

    def reducer_override(self, value: object) -> Any:
        """Copies a slice of an array, as Arrow would pickle the whole array."""
        if isinstance(value, pa.Array) and value.get_total_buffer_size() > 2 * value.nbytes + KIB:
            return pa.concat_arrays([value]).__reduce__()
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    """Reads only what this process has written."""

    def __init__(self, file: IO[bytes], rules: dict[int, ColumnRules]) -> None:
        super().__init__(file)
        self._rules = rules

    def persistent_load(self, key: int) -> ColumnRules:
        return self._rules[key]
