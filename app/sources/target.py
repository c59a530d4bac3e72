"""Where a file's records go, and how many of them may be bad."""

from dataclasses import dataclass, field

from ..config.columns import ColumnRules
from ..config.source import SourceSettings
from ..errors import ClientError
from ..receipts import Sink
from ..records.base import Batch, Rejects
from ..state.history import FileReport, RejectedRecord
from .blocks import CheckedBlock, rejected_records
from .listing import ListedFile


@dataclass(frozen=True)
class Target:
    """Where a file's records go, and what they must look like."""

    source: SourceSettings
    sink: Sink
    rules: ColumnRules
    max_errors: int
    record_type: str = ""
    control_path: str | None = None
    reports: list[FileReport] = field(default_factory=list)
    """For a load, one for each file that was begun; final once the checkpoints have settled."""

    def default_prefix(self) -> str:
        return self.sink.default_prefix(self.record_type)

    def batch(self, block: CheckedBlock, errors_left: int) -> Batch:
        """Without `recordPrefixes`, the prefix is that of this moment, not that of the decoding."""
        groups = block.groups
        if groups and not self.source.record_prefixes:
            [records] = groups.values()
            groups = {self.default_prefix(): records}
        groups = {self.source.prefix + own: records for own, records in groups.items()}
        return Batch(groups, Rejects(max(self.sink.max_error_count, errors_left)), self.record_type)

    def check_error_count(self, rows: list[RejectedRecord], earlier: int) -> None:
        if rows and earlier + len(rows) > self.max_errors:
            raise TooManyErrorsError(rows[: max(0, self.max_errors - earlier) + 1], self.max_errors)


class TooManyErrorsError(ClientError):
    """A file has more than `limit` bad records. The last of `rows` is the one too many."""

    def __init__(self, rows: list[RejectedRecord], limit: int) -> None:
        more = f" (more than maxErrorCount, {limit}, records are bad)" if limit else ""
        super().__init__(rows[-1].describe() + more)
        self.rows = rows


def refusal(error: ClientError, file: ListedFile, block: CheckedBlock) -> TooManyErrorsError:
    """The destination's refusal of a block, with the bad record's place in the file."""
    [row] = rejected_records([error], file, block.locate)
    row.cause = f"the destination refused it: {row.cause}"
    return TooManyErrorsError([row], 0)
