"""Streams the rows of one worksheet, with openpyxl.

`openpyxl.load_workbook` is not called, even in its read-only mode. That keeps all shared strings in
memory, trusts the sheet's stated size, gives None for a formula without a stored value, and fails
on styles and charts that do not bear on values. So this file calls the parsers beneath it, of which
`WorkSheetParser` is not documented.
"""

import os
import re
from array import array
from collections.abc import Iterator
from datetime import date, datetime, time, timedelta
from functools import lru_cache, partial
from itertools import islice
from typing import IO, Any, NamedTuple
from xml.etree.ElementTree import Element

from openpyxl.packaging.relationship import get_dependents
from openpyxl.reader.workbook import WorkbookParser
from openpyxl.styles.numbers import BUILTIN_FORMATS
from openpyxl.utils.cell import range_boundaries
from openpyxl.utils.escape import unescape
from openpyxl.worksheet._reader import WorkSheetParser
from openpyxl.xml.constants import SHEET_MAIN_NS

from ...errors import MalformedError, UnsupportedError
from ...units import MIB
from .package import SAVE_AGAIN, Package
from .values import Cell, NumberFormat, NumberStorage, clock_text, moment_text

Row = tuple[int, dict[int, Cell]]
"""A row's number, and its filled cells by the number of their column. Both start at 1."""

_ROW, _VALUE, _FORMULA, _INLINE, _STRING, _TEXT, _RUN, _FORMAT, _STYLE, _STYLES, _FORMATS, _CALC = (
    f"{{{SHEET_MAIN_NS}}}{tag}"
    for tag in (
        *("row", "v", "f", "is", "si", "t", "r"),
        *("numFmt", "xf", "cellXfs", "numFmts", "calcPr"),
    )
)
# The built-in dates and times of Chinese, Japanese, Korean and Thai Excel, which openpyxl lacks.
_LOCAL_FORMATS = {
    **dict.fromkeys([*range(27, 32), *range(34, 37), *range(50, 59), *range(71, 75), 81], "y-m-d"),
    **dict.fromkeys([32, 33, 75, 76, 78, 80], "h:mm:ss"),
    77: "y-m-d h:mm",
    79: "[h]:mm:ss",
}
_VERSION = f"{{{SHEET_MAIN_NS}}}fileVersion"
_GENERAL = NumberFormat()
_MERGED = re.compile(rb"""mergeCell\s+ref=["']([A-Z]{1,3}\d{1,9}:[A-Z]{1,3}\d{1,9})["']""")
_CALCULATED = re.compile(rb"</f><v>(?:[^0<]|0[^<])")
_EXACT_LONG_NUMBER = re.compile(rb"v>-?[1-9](?:\d{14}0*[1-9]\d*(?:\.0)?|\.\d{14}[1-9][Ee]\+?15)<")
"""A whole number that has a digit other than 0 after its 15th."""
_SCAN_OVERLAP = 128
_NOT_CALCULATED: Cell = (
    "unreadable",
    "has a formula whose result was not stored; open the workbook in a spreadsheet and save it",
)


class _Merged(NamedTuple):
    top: int
    bottom: int
    column: int


class _Scan(NamedTuple):
    """What is known only at a sheet's end."""

    merged: list[_Merged]
    """The cells that are merged downwards, the last one first."""
    has_results: bool
    """Whether any formula has a result but 0."""
    keeps_digits: bool


