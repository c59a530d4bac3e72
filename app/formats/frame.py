"""What surrounds a file's records: the byte order mark, `preamble` and `trailer`."""

import re
from collections.abc import Mapping
from decimal import Decimal

from .. import paths
from ..config.columns import Column
from ..config.output import OutputSettings
from ..errors import ClientError, ConfigError, InvalidRecordError, RetryableError, TooLargeError
from ..templates import COUNTERS, Field, FileInfo, Template
from .charset import Charset
from .totals import MAX_FLOAT_DIGITS, SPEC, Total

_WIDTH = re.compile(r"(?:.?[<>=^])?[-+ ]?z?#?0*(?P<width>[0-9]*)", re.DOTALL)
_COUNTS = ("records", "lines", "sum")
_FIELD_BYTES = dict.fromkeys(("name", "stem", "recordType"), paths.MAX_NAME_BYTES)
_FIELD_BYTES["path"] = paths.MAX_PREFIX_BYTES + paths.MAX_NAME_BYTES
_OTHER_FIELD_BYTES, _EXACT_TOTAL_BYTES = 64, 192
_SHORTEST = FileInfo("", "a", random="0" * paths.ID_LENGTH, record_type="a")


class Frame:
    """Fills in a file's preamble and trailer, in its encoding and with its line ends."""

    def __init__(self, settings: OutputSettings, charset: Charset, capacity: int) -> None:
        """Raises `ConfigError`. `capacity` is the most bytes in a file."""
        self._charset = charset
        self._line_end = settings.file_line_end
        self._has_exact_widths = settings.format != "csv"
        self.summed: dict[str, Column] = {}
        """The columns that the trailer totals."""
        self.total_widths: list[tuple[str, str, int]] = []
        """For each total that has a width: its column, spec and width."""
        self._field_bytes = dict(_FIELD_BYTES)
        preamble, trailer = (text or "" for text in (settings.preamble, settings.trailer))
        preamble += "\n" if preamble and not preamble.endswith("\n") else ""
        self._templates = {"preamble": Template(preamble), "trailer": Template(trailer)}
        self._declare_totals(settings)
        self.counts_lines = "lines" in self._templates["trailer"].names
        last_line = trailer.rpartition("\n")[2].strip("\x1a")
        self._own_lines = (preamble + trailer).count("\n") + bool(last_line)
        self.max_bytes = len(charset.bom) + charset.growth * sum(
            map(self._most_bytes, self._templates)
        )
        """An upper bound for the mark, preamble and trailer together."""
        for setting, template in self._templates.items():
            charset.require(setting, template.text)
            if charset.growth * self._most_bytes(setting) > capacity // 3:
                raise ConfigError(f"{setting}: can take over a third of maxObjectBytes; raise that")
        try:
            self.check_file(_SHORTEST)
        except ClientError as error:
            raise ConfigError(error.reason) from None

    def opening(self, file: FileInfo, records: int = 0) -> bytes:
        return self._charset.bom + self._render("preamble", file, {"records": records})

    def closing(
        self, file: FileInfo, records: int, lines: int, totals: Mapping[str, Decimal] = {}
    ) -> bytes:
        """`lines` is the number between the preamble and the trailer."""
        values: dict[str, object] = {"records": records, "lines": self._own_lines + lines}
        for name, column in self.summed.items():
            values[f"sum.{name}"] = Total(column, totals.get(name, Decimal(0)))
        return self._render("trailer", file, values)

    def has_room(self, file: FileInfo, records: int, totals: Mapping[str, Decimal] = {}) -> bool:
        """Whether the counts and totals are within their widths, for a line to each record."""
        try:
            self.opening(file, records)
            self.closing(file, records, records, totals)
        except TooLargeError:
            return False
        return True

    def client_values(self, file: FileInfo) -> dict[str, str]:
        """The names and the record type, as far as the templates hold them."""
        used = {name for template in self._templates.values() for name in template.names}
        return {name: str(value) for name, value in file.values.items() if name in used}

    def check_file(self, file: FileInfo, separators: str = "") -> None:
        """Raises if the file's name or record type would break a cell, or cannot be encoded."""
        for name, value in self.client_values(file).items():
            if reason := self._charset.lacking(value):
                raise InvalidRecordError(f"{{{name}}} in the preamble or trailer {reason}")
        for setting, template in self._templates.items():
            template.check_separators(file.values, f"the {setting}", separators)
        self.opening(file, 1)
        self.closing(file, 1, 1)

    def _declare_totals(self, settings: OutputSettings) -> None:
        columns = {f"sum.{column.name}": column for column in settings.columns or ()}
        parts = self._templates["trailer"].parts
        for index, part in enumerate(parts):
            if isinstance(part, str) or not part.name.startswith("sum."):
                continue
            column, spec = columns.get(part.name), part.spec
            if not column or not column.is_number:
                need = "a declared column of type int64, decimal(p,s) or float64"
                raise ConfigError(f"trailer: {{{part.name}}} needs {need}")
            if not SPEC.fullmatch(spec):
                allowed = "fill, alignment, sign, width, and d or places, as in 012, >12d or ,.2f"
                raise ConfigError(f"trailer: the spec of {{{part.name}}} may give only {allowed}")
            example = format(Total(column, Decimal(-1000 if column.is_exact else "-1000.5")), spec)
            if spec.endswith("d") and ("." in example or "," in example):
                advice = 'leave out the d, or write whole cents with output: {decimalMark: ""}'
                raise ConfigError(f"trailer: {{{part.name}}} has decimal places; {advice}")
            splits = settings.format == "csv" and settings.csv.delimiter in example.strip()
            if splits and not str(parts[index - 1]).endswith('"'):
                raise ConfigError(f'trailer: {{{part.name}}} holds the delimiter; put it in "..."')
            if column.width and not spec:
                align = "<" if column.align == "left" else "=" if column.pad == "0" else ">"
                spec = f"{column.pad}{align}{column.width // self._charset.unit}"
                parts[index] = Field(part.name, spec)
            self.summed[column.name] = column
            self._field_bytes[part.name] = (
                _EXACT_TOTAL_BYTES if column.is_exact else MAX_FLOAT_DIGITS
            )
            if width := _width(spec):
                self.total_widths.append((column.name, spec, width))

    def _most_bytes(self, setting: str) -> int:
        """An upper bound in UTF-8. A fill character may take 4 bytes, and a line end 2."""
        return sum(
            len(part.encode()) + part.count("\n")
            if isinstance(part, str)
            else self._field_bytes.get(part.name, _OTHER_FIELD_BYTES) + 4 * _width(part.spec)
            for part in self._templates[setting].parts
        )

    def _render(self, setting: str, file: FileInfo, values: Mapping[str, object]) -> bytes:
        template = self._templates[setting]
        if not template.text:
            return b""
        text = file.render(template, values).replace("\n", self._line_end)
        known = {**file.values, **values, "epoch": int(file.time.timestamp())}
        for part in template.parts if self._has_exact_widths else ():
            if isinstance(part, Field) and (width := self._charset.unit * _width(part.spec)):
                size = len(self._charset.encode(format(known[part.name], part.spec).encode()))
                if size != width:
                    reason = (
                        f"{setting}: {{{part.name}}} takes {size} bytes, and its width is {width}"
                    )
                    if part.name.startswith(_COUNTS):
                        raise TooLargeError(f"{reason}; send fewer records, or widen it")
                    if part.name in COUNTERS:  # the client is not at fault
                        raise RetryableError(f"{reason}; widen it")
                    raise InvalidRecordError(reason)
        return self._charset.encode(text.encode())


def _width(spec: str) -> int:
    found = _WIDTH.match(spec)
    return int(found["width"] or 0) if found else 0
