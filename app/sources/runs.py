"""A run in progress, which reports each event to the history, the metrics and the log."""

import re
from collections.abc import Sequence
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
_MAX_WARNINGS = 100


class ActiveRun:
    """Is stored in the history at its first event, so that an idle poll stores nothing."""

    def __init__(
        self, source: str, history: History, metrics: SourceMetrics, trigger: Trigger
    ) -> None:
        self.summary = StoredRun(0, trigger)
        self.is_poll = trigger == "poll"
        self._source = source
        self._history = history
        self._metrics = metrics
        self._holders = 1
        self._interrupted = False
        self._logs_events = trigger != "pull"  # `sftpost pull` prints its own report

    def begin(self) -> int:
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
            fields = {"files": summary.files_read, "records": summary.records}
            logs.info(f"run {summary.state}", source=self._source, run=summary.id, **fields)

    def warn(self, warning: str) -> None:
        """Reports something that does not fail the run, once for each run."""
        warning, warnings = escape_surrogates(warning), self.summary.warnings
        if warning not in warnings and len(warnings) < _MAX_WARNINGS:
            warnings.append(warning)
            if self._logs_events:
                logs.warning("a source needs attention", source=self._source, detail=warning)

    def add_delivered(self, records: int) -> None:
        self.summary.records += records
        self._metrics.records.inc(records)

    def add_rejected(self, rows: Sequence[RejectedRecord], *, left_out: bool = False) -> None:
        """`left_out` says that delivery went on without the rows, rather than failed."""
        if left_out:
            self._metrics.records_rejected.inc(len(rows))
        for row in rows:
            self.summary.records_rejected += 1
            self._history.add(self.begin(), row)

    def add_file(self, report: FileReport) -> None:
        self._history.add(self.begin(), report)
        if report.state == "read":
            self.summary.files_read += 1
            self._metrics.files["read"].inc()
        elif report.state == "failed":
            self.summary.files_failed += 1
            self._failed("a file failed", report.path, report.error)

    def add_load(self, report: LoadReport, replacing: int | None = None) -> int:
        entry = self._history.add(self.begin(), report, replacing)
        if report.state == "failed":
            self.summary.loads_failed += 1
            self._failed("a load failed", report.control_file, report.error)
        return entry

    def add_unusable(self, path: str, cause: str) -> None:
        """Reports a path that could not be listed, read, delivered or removed."""
        self.summary.files_failed += 1
        report = FileReport(escape_surrogates(path), "failed", error=escape_surrogates(cause))
        self._history.add(self.begin(), report)
        self._failed("a file or folder cannot be used", path, cause)

    def _failed(self, message: str, path: str, cause: str | None) -> None:
        self._metrics.files["failed"].inc()
        if self._logs_events:
            detail, run = _FIELD.sub("a field", cause or ""), self.summary.id
            logs.warning(message, source=self._source, path=path, run=run, detail=detail)
