"""Fills in `prefix` and `fileName`, and checks the names that result."""

import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple
from zoneinfo import ZoneInfo

from .. import paths
from ..config.output import OutputSettings
from ..errors import InvalidRecordError
from ..templates import FileInfo, NameOrigin, Template, name_values, parse_template

_RECORD_TYPE = re.compile(r"[A-Za-z0-9_.$-]{0,127}")


class Stamp(NamedTuple):
    """What makes a file's name its own. A name on trial has the number 1."""

    time: datetime
    random: str
    seq: int = 1
    day_seq: int = 1


@dataclass
class FileNamer:
    """Names one destination's files. Any thread may call it."""

    _prefix: Template
    _settings: OutputSettings
    _extension: str
    """Ends a random name."""
    _clock: Callable[[], float] = time.time

    def __post_init__(self) -> None:
        name = self._settings.file_name
        self._template = None if name is None else parse_template(name)
        self._zone = ZoneInfo(self._settings.timezone)
        self._last_prefix = 0, "", ""

    def prefix(self, record_type: str = "") -> str:
        """The prefix right now. It is rendered once a second, which saves small batches 5%."""
        now = int(self._clock())
        second, last_type, prefix = self._last_prefix
        if (second, last_type) != (now, record_type) or "random" in self._prefix.names:
            stamp = Stamp(datetime.fromtimestamp(now, self._zone), paths.random_id())
            prefix = self._prefix_at(stamp, record_type)
            self._last_prefix = now, record_type, prefix
        return prefix

    def new_stamp(self) -> Stamp:
        return Stamp(datetime.fromtimestamp(self._clock(), self._zone), paths.random_id())

    def new_file(
        self,
        prefix: str,
        record_type: str,
        name: str | None = None,
        incoming: str = "",
        stamp: Stamp | None = None,
    ) -> FileInfo:
        """`name` is the client's choice. `incoming` is the name of a whole file, for `fileName`."""
        now, random, seq, day_seq = stamp or self.new_stamp()
        if name is not None:
            origin = NameOrigin.CLIENT
        elif self._template:
            values = {"random": random, "recordType": record_type, "seq": seq, "daySeq": day_seq}
            name = self._template.render(now, values | name_values(incoming))
            origin = NameOrigin.RANDOM if random in name else NameOrigin.TEMPLATE
        else:
            name, origin = random + self._extension, NameOrigin.RANDOM
        return FileInfo(prefix, name, origin, now, random, record_type, seq, day_seq)

    def _prefix_at(self, stamp: Stamp, record_type: str) -> str:
        check_record_type(record_type)
        return self._prefix.render(stamp.time, {"random": stamp.random, "recordType": record_type})


def check_record_type(record_type: str) -> None:
    if not _RECORD_TYPE.fullmatch(record_type):
        raise InvalidRecordError("X-Record-Type may hold only letters, digits and _.$-, up to 127")
