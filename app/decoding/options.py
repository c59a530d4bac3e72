"""What a decoder is told besides the bytes."""

import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from ..config.columns import Column
from ..records.base import Records
from ..records.rejects import Rejects


@dataclass(slots=True)
class Options:
    prefix: str
    """The prefix of records that carry none."""
    rejects: Rejects = field(default_factory=Rejects)
    parameters: Mapping[str, str] = field(default_factory=dict)
    """The media type's parameters, such as `charset`."""
    keep_originals: bool = False
    """Whether the format will ask for each record's own slice of the bytes."""
    columns: list[Column] | None = None
    """The destination's declared columns, which name the cells of CSV that has no header."""
    max_bytes: int | None = None
    """The most that a body which is packed inside, as Arrow may be, can unpack to."""
    prefix_ignored: threading.Event | None = None
    """If given, all records get `prefix`, and this is set when one carries its own."""


Decoder = Callable[[Iterable[bytes], Options], dict[str, Records]]
"""Reads a body, given in chunks of any size, into records by prefix."""
