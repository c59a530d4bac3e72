"""Validates a whole batch and converts it to its format's chunks. It changes no shared state."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from .. import paths
from ..delivery.deliverer import Deliverer
from ..errors import ClientError, InvalidRecordError
from ..formats.base import Chunk, Format
from ..formats.pipeline import OutputPipeline
from ..journal.entries import Ranges, gaps
from ..records import limits
from ..records.base import Batch
from ..records.limits import check_sparse
from ..templates import FileInfo
from ..units import KIB
from .encoding import MakeEmpty
from .naming import FileNamer, check_record_type
from .options import BatchOptions, DestinationOptions

# What the buffer counts for the objects that go with records, until those have landed.
CHUNK_OVERHEAD = 256
FILE_OVERHEAD = 8 * KIB
"""A file's encoder and tasks."""
BATCH_OVERHEAD = 2 * KIB
"""A batch's receipt, which stays even after its client has disconnected."""
_REJECT_OVERHEAD = 256

_MAX_CACHED_PREFIXES = 4096


@dataclass(slots=True)
class ValidatedBatch:
    """A batch whose records can no longer be refused."""

    chunks: dict[str, list[Chunk]]
    """By prefix, which includes the token's."""
    record_type: str
    rejected: list[ClientError]
    make_empty: MakeEmpty | None = None
    """Makes the file, if a batch with no records names one. `chunks` then holds only its prefix."""
    starts: dict[str, list[int]] | None = None
    """With a key: the position in the whole batch of each chunk's first record."""
    count: int = field(init=False, default=0)
    cost: int = field(init=False, default=0)
    """The bytes of the buffer that its chunks take."""
    rejects_size: int = field(init=False, default=0)

    def __post_init__(self) -> None:
        for chunks in self.chunks.values():
            for chunk in chunks:
                self.count += chunk.count
                self.cost += chunk.size + CHUNK_OVERHEAD
        for error in self.rejected:
            self.rejects_size += _REJECT_OVERHEAD + len(error.reason) + len(error.field or "")

    def split(self, prefixes: list[str]) -> tuple["ValidatedBatch", "ValidatedBatch"]:
        """The records with those prefixes, and the rest."""
        rest = dict(self.chunks)
        first = {prefix: rest.pop(prefix) for prefix in prefixes}
        return replace(self, chunks=first, rejected=[]), replace(self, chunks=rest)

    def without(self, landed: Ranges, format_: Format[Any]) -> "ValidatedBatch":
        """The records that are not at the positions `landed`, with their `starts`.

        Positions count through the sorted prefixes, so each attempt gives a record the same one.
        """
        if self.make_empty:
            return self
        chunks: dict[str, list[Chunk]] = {prefix: [] for prefix in self.chunks}
        starts: dict[str, list[int]] = {prefix: [] for prefix in self.chunks}
        end = 0
        for prefix in sorted(self.chunks):
            for chunk in self.chunks[prefix]:
                offset, end = end, end + chunk.count
                for start, stop in gaps(landed, offset, end):
                    is_all = stop - start == chunk.count
                    position = start
                    for part in (
                        [chunk] if is_all else format_.part_of(chunk, start - offset, stop - offset)
                    ):
                        chunks[prefix].append(part)
                        starts[prefix].append(position)
                        position += part.count
        return replace(self, chunks={p: kept for p, kept in chunks.items() if kept}, starts=starts)


