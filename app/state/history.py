"""Runs: what each pass over a source did, kept in the database."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Literal, TypeVar

import msgspec

from .. import logs
from ..metrics import SourceMetrics
from .sqlite import StateDatabase

KEPT_RUNS = 1000
"""For each outcome, so that good runs do not push out failed ones. Runs with loads all stay."""
_DELETE_OLD_RUNS = """DELETE FROM runs WHERE id IN
    (SELECT id FROM runs WHERE source = ? AND shelf = ? ORDER BY id DESC LIMIT -1 OFFSET ?)"""
_NEW_RUN = "INSERT INTO runs (source) VALUES (?)"
_ADD_ENTRY = "REPLACE INTO entries SELECT ?, id, ?, ? FROM runs WHERE id = ?"
"""Adds nothing if the run could not be stored."""
_FIELD = re.compile(r"""field ('([^'\\]|\\.)*'|"([^"\\]|\\.)*")""")
"""A field's name comes from the file, so it stays out of the log."""
_MAX_WARNINGS = 100

T = TypeVar("T")
Trigger = Literal["poll", "request", "pull"]


def escape_surrogates(text: str) -> str:
    """Makes text that holds a name which is not UTF-8 safe to store and show."""
    return text.encode(errors="backslashreplace").decode()


@dataclass
class RejectedRecord:
    """A bad record, and where it is in its file."""

    file: str
    cause: str
    line: int | None = None
    record: int | None = None
    field: str | None = None
    text: str | None = None

    def describe(self) -> str:
        place = f"line {self.line}" if self.line else f"record {self.record}" if self.record else ""
        place = "" if self.cause.startswith(f"{place} ") else place
        places = filter(None, [place, self.field and f"field {self.field!r}"])
        return ": ".join(filter(None, [", ".join(places), self.cause]))


@dataclass
class FileReport:
    """What one run did with one file."""

    path: str
    state: Literal["read", "skipped", "failed", "interrupted", "removed"] = "interrupted"
    size: int = 0
    records: int = 0
    rejected: int = 0
    error: str | None = None
    same_as: str | None = None
    """If `skipIdentical` skipped it: the file that was delivered with the same content."""


@dataclass
class LoadReport:
    """What one run did with one control file."""

    control_file: str
    state: Literal["running", "loaded", "failed", "interrupted"] = "running"
    table: str | None = None
    upload_filename: str | None = None
    run_task_job: str | None = None
    user_name: str | None = None
    files: list[str] = field(default_factory=list)
    records: int = 0
    rejected: int = 0
    error: str | None = None


@dataclass
class StoredRun:
    """The outcome and the totals of a run."""

    id: int
    trigger: Trigger
    state: Literal["running", "succeeded", "failed", "interrupted"] = "running"
    started: datetime = field(default_factory=lambda: datetime.now(UTC))
    finished: datetime | None = None
    files_read: int = 0
    files_failed: int = 0
    loads_failed: int = 0
    records: int = 0
    records_rejected: int = 0
    error: str | None = None
    warnings: list[str] = field(default_factory=list)
    records_queued: int = 0
    files_skipped: int = 0


@dataclass
class RunDetails:
    """One page of a run's entries."""

    files: list[FileReport]
    loads: list[LoadReport]
    rejected: list[RejectedRecord]


Entry = FileReport | LoadReport | RejectedRecord


class History:
    """The runs of one source. The column `shelf` holds the group within which a run expires."""

    def __init__(self, database: StateDatabase, source: str) -> None:
        self._database = database
        self.source = source
        self._running: dict[int, StoredRun] = {}
        database.before_commit.append(self._save_running)
        # A run has no body if the process died just after it had taken its id.
        if database.read("SELECT 1 FROM runs WHERE source = ? AND shelf IS NULL", source):
            database.write("DELETE FROM runs WHERE source = ? AND shelf IS NULL", source)
        for run in self._select(StoredRun, "runs WHERE source = ? AND shelf = 'running'", source):
            self.save(replace(run, state="interrupted"))  # the process died

    def save(self, run: StoredRun) -> None:
        """Gives a new run its id. A running one is saved again at each commit."""
        write = self._database.write
        run.id = run.id or self._database.insert(_NEW_RUN, self.source)
        self._running[run.id] = run
        shelf: str = run.state
        if shelf != "running":
            del self._running[run.id]
            loads = self._entries(run, "load", LoadReport, limit=-1, skip=0)
            shelf = "loads" if any(load.state in ("loaded", "failed") for load in loads) else shelf
        body = msgspec.json.encode(run)
        write("UPDATE runs SET shelf = ?, body = ? WHERE id = ?", shelf, body, run.id)
        if shelf not in ("running", "loads"):
            write(_DELETE_OLD_RUNS, self.source, shelf, KEPT_RUNS)

    def add(self, run_id: int, entry: Entry, replacing: int | None = None) -> int:
        """Returns the id of a load's entry, for a later `replacing`."""
        kind = {LoadReport: "load", RejectedRecord: "row"}.get(type(entry), "file")
        if isinstance(entry, FileReport) and entry.state == "failed":
            kind = "failure"
        row = replacing or None, kind, msgspec.json.encode(entry), run_id
        if kind == "load" and not replacing:
            return self._database.insert(_ADD_ENTRY, *row)
        self._database.write(_ADD_ENTRY, *row)
        return replacing or 0

    def runs(self, limit: int, before: int | None = None) -> list[StoredRun]:
        """Newest first."""
        query = "runs WHERE source = ? AND id < ? ORDER BY id DESC LIMIT ?"
        stored = self._select(StoredRun, query, self.source, before or 2**63 - 1, limit)
        return [self._running.get(run.id, run) for run in stored]

    def details(self, run: StoredRun, limit: int, skip: int = 0) -> RunDetails:
        """`limit` and `skip` apply to each list. Failed files come first."""
        files = self._entries(run, "failure", FileReport, limit, skip)
        count = "SELECT count(*) FROM entries WHERE run = ? AND kind = 'failure'"
        [(failures,)] = self._database.read(count, run.id)
        files += self._entries(run, "file", FileReport, limit - len(files), max(0, skip - failures))
        loads = self._entries(run, "load", LoadReport, limit, skip)
        for load in loads:
            if load.state == "running" != run.state:  # the process died
                load.state = "interrupted"
        return RunDetails(files, loads, self._entries(run, "row", RejectedRecord, limit, skip))

    def _save_running(self) -> None:
        for run in self._running.values():
            body = msgspec.json.encode(run)
            self._database.write("UPDATE runs SET body = ? WHERE id = ?", body, run.id)

    def _entries(self, run: StoredRun, kind: str, cls: type[T], limit: int, skip: int) -> list[T]:
        query = "entries WHERE run = ? AND kind = ? ORDER BY id LIMIT ? OFFSET ?"
        return self._select(cls, query, run.id, kind, limit, skip)

    def _select(self, cls: type[T], query: str, *values: object) -> list[T]:
        rows = self._database.read(f"SELECT body FROM {query}", *values)  # noqa: S608 - constants
        return [msgspec.json.decode(body, type=cls) for (body,) in rows]


