"""Which records of each file have landed, and what `send` prints at its end."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from ..remote.http_responses import ResponseBody
from ..units import show_count
from .http import PostRequest
from .inputs import Input
from .ranges import Ranges

_PATHS_SHOWN = 5


@dataclass(eq=False)
class FileProgress:
    """Which lines of one file are wanted, which have landed and which are in flight."""

    source: Input
    wanted: Ranges
    unit: str = "line"
    landed: Ranges = field(default_factory=lambda: Ranges([]))
    pending: dict[range, PostRequest] = field(default_factory=dict)
    """The batches that were posted and have not landed."""
    end: int | None = None
    """One past the last line's number, once the file has been read to its end."""

    def state(self) -> str:
        wanted = self.wanted if self.end is None else self.wanted.up_to(self.end)
        label, missing = self.source.label, wanted.minus(self.landed)
        unsure = Ranges(span for span, r in self.pending.items() if r.in_doubt or r.repeated)
        if not missing:
            return f"{label}: all landed"
        if not self.landed and not unsure:
            return f"{label}: nothing landed"
        spans = {"landed": self.landed, "may have landed": unsure}
        known = "; ".join(f"{self.unit}s {spans[verb]} {verb}" for verb in spans if spans[verb])
        rest = f"; send the rest with --only {missing}" if self.landed else ""
        return f"{label}: {known}{rest}"


@dataclass
class Report:
    """The outcome of one `send`. `paths` and `errors` are used as ordered sets."""

    files: list[FileProgress]
    records: int = 0
    rejected: int = 0
    repeated: int = 0
    resent: int = 0
    """Batches that landed after an attempt whose response was lost."""
    paths: dict[str, None] = field(default_factory=dict)
    errors: dict[str, None] = field(default_factory=dict)

    def add(self, progress: FileProgress, span: range, body: ResponseBody) -> None:
        request = progress.pending.pop(span)
        progress.landed = progress.landed.plus(span)
        self.records += body.records or 0
        self.rejected += len(body.rejected)
        self.repeated += request.repeated
        self.resent += request.in_doubt
        if len(self.paths) <= _PATHS_SHOWN:
            self.paths |= dict.fromkeys(file.path for file in body.files)

    def summary(self) -> Iterator[str]:
        rejected = f", {self.rejected:,} rejected" if self.rejected else ""
        yield f"{show_count(self.records, 'record')} landed{rejected}"
        if len(self.paths) <= _PATHS_SHOWN:
            yield from (f"  {path}" for path in self.paths)

    def warnings(self) -> Iterator[str]:
        if self.repeated:
            records = show_count(self.repeated, "record")
            yield f"failed attempts left {records} that may be there twice"
        if self.resent:
            yield (
                f"{show_count(self.resent, 'request')} had to be repeated for want of an answer; "
                "records are there twice only if the service restarted or another replica answered"
            )
        if self.errors:
            yield from self.errors
            yield from (progress.state() for progress in self.files)
