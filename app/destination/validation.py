"""Checks a whole batch and converts it for its format. Pure: every refusal is raised here."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from .. import paths
from ..errors import ClientError, InvalidRecordError
from ..formats.base import Chunk, FileBody
from ..formats.pipeline import OutputPipeline
from ..records import growth
from ..records.base import Batch
from ..records.rows import check_sparse
from ..units import KIB

PIECE_OVERHEAD = 256
"""What the bookkeeping of one piece costs the budget."""
FILE_OVERHEAD = 8 * KIB
"""What a file costs besides its records until it has landed: its encoder and its tasks."""
BATCH_OVERHEAD = 2 * KIB
"""What a batch costs until it has landed, even after its caller has hung up: its receipt."""
_REJECT_OVERHEAD = 256

_RECORD_TYPE = re.compile(r"[A-Za-z0-9_.$-]{0,127}")


@dataclass(frozen=True, slots=True)
class BatchOptions:
    """What a caller asks for, besides its records."""

    hold: float
    tenant_prefix: str = ""
    file_name: str | None = None


@dataclass(slots=True)
class ValidatedBatch:
    pieces: dict[str, list[Chunk]]
    """By whole prefix."""
    record_type: str
    rejected: list[ClientError]
    empty_file: FileBody | None = None
    """The whole file, if a batch with no records names one. `pieces` then holds only its prefix."""
    count: int = field(init=False)
    cost: int = field(init=False)
    """The bytes that its pieces hold."""
    rejects_size: int = field(init=False, default=0)

    def __post_init__(self) -> None:
        self.count = self.cost = 0
        for made in self.pieces.values():
            for piece in made:
                self.count += piece.count
                self.cost += piece.size + PIECE_OVERHEAD
        for error in self.rejected:
            self.rejects_size += _REJECT_OVERHEAD + len(error.reason) + len(error.field or "")
        if self.empty_file:
            self.cost += self.empty_file.size + PIECE_OVERHEAD

    def split(self, prefixes: list[str]) -> tuple["ValidatedBatch", "ValidatedBatch"]:
        """The records with those prefixes, and the rest."""
        rest = dict(self.pieces)
        first = {prefix: rest.pop(prefix) for prefix in prefixes}
        kind = self.record_type
        return ValidatedBatch(first, kind, []), ValidatedBatch(rest, kind, self.rejected)


class BatchValidator:
    def __init__(self, output: OutputPipeline, name_growth: int, *, file_per_batch: bool) -> None:
        self._output = output
        self._name_growth = name_growth
        self._file_per_batch = file_per_batch
        self._usable: set[tuple[str, str]] = set()

    def check_file_name(self, name: str) -> None:
        if not self._file_per_batch:
            raise InvalidRecordError("X-File-Name needs a destination with filePerBatch: true")
        fault = "is empty or holds a /" if not name or "/" in name else None
        if fault := fault or paths.prefix_fault(name, self._name_growth):
            raise InvalidRecordError(f"X-File-Name {fault}")
        try:
            self._output.for_name(name)
        except InvalidRecordError as error:
            raise InvalidRecordError(f"X-File-Name {error}") from None

    def check_prefix(self, prefix: str, wishes: BatchOptions, field: str) -> None:
        if wishes.file_name is None and (wishes.tenant_prefix, prefix) in self._usable:
            return
        name = wishes.file_name or "0" * paths.ID_LENGTH + self._output.extension
        size = len(name.encode()) + self._name_growth
        for whole in (prefix, wishes.tenant_prefix + prefix):
            if fault := paths.prefix_fault(whole, size):
                raise InvalidRecordError(f"the prefix {fault}", field=field)
        if wishes.file_name is None:
            if len(self._usable) > 4096:
                self._usable = set()
            self._usable.add((wishes.tenant_prefix, prefix))

    def prepare(
        self, batch: Batch, wishes: BatchOptions, ready: Mapping[str, Chunk] = {}
    ) -> ValidatedBatch:
        """`ready` holds, by prefix, the groups that have been converted already."""
        if not _RECORD_TYPE.fullmatch(batch.record_type):
            raise InvalidRecordError(
                "X-Record-Type may hold only letters, digits and _.$-, up to 127"
            )
        known = len(batch.rejects.errors)
        try:
            return self._prepare(batch, wishes, ready)
        except growth.NeedsMemoryError:
            del batch.rejects.errors[known:]  # the next run finds them again
            raise

    def _prepare(
        self, batch: Batch, wishes: BatchOptions, ready: Mapping[str, Chunk]
    ) -> ValidatedBatch:
        output = self._output.for_name(wishes.file_name)
        pieces, cells, size = {}, 0, batch.size if len(batch.groups) > 1 else 0
        for prefix, records in output.shaped(batch.groups).items():
            try:
                self.check_prefix(prefix, wishes, "__destination.prefix")
            except InvalidRecordError as error:
                for number in records.numbers:
                    batch.rejects.add(
                        InvalidRecordError(error.reason, record=number, field=error.field)
                    )
                continue
            if prefix in ready:
                pieces[wishes.tenant_prefix + prefix] = [ready[prefix]]
            elif records.numbers and (made := output.prepare(records, batch.rejects)):
                pieces[wishes.tenant_prefix + prefix] = made
                if len(batch.groups) > 1:  # each group has been held to the limit by itself
                    check_sparse(cells := cells + output.cells_of(made), size)
                    for piece in made:
                        growth.keep(piece.size)
        if self._file_per_batch and len(pieces) > 1:
            raise InvalidRecordError(
                "with filePerBatch, all of a batch's records need the same prefix"
            )
        rejected = sorted(batch.rejects.errors, key=lambda error: error.record or 0)
        if pieces or wishes.file_name is None:
            return ValidatedBatch(pieces, batch.record_type, rejected)
        return self._without_records(batch, wishes, wishes.file_name, rejected)

    def _without_records(
        self, batch: Batch, wishes: BatchOptions, name: str, rejected: list[ClientError]
    ) -> ValidatedBatch:
        """A batch that names its file makes that file even if it is empty."""
        if rejected:  # an empty file would say "no records", and take the corrected file's name
            raise rejected[0].copy()
        ((prefix, empty),) = batch.groups.items()
        self.check_prefix(prefix, wishes, "__destination.prefix")
        output = self._output.for_name(name)
        file = output.wrap(output.empty_file(empty), name)
        return ValidatedBatch({wishes.tenant_prefix + prefix: []}, batch.record_type, [], file)
