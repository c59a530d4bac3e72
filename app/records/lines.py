"""Records as one run of bytes, a line each: compact, and cheap to join and cut."""

import io
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from ..errors import ClientError
from .rejects import Rejects

BLOCK_BYTES = 2**20
"""Work is done in blocks of about this size, which bounds both memory and time under the GIL."""


@dataclass(frozen=True, slots=True)
class Lines:
    """A block of records, with their positions in the batch (counted from 1) as `numbers`."""

    data: bytes
    """Each record, followed by a line feed. No record contains a line feed."""
    numbers: Sequence[int]

    @classmethod
    def of(cls, values: Sequence[bytes], numbers: Sequence[int]) -> Self:
        return cls(b"\n".join([*values, b""]), numbers)

    @property
    def count(self) -> int:
        return len(self.numbers)

    @property
    def size(self) -> int:
        return len(self.data)

    def split(self) -> list[bytes]:
        """Each line, with its line feed."""
        return io.BytesIO(self.data).readlines()

    def values(self) -> list[bytes]:
        """Each line, without its line feed."""
        return self.data.split(b"\n")[:-1]

    def convert(self, change: Callable[[bytes], bytes], rejects: Rejects) -> "Lines":
        """Applies `change` to each line. A line for which it raises `ClientError` is rejected."""
        return convert_values(self.values(), self.numbers, change, rejects)


def convert_values(
    values: Iterable[bytes],
    numbers: Iterable[int],
    change: Callable[[bytes], bytes],
    rejects: Rejects,
) -> Lines:
    changed, kept = [], array("I")
    for number, value in zip(numbers, values, strict=True):
        try:
            changed.append(change(value))
            kept.append(number)
        except ClientError as error:
            error.record = number
            rejects.add(error)
    return Lines.of(changed, kept)
