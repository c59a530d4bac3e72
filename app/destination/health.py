"""What is known of a destination's server, for the status page, the metrics and the log."""

import time
from dataclasses import dataclass

from .. import logs
from ..errors import Cause, RemoteError
from ..metrics import DestinationMetrics


@dataclass(frozen=True)
class Failure:
    time: float
    cause: Cause
    message: str


class Health:
    def __init__(self, destination: str, metrics: DestinationMetrics) -> None:
        self.destination = destination
        self.metrics = metrics
        self.up = False
        self.last_error: Failure | None = None
        self.last_landing: float | None = None
        self.sweep = "off"
        self.orphans = 0
        metrics.up.set_function(lambda: self.up)
        metrics.orphans.set_function(lambda: self.orphans)
        metrics.last_landing.set_function(lambda: self.last_landing or 0)

    def answered(self, operation: str, seconds: float) -> None:
        if operation != "list":  # most of a listing's steps are not calls to the server
            self.metrics.operation_seconds[operation].observe(seconds)

    def stalled(self, operation: str) -> None:
        self.metrics.stalls[operation].inc()
        self.metrics.stalled.set(1)

    def reached(self) -> None:
        if not self.up:
            logs.info("destination is up", destination=self.destination)
        self.up = True
        self.metrics.stalled.set(0)

    def landed(self) -> None:
        self.reached()
        self.last_landing = time.time()

    def failed(self, error: RemoteError, path: str | None = None) -> None:
        """Notes a failed attempt to land the file at `path`, or else to connect."""
        # One file's or folder's refusal does not mean that the server is down.
        if error.cause not in (Cause.PERMISSION, Cause.SERVER) or path is None:
            self.up = False
        self.last_error = Failure(time.time(), error.cause, str(error))
        self.metrics.failures[error.cause].inc()
        logs.warning(
            "could not land a file" if path else "could not connect",
            destination=self.destination,
            cause=error.cause,
            path=path,
            detail=str(error),
        )
