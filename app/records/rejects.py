"""The one place where a bad record either refuses its batch or is left out."""

from collections.abc import Iterable

from ..errors import RefusedError


class Rejects:
    """Collects up to `limit` bad records. One more raises its error."""

    def __init__(self, limit: int = 0, errors: Iterable[RefusedError] = ()) -> None:
        self.limit = limit
        self.errors = list(errors)

    def add(self, error: RefusedError) -> None:
        if len(self.errors) < self.limit:
            self.errors.append(error.copy())
            return
        if self.limit:
            error.reason += f" (more than maxErrorCount, {self.limit}, records are bad)"
        raise error
