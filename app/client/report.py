"""What `send` tells its user: which records have landed, and the service's errors."""

import re
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from ..errors import ClientError, Hint
from ..remote.http_responses import HttpResponse, Rejection
from ..units import show_count
from .batch import END, InputBatch, Ranges
from .http import ServiceRequest, describe
from .inputs import Input

_PATHS_SHOWN = 5
_OPTIONS = {
    ("header", "absent"): "use --no-header",
    ("header", "present"): "leave --no-header out",
    ("quoted", "false"): "use --no-quotes",
    ("quoted", "true"): "--quotes is given",
    ("skipLines", None): "--skip-lines",
}
_LINE_NUMBERS = re.compile(r"\b(?:line \d{1,12}|lines \d{1,12} to \d{1,12})\b")
_STATUS_HINTS = {
    401: "set SFTPOST_TOKEN to a token that the service knows",
    404: "check the destination's name and --url",
}


@dataclass(eq=False)
class FileProgress:
    """Which lines of one file are wanted, which have landed and which are in flight."""

    source: Input
    wanted: Ranges
    unit: str = "line"
    queued: bool = False
    """Whether the service has queued the lines in `landed`."""
    landed: Ranges = field(default_factory=lambda: Ranges([]))
    pending: dict[range, ServiceRequest] = field(default_factory=dict)
    """The batches that were posted and have not landed."""
    end: int = END
    """One past the last line's number, once the file has been read to its end."""

    def state(self) -> str:
        wanted = self.wanted.minus(Ranges([range(self.end, END)]))
        label, missing = self.source.label, wanted.minus(self.landed)
        unsure = Ranges(span for span, r in self.pending.items() if r.may_have_landed or r.repeated)
        done, maybe = ("queued", "may be queued") if self.queued else ("landed", "may have landed")
        if not missing:
            return f"{label}: all {done}"
        if not self.landed and not unsure:
            return f"{label}: nothing {done}"
        spans = {done: self.landed, maybe: unsure}
        known = "; ".join(f"{self.unit}s {spans[verb]} {verb}" for verb in spans if spans[verb])
        rest = f"; send the rest with --only {missing}" if self.landed else ""
        return f"{label}: {known}{rest}"


@dataclass
class Report:
    """The outcome of one `send`. `paths` and `errors` are used as ordered sets."""

    noun = "records"
    files: list[FileProgress]
    records: int = 0
    queued: int | None = None
    """How many of `records` got a 202. None until there is a sign of a queue."""
    due_at: str | None = None
    rejected: int = 0
    repeated: int = 0
    resent: int = 0
    """Batches that landed after an attempt whose response was lost."""
    paths: dict[str, None] = field(default_factory=dict)
    errors: dict[str, None] = field(default_factory=dict)

    @property
    def is_success(self) -> bool:
        return not self.errors

    def expect_queue(self) -> None:
        self.queued = self.queued or 0
        for progress in self.files:
            progress.queued = True

    def add(self, progress: FileProgress, span: range, response: HttpResponse) -> None:
        request, body = progress.pending.pop(span), response.parsed
        if response.is_queued:
            self.queued, progress.queued = (self.queued or 0) + (body.records or 0), True
            self.due_at = body.due_at or self.due_at
        progress.landed = Ranges([*progress.landed.ranges, span])
        self.records += body.records or 0
        self.rejected += len(body.rejected)
        self.repeated += request.repeated
        self.resent += request.may_have_landed
        if len(self.paths) <= _PATHS_SHOWN:
            self.paths |= dict.fromkeys(file.path for file in body.files)

    def summary(self) -> Iterator[str]:
        rejected = f", {self.rejected:,} rejected" if self.rejected else ""
        landed = self.records - (self.queued or 0)
        yield counts_line(landed, self.queued, "record", self.due_at) + rejected
        if len(self.paths) <= _PATHS_SHOWN:
            yield from (f"  {path}" for path in self.paths)

    def warnings(self) -> Iterator[str]:
        if self.repeated:
            records = show_count(self.repeated, "record")
            yield f"failed attempts left {records} that may be there twice"
        if self.resent:
            yield resent_warning(self.resent, self.noun)
        if self.errors:
            yield from list(self.errors)  # a thread that was blocked in connecting may add one
            yield from (progress.state() for progress in self.files)


