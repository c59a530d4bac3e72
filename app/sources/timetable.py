"""When a source's files arrived, whether one is late, and when its `schedule` is due."""

import hashlib
import math
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from functools import lru_cache
from zoneinfo import ZoneInfo

import msgspec
from msgspec.structs import replace

from .. import logs
from ..config.schedule import Schedule
from ..config.source import SourceSettings
from ..state.notes import Notes
from .context import Clock
from .listing import ListedFile

_GRACE_SECS = 60
"""How long after a time of `expect` the verdict waits for the listing that is made at that time."""
_LATE_LISTING_SECS = 300
"""How often a late source is listed at least, so that its alert ends soon after a file comes."""
_STORE_LISTING_SECS = 60
"""How often the time of a listing is stored, so that a poll which finds nothing seldom writes."""


class ArrivalTimes(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a `Timetable` stores, as JSON."""

    first_start: float
    last_file: float = 0.0
    last_scheduled: int = 0
    """When the last scheduled poll that finished had started; 0 while there is no `schedule`."""
    last_listing: float = 0.0
    """When a listing started, at most `_STORE_LISTING_SECS` before the last one."""
    unread: frozenset[str] = frozenset()
    """Digests of the files that have been counted, and whose reading has not begun."""


class Timetable:
    """Applies `schedule` and `expect`. Its facts are stored, so a restart changes no result."""

    def __init__(
        self, settings: SourceSettings, clock: Clock, notes: Notes[ArrivalTimes], last_read: float
    ) -> None:
        """`last_read` stands in for the last arrival in a state that has no `notes` yet."""
        zone, now = ZoneInfo(settings.timezone), clock.time()
        self._schedule_after = _next_time(settings.schedule, zone)
        self._expect_after = _next_time(settings.expect, zone)
        self._clock = clock
        self._notes = notes
        self._source = settings.id
        self._logged: int | None = None
        """The `late_since` that the log has."""
        self._times = notes.get("") or ArrivalTimes(now, last_read)
        self.last_listing = self._times.last_listing
        """When the last listing started, or 0."""
        self._checked_at = 0.0
        """The same for this process only, and a listing that failed counts too."""
        self._save(
            last_scheduled=(self._times.last_scheduled or int(now)) * bool(self._schedule_after)
        )

    @property
    def last_file(self) -> float | None:
        return self._times.last_file or None

    @property
    def late_since(self) -> int | None:
        """The first time of `expect` that passed without a file, if none has arrived since."""
        if not self._expect_after:
            return None
        times, missed = self._times, self._expect_after(int(self._times.first_start))
        if times.last_file:  # it met the first time that is not before it
            met = self._expect_after(math.ceil(times.last_file) - 1)
            missed = max(missed, self._expect_after(met))
        known_until = max(self._checked_at, self._clock.time() - _GRACE_SECS)
        return missed if missed <= known_until else None

    @property
    def next_poll(self) -> int | None:
        """The next time of `schedule`. It is in the past until that poll has finished."""
        return self._schedule_after(self._times.last_scheduled) if self._schedule_after else None

    @property
    def next_listing(self) -> float:
        """When the server must be listed, to tell whether a file is late."""
        again = math.inf if self.late_since is None else self._checked_at + _LATE_LISTING_SECS
        return min(self._next_expected, again)

    @property
    def _next_expected(self) -> float:
        return self._expect_after(int(self._checked_at)) if self._expect_after else math.inf

    def record_scheduled_poll(self, started: float) -> None:
        self._save(last_scheduled=int(started))

    def record_failed_listing(self, started: float) -> None:
        self._checked_at = started
        self._log_if_late()

    def record_listing(self, started: float, unread: Iterable[ListedFile], *, first: bool) -> None:
        """`unread` are the files whose reading has not begun. Each version of one counts once.

        In the `first` listing of a source, they arrived at their modification times.
        """
        files = {_digest(file): file for file in unread}
        new = [files[key].modified for key in files.keys() - self._times.unread]
        earliest = 0.0 if first else self.last_listing or math.inf
        last = self._last_arrival(new, earliest) if new else 0.0
        self._save(last_file=max(last, self._times.last_file), unread=frozenset(files))
        self.last_listing = self._checked_at = started
        if abs(started - self._times.last_listing) >= _STORE_LISTING_SECS:
            self._save(last_listing=started)
        self._log_if_late()

    def _log_if_late(self) -> None:
        since, logged, self._logged = self.late_since, self._logged, self.late_since
        if since is not None and since != logged:
            due = datetime.fromtimestamp(since, UTC).isoformat()
            logs.warning("a file is late", source=self._source, due=due)

    def _last_arrival(self, modified: list[float | None], earliest: float) -> float:
        """Trusts a file's own time only if it is possible, as a client may set any."""
        now, expected = self._clock.time(), self._next_expected
        last = max(time if time and earliest <= time <= now else now for time in modified)
        # What the listing for a time of `expect` finds has come in time.
        return min(last, expected) if 0 <= now - expected < _GRACE_SECS else last

    def _save(self, **changes: object) -> None:
        self._times = replace(self._times, **changes)
        self._notes.save("", self._times)


def _next_time(cron: str | None, zone: ZoneInfo) -> Callable[[int], int] | None:
    """`Schedule.next_after` with a cache, as each poll and scrape asks for the same few times."""
    return lru_cache(maxsize=8)(Schedule(cron, zone).next_after) if cron else None


def _digest(file: ListedFile) -> str:
    return hashlib.blake2b(ascii(tuple(file)).encode(), digest_size=8).hexdigest()
