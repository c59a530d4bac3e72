"""Names a whole file from its request, and gives it its numbers."""

import posixpath
from dataclasses import dataclass

from .. import paths
from ..config.destination import ServerDestination
from ..delivery.deliverer import Deliverer
from ..errors import InvalidRecordError
from ..formats.whole_file import WholeFileFormat
from ..journal.entries import Delivery
from ..templates import COUNTERS, FileInfo, name_values, parse_template
from .file_request import FileHeaders
from .naming import FileNamer, Stamp, check_record_type
from .numbering import Numbering


@dataclass
class WholeFileNamer:
    """Names one destination's whole files. Its methods raise a `ClientError` for a bad name."""

    _settings: ServerDestination
    _format: WholeFileFormat
    _deliverer: Deliverer
    _namer: FileNamer

    def __post_init__(self) -> None:
        self._numbering = Numbering(self._settings, self._namer, self._deliverer.journal)

    def name(self, headers: FileHeaders, tenant_prefix: str) -> FileInfo:
        """If `needs_numbers`, the name is only on trial."""
        return self.named(headers, self.prefix(headers, tenant_prefix), None)

    def prefix(self, headers: FileHeaders, tenant_prefix: str) -> str:
        """With the folders in the request's path."""
        check_record_type(headers.record_type)
        folder, incoming = posixpath.split(headers.path)
        given, template = headers.file_name, self._settings.file_name
        if given is not None and (problem := paths.name_problem(given)):
            raise InvalidRecordError(f"X-File-Name {problem}")
        if problem := paths.prefix_problem(headers.path, 0):
            raise InvalidRecordError(f"the path {problem}")
        needs_name = not template or parse_template(template).names & {"name", "stem"}
        if needs_name and given is None and not incoming:
            raise InvalidRecordError("the URL ends in /; add the file's name after /files/")
        if problem := paths.prefix_problem(headers.prefix or "", 0):
            raise InvalidRecordError(f"X-Destination-Prefix {problem}")
        own = self._namer.prefix(headers.record_type) if headers.prefix is None else headers.prefix
        return tenant_prefix + own + (folder and f"{folder}/")

    def order_key(self, path: str) -> object:
        """Equal for two paths whose files may get the same name."""
        folder, incoming = posixpath.split(path)
        if not self._settings.file_name:
            return folder, self._format.stored_name(incoming)
        fields = parse_template(self._settings.file_name).names
        if fields & {"random", *COUNTERS}:
            return path
        return folder, *(value for field, value in name_values(incoming).items() if field in fields)

    def needs_numbers(self, headers: FileHeaders) -> bool:
        return bool(self._numbering.counters(self.chosen_name(headers)))

    async def number(
        self, headers: FileHeaders, trial: FileInfo, delivery: Delivery | None = None
    ) -> FileInfo:
        stamp = await self._numbering.take(self.chosen_name(headers), delivery)
        return self.named(headers, trial.prefix, stamp)

    def chosen_name(self, headers: FileHeaders) -> str | None:
        """None if `fileName` gives the name."""
        if headers.file_name is None and self._settings.file_name:
            return None
        return self._format.stored_name(headers.file_name or posixpath.basename(headers.path))

    def named(self, headers: FileHeaders, prefix: str, stamp: Stamp | None) -> FileInfo:
        name, incoming = self.chosen_name(headers), posixpath.basename(headers.path)
        file = self._namer.new_file(prefix, headers.record_type, name, incoming, stamp)
        self._deliverer.check_file(file)
        if problem := paths.name_problem(posixpath.basename(file.path)):
            raise InvalidRecordError(f"the name {problem}")
        return file
