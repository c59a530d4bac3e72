"""Makes a destination's file as a delivery would, but uploads nothing."""

import io
import time
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ..compression.endings import COMPRESSIONS
from ..compression.reading import decompress
from ..config.destination import ServerDestination
from ..decoding.body import decode_body
from ..delivery.server.control_file import ControlFileTemplate
from ..delivery.server.names import check_name
from ..delivery.upload import MemoryBody
from ..errors import ClientError, ConfigError, InvalidRecordError, TooLargeError
from ..formats.base import FileBody
from ..formats.pipeline import OutputPipeline
from ..formats.whole_file import WholeFileFormat
from ..records.base import Rejects
from ..records.json.records import JsonRecords
from ..templates import EXAMPLE_TIME, FileInfo
from .encoding import NOT_ONE_FILE
from .naming import FileNamer

_HIDDEN = "<credential>"


class Sample(NamedTuple):
    """What a client sends: records, or a whole file."""

    name: str
    content_type: str
    data: bytes


@dataclass
class ExampleFile:
    """What the partner would get for a `Sample`."""

    path: str
    content: bytes
    """Before compression and encryption. Empty for a whole file, which is not changed."""
    zip_entry: str | None
    control_path: str | None
    control_content: bytes
    """With `<credential>` in place of each secret, which is never read."""
    rejected: list[ClientError]


class ExampleWriter:
    """One destination's names, format and control file. The constructor raises `ConfigError`."""

    def __init__(self, settings: ServerDestination) -> None:
        self._settings = settings
        self.output = (WholeFileFormat if settings.format == "file" else OutputPipeline)(settings)

    def check_names(self) -> None:
        """Raises `ConfigError` unless some request could give a file a name that works."""
        settings = self._settings
        client_names = settings.is_one_file_per_request and not settings.file_name
        may_choose_zip = client_names and "compression" not in settings.model_fields_set
        if settings.entry_name and self.output.compression != "zip" and not may_choose_zip:
            raise ConfigError("entryName: needs compression: zip, or a fileName that ends in .zip")
        errors = []
        for short in () if client_names else ("a", "0"):  # one may clash with a template by chance
            try:
                self._new_file(short, f"{short}.{short}", EXAMPLE_TIME.timestamp)
            except ClientError as error:
                errors.append(error)
        if len(errors) == 2:
            setting = "fileName" if settings.file_name else "extension"
            raise ConfigError(f"{setting}: no file can be written, because {errors[0]}")

    async def write(self, sample: Sample, record_type: str) -> ExampleFile:
        """Raises what a request with `sample` would get."""
        output, rejects = self.output, Rejects(self._settings.max_error_count)
        if isinstance(output, WholeFileFormat):
            file, data = self._new_file(record_type, sample.name), sample.data
            if compressor := output.compressor(file, sample.name, len(data)):
                data = compressor.compress(data) + compressor.finish()
            body, content = FileBody([data], 0, file=file), b""
        else:
            body = self._encode(output, sample, record_type, rejects)
            content = data = b"".join(body.parts)
            if output.compression != "none" and self._settings.format not in ("parquet", "avro"):
                content = b"".join(decompress(output.compression, io.BytesIO(data)))
        entry = None
        if output.compression == "zip":
            (entry,) = zipfile.ZipFile(io.BytesIO(data)).namelist()
        assert body.file
        example = ExampleFile(body.file.path, content, entry, None, b"", rejects.errors)
        if control := self._settings.control_file:
            parts = (await output.encryptor.encrypt(body) if output.encryptor else body).parts
            lines = {k: v if isinstance(v, str) else _HIDDEN for k, v in control.lines.items()}
            template = ControlFileTemplate(control.model_copy(update={"lines": lines}), body.file)
            example.control_path, stored = template.file.path, MemoryBody(parts)
            example.control_content = template.render(body.records, stored.size, stored.sha256)
        return example

    def _encode(
        self, output: OutputPipeline, sample: Sample, record_type: str, rejects: Rejects
    ) -> FileBody:
        """The first file that the sample's records make."""
        settings = self._settings
        if sample.name.lower().endswith(tuple(COMPRESSIONS)):
            raise InvalidRecordError("the sample is compressed; decompress it first")
        groups = decode_body(
            [sample.data],
            sample.content_type,
            self._namer(time.time).prefix(record_type),
            rejects,
            columns=settings.columns,
            keep_originals=output.format.needs_originals,
        )
        prefix, records = next(iter(groups.items()), (None, JsonRecords([])))
        file = self._new_file(record_type, prefix=prefix)
        if not (chunks := output.prepare(records, rejects) if records.numbers else []):
            raise rejects.errors[0] if rejects.errors else InvalidRecordError("there is no record")
        encoder = output.format.encoder(lambda: file, keep_whole=settings.file_per_batch)
        first, *more = encoder.write(chunks) + encoder.finish()
        if more and settings.file_per_batch:
            raise TooLargeError(NOT_ONE_FILE)
        return output.wrap(first)

    def _namer(self, clock: Callable[[], float]) -> FileNamer:
        extension = self.output.extension if isinstance(self.output, OutputPipeline) else ""
        return FileNamer(self._settings.prefix_template, self._settings, extension, clock)

    def _new_file(
        self,
        record_type: str,
        incoming: str = "",
        clock: Callable[[], float] = time.time,
        prefix: str | None = None,
    ) -> FileInfo:
        settings, output, namer, name = self._settings, self.output, self._namer(clock), None
        if isinstance(output, WholeFileFormat) and not settings.file_name:
            name = output.stored_name(incoming)
        prefix = namer.prefix(record_type) if prefix is None else prefix
        file = namer.new_file(prefix, record_type, name, incoming)
        check_name(settings, file)
        if isinstance(output, OutputPipeline):
            output.check_file(file)
        else:
            output.compressor(file, incoming, 0)  # checks entryName
        return file
