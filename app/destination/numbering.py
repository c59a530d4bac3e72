"""Takes a file's `{seq}` and `{daySeq}` from the journal."""

from dataclasses import dataclass
from datetime import datetime

import msgspec

from ..config.output import OutputSettings
from ..journal.destination import DestinationJournal
from ..journal.entries import Delivery
from ..templates import COUNTERS, parse_template
from .naming import FileNamer, Stamp


@dataclass
class Numbering:
    """One destination's counters."""

    _settings: OutputSettings
    _namer: FileNamer
    _journal: DestinationJournal

    def __post_init__(self) -> None:
        settings = self._settings
        others = list(settings.templates)
        if settings.file_name:
            others.remove(parse_template(settings.file_name))
        self._used = {name for name in COUNTERS if settings.uses(name)}
        self._used_beyond_the_name = {n for n in COUNTERS if any(n in t.names for t in others)}

    def counters(self, name: str | None) -> set[str]:
        """Those that a file needs. `name` is the client's choice, which replaces `fileName`."""
        return self._used if name is None else self._used_beyond_the_name

    def wanted(self, name: str | None, time: datetime) -> tuple[int | None, str | None]:
        """The least `{seq}` and the day of `{daySeq}`. Each is None if the file needs none."""
        used = self.counters(name)
        first_seq = self._settings.first_seq if "seq" in used else None
        return first_seq, time.date().isoformat() if "daySeq" in used else None

    async def take(self, name: str | None, delivery: Delivery | None = None) -> Stamp:
        """If the file is all of a keyed `delivery`, a repeat gets the same stamp."""
        stamp = self._namer.new_stamp()
        if delivery and delivery.stamp:
            stored = msgspec.json.decode(delivery.stamp, type=tuple[datetime, str, int, int])
            return Stamp(stored[0].astimezone(stamp.time.tzinfo), *stored[1:])
        numbers = await self._journal.next_numbers(*self.wanted(name, stamp.time))
        stamp = Stamp(stamp.time, stamp.random, *numbers)
        if delivery and delivery.key:
            delivery.stamp = msgspec.json.encode(stamp).decode()
            if delivery.lease:  # it has been claimed
                self._journal.journal.save(delivery)
        return stamp