class Workbook:
    """`scratch` is an empty temporary file, for the shared strings."""

    def __init__(self, package: Package, scratch: IO[bytes]) -> None:
        self._package = package
        archive: Any = package
        main = get_dependents(archive, "_rels/.rels")
        part = next(str(rel.Target) for rel in main if str(rel.Type).endswith("/officeDocument"))
        if part.endswith(".bin"):
            raise UnsupportedError(f"the file is a binary workbook (.xlsb); {SAVE_AGAIN}")
        if SHEET_MAIN_NS.encode() not in package.read(part).replace(b"\0", b""):
            reason = "the file is a Strict Open XML workbook, or another Office document"
            raise UnsupportedError(f"{reason}; {SAVE_AGAIN}")
        parser: Any = WorkbookParser(archive, part, keep_links=False)
        parser.parse()
        self._epoch = parser.wb.epoch
        sheets = [(sheet, parser.rels[sheet.id]) for sheet in parser.sheets if sheet.id]
        sheets = [(sheet, rel) for sheet, rel in sheets if rel.Type.endswith("/worksheet")]
        self._sheets = {str(sheet.name): str(rel.Target) for sheet, rel in sheets}
        self._visible = [str(s.name) for s, _ in sheets if s.state in (None, "visible")]
        parts = {rel.Type.rpartition("/")[2]: rel.Target for rel in parser.rels.values()}
        self._formats = self._number_formats(parts.get("styles", ""))
        self._strings = _SharedStrings(package, parts.get("sharedStrings", ""), scratch)
        flags = [calc.get("fullCalcOnLoad") for _, calc in package.elements(part, _CALC)]
        self._asks_to_calculate = not {"1", "true"}.isdisjoint(flags)
        programs = [version.get("appName") for _, version in package.elements(part, _VERSION)]
        self._is_libreoffice = "Calc" in programs

    def rows(self, sheet: str | None) -> Iterator[Row]:
        """The rows that have a value, of that sheet or else of the only visible one with any."""
        if name := self._find(sheet) if sheet else self._only_filled():
            yield from self._rows(self._sheets[name], self._scan(self._sheets[name]))

    def _only_filled(self) -> str | None:
        """Refuses to choose, as the first sheet may be notes, or the others may be records too."""
        visible = list(islice(filter(self._has_values, self._visible), 2))
        if len(visible) > 1:
            raise MalformedError(f"the workbook has several worksheets; {self._choices()}")
        if not visible and (not self._sheets or any(map(self._has_values, self._sheets))):
            raise MalformedError(f"no visible worksheet has a value; {self._choices()}")
        return visible[0] if visible else None

    def _has_values(self, name: str) -> bool:
        return any(self._rows(self._sheets[name], _Scan([], True, True)))

    def _find(self, sheet: str) -> str:
        by_number = {str(number): name for number, name in enumerate(self._visible, 1)}
        by_name = by_number | {name.strip().casefold(): name for name in self._sheets}
        if name := sheet if sheet in self._sheets else by_name.get(sheet.strip().casefold()):
            return name
        raise MalformedError(f"the workbook has no worksheet {sheet!r}; {self._choices()}")

    def _choices(self) -> str:
        names = ", ".join(map(repr, list(self._sheets)[:20]))
        return f"set sheet to one of {names}" if names else "it has only charts"

    def _number_formats(self, part: str) -> list[NumberFormat]:
        """The format of each style."""
        codes, used = {**_LOCAL_FORMATS, **BUILTIN_FORMATS}, []
        if part in self._package:
            for parent, element in self._package.elements(part, _FORMAT, _STYLE):
                number = int(element.get("numFmtId", 0))
                if parent == _FORMATS:
                    codes[number] = element.get("formatCode", "")
                elif parent == _STYLES:
                    used.append(number)
        formats = {number: NumberFormat.of(codes.get(number, "")) for number in set(used)}
        return [formats[number] for number in used]

    def _scan(self, part: str) -> _Scan:
        """Searches the XML, which is many times as fast as parsing it."""
        merged, has_results, keeps_digits, overlap = set(), False, False, b""
        with self._package.open(part) as file:
            for chunk in iter(partial(file.read, MIB), b""):
                text, overlap = overlap + chunk, chunk[-_SCAN_OVERLAP:]
                has_results = has_results or bool(_CALCULATED.search(text))
                keeps_digits = keeps_digits or bool(_EXACT_LONG_NUMBER.search(text))
                for cells in _MERGED.findall(text):
                    column, top, _, bottom = (n or 0 for n in range_boundaries(cells.decode()))
                    if bottom > top:
                        merged.add(_Merged(top, bottom, column))
        return _Scan(sorted(merged, reverse=True), has_results, keeps_digits)

    def _rows(self, part: str, scan: _Scan) -> Iterator[Row]:
        # Programs such as XlsxWriter store 0 for each formula, and ask Excel to calculate them.
        no_results = ("", "0") if self._asks_to_calculate and not scan.has_results else ("",)
        storage = NumberStorage(self._epoch, self._is_libreoffice, scan.keeps_digits)
        parser: Any = _CellParser(self._strings, self._formats, storage, no_results)
        waiting = scan.merged
        spanning: dict[int, tuple[int, Cell]] = {}
        """For each column with a merged cell: its last row and its value."""
        for _, element in self._package.elements(part, _ROW):
            number, parsed = parser.parse_row(element)
            parser.row_dimensions.clear()
            cells = {cell["column"]: cell["value"] for cell in parsed if cell["value"]}
            while waiting and waiting[-1].top <= number:
                top, bottom, column = waiting.pop()
                if top == number and column in cells:
                    spanning[column] = bottom, cells[column]
            if cells and spanning:
                spanning = {at: span for at, span in spanning.items() if span[0] >= number}
                cells |= {at: cell for at, (_, cell) in spanning.items()}
            if cells:
                yield number, cells


