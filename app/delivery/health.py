"""The state of a destination's server, as the status, the metrics and the log report it."""

import time
from dataclasses import replace

from .. import logs
from ..errors import Cause, Failure, RemoteError
from ..journal.entries import FileEntry
from ..metrics import DestinationMetrics
from ..remote.sftp.watchdog import CallObserver

_PERMANENT_CAUSES = (Cause.HOST_KEY, Cause.SIGN_IN, Cause.NO_DIRECTORY)
_CAUSES_OF_ONE_FILE = (Cause.PERMISSION, Cause.SERVER, Cause.UNCONFIRMED)
_FILE_FAILED = "a file could not land, with the cause {}; the log has the details"


class Health(CallObserver):
    """Records one destination's successes and failures."""

    def __init__(self, destination: str, metrics: DestinationMetrics) -> None:
        self.destination = destination
        self.metrics = metrics
        self.up = False
        self.last_error: Failure | None = None
        self.shared_error: Failure | None = None
        """`last_error` for clients that may not see one another's file names."""
        self.last_landing: float | None = None
        self.sweep = "off"
        self.orphans = 0
        metrics.up.set_function(lambda: self.up)
        metrics.orphans.set_function(lambda: self.orphans)
        metrics.last_landing.set_function(lambda: self.last_landing or 0)

    @property
    def has_permanent_error(self) -> bool:
        """Whether the next file is likely to fail at once, whatever its folder."""
        return bool(not self.up and self.last_error and self.last_error.cause in _PERMANENT_CAUSES)

    def on_response(self, operation: str, seconds: float) -> None:
        if operation != "list":  # most steps of a listing are not calls to the server
            self.metrics.operation_seconds[operation].observe(seconds)

    def on_stall(self, operation: str) -> None:
        self.metrics.stalls[operation].inc()
        self.metrics.stalled.set(1)

    def mark_up(self) -> None:
        if not self.up:
            logs.info("destination is up", destination=self.destination)
        self.up = True
        self.metrics.stalled.set(0)

    def record_landing(self, file: FileEntry) -> None:
        self.mark_up()
        self.last_landing = time.time()
        self.metrics.records_landed.inc(file.intent.records)
        self.metrics.bytes_landed.inc(file.size)
        self.metrics.file_bytes.observe(file.size)
        logs.info("file landed", **self._log_fields(file))

    def record_missing_control_file(self, file: FileEntry) -> None:
        logs.warning("file landed without its control file", **self._log_fields(file))

    def record_failure(self, error: RemoteError, path: str | None = None) -> None:
        """Records a failed attempt to land the file at `path` or, without a path, to connect."""
        if path is None or error.cause not in _CAUSES_OF_ONE_FILE:
            self.up = False
        self.last_error = Failure(time.time(), error.cause, str(error))
        message = _FILE_FAILED.format(error.cause) if path else str(error)
        self.shared_error = replace(self.last_error, message=message)
        self.metrics.failures[error.cause].inc()
        logs.warning(
            "could not land a file" if path else "could not connect",
            destination=self.destination,
            cause=error.cause,
            path=path,
            detail=str(error),
        )

    def _log_fields(self, file: FileEntry) -> dict[str, object]:
        return {
            "destination": self.destination,
            "path": file.intent.file.path,
            "records": file.intent.records,
            "bytes": file.size,
            "sha256": file.sha256,
            "decided": file.decided,
        }
