"""The queue's settings, and the times of its schedule."""

from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from app.config.schedule import Schedule, check_cron
from tests.unit.config.test_config import destination, faults

STATE = {"stateDir": "state"}
DAILY = {"schedule": "0 2 * * *"}


@pytest.fixture(autouse=True)
def _password(monkeypatch):
    monkeypatch.setenv("PARTNER_PASSWORD", "hunter2")


def at(text):
    return int(datetime.fromisoformat(text).timestamp())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"queue": {"schedule": "02:00"}}, "wrong number of fields; write the minute, hour, day"),
        ({"queue": {"schedule": "0 25 * * *"}}, "bad hour"),
        ({"queue": {"schedule": "0 2 30 2 *"}}, "bad day-of-month"),
        ({"queue": {"whenEmpty": "send"}}, "whenEmpty: send needs a schedule"),
        ({"queue": {"schedule": None}}, "write a cron expression in quotes"),
        ({"queue": "0 2 * * *"}, 'write a schedule as {schedule: "0 2 * * *"}'),
        ({"queue": DAILY | {"timezone": "UTC"}}, "move it up, beside queue"),
        ({"queue": True}, "write {} for a queue"),
        ({"queue": {}, "fileName": "a_%Y%m%d.csv"}, "or set queue.schedule"),
        (
            {"queue": DAILY, "fileName": "%F.csv", "maxObjectBytes": "1GiB"},
            "or remove maxObjectBytes",
        ),
        (
            {"queue": DAILY | {"whenEmpty": "send"}, "format": "file"},
            "does not apply to format file",
        ),
        (
            {"queue": DAILY | {"whenEmpty": "send"}, "prefix": "{recordType}/"},
            "has no {recordType}",
        ),
    ],
)
def test_a_wrong_queue_names_the_remedy(settings, message):
    (fault,) = faults(STATE, **settings)
    assert message in fault


def test_a_queue_needs_a_place_that_lasts():
    (fault,) = faults(queue={})
    assert "the queue must survive a restart, so set stateDir" in fault


def test_a_schedule_allows_a_name_that_repeats():
    settings = destination(STATE, queue=DAILY, fileName="a.csv", controlFile={"name": "done"})
    assert (settings.queue.max_bytes, settings.queue.when_empty) == (10 * 2**30, "skip")


@pytest.mark.parametrize(
    ("cron", "zone", "start", "times"),
    [
        ("0 2 * * mon-fri", "Europe/Berlin", "2027-01-08T02:00+01", ["2027-01-11T02:00+01"]),
        ("@Daily", "Asia/Kolkata", "2027-01-08T00:00Z", ["2027-01-09T00:00+05:30"]),
        ("0 0 L * *", "UTC", "2028-02-01T00:00Z", ["2028-02-29T00:00Z", "2028-03-31T00:00Z"]),
        (
            "30 2 * * *",
            "Europe/Berlin",
            "2027-03-28T00:00+01",
            ["2027-03-28T03:00+02", "2027-03-29T02:30+02"],
        ),
        (
            "*/30 * * * *",
            "Europe/Berlin",
            "2027-03-28T01:30+01",
            ["2027-03-28T03:00+02", "2027-03-28T03:30+02"],
        ),
        (
            "30 2 * * *",
            "Europe/Berlin",
            "2027-10-31T00:00+02",
            ["2027-10-31T02:30+02", "2027-11-01T02:30+01"],
        ),
        (
            "0 * * * *",
            "Europe/Berlin",
            "2027-10-31T01:00+02",
            ["2027-10-31T02:00+02", "2027-10-31T03:00+01"],
        ),
        (
            "0 0 * * *",
            "America/Santiago",
            "2027-09-04T12:00-04",
            ["2027-09-05T01:00-03", "2027-09-06T00:00-03"],
        ),
    ],
)
def test_each_local_time_runs_once(cron, zone, start, times):
    schedule, moment = Schedule(check_cron(cron), ZoneInfo(zone)), at(start)
    for previous, time in zip([None, *times], map(at, times), strict=False):
        for between in range(moment, time, 601):
            assert schedule.next_after(between) == time
            assert not previous or schedule.latest(between) == at(previous)
        assert schedule.latest(time) == time
        moment = time


def test_names_have_the_scheduled_time_even_if_it_was_skipped():
    schedule = Schedule("30 2 * * *", ZoneInfo("Europe/Berlin"))
    times = (schedule.local_time(at(f"2027-03-28T{time}+02")) for time in ("03:00:00", "03:00:01"))
    assert [f"{time:%T}" for time in times] == ["02:30:00", "03:00:01"]
