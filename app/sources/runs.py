"""A run while it goes on: tells the history, the metrics and the log the same story."""

import re
import time
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

from .. import logs
from ..metrics import SourceMetrics
from ..state.history import (
    FileReport,
    History,
    LoadReport,
    RejectedRecord,
    StoredRun,
    Trigger,
    escape_surrogates,
)

_FIELD = re.compile(r"""field ('([^'\\]|\\.)*'|"([^"\\]|\\.)*")""")
"""A field's name comes from the file, so it stays out of the log."""
_MOST_WARNINGS = 100
_FIRST_RETRY_SECS = 1.0
_LONGEST_RETRY_SECS = 60.0


class ActiveRun:
    """Enters the history once it has something to tell, so an idle poll leaves no trace."""

    def __init__(self, source: str, history: History, metrics: SourceMetrics, by: Trigger) -> None:
        self.summary = StoredRun(0, by)
        self._source = source
        self._history = history
        self._metrics = metrics
        self._holders = 1
        self._cut_short = False
        self._talks = by != "pull"  # which prints its own report

    def begin(self) -> int:
        if not self.summary.id:
            self._history.save(self.summary)
        return self.summary.id

    def hold(self) -> None:
        """The run goes on until `release` is called for this, and by whoever made the run."""
        self._holders += 1

    def release(self, *, cut_short: bool = False) -> None:
        self._holders -= 1
        self._cut_short |= cut_short
        summary = self.summary
        if self._holders or not summary.id:
            return
        failed = summary.error or summary.files_failed or summary.loads_failed
        summary.state = "failed" if failed else "interrupted" if self._cut_short else "succeeded"
        summary.finished = datetime.now(UTC)
        self._history.save(summary)
        if self._talks:
            facts = {"files": summary.files_read, "records": summary.records}
            logs.info(f"run {summary.state}", source=self._source, run=summary.id, **facts)

    def delivered(self, records: int) -> None:
        self.summary.records += records
        self._metrics.records.inc(records)

    def warn(self, warning: str) -> None:
        """Reports something that does not fail the run, once for each run."""
        warnings = self.summary.warnings
        if (warning := escape_surrogates(warning)) not in warnings and len(
            warnings
        ) < _MOST_WARNINGS:
            warnings.append(warning)
            if self._talks:
                logs.warning("a source needs attention", source=self._source, detail=warning)

    def rejected(self, rows: Sequence[RejectedRecord], *, left_out: bool = False) -> None:
        """`left_out` says that delivery went on without the rows, rather than failed."""
        if left_out:
            self._metrics.records_rejected.inc(len(rows))
        for row in rows:
            self.summary.records_rejected += 1
            self._history.add(self.begin(), row)

    def file(self, report: FileReport) -> None:
        self._history.add(self.begin(), report)
        if report.state == "read":
            self.summary.files_read += 1
            self._metrics.files["read"].inc()
        elif report.state == "failed":
            self.summary.files_failed += 1
            self._failed("a file failed", report.path, report.error)

    def load(self, report: LoadReport, replacing: int | None = None) -> int:
        entry = self._history.add(self.begin(), report, replacing)
        if report.state == "failed":
            self.summary.loads_failed += 1
            self._failed("a load failed", report.control_file, report.error)
        return entry

    def unusable(self, path: str, cause: str) -> None:
        """The server would not list, give or remove something."""
        self.summary.files_failed += 1
        self._history.add(
            self.begin(),
            FileReport(escape_surrogates(path), "failed", error=escape_surrogates(cause)),
        )
        self._failed("a file or folder cannot be used", path, cause)

    def _failed(self, message: str, path: str, cause: str | None) -> None:
        self._metrics.files["failed"].inc()
        if self._talks:
            detail = _FIELD.sub("a field", cause or "")
            logs.warning(
                message, source=self._source, path=path, run=self.summary.id, detail=detail
            )


class PathBackoff:
    """Files that the server refused. A cure such as chmod changes no time, so they are retried."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[str, float, float]] = {}

    def __contains__(self, path: str) -> bool:
        return path in self._known

    def __len__(self) -> int:
        return len(self._known)

    def is_news(self, path: str, cause: str) -> bool:
        """Notes the trouble, and says whether it has yet to be reported."""
        earlier, pause, _ = self._known.get(path, ("", 0.0, 0.0))
        pause = min(2 * pause or _FIRST_RETRY_SECS, _LONGEST_RETRY_SECS)
        self._known[path] = cause, pause, time.monotonic() + pause
        return cause != earlier

    def rests(self, path: str) -> bool:
        return path in self._known and time.monotonic() < self._known[path][2]

    def cured(self, path: str) -> None:
        self._known.pop(path, None)

    def keep_only(self, paths: Iterable[str]) -> None:
        if self._known:
            self._known = {path: self._known[path] for path in paths if path in self._known}
