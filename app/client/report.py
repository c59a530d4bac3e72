"""What has become of each file's records."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from ..remote.http_responses import ResponseBody
from .http import Request
from .inputs import Input
from .ranges import Ranges

_PATHS_SHOWN = 5


@dataclass(eq=False)
class FileProgress:
    """One file."""

    source: Input
    wanted: Ranges
    unit: str = "line"
    landed: Ranges = field(default_factory=lambda: Ranges([]))
    open: dict[range, Request] = field(default_factory=dict)
    """The batches that were posted and have not landed."""
    end: int | None = None
    """Where its spans stop, once it has been read to its end."""

    @property
    def missing(self) -> Ranges:
        wanted = self.wanted if self.end is None else self.wanted.up_to(self.end)
        return wanted.minus(self.landed)

    def state(self) -> str:
        label, missing = self.source.label, self.missing
        unsure = Ranges(span for span, sent in self.open.items() if sent.in_doubt or sent.repeated)
        if not missing:
            return f"{label}: all landed"
        if not self.landed and not unsure:
            return f"{label}: nothing landed"
        said = {"landed": self.landed, "may have landed": unsure}
        known = "; ".join(f"{self.unit}s {said[verb]} {verb}" for verb in said if said[verb])
        rest = f"; send the rest with --only {missing}" if self.landed else ""
        return f"{label}: {known}{rest}"


@dataclass
class Report:
    accounts: list[FileProgress]
    records: int = 0
    rejected: int = 0
    repeated: int = 0
    resent: int = 0
    """Batches that landed after an attempt whose answer was lost."""
    paths: dict[str, None] = field(default_factory=dict)
    faults: dict[str, None] = field(default_factory=dict)

    def add(self, account: FileProgress, span: range, verdict: ResponseBody) -> None:
        request = account.open.pop(span)
        account.landed = account.landed.plus(span)
        self.records += verdict.records or 0
        self.rejected += len(verdict.rejected)
        self.repeated += request.repeated
        self.resent += request.in_doubt
        if len(self.paths) <= _PATHS_SHOWN:
            self.paths |= dict.fromkeys(file.path for file in verdict.files)

    def summary(self) -> Iterator[str]:
        rejected = f", {self.rejected:,} rejected" if self.rejected else ""
        yield f"{_count(self.records, 'record')} landed{rejected}"
        if len(self.paths) <= _PATHS_SHOWN:
            yield from (f"  {path}" for path in self.paths)

    def warnings(self) -> Iterator[str]:
        if self.repeated:
            yield f"failed attempts left {_count(self.repeated, 'record')} that may be there twice"
        if self.resent:
            yield (
                f"{_count(self.resent, 'request')} had to be repeated for want of an answer; "
                "records are there twice only if the service restarted or another replica answered"
            )
        if self.faults:
            yield from self.faults
            yield from (account.state() for account in self.accounts)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
