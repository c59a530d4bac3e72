"""Runs: what each pass over a source did, kept in the database."""

from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Literal, TypeVar

import msgspec

from .sqlite import Database

KEPT_RUNS = 1000
"""For each outcome, so that good runs do not push out failed ones. Runs with loads all stay."""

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
    state: Literal["read", "failed", "interrupted"] = "interrupted"
    size: int = 0
    records: int = 0
    rejected: int = 0
    error: str | None = None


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


@dataclass
class RunDetails:
    """One page of a run's entries."""

    files: list[FileReport]
    loads: list[LoadReport]
    rejected: list[RejectedRecord]


Entry = FileReport | LoadReport | RejectedRecord
E = TypeVar("E", bound=Entry)


class History:
    """The runs of one source. The column `shelf` holds the group within which a run expires."""

    def __init__(self, database: Database, source: str) -> None:
        self._database = database
        self._source = source
        self._running: dict[int, StoredRun] = {}
        database.before_commit.append(self._save_running)
        crashed = "SELECT body FROM runs WHERE source = ? AND shelf = 'running'"
        for (body,) in database.read(crashed, source):
            self.save(replace(msgspec.json.decode(body, type=StoredRun), state="interrupted"))

    def save(self, run: StoredRun) -> None:
        """Gives a new run its id. A running one is saved again at each commit."""
        write = self._database.write
        run.id = run.id or write("INSERT INTO runs (source) VALUES (?)", self._source)
        self._running[run.id] = run
        shelf: str = run.state
        if shelf != "running":
            del self._running[run.id]
            loads = self._entries(run, "load", LoadReport, limit=-1, skip=0)
            shelf = "loads" if any(load.state in ("loaded", "failed") for load in loads) else shelf
        body = msgspec.json.encode(run)
        write("UPDATE runs SET shelf = ?, body = ? WHERE id = ?", shelf, body, run.id)
        if shelf not in ("running", "loads"):
            write(
                "DELETE FROM runs WHERE id IN (SELECT id FROM runs WHERE source = ? AND shelf = ? "
                "ORDER BY id DESC LIMIT -1 OFFSET ?)",
                *(self._source, shelf, KEPT_RUNS),
            )

    def add(self, run_id: int, entry: Entry, replacing: int | None = None) -> int:
        """Returns the entry's id, for a later `replacing`."""
        kind = {LoadReport: "load", RejectedRecord: "row"}.get(type(entry), "file")
        if isinstance(entry, FileReport) and entry.state == "failed":
            kind = "failure"
        row = replacing, run_id, kind, msgspec.json.encode(entry)
        return self._database.write("REPLACE INTO entries VALUES (?, ?, ?, ?)", *row)

    def runs(self, limit: int, before: int | None = None) -> list[StoredRun]:
        """Newest first."""
        rows = self._database.read(
            "SELECT body FROM runs WHERE source = ? AND id < ? ORDER BY id DESC LIMIT ?",
            *(self._source, before or 2**63 - 1, limit),
        )
        stored = [msgspec.json.decode(body, type=StoredRun) for (body,) in rows]
        return [self._running.get(run.id, run) for run in stored]

    def details(self, run: StoredRun, limit: int, skip: int = 0) -> RunDetails:
        """`limit` and `skip` apply to each list. Failed files come first."""
        files = self._entries(run, "failure", FileReport, limit, skip)
        [(failures,)] = self._database.read(
            "SELECT count(*) FROM entries WHERE run = ? AND kind = 'failure'", run.id
        )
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

    def _entries(self, run: StoredRun, kind: str, cls: type[E], limit: int, skip: int) -> list[E]:
        rows = self._database.read(
            "SELECT body FROM entries WHERE run = ? AND kind = ? ORDER BY id LIMIT ? OFFSET ?",
            *(run.id, kind, limit, skip),
        )
        return [msgspec.json.decode(body, type=cls) for (body,) in rows]
