"""A destination, as the API and the runtime see it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from ..delivery.deliverer import Deliverer
from ..errors import Failure, NotFoundError
from ..receipts import Outcome
from .file_request import FileRequest
from .request import BatchRequest


@dataclass(frozen=True, slots=True)
class StatusSnapshot:
    """What `GET /v1/destinations/{id}` reports. Times are seconds since 1970."""

    id: str
    up: bool
    last_error: Failure | None
    last_landing: float | None
    open_files: int
    held_requests: int
    buffer_bytes: int
    buffer_limit_bytes: int
    orphaned_temp_files: int
    sweep: str
    file_name_repeats: bool


class Destination(ABC):
    """Takes either records or whole files. The other call raises an error that names this one."""

    def __init__(self, deliverer: Deliverer, buffer_limit: int) -> None:
        self._deliverer = deliverer
        self._buffer_limit = buffer_limit
        self._file_name_repeats = False
        self._metrics = metrics = deliverer.health.metrics
        metrics.held_requests.set_function(lambda: self.held_requests)
        metrics.open_files.set_function(lambda: self.open_files)
        metrics.buffer_bytes.set_function(lambda: self.buffer_bytes)
        metrics.buffer_limit.set(buffer_limit)

    @property
    @abstractmethod
    def draining(self) -> bool: ...

    @property
    @abstractmethod
    def held_requests(self) -> int: ...

    @property
    @abstractmethod
    def open_files(self) -> int: ...

    @property
    @abstractmethod
    def buffer_bytes(self) -> int: ...

    def status(self, *, with_file_names: bool = True) -> StatusSnapshot:
        health = self._deliverer.health
        return StatusSnapshot(
            id=health.destination,
            up=health.up,
            last_error=health.last_error if with_file_names else health.shared_error,
            last_landing=health.last_landing,
            open_files=self.open_files,
            held_requests=self.held_requests,
            buffer_bytes=self.buffer_bytes,
            buffer_limit_bytes=self._buffer_limit,
            orphaned_temp_files=health.orphans,
            sweep=health.sweep,
            file_name_repeats=self._file_name_repeats,
        )

    async def ingest(self, request: BatchRequest) -> Outcome:
        """Returns once the request's batch has landed or failed, or raises `DisconnectedError`."""
        raise self._wrong_call("whole files, not records", "PUT {}/files/NAME, or sftpost put")

    async def put(self, request: FileRequest) -> Outcome:
        """Returns once the request's file has landed or failed, or raises `DisconnectedError`."""
        advice = "POST {}/batches, or sftpost send. Whole files need format: file"
        raise self._wrong_call("records, not whole files", advice)

    def start(self) -> None:
        self._deliverer.start()

    @abstractmethod
    async def drain(self) -> None:
        """Refuses new requests, lands what it holds at once, and returns when nothing is left."""

    @abstractmethod
    async def stop(self) -> None:
        """Fails what has not landed, and awaits all of the destination's tasks."""

    def _wrong_call(self, takes: str, advice: str) -> NotFoundError:
        name = self._deliverer.health.destination
        advice = advice.format(f"/v1/destinations/{name}")
        return NotFoundError(f"the destination {name} takes {takes}; use {advice}")
