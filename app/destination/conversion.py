"""One batch from its body to its pieces, in a form that can stop for memory and run again."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ..config.destination import PoolSettings
from ..records.base import Batch
from ..records.growth import NeedsMemoryError, run_within
from .validation import BatchOptions, BatchValidator, ValidatedBatch


@dataclass(slots=True)
class Conversion:
    decode: Callable[[], Batch]
    size: int
    """Of the body."""
    light: bool
    """Whether `decode` gives about `size` bytes. It is then called only once."""
    wishes: BatchOptions
    preparer: BatchValidator
    settings: PoolSettings
    _batch: Batch | None = None

    @property
    def held(self) -> int:
        return self.size if self._batch is None else self._batch.size

    def decoded(self) -> Batch:
        if self._batch is None:
            self._batch = self.decode()
        return self._batch

    def run(self, allowed: float) -> ValidatedBatch:
        """Raises `NeedsMemoryError` if it would take more than `allowed` bytes beyond the body."""
        batch = self.decoded() if self.light else run_within(allowed, self.settings, self.decoded)
        grown = 0 if self.light else max(0, batch.size - self.size)
        try:
            prepare = partial(self.preparer.prepare, batch, self.wishes)
            return run_within(allowed - grown, self.settings, prepare)
        except NeedsMemoryError as error:
            error.size += grown
            raise

    def forget(self) -> None:
        """Frees the decoded records, which the buffer no longer counts once they are converted."""
        self._batch = None
