"""The interface through which formats read records, whatever those were decoded from."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from .lines import Lines
from .rejects import Rejects
from .rows import Rows

MAX_PREFIXES = 1024
RAW_FIELD = "_raw"
SOURCE_BYTES_FIELD = "__source.bytes"

Values = tuple[list[bytes], Sequence[int]]
"""A byte string for each record of a block, and those records' numbers."""


class Records(ABC):
    """An ordered group of records, which offers several views of them.

    A view leaves out each record that it cannot represent, and adds its error to `rejects`.
    """

    numbers: Sequence[int]
    """Each record's position in its batch, counted from 1."""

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
    def text_rows(self, rejects: Rejects, as_json: Collection[str] = ()) -> Iterator[Rows]:
        """Each top-level field's exact text, in blocks of about `BLOCK_BYTES`.

        Every column is a `pa.string()` of valid UTF-8, and names are unique and in order of first
        appearance; a block may lack columns that another has. A string is its own text, null and
        a missing field are null, and any other value is its JSON with the digits that were sent.
        Fields named in `as_json` are JSON throughout, so their strings keep their quotes.
        Raises `TooLargeError` past the limits in `rows`.
        """

    @abstractmethod
    def typed_rows(self, rejects: Rejects) -> Rows:
        """All the records as one table that changes no value; its columns may be chunked.

        Names are unique. Records that came with types keep them, whatever Arrow type that is.
        JSON gives null, bool, int64, float64, string, list and struct, and a field that has no
        lossless type among these is text. Raises `TooLargeError` past the limits in `rows`.
        """

    def originals(self, rejects: Rejects) -> Iterator[Values]:
        """Each record's bytes as they arrived."""
        for block in self.json_lines(rejects):
            yield block.values(), block.numbers


@dataclass
class Batch:
    """The records of one request, or of one block of a source file, grouped by prefix."""

    groups: dict[str, Records]
    rejects: Rejects = field(default_factory=Rejects)
    record_type: str = ""

    @property
    def size(self) -> int:
        return sum(records.size for records in self.groups.values())