def counts_line(landed: int, queued: int | None, noun: str, due_at: str | None) -> str:
    """`queued` is None for a destination without a queue."""
    parts = [f"{show_count(landed, noun)} landed"] if landed or queued is None else []
    if queued or not parts:
        parts.append(
            f"{show_count(queued or 0, noun)} queued" + (f" for {due_at}" if due_at else "")
        )
    return ", ".join(parts)


def resent_warning(requests: int, noun: str) -> str:
    return (
        f"{show_count(requests, 'request')} had no response, and had to be sent again; "
        f"that can duplicate {noun} only on replicas that do not share a journal"
    )


def same_path_warning(first: str, second: str, path: str) -> str:
    return f"{first} and {second} both landed as {path}, which holds only one"


def with_options(text: str, hints: Iterable[Hint]) -> str:
    """Words each hint in `text` as an option of `send`, in place of a Content-Type parameter."""
    for hint in hints:
        name = "skip-lines" if hint.parameter == "skipLines" else hint.parameter
        usual = f"use --{name} {shlex.quote(hint.value or 'NAME')}"
        text = text.replace(hint.text, _OPTIONS.get((hint.parameter, hint.value), usual))
    return text


def _without_title_hint(detail: str, hints: Iterable[Hint]) -> str:
    """Drops the clause, from its semicolon, that advises `skipLines`."""
    for hint in hints:
        before, found, after = detail.rpartition(hint.text)
        if found and hint.parameter == "skipLines":
            detail = before.rpartition("; ")[0] + after
    return detail


def _with_file_lines(detail: str, batch: InputBatch) -> str:
    """Renumbers `line N` and `lines N to M`, which the service counts within the request body."""

    def in_file(number: re.Match[str]) -> str:
        below_head = int(number[0]) - batch.layout.head_lines
        return str(batch.line + below_head - 1) if below_head > 0 else number[0]

    return _LINE_NUMBERS.sub(lambda words: re.sub(r"\d+", in_file, words[0]), detail)


def rejection(label: str, batch: InputBatch, problem: Rejection) -> str:
    """Says where in the file `label` a bad record is, and what is wrong with it."""
    # Drop the record's number within the batch, with which a refused batch's detail starts.
    prefix = str(ClientError("", record=problem.record, field=problem.field))
    detail = problem.detail.removeprefix(prefix)
    if batch.span.start > 1:  # only a file's first batch can start with a title
        detail = _without_title_hint(detail, problem.hints)
    detail = with_options(_with_file_lines(detail, batch), problem.hints)
    column = "" if problem.field is None else f"field {problem.field!r}"
    where = batch.describe(problem.record)
    if detail.startswith(f"{where} "):
        return f"{label}, {detail}"
    return f"{', '.join(filter(None, [label, where, column]))}: {detail}"


def refusal(label: str, batch: InputBatch, response: HttpResponse) -> str:
    """Says why the service refused a whole batch."""
    if response.status in (400, 413, 422):  # these are about the records
        if response.parsed.detail:
            return rejection(label, batch, response.parsed)
        return f"{label}, {batch.describe(None)}: {describe(response)}"
    return explain(response)


def explain(response: HttpResponse) -> str:
    """Describes a response that is not a success, with advice on the command line."""
    if response.status < 400:
        reason = f"the answer, {response}, is not sftpost's, and redirects are not followed"
        return f"{reason}; check --url"
    names_other_command = ", or sftpost " in response.parsed.detail
    hint = None if names_other_command else _STATUS_HINTS.get(response.status)
    return "; ".join(filter(None, [describe(response), hint]))