class BatchValidator:
    """Checks one destination's file names, prefixes and records. Any thread may call it."""

    def __init__(
        self,
        options: DestinationOptions,
        output: OutputPipeline,
        namer: FileNamer,
        deliverer: Deliverer,
    ) -> None:
        self._output = output
        self._rotation = options.rotation
        self._namer = namer
        self._deliverer = deliverer
        self._name_growth = deliverer.name_growth
        self._has_file_name = options.output.file_name is not None
        self._has_templates = bool(options.output.templates) or options.is_queued
        self._valid_prefixes: set[tuple[str, str]] = set()

    def check_file_name(self, name: str) -> None:
        self._rotation.check_may_name_file()
        if problem := paths.name_problem(name, self._name_growth):
            raise InvalidRecordError(f"X-File-Name {problem}")
        try:
            self._output.for_name(name)
        except InvalidRecordError as error:
            raise InvalidRecordError(f"X-File-Name {error}") from None

    def check_prefix(self, prefix: str, options: BatchOptions, field: str) -> None:
        if options.file_name is None and (options.tenant_prefix, prefix) in self._valid_prefixes:
            return
        random_name = "" if self._has_file_name else "0" * paths.ID_LENGTH + self._output.extension
        name = options.file_name or random_name
        name_bytes = len(name.encode()) + self._name_growth
        for whole in (prefix, options.tenant_prefix + prefix):
            if problem := paths.prefix_problem(whole, name_bytes):
                raise InvalidRecordError(f"the prefix {problem}", field=field)
        if options.file_name is None:
            if len(self._valid_prefixes) > _MAX_CACHED_PREFIXES:
                self._valid_prefixes = set()
            self._valid_prefixes.add((options.tenant_prefix, prefix))

    def validate(
        self, batch: Batch, options: BatchOptions, converted: Mapping[str, Chunk] = {}
    ) -> ValidatedBatch:
        """`converted` holds, by prefix, the records that were converted with other batches'."""
        check_record_type(batch.record_type)
        rejected_before = len(batch.rejects.errors)
        try:
            chunks = self._convert(batch, options, converted)
        except limits.NeedsMemoryError:
            del batch.rejects.errors[rejected_before:]  # the next run finds them again
            raise
        self._rotation.check_prefix_count(len(chunks))
        rejected = sorted(batch.rejects.errors, key=lambda error: error.record or 0)
        if self._has_templates or options.file_name:
            for prefix in chunks:
                self._new_file(prefix, batch, options)
        is_named = options.file_name or (self._has_file_name and not self._rotation.shares_files)
        if chunks or not is_named:
            return ValidatedBatch(chunks, batch.record_type, rejected)
        if rejected:  # an empty file would mean "no records", and take the corrected file's name
            raise rejected[0].copy()
        return self._empty_file(batch, options)

    def _convert(
        self, batch: Batch, options: BatchOptions, converted: Mapping[str, Chunk]
    ) -> dict[str, list[Chunk]]:
        output = self._output.for_name(options.file_name)
        by_prefix, cells, size = {}, 0, batch.size if len(batch.groups) > 1 else 0
        for prefix, records in output.apply_schema_to_groups(batch.groups).items():
            try:
                self.check_prefix(prefix, options, "__destination.prefix")
            except InvalidRecordError as error:
                for number in records.numbers:
                    batch.rejects.add(
                        InvalidRecordError(error.reason, record=number, field=error.field)
                    )
                continue
            if prefix in converted:
                by_prefix[options.tenant_prefix + prefix] = [converted[prefix]]
            elif records.numbers and (chunks := output.prepare(records, batch.rejects)):
                by_prefix[options.tenant_prefix + prefix] = chunks
                if len(batch.groups) > 1:  # `prepare` applies the limits to one prefix only
                    check_sparse(cells := cells + output.count_cells(chunks), size)
                    for chunk in chunks:
                        limits.keep(chunk.size)
        return by_prefix

    def _new_file(self, prefix: str, batch: Batch, options: BatchOptions) -> FileInfo:
        """Names a file on trial, and raises if its name or one of its templates would fail."""
        file = self._namer.new_file(prefix, batch.record_type, options.file_name)
        self._deliverer.check_file(file)
        self._output.for_name(options.file_name).check_file(file)
        return file

    def _empty_file(self, batch: Batch, options: BatchOptions) -> ValidatedBatch:
        """A batch whose file has a name of its own makes that file even if it has no records."""
        ((prefix, no_records),) = batch.groups.items()
        self.check_prefix(prefix, options, "__destination.prefix")
        file = self._new_file(options.tenant_prefix + prefix, batch, options)
        output = self._output.for_name(options.file_name)
        make_empty = partial(output.empty_file, no_records)
        empty = ValidatedBatch({file.prefix: []}, batch.record_type, [], make_empty)
        empty.cost += make_empty(file).size + CHUNK_OVERHEAD
        return empty
