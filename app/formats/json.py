"""NDJSON, and one JSON array a file. Records pass through as they were sent."""

from collections.abc import Iterable

from ..records.base import Records
from ..records.lines import Lines
from ..records.rejects import Rejects
from .lines import Frame, LineFormat


class Ndjson(LineFormat):
    own_extension = ".ndjson"

    def lines(self, records: Records, rejects: Rejects) -> Iterable[Lines]:
        return records.json_lines(rejects)


class JsonArray(LineFormat):
    own_extension = ".json"
    frame = Frame(opening=b"[\n", closing=b"\n]\n", unwanted_end=b",\n")

    def lines(self, records: Records, rejects: Rejects) -> Iterable[Lines]:
        for block in records.json_lines(rejects):
            yield Lines(block.data.replace(b"\n", b",\n"), block.numbers)
