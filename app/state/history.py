"""Runs: what each pass over a source did, kept in the database."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Literal

import msgspec

from .sqlite import Database

KEPT_RUNS = 1000
"""Of each outcome, so that good runs do not push bad ones out. Runs with loads stay for ever."""

Trigger = Literal["poll", "request", "pull"]


def _now() -> datetime:
    return datetime.now(UTC)


def escape_surrogates(text: str) -> str:
    """For names that are not UTF-8."""
    return text.encode(errors="backslashreplace").decode()


@dataclass
class RejectedRecord:
    file: str
    cause: str
    line: int | None = None
    record: int | None = None
    field: str | None = None
    text: str | None = None


@dataclass
class FileReport:
    path: str
    state: Literal["read", "failed", "interrupted"] = "interrupted"
    size: int = 0
    records: int = 0
    rejected: int = 0
    error: str | None = None


@dataclass
class LoadReport:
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
    id: int
    trigger: Trigger
    state: Literal["running", "succeeded", "failed", "interrupted"] = "running"
    started: datetime = field(default_factory=_now)
    finished: datetime | None = None
    files_read: int = 0
    files_failed: int = 0
    loads_failed: int = 0
    records: int = 0
    records_rejected: int = 0
    error: str | None = None
    warnings: list[str] = field(default_factory=list)


@dataclass
class Details:
    files: list[FileReport]
    loads: list[LoadReport]
    rejected: list[RejectedRecord]


Entry = FileReport | LoadReport | RejectedRecord


class History:
    def __init__(self, database: Database, source: str) -> None:
        self._database = database
        self._source = source
        self._live: dict[int, StoredRun] = {}
        database.before_commit.append(self._save_live)
        crashed = "SELECT body FROM runs WHERE source = ? AND shelf = 'running'"
        for (body,) in database.read(crashed, source):
            summary = msgspec.json.decode(body, type=StoredRun)
            summary.state = "interrupted"
            self.save(summary)

    def save(self, summary: StoredRun) -> None:
        """Gives a new run its id."""
        write = self._database.write
        summary.id = summary.id or write("INSERT INTO runs (source) VALUES (?)", self._source)
        self._live[summary.id] = summary
        shelf: str = summary.state
        if shelf != "running":
            del self._live[summary.id]
            if any(load.state in ("loaded", "failed") for load in self._loads(summary.id, -1)):
                shelf = "loads"
        body = msgspec.json.encode(summary)
        write("UPDATE runs SET shelf = ?, body = ? WHERE id = ?", shelf, body, summary.id)
        if shelf not in ("running", "loads"):
            write(
                "DELETE FROM runs WHERE id IN (SELECT id FROM runs WHERE source = ? AND shelf = ? "
                "ORDER BY id DESC LIMIT -1 OFFSET ?)",
                *(self._source, shelf, KEPT_RUNS),
            )

    def add(self, run: int, entry: Entry, replacing: int | None = None) -> int:
        kind = {LoadReport: "load", RejectedRecord: "row"}.get(type(entry), "file")
        if isinstance(entry, FileReport) and entry.state == "failed":
            kind = "failure"
        row = replacing, run, kind, msgspec.json.encode(entry)
        return self._database.write("REPLACE INTO entries VALUES (?, ?, ?, ?)", *row)

    def runs(self, limit: int, before: int | None = None) -> list[StoredRun]:
        """Newest first."""
        rows = self._database.read(
            "SELECT body FROM runs WHERE source = ? AND id < ? ORDER BY id DESC LIMIT ?",
            *(self._source, before or 2**63 - 1, limit),
        )
        stored = [msgspec.json.decode(body, type=StoredRun) for (body,) in rows]
        return [self._live.get(summary.id, summary) for summary in stored]

    def details(self, summary: StoredRun, limit: int, skip: int = 0) -> Details:
        """Each list is cut alike. Failed files come first."""
        run = summary.id
        files = self._entries(run, "failure", limit, skip)
        [(failures,)] = self._database.read(
            "SELECT count(*) FROM entries WHERE run = ? AND kind = 'failure'", run
        )
        files += self._entries(run, "file", limit - len(files), max(0, skip - failures))
        decode = msgspec.json.decode
        loads = self._loads(run, limit, skip)
        for load in loads:
            if load.state == "running" != summary.state:  # the process died
                load.state = "interrupted"
        return Details(
            [decode(body, type=FileReport) for body in files],
            loads,
            [decode(body, type=RejectedRecord) for body in self._entries(run, "row", limit, skip)],
        )

    def _save_live(self) -> None:
        for run, summary in self._live.items():
            body = msgspec.json.encode(summary)
            self._database.write("UPDATE runs SET body = ? WHERE id = ?", body, run)

    def _loads(self, run: int, limit: int, skip: int = 0) -> list[LoadReport]:
        bodies = self._entries(run, "load", limit, skip)
        return [msgspec.json.decode(body, type=LoadReport) for body in bodies]

    def _entries(self, run: int, kind: str, limit: int, skip: int = 0) -> list[bytes]:
        rows = self._database.read(
            "SELECT body FROM entries WHERE run = ? AND kind = ? ORDER BY id LIMIT ? OFFSET ?",
            *(run, kind, limit, skip),
        )
        return [body for (body,) in rows]
