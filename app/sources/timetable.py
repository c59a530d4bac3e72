"""When a source's files arrived, whether one is late, and when its `schedule` is due."""

import hashlib
import math
from collections.abc import Iterable
from zoneinfo import ZoneInfo

import msgspec
from msgspec.structs import replace

from ..config.arrivals import ArrivalSettings
from ..config.schedule import Schedule
from ..state.notes import Notes
from .context import Clock
from .listing import ListedFile

_GRACE_SECS = 60
"""How long after a time of `expect` the verdict waits for the listing that is made at that time."""


class Times(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a `Timetable` stores, as JSON."""

    first_start: float
    last_file: float = 0.0
    last_scheduled: int = 0
    """When the last scheduled poll that finished had started; 0 while there is no `schedule`."""
    unread: frozenset[str] = frozenset()
    """Digests of the files that have been counted, and whose reading has not begun."""


class Timetable:
    """Applies `schedule` and `expect`. Its facts are stored, so a restart changes no result."""

    def __init__(
        self, settings: ArrivalSettings, clock: Clock, notes: Notes[Times], last_read: float
    ) -> None:
        """`last_read` stands in for the last arrival in a state that has no `notes` yet."""
        zone, now = ZoneInfo(settings.timezone), clock.time()
        self._schedule = Schedule(settings.schedule, zone) if settings.schedule else None
        self._expect = Schedule(settings.expect, zone) if settings.expect else None
        self._clock = clock
        self._notes = notes
        self._times = notes.get("") or Times(now, last_read)
        self._listed_at = math.inf
        """When the last listing of this process started."""
        self._checked_at = 0.0
        """The same, but a listing that failed counts too."""
        self._save(last_scheduled=(self._times.last_scheduled or int(now)) * bool(self._schedule))

    @property
    def last_file(self) -> float | None:
        return self._times.last_file or None

    @property
    def late_since(self) -> int | None:
        """The first time of `expect` that passed without a file, if none has arrived since."""
        if not self._expect:
            return None
        times, missed = self._times, self._expect.next_after(int(self._times.first_start))
        if times.last_file:  # it met the first time that is not before it
            met = self._expect.next_after(math.ceil(times.last_file) - 1)
            missed = max(missed, self._expect.next_after(met))
        known_until = max(self._checked_at, self._clock.time() - _GRACE_SECS)
        return missed if missed <= known_until else None

    @property
    def next_poll(self) -> int | None:
        """The next time of `schedule`. It is in the past until that poll has finished."""
        return self._schedule.next_after(self._times.last_scheduled) if self._schedule else None

    @property
    def next_listing(self) -> float:
        """When the server must be listed, to tell whether a file is late."""
        return self._expect.next_after(int(self._checked_at)) if self._expect else math.inf

    def record_scheduled_poll(self, started: float) -> None:
        self._save(last_scheduled=int(started))

    def record_failed_listing(self, started: float) -> None:
        self._checked_at = started

    def record_listing(self, started: float, unread: Iterable[ListedFile], *, first: bool) -> None:
        """`unread` are the files whose reading has not begun. Each version of one counts once.

        In the `first` listing of a source, they arrived at their modification times.
        """
        files = {_digest(file): file for file in unread}
        new = [files[key].modified for key in files.keys() - self._times.unread]
        last = self._last_arrival(new, 0.0 if first else self._listed_at) if new else 0.0
        self._save(last_file=max(last, self._times.last_file), unread=frozenset(files))
        self._listed_at = self._checked_at = started

    def _last_arrival(self, modified: list[float | None], earliest: float) -> float:
        """Trusts a file's own time only if it is possible, as a client may set any."""
        now, expected = self._clock.time(), self.next_listing
        last = max(time if time and earliest <= time <= now else now for time in modified)
        # What the listing for a time of `expect` finds has come in time.
        return min(last, expected) if 0 <= now - expected < _GRACE_SECS else last

    def _save(self, **changes: object) -> None:
        self._times = replace(self._times, **changes)
        self._notes.save("", self._times)


def _digest(file: ListedFile) -> str:
    return hashlib.blake2b(ascii(tuple(file)).encode(), digest_size=8).hexdigest()
