"""Records, the blocks that they come in, and what happens to the bad ones."""

import io
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self

import msgspec

from ..errors import ClientError, InvalidRecordError

if TYPE_CHECKING:  # `send` imports this module, and starts faster without Arrow
    import pyarrow as pa

MAX_PREFIXES = 1024
RAW_FIELD = "_raw"
SOURCE_BYTES_FIELD = "__source.bytes"

_MAX_FIELD_CHARS = 256
"""A longer field name is cut, as each rejected record repeats it in memory and in the response."""
BLOCK_BYTES = 2**20
"""Work is done in blocks of about this size, which bounds both memory and time under the GIL."""

Values = tuple[list[bytes], Sequence[int]]
"""A byte string for each record of a block, and those records' numbers."""


class Rejects:
    """Collects the errors of up to `limit` bad records. One more is raised, and fails the batch."""

    def __init__(self, limit: int = 0, errors: Iterable[ClientError] = ()) -> None:
        self.limit = limit
        self.errors = list(errors)

    def add(self, error: ClientError) -> None:
        if len(self.errors) < self.limit:
            self.errors.append(kept := error.copy())
            if kept.field and len(kept.field) > _MAX_FIELD_CHARS:
                kept.field = kept.field[:_MAX_FIELD_CHARS] + "..."
            return
        if self.limit:
            error.reason += f" (more than maxErrorCount, {self.limit}, records are bad)"
        raise error


class Lines(msgspec.Struct, frozen=True, gc=False):
    """A block of records, with their positions in the batch (counted from 1) as `numbers`."""

    data: bytes  # each record, followed by a line feed; no record contains one
    numbers: Sequence[int]

    @classmethod
    def of(cls, values: Sequence[bytes], numbers: Sequence[int]) -> Self:
        return cls(b"\n".join([*values, b""]), numbers)

    @classmethod
    def converted(cls, block: Values, change: Callable[[bytes], bytes], rejects: Rejects) -> Self:
        """Applies `change` to each value. A value for which it raises `ClientError` is rejected."""
        changed, kept = [], array("I")
        for value, number in zip(*block, strict=True):
            try:
                changed.append(change(value))
                kept.append(number)
            except ClientError as error:
                error.record = number
                rejects.add(error)
        return cls.of(changed, kept)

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

    def part(self, start: int, end: int) -> "Lines":
        return self.of(self.values()[start:end], self.numbers[start:end])

    def convert(self, change: Callable[[bytes], bytes], rejects: Rejects) -> "Lines":
        return self.converted((self.values(), self.numbers), change, rejects)


@dataclass(frozen=True, slots=True)
class Rows:
    """A table, with its records' positions in the batch (counted from 1) as `numbers`."""

    table: "pa.Table"  # with no columns, its `num_rows` means nothing: use `count`
    numbers: Sequence[int]
    inferred: bool = False
    """Whether the types were inferred from JSON. If so, int64 may later be widened to float64."""

    @property
    def count(self) -> int:
        return len(self.numbers)


class Records(ABC):
    """An ordered group of records, which offers several views of them.

    A view leaves out each record that it cannot represent, and adds its error to `rejects`.
    """

    numbers: Sequence[int]  # each record's position in its batch, counted from 1

    @property
    @abstractmethod
    def size(self) -> int:
        """The bytes of memory that the records take."""

    @abstractmethod
    def json_lines(self, rejects: Rejects) -> list[Lines]:
        """Each record as a JSON object on one line."""

    @abstractmethod
    def field_values(self, name: str, rejects: Rejects) -> Iterator[Values]:
        """One field of each record: a string's own bytes, or any other value as JSON."""

    @abstractmethod
    def text_rows(self, rejects: Rejects, as_json: Container[str] = ()) -> Iterator[Rows]:
        """Each top-level field's exact text, in blocks of about `BLOCK_BYTES`.

        Every column is a `pa.string()` of valid UTF-8, and names are unique and in order of first
        appearance; a block may lack columns that another has. A string is its own text, null and
        a missing field are null, and any other value is its JSON with the digits that were sent.
        Fields named in `as_json` are JSON throughout, so their strings keep their quotes.
        Raises `TooLargeError` if the table would be too wide or sparse.
        """

    @abstractmethod
    def typed_rows(self, rejects: Rejects) -> Rows:
        """All the records as one table that changes no value; its columns may be chunked.

        Names are unique. Records that came with types keep them, whatever Arrow type that is.
        JSON gives null, bool, int64, float64, string, list and struct, and a field that has no
        lossless type among these is text. Raises `TooLargeError` as `text_rows` does.
        """

    def originals(self, rejects: Rejects) -> Iterator[Values]:
        """Each record's bytes as they arrived."""
        return ((block.values(), block.numbers) for block in self.json_lines(rejects))


@dataclass
class Batch:
    """The records of one request, or of one block of a source file, grouped by prefix."""

    groups: dict[str, Records]
    rejects: Rejects = field(default_factory=Rejects)
    record_type: str = ""

    @property
    def size(self) -> int:
        return sum(records.size for records in self.groups.values())


def missing_field(name: str, number: int) -> InvalidRecordError:
    reason = "is missing; the destination writes this field of each record"
    return InvalidRecordError(reason, record=number, field=name)