class _SharedStrings:
    """The texts that cells refer to by index. They stay on disk, as there may be millions."""

    def __init__(self, package: Package, part: str, scratch: IO[bytes]) -> None:
        self._ends, self._descriptor = array("Q", [0]), scratch.fileno()
        if part in package:
            for _, element in package.elements(part, _STRING):
                self._ends.append(self._ends[-1] + scratch.write(_text_of(element).encode()))
        scratch.flush()
        self._cached = lru_cache(maxsize=256)(self._read)

    def __getitem__(self, index: int) -> str:
        return self._cached(index)

    def _read(self, index: int) -> str:
        start, end = self._ends[index : index + 2]
        return os.pread(self._descriptor, end - start, start).decode()


def _text_of(element: Element) -> str:
    """Joins the runs of formatted text, without the phonetic hints of Japanese Excel."""
    runs = [element, *element.findall(_RUN)]
    return _unescaped("".join([run.findtext(_TEXT) or "" for run in runs]))


def _unescaped(text: str) -> str:
    """Excel writes a carriage return as `_x000D_`, and some programs an emoji as two such codes."""
    if "_x" not in text:
        return text
    return unescape(text).encode("utf-16", "surrogatepass").decode("utf-16", "replace")


class _CellParser(WorkSheetParser):
    """Gives each cell's `value` as a `Cell`, or None if it is empty."""

    def __init__(
        self,
        strings: Any,
        formats: list[NumberFormat],
        storage: NumberStorage,
        no_results: tuple[str, ...],
    ) -> None:
        """`no_results` are the stored values that mean that a formula was not calculated."""
        super().__init__("", strings, data_only=True)
        self._formats = dict(enumerate(formats))
        self._storage, self._no_results = storage, no_results

    def parse_cell(self, element: Any) -> Any:
        stored_type, inline = element.get("t"), None
        if stored_type == "inlineStr" and (inline := element.find(_INLINE)) is not None:
            element.remove(inline)  # openpyxl would take ten times as long, to parse its fonts
        cell: Any = super().parse_cell(element)
        value = cell["value"] if inline is None else _text_of(inline)
        if not value and element.find(_FORMULA) is not None and inline is None:
            stored = element.findtext(_VALUE)
            is_empty_text = stored_type == "str" and stored == ""
            if not is_empty_text and (stored or "") in self._no_results:
                return cell | {"value": _NOT_CALCULATED}
        if isinstance(value, str):
            text = _unescaped(value) if stored_type == "str" else value
            cell["value"] = text and ("error" if stored_type == "e" else "text", text)
        elif value is not None:
            cell["value"] = self._typed(value, self._formats.get(cell["style_id"], _GENERAL))
        return cell

    def _typed(self, value: Any, shown: NumberFormat) -> Cell:
        if isinstance(value, bool):
            return "text", "true" if value else "false"
        if isinstance(value, int | float):
            return shown.cell(value, self._storage)
        if isinstance(value, datetime):  # a few programs store dates as ISO 8601
            return "date", moment_text(value, shown.has_time)
        if isinstance(value, timedelta):
            return "text", clock_text(value)
        assert isinstance(value, date | time)
        return "date" if isinstance(value, date) else "text", value.isoformat()
