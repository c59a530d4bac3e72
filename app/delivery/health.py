"""What is known of a destination's server, for the status page, the metrics and the log."""

import posixpath
import time
from dataclasses import dataclass

from .. import logs
from ..errors import Cause, RemoteError
from ..metrics import DestinationMetrics

MAX_DOUBTED_FOLDERS = 4096
_NEED_A_PERSON = (Cause.HOST_KEY, Cause.SIGN_IN, Cause.NO_DIRECTORY)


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
        self.retrying = 0
        """How many files are pausing before another attempt."""
        self.given_up: RemoteError | None = None
        """Where order is kept: what fails every batch until none is left that could overtake."""
        self._doubted: dict[str, None] = {}
        metrics.up.set_function(lambda: self.up)
        metrics.orphans.set_function(lambda: self.orphans)
        metrics.last_landing.set_function(lambda: self.last_landing or 0)

    @property
    def needs_a_person(self) -> bool:
        """Whether the next file is likely to fail at once, whatever its folder."""
        return bool(not self.up and self.last_error and self.last_error.cause in _NEED_A_PERSON)

    def raise_if_given_up(self) -> None:
        if self.given_up:
            raise self.given_up.copy()

    def doubts(self, path: str) -> bool:
        """Whether the folder of a path or prefix refused a file, and has taken none since."""
        return bool(self._doubted) and posixpath.dirname(path) in self._doubted

    def doubt(self, path: str) -> None:
        self._doubted[posixpath.dirname(path)] = None
        if len(self._doubted) > MAX_DOUBTED_FOLDERS:
            del self._doubted[next(iter(self._doubted))]

    def trust(self, path: str) -> None:
        self._doubted.pop(posixpath.dirname(path), None)

    def on_response(self, operation: str, seconds: float) -> None:
        if operation != "list":  # most of a listing's steps are not calls to the server
            self.metrics.operation_seconds[operation].observe(seconds)

    def on_stall(self, operation: str) -> None:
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
        if error.cause not in (Cause.PERMISSION, Cause.SERVER, Cause.UNCONFIRMED) or path is None:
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
