"""Decides whether a bad record fails its batch or is left out of it."""

from collections.abc import Iterable

from ..errors import ClientError, InvalidRecordError

_MAX_FIELD_CHARS = 256
"""A longer name is cut, as each rejected record repeats it in memory and in the response."""


class Rejects:
    """Collects the errors of up to `limit` bad records. Adding one more raises that error."""

    def __init__(self, limit: int = 0, errors: Iterable[ClientError] = ()) -> None:
        self.limit = limit
        self.errors = list(errors)

    def add(self, error: ClientError) -> None:
        if len(self.errors) < self.limit:
            self.errors.append(kept := error.copy())
            if kept.field and len(kept.field) > _MAX_FIELD_CHARS:
                kept.field = kept.field[:_MAX_FIELD_CHARS] + "..."
            return
        if self.limit:
            error.reason += f" (more than maxErrorCount, {self.limit}, records are bad)"
        raise error


def record_too_large(size: int, number: int | None = None) -> InvalidRecordError:
    reason = f"its {size} bytes do not fit in maxObjectBytes (for http, maxBatchBytes)"
    return InvalidRecordError(reason, record=number)


def missing_field(name: str, number: int) -> InvalidRecordError:
    reason = "is missing; the destination writes this field of each record"
    return InvalidRecordError(reason, record=number, field=name)
