"""How a job becomes a file with a name: of records, or a whole file."""

from dataclasses import dataclass
from typing import Protocol

from ...config.output import NO_LIMIT, OutputSettings
from ...delivery.deliverer import Deliverer
from ...formats.pipeline import OutputPipeline
from ...formats.whole_file import WholeFileFormat
from ...journal.queue.jobs import QueueJob
from ...journal.queue.rows import Kind, PartitionRow
from ...templates import FileInfo, parse_template
from ..file_request import FileHeaders
from ..naming import FileNamer, Stamp
from ..whole_file_name import WholeFileNamer
from .building import BuiltFile, FileBuilder
from .encoding import UnfitError


class QueueLayout(Protocol):
    """Its methods raise a `ClientError` for what the present settings refuse."""

    def chosen_name(self, partition: PartitionRow) -> str | None:
        """None if the destination gives the name."""

    def name(self, partition: PartitionRow, stamp: Stamp) -> FileInfo: ...

    async def build(self, job: QueueJob, file: FileInfo) -> BuiltFile: ...


@dataclass
class RecordLayout:
    """Files of records."""

    _settings: OutputSettings
    _output: OutputPipeline
    _namer: FileNamer
    _deliverer: Deliverer
    _builder: FileBuilder

    def chosen_name(self, partition: PartitionRow) -> str | None:
        return partition.name

    def name(self, partition: PartitionRow, stamp: Stamp) -> FileInfo:
        file = self._namer.new_file(
            partition.prefix, partition.record_type, partition.name, "", stamp
        )
        self._deliverer.check_file(file)
        self._output.for_name(partition.name).check_file(file)
        return file

    async def build(self, job: QueueJob, file: FileInfo) -> BuiltFile:
        """A batch that is one file was measured when it was accepted."""
        limit, preamble = self._settings.max_object_bytes, self._settings.preamble or ""
        is_split = job.partition.kind == Kind.GATHERED and limit < NO_LIMIT
        return await self._builder.record_file(
            job,
            file,
            self._output.for_name(job.partition.name),
            limit if is_split else None,
            counts_first="records" in parse_template(preamble).names,
        )


@dataclass
class WholeFileLayout:
    """Whole files."""

    _format: WholeFileFormat
    _namer: WholeFileNamer
    _builder: FileBuilder

    def chosen_name(self, partition: PartitionRow) -> str | None:
        return self._namer.chosen_name(_headers(partition))

    def name(self, partition: PartitionRow, stamp: Stamp) -> FileInfo:
        return self._namer.named(_headers(partition), partition.prefix, stamp)

    async def build(self, job: QueueJob, file: FileInfo) -> BuiltFile:
        return await self._builder.whole_file(job, file, self._format)


def _headers(partition: PartitionRow) -> FileHeaders:
    if partition.incoming is None:
        reason = "records are queued, and the destination now takes whole files"
        raise UnfitError(f"{reason}. Change its format back, or download and cancel them")
    return FileHeaders(
        partition.incoming, None, (), None, partition.record_type, partition.name, None
    )
