"""What got a 202 lands once and on time, whatever strikes three replicas on one queue."""

import pytest

from app.config.schedule import Schedule
from app.journal.queue import jobs, landing
from tests.simulation.queue.run import play_queue
from tests.simulation.queue.schedule import (
    AUTUMN,
    PERIOD,
    SPRING,
    STEPS,
    Cron,
    random_queue_schedule,
    two_callers,
)
from tests.simulation.test_schedules import slow_except
from tests.simulation.tier.cluster import KINDS, Strike
from tests.simulation.tier.schedule import CONTROL, every_strike

SEEDS = range(60)  # `make simulate` plays many more
HEARTBEAT = {"queue": {"whenEmpty": "send"}}


def play(*strikes, **options):
    print(schedule := two_callers(*strikes, **options))
    checker = play_queue(schedule)
    assert all(strike.fired for strike in schedule.strikes)
    return checker


def strike_each_step(*first, wanted, kinds, **case):
    """Returns the steps that were struck. Nothing here takes a file, so there is no exception."""
    strikes = list(every_strike(play(*first, **case).cluster.steps, wanted, kinds))
    for strike in [strike for strike in strikes if not strike.skip]:
        checker = play(*first, strike, **case)
        assert checker.deliveries[0]["state"] == "landed"
        assert checker.marks == {None}
    return {strike.step for strike in strikes}


@pytest.mark.parametrize("kind", slow_except("kill", KINDS))
def test_a_batch_lands_once_with_a_fault_at_each_step(kind):
    wanted = {"store", "run", "job", "counter", "write", "intent", "rename", "control", "dequeue"}
    assert strike_each_step(wanted=wanted, kinds=[kind], **CONTROL) == wanted


@pytest.mark.slow
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_batch_lands_once_with_a_fault_at_each_step_of_the_settling(when):
    wanted, kill = {"takeover", "adopt", "settling", "settle"}, Strike("rename", "kill", when)
    assert strike_each_step(kill, wanted=wanted, kinds=KINDS[:2]) == wanted


@pytest.mark.parametrize("start", slow_except(0, range(4)))
def test_the_promise_holds_in_random_schedules(start):
    steps = set()
    for seed in SEEDS[start::4]:
        print("seed", seed)
        play_queue(schedule := random_queue_schedule(seed))
        steps.update(strike.step for strike in schedule.strikes if strike.fired)
    assert len(steps & set(STEPS)) >= 6


def test_a_batch_at_the_moment_of_a_run_is_in_that_run_or_the_next():
    runs = set()
    for milliseconds in range(-9, 2):
        schedule = two_callers()
        schedule.callers[1].start = PERIOD + milliseconds / 1000
        [run] = (time for time, own in play_queue(schedule).files_by_time().items() if 1 in own)
        runs.add(run)
    assert runs == {"20270115-090020", "20270115-090040"}


def test_a_cancel_that_races_a_run_either_works_or_is_refused():
    results = set()
    for milliseconds in range(-10, 200, 10):
        checker = play(more={"cancels": [(PERIOD + milliseconds / 1000, 1)]})
        assert checker.cancels[1] == (not checker.copies[1, 0])
        results.add(checker.cancels[1])
    assert results == {True, False}


def test_times_that_were_missed_are_made_up_by_one_run():
    checker = play(more={"blackouts": [(5, "kill", 60)], "lasts": 85}, **HEARTBEAT)
    assert checker.files_by_time() == {"20270115-090100": {0, 1}, "20270115-090120": set()}


def test_a_first_start_makes_up_nothing():
    checker = play(start=SPRING + 5, **HEARTBEAT)
    assert checker.files_by_time() == {"20270328-015940": {0, 1}}


def test_a_time_that_the_clocks_skip_runs_at_the_change():
    checker = play(cron=Cron((0,), (2, 30)), start=SPRING, **HEARTBEAT)
    assert checker.files_by_time() == {"20270328-023000": {0, 1}}
    assert [time for _, time in checker.store.runs] == [SPRING + 40]


def test_a_time_that_the_clocks_repeat_runs_once():
    skip_the_hour = {"blackouts": [(30, "pause", 3550)], "lasts": 3650}
    checker = play(cron=Cron((30,), (2, 59)), start=AUTUMN, more=skip_the_hour, **HEARTBEAT)
    assert checker.files_by_time() == {"20271031-025930": {0, 1}}


@pytest.mark.parametrize("seconds", [-600, -5, 5, 600])
def test_replicas_whose_clocks_disagree_run_each_time_once_and_never_early(seconds):
    errors = [(moment, 0, seconds) for moment in (0.9, 17, 19.5, 39.9)]
    checker = play(more={"clock_errors": errors, "clock_spread": 90_000, "lasts": 45}, **HEARTBEAT)
    assert checker.files_by_time() == {"20270115-090020": {0, 1}, "20270115-090040": set()}


def test_a_replica_that_stops_with_a_rename_unanswered_ends():
    cut, stop = Strike("rename", "cut", "after", seconds=60), {"blackouts": [(21, "stop", 5)]}
    checker = play(cut, more=stop, ifUnconfirmed="fail")
    assert all(replica.killed_at for replica in checker.cluster.everyone[:3])
    assert checker.files_by_time() == {"20270115-090020": {0, 1}}


def _whatever_became_of_the_job(transaction, job):
    return jobs.rows.load_partition(transaction, job.partition.id)


@pytest.mark.parametrize(
    ("change", "strikes", "message"),
    [
        ((landing, "last_file", lambda *_: None), [Strike("outcome", "kill")], "twice|stays"),
        ((jobs, "_partition_of", _whatever_became_of_the_job), [], "cancelled, does not list"),
        ((Schedule, "latest", lambda _, moment: moment + 1), [], "not scheduled"),
    ],
    ids=["the last file is forgotten", "a cancel is not noticed", "a run has another time"],
)
def test_it_notices(monkeypatch, change, strikes, message):
    upload = next(moment for moment, step in play().cluster.steps if step == "open")
    play(*strikes, more={"cancels": [(upload, 1)]})
    monkeypatch.setattr(*change)
    monkeypatch.setattr("tests.simulation.queue.run.LONGEST_WAIT", 1)
    with pytest.raises(AssertionError, match=message):
        play(*strikes, more={"cancels": [(upload, 1)]})
