"""The zip archive of XML parts that a workbook is, with limits on what the parts unpack to."""

import zipfile
from collections.abc import Iterator
from typing import IO, NoReturn
from xml.etree.ElementTree import Element, iterparse
from xml.parsers import expat

from ...compression.archives import open_zip
from ...errors import MalformedError, TooLargeError, UnsupportedError
from ...units import KIB, MIB, show_size
from ..text_check import SAMPLE_BYTES, describe, signature_of

SAVE_AGAIN = "save it as an Excel Workbook (.xlsx)"
_MAX_GROWTH = 200
"""Real sheets unpack to 5 to 40 times their size, and a zip bomb to 1,000 times."""
_ALWAYS_UNPACKED_BYTES = 32 * MIB
_MAX_PROLOG_BYTES = 64 * KIB


class Package:
    """Reads parts by name. It stands in for the `ZipFile` that openpyxl expects."""

    def __init__(self, file: IO[bytes]) -> None:
        file.seek(0)
        _check_signature(file.read(SAMPLE_BYTES))
        self._archive = open_zip(file)
        entries = self._archive.infolist()
        # Names are not case-sensitive, and some programs write them with backslashes.
        self._entries = {entry.filename.replace("\\", "/").lower(): entry for entry in entries}
        self.unpacked_size = sum(entry.file_size for entry in entries)
        limit = max(_ALWAYS_UNPACKED_BYTES, _MAX_GROWTH * file.seek(0, 2))
        if self.unpacked_size > limit:  # zipfile reads no more of a part than its stated size
            raise TooLargeError(
                f"the workbook unpacks to {show_size(self.unpacked_size)}, "
                f"which is more than {_MAX_GROWTH} times its size"
            )
        if "[content_types].xml" not in self._entries:
            raise MalformedError(
                "the file is an OpenDocument spreadsheet; " + SAVE_AGAIN
                if "content.xml" in self._entries
                else "the file is a zip archive, but no workbook; if it holds workbooks, "
                "set `compression: zip` on the source"
            )

    def __contains__(self, name: str) -> bool:
        return name.lower() in self._entries

    def open(self, name: str) -> IO[bytes]:
        entry = self._entries[name.lower()]
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise UnsupportedError(f"the workbook has an unusual compression; {SAVE_AGAIN}")
        with self._archive.open(entry) as part:
            _refuse_doctype(part.read(_MAX_PROLOG_BYTES))
        return self._archive.open(entry)

    def read(self, name: str) -> bytes:
        with self.open(name) as part:
            return part.read()

    def elements(self, name: str, *tags: str) -> Iterator[tuple[str, Element]]:
        """Each element with one of the tags, and its parent's tag. Only one is kept in memory."""
        parents: list[Element] = []
        wanted = None
        with self.open(name) as part:
            for event, element in iterparse(part, ("start", "end")):  # noqa: S314 - no DOCTYPE
                if wanted is not None:
                    if element is wanted:
                        yield parents[-1].tag, element
                        wanted = None
                        del parents[-1][:]
                elif event == "end":
                    del parents.pop()[:]
                    if parents:
                        del parents[-1][:]
                elif parents and element.tag in tags:
                    wanted = element
                else:
                    parents.append(element)


def _check_signature(start: bytes) -> None:
    found = signature_of(start)
    if found == "xls":
        reason = f"the file is an old .xls workbook, or has a password; {SAVE_AGAIN} without one"
    elif found:
        reason = f"the data is {describe(found, 'source').removesuffix(', not text')}"
    elif start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
        reason = f"the file is HTML or XML, not a workbook; open it in Excel and {SAVE_AGAIN}"
    else:
        reason = "the file is not a workbook; if it is text such as CSV, set `format: csv`"
    if found != "zip":
        raise MalformedError(reason)


def _refuse_doctype(start: bytes) -> None:
    """A DOCTYPE can define entities that expand without bound. No spreadsheet writes one."""

    def refuse(*_: object) -> NoReturn:
        raise MalformedError("a part of the workbook has a DOCTYPE, which the format forbids")

    def stop(*_: object) -> NoReturn:
        raise EOFError

    parser = expat.ParserCreate()
    parser.StartDoctypeDeclHandler, parser.StartElementHandler = refuse, stop
    try:
        parser.Parse(start, True)  # raises ExpatError if no element starts within these bytes
    except EOFError:
        return
