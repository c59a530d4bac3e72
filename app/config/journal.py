"""The settings that bound the journal."""

from typing import Annotated

from ..units import GIB, MIB, TIB
from .types import Between, Settings, Size


class JournalSettings(Settings):
    """How long deliveries and idempotency keys are kept."""

    keep_days: Annotated[float, Between(0, 36_500)] = 30
    """A delivery is removed this long after it was received."""
    max_bytes: Annotated[Size, Between(MIB, 32 * TIB, size=True)] = GIB
    """Past this size, the oldest deliveries are removed sooner. A live key or an unfinished
    delivery never is; if only those are left, a request with a new key gets a 429."""
    key_hours: Annotated[float, Between(0, 876_000)] = 1
    """How long after its delivery has landed an `Idempotency-Key` is recognised."""
