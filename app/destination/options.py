"""What a destination's batching needs to know, whatever protocol delivers its files."""

from dataclasses import dataclass

import msgspec

from ..config.output import OutputSettings
from ..templates import Template
from .rotation import RotationPolicy

_NO_PREFIX = Template("")


@dataclass(frozen=True, slots=True)
class DestinationOptions:
    """The settings of either type of destination, as `factory.py` derives them."""

    output: OutputSettings
    rotation: RotationPolicy
    buffer_bytes: int
    buffer_timeout_secs: float
    """How long a batch may wait for space in the buffer."""
    separates_record_types: bool
    """Whether a file has one record type in every format, because its delivery reports the type."""
    prefix: Template = _NO_PREFIX
    hold_secs: float = 0.0
    """How long the records of an HTTP request may wait in an open file."""
    interval_secs: float = 0.0
    """How long any record may wait in an open file."""
    file_name_repeats: bool = False
    replaces: bool = False
    is_queued: bool = False

    @property
    def max_object_bytes(self) -> int:
        return self.output.max_object_bytes


class BatchOptions(msgspec.Struct, frozen=True):
    """What a client asks for with one batch."""

    hold: float
    """How many seconds its records may wait in an open file."""
    tenant_prefix: str = ""
    file_name: str | None = None
