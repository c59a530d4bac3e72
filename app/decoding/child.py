"""Decodes Parquet and Avro bodies in a child process whose memory is limited.

A few bytes of either can stand for gigabytes, and neither library takes a limit. The child turns
the body into an Arrow stream of at most `maxBodyBytes`, which then passes an Arrow body's checks.
"""

import io
import re
import resource
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from itertools import chain
from pathlib import Path

import pyarrow as pa

from ..errors import TooLargeError
from ..records.limits import expect_memory
from ..subprocess_job import Worker
from ..units import KIB, MIB, show_size
from .arrow import as_records, within_limits
from .base import Blocks, ReadContext
from .tables import body_block

DECODING_BYTES = 96 * MIB
"""The memory that a child process gets for decoding, apart from its input and its output."""
_USUAL_GROWTH = 4
"""Reserved first, so that few bodies must be decoded again after reserving more of the buffer."""

_TableReader = Callable[[bytes, int], Iterator[pa.Table]]
"""Takes the body and `max_bytes`, and yields at least one table. It must be picklable."""

_worker = Worker(stall_secs=120)


def read_in_child(
    read_tables: _TableReader, subject: str, chunks: Iterable[bytes], context: ReadContext
) -> Blocks:
    """Blocks until the child is done. `subject` is what messages call the body."""
    if not (body := b"".join(chunks)):
        return
    limit = context.max_bytes
    expect_memory(working=min(_USUAL_GROWTH * len(body), limit))
    data = _worker.run(partial(_to_arrow, read_tables, subject, body, limit), context.abandoned)
    stream = pa.ipc.open_stream(data)
    batches = within_limits(stream, len(data), limit, subject)
    yield body_block(as_records(batches, stream.schema, context), context)


def _to_arrow(read_tables: _TableReader, subject: str, body: bytes, max_bytes: int) -> bytes:
    """Runs in the child. Parquet of many columns needs `max_bytes` once more, for its bands."""
    memory = DECODING_BYTES + 2 * max_bytes
    try:
        with memory_limit(len(body) + memory):
            tables = read_tables(body, max_bytes)
            first, output = next(tables), io.BytesIO()
            batches = (batch for table in chain([first], tables) for batch in table.to_batches())
            with pa.ipc.new_stream(output, first.schema) as stream:
                for batch in within_limits(batches, None, max_bytes, subject):
                    stream.write_batch(batch)
            return output.getvalue()
    except MemoryError:
        reason = f"{subject} needs more than {show_size(memory)} to decode"
        raise TooLargeError(f"{reason}; send fewer records at a time") from None
    finally:
        pa.default_memory_pool().release_unused()  # the process stays, so it gives memory back


@contextmanager
def memory_limit(size: int) -> Iterator[None]:
    """Makes this process raise `MemoryError` if it grows by more than `size` bytes. Linux only."""
    before = resource.getrlimit(resource.RLIMIT_DATA)
    with suppress(OSError, ValueError):  # another system, or a lower limit is in force
        resource.setrlimit(resource.RLIMIT_DATA, (_size_at_first_use() + size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


@cache
def _size_at_first_use() -> int:
    """Measured once, so that memory left over from one body cannot raise the next one's limit."""
    (kib,) = re.findall(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kib) * KIB
