"""One field of each record, a line each: the `text` and `bytes` formats."""

from collections.abc import Iterable

from ..config.output import OutputSettings
from ..errors import InvalidRecordError
from ..records.base import RAW_FIELD, SOURCE_BYTES_FIELD, Records
from ..records.lines import Lines, convert_values
from ..records.rejects import Rejects
from .lines import LineFormat


class Text(LineFormat):
    own_extension = ".txt"
    default_field = RAW_FIELD

    def __init__(self, settings: OutputSettings, limit: int) -> None:
        super().__init__(settings, limit)
        self._field = settings.field or self.default_field
        self._refuse_breaks = settings.newlines == "refuse"
        self._escape_backslash = settings.format == "bytes" and not self._refuse_breaks
        self.needs_originals = self._field == SOURCE_BYTES_FIELD

    def lines(self, records: Records, rejects: Rejects) -> Iterable[Lines]:
        if self.needs_originals:
            blocks = records.originals(rejects)
        else:
            blocks = records.field_values(self._field, rejects)
        for values, numbers in blocks:
            block = Lines.of(values, numbers)
            if b"\r" in block.data or block.data.count(b"\n") > block.count:
                yield convert_values(values, numbers, self._on_one_line, rejects)
            else:
                yield Lines(self._with_backslashes(block.data), numbers)

    def _with_backslashes(self, data: bytes) -> bytes:
        return data.replace(b"\\", b"\\\\") if self._escape_backslash else data

    def _on_one_line(self, value: bytes) -> bytes:
        if self._refuse_breaks and (b"\n" in value or b"\r" in value):
            raise InvalidRecordError(
                "holds a line break, and newlines is refuse", field=self._field
            )
        return self._with_backslashes(value).replace(b"\n", b"\\n").replace(b"\r", b"\\r")


class Bytes(Text):
    own_extension = ".bin"
    default_field = SOURCE_BYTES_FIELD
