"""The one place where a bad record either refuses its batch or is left out."""

from collections.abc import Iterable

from ..errors import ClientError, InvalidRecordError

_LONGEST_FIELD = 256
"""A longer name is cut, as each rejected record repeats it in memory and in the response."""


class Rejects:
    """Collects up to `limit` bad records. One more raises its error."""

    def __init__(self, limit: int = 0, errors: Iterable[ClientError] = ()) -> None:
        self.limit = limit
        self.errors = list(errors)

    def add(self, error: ClientError) -> None:
        if len(self.errors) < self.limit:
            self.errors.append(kept := error.copy())
            if kept.field and len(kept.field) > _LONGEST_FIELD:
                kept.field = kept.field[:_LONGEST_FIELD] + "..."
            return
        if self.limit:
            error.reason += f" (more than maxErrorCount, {self.limit}, records are bad)"
        raise error


def record_too_large(size: int, number: int | None = None) -> InvalidRecordError:
    reason = f"its {size} bytes do not fit in maxObjectBytes (for http, maxBatchBytes)"
    return InvalidRecordError(reason, record=number)