class ActiveRun:
    """Reports a run's events to the history, the metrics and the log. An idle poll has none."""

    def __init__(self, history: History, metrics: SourceMetrics, trigger: Trigger) -> None:
        self.summary = StoredRun(0, trigger)
        self.is_poll = trigger == "poll"
        self._source = history.source
        self._history = history
        self._metrics = metrics
        self._loads: dict[str, tuple[int, LoadReport]] = {}
        """Those that are running, by control file, each with the id of its entry."""
        self._holders = 1
        self._interrupted = False
        self._logs_events = trigger != "pull"  # `sftpost pull` prints its own report

    def begin(self) -> int:
        """Stores the run, if this is its first event, and returns its id."""
        if not self.summary.id:
            self._history.save(self.summary)
        return self.summary.id

    def hold(self) -> None:
        """The run ends when its creator and each caller of `hold` have called `release`."""
        self._holders += 1

    def release(self, *, interrupted: bool = False) -> None:
        self._holders -= 1
        self._interrupted |= interrupted
        summary = self.summary
        if self._holders or not summary.id:
            return
        failed = summary.error or summary.files_failed or summary.loads_failed
        summary.state = "failed" if failed else "interrupted" if self._interrupted else "succeeded"
        summary.finished = datetime.now(UTC)
        self._history.save(summary)
        if self._logs_events:
            fields = {"run": summary.id, "files": summary.files_read, "records": summary.records}
            queued = summary.records_queued or None
            logs.info(f"run {summary.state}", source=self._source, **fields, queued=queued)

    def warn(self, warning: str) -> None:
        """Reports something that does not fail the run, once for each run."""
        warning, warnings = escape_surrogates(warning), self.summary.warnings
        if warning not in warnings and len(warnings) < _MAX_WARNINGS:
            warnings.append(warning)
            if self._logs_events:
                logs.warning("a source needs attention", source=self._source, detail=warning)

    def add_delivered(self, records: int, control_file: str | None, *, queued: bool) -> None:
        """Also stores the count of the load of `control_file`, so that it survives a crash."""
        if running := self._loads.get(escape_surrogates(control_file or "")):
            entry, load = running
            load.records += records
            self._history.add(self.summary.id, load, replacing=entry)
        self.summary.records += records
        self.summary.records_queued += records if queued else 0
        self._metrics.records.inc(records)

    def add_rejected(self, rows: Sequence[RejectedRecord], *, left_out: bool = False) -> None:
        """`left_out` says that delivery went on without the rows, rather than failed."""
        if left_out:
            self._metrics.records_rejected.inc(len(rows))
        self.summary.records_rejected += len(rows)
        for row in rows:
            self._history.add(self.begin(), row)

    def add_file(self, report: FileReport, log_message: str = "a file failed") -> None:
        self._history.add(self.begin(), report)
        if report.state == "read":
            self.summary.files_read += 1
            self._metrics.files["read"].inc()
        elif report.state == "skipped":
            self.summary.files_skipped += 1
        elif report.state == "removed" and report.error:
            self.warn(f"{report.path}: {report.error}")
        elif report.state == "failed":
            self.summary.files_failed += 1
            self._failed(log_message, report.path, report.error)

    def add_load(self, report: LoadReport, replacing: int | None = None) -> int:
        entry = self._history.add(self.begin(), report, replacing)
        self._loads.pop(report.control_file, None)
        if entry and report.state == "running":
            self._loads[report.control_file] = entry, report
        if report.state == "failed":
            self.summary.loads_failed += 1
            self._failed("a load failed", report.control_file, report.error)
        return entry

    def add_unusable(self, path: str, cause: str) -> None:
        """Reports a path that could not be listed, read, delivered or removed."""
        report = FileReport(escape_surrogates(path), "failed", error=escape_surrogates(cause))
        self.add_file(report, log_message="a file or folder cannot be used")

    def _failed(self, message: str, path: str, cause: str | None) -> None:
        self._metrics.files["failed"].inc()
        if self._logs_events:
            detail, run = _FIELD.sub("a field", cause or ""), self.summary.id
            logs.warning(message, source=self._source, path=path, run=run, detail=detail)
