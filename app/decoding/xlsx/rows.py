"""Gets a workbook's rows: in this process if it is small, and else in a child of limited memory.

A parser builds a whole row or text before anything can check its size.
"""

import math
import struct
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import IO
from xml.parsers.expat import ExpatError

import msgspec

from ...compression.steps import is_disk_error
from ...errors import MalformedError, TooLargeError
from ...records.limits import check_columns
from ...subprocess_job import output_of
from ...units import MIB, show_size
from ..base import MAX_LINE_BYTES, ReadContext
from ..child import DECODING_BYTES, memory_limit
from ..streams import as_file
from .package import Package
from .workbook import Row, Workbook

_SMALL_BYTES = 2 * MIB
"""XML of this size takes at most about 60 MiB to parse. Starting a child takes half a second."""
_LENGTH = struct.Struct("<I")
_DAMAGED = (
    *(zipfile.BadZipFile, zlib.error, struct.error, ExpatError, SyntaxError, EOFError, OSError),
    *(ArithmeticError, AttributeError, LookupError, RuntimeError, StopIteration, TypeError),
    ValueError,
)
"""openpyxl has no error of its own for XML that is not what it expects."""


def sheet_rows(file: IO[bytes], context: ReadContext) -> Generator[Row, None, None]:
    sheet, spool = context.settings.sheet, context.spool
    if (package := Package(file)).unpacked_size <= _SMALL_BYTES:
        yield from _rows(package, sheet, spool)
        return
    fd = file.fileno()
    job = partial(_write_rows, fd, sheet, spool)
    output = output_of(
        job, MalformedError, stall_secs=math.inf, abandoned=context.abandoned, descriptors=[fd]
    )
    decode = msgspec.msgpack.Decoder(Row).decode
    with closing(output):
        stream = as_file(output)
        while header := stream.read(_LENGTH.size):
            yield decode(stream.read(*_LENGTH.unpack(header)))


def _write_rows(descriptor: int, sheet: str | None, spool: Path | None) -> None:
    """Runs in the child, and writes each row to its standard output, after the row's length."""
    with open(descriptor, "rb") as file, open(sys.stdout.fileno(), "wb", closefd=False) as output:
        try:
            with memory_limit(DECODING_BYTES):
                for row in _rows(Package(file), sheet, spool):
                    data = msgspec.msgpack.encode(row)
                    output.write(_LENGTH.pack(len(data)) + data)
        except MemoryError:
            reason = f"the workbook needs more than {show_size(DECODING_BYTES)} of memory to read"
            raise TooLargeError(f"{reason}; split it, or save it as CSV") from None


def _rows(package: Package, sheet: str | None, spool: Path | None) -> Iterator[Row]:
    with tempfile.TemporaryFile(dir=spool) as scratch, _as_malformed():
        for number, cells in Workbook(package, scratch).rows(sheet):
            check_columns(len(cells))
            if sum([len(text) for _, text in cells.values()]) > MAX_LINE_BYTES:
                raise TooLargeError(f"row {number} holds more than {show_size(MAX_LINE_BYTES)}")
            yield number, cells


@contextmanager
def _as_malformed() -> Iterator[None]:
    try:
        yield
    except _DAMAGED as error:
        if is_disk_error(error):
            raise
        if "out of memory" in str(error):  # how expat reports it
            raise MemoryError from None
        reason = "the workbook is cut off or damaged; open it in a spreadsheet and save it again"
        raise MalformedError(reason) from None
