"""The times of a cron schedule in a time zone. Each is in whole seconds since 1970.

Cron is read as the local clock shows it, so each local time runs once. One that a clock change
repeats runs the first time, and one that it skips runs at the change.
"""

from bisect import bisect_left
from dataclasses import dataclass
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

_ALIASES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
}
_FORM = 'minute, hour, day, month and weekday, as in "0 2 * * 1-5" for 02:00 from Monday to Friday'
_SECOND = timedelta(seconds=1)


def check_cron(text: str) -> str:
    """Returns the expression without an alias. Raises `ValueError` with advice."""
    expression = _ALIASES.get(text.strip().lower(), text)
    try:
        next(CronSim(expression, datetime(2027, 1, 1)))  # noqa: DTZ001 - any local time
    except CronSimError as error:
        raise ValueError(f"{str(error).lower()}; write the {_FORM}") from None
    except StopIteration:
        raise ValueError("names no day that exists") from None
    return expression


@dataclass(frozen=True)
class Schedule:
    """A cron expression that has passed `check_cron`, and its zone."""

    expression: str
    zone: ZoneInfo

    def next_after(self, moment: int) -> int:
        times = map(self._moment_of, CronSim(self.expression, self._local(moment)))
        return next(time for time in times if time > moment)

    def latest(self, moment: int) -> int:
        """The last time up to `moment`, which may be `moment` itself."""
        local = self._local(moment)
        repeated = timedelta(seconds=moment - self._moment_of(local))
        earlier = CronSim(self.expression, local + repeated + _SECOND, reverse=True)
        return next(time for time in map(self._moment_of, earlier) if time <= moment)

    def local_time(self, moment: int) -> datetime:
        """The time for a run's names. A skipped 02:30 stays 02:30, although it runs at 03:00."""
        named = next(CronSim(self.expression, self._local(moment) + _SECOND, reverse=True))
        if self._moment_of(named) == moment:
            return named.replace(tzinfo=self.zone)
        return datetime.fromtimestamp(moment, self.zone)

    def _local(self, moment: int) -> datetime:
        return datetime.fromtimestamp(moment, self.zone).replace(tzinfo=None, fold=0)

    def _moment_of(self, local: datetime) -> int:
        first, second = (int(local.replace(tzinfo=self.zone, fold=n).timestamp()) for n in (0, 1))
        if first <= second:
            return first
        return second + bisect_left(range(second, first), local, key=self._local)
