"""The settings of a destination's queue."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, model_validator

from ..units import GIB, KIB, TIB
from .schedule import check_cron
from .types import Between, Settings, Size


def _has_expression(given: Any) -> Any:
    """A bare `schedule:` would otherwise deliver at once."""
    if given is None:
        raise ValueError('write a cron expression in quotes, as "0 2 * * *", or remove the setting')
    return given


OptionalCron = Annotated[
    Annotated[str, AfterValidator(check_cron)] | None, BeforeValidator(_has_expression)
]


class QueueSettings(Settings):
    """When what is queued gets delivered, and how much may wait."""

    schedule: OptionalCron = None
    """A [cron expression](queue.md#the-schedule) in `timezone`, in quotes, such as `"0 2 * * 1-5"`.
    At each of its times, all that is queued becomes one file for each prefix and record type.
    Without it, data is delivered as soon as possible."""
    when_empty: Literal["skip", "send"] = "skip"
    """`send` delivers a file with no records if nothing is queued at a scheduled time."""
    max_bytes: Annotated[Size, Between(KIB, 32 * TIB, size=True)] = 10 * GIB
    """The most that may be queued, counted before compression. Past it, a request gets a 429."""

    @model_validator(mode="after")
    def _has_times(self) -> Self:
        if self.when_empty == "send" and not self.schedule:
            raise ValueError("whenEmpty: send needs a schedule")
        return self


def _check_shape(given: Any) -> Any:
    """A bare `queue:` looks as if it turned the queue on, and YAML reads it as null."""
    if given is None or isinstance(given, bool):
        raise ValueError("write {} for a queue with the default settings, or remove the setting")
    if isinstance(given, str):
        raise ValueError('write a schedule as {schedule: "0 2 * * *"}')
    if isinstance(given, dict) and "timezone" in given:
        raise ValueError("timezone is a setting of the destination; move it up, beside queue")
    return given


OptionalQueue = Annotated[QueueSettings | None, BeforeValidator(_check_shape)]
