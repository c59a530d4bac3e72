"""A source repeats nothing and loses nothing, whatever strikes it, and a failed file lands once."""

import secrets

import pytest

from app.receipts import BatchKey
from app.sources.ack_tracker import CheckpointTracker
from app.sources.pipeline import FilePipeline
from app.state.sqlite import StateDatabase
from tests.simulation.server import Fault
from tests.simulation.sources.machine import KINDS
from tests.simulation.sources.partner import Action
from tests.simulation.sources.run import play_source
from tests.simulation.sources.schedule import (
    AFTER_READ,
    HOURS,
    MODES,
    one_file,
    random_source_schedule,
)
from tests.simulation.test_schedules import slow_except
from tests.simulation.tier.cluster import Strike
from tests.simulation.tier.schedule import every_strike

SEEDS = [*range(70), 219, 335, 773, 1639, 2110, 2663, 3419, 5075, 20237, 20645, 30463, 41370, 42658]
"""The last six have found faults. `make simulate` plays many more."""
STEPS = {"save", "sync", "claim", "intent", "rename", "outcome", "move", "delete"}
QUEUE_STEPS = {"save", "sync", "store", "dequeue"}
ROTATION = [Action("append", 3), Action("rotate", 3, waits=True)]
CASES = {
    "watch": {"afterRead": "delete"},
    "tail": {"mode": "tail", "actions": ROTATION},
    "loads": {"mode": "loads"},
    "relay": {"mode": "relay", "afterRead": AFTER_READ["move"]},
    "queue": {"queue": {}},
    "relay-queue": {"mode": "relay", "queue": {}},
}


def play(*strikes, **options):
    print(schedule := one_file(*strikes, **options))
    checker = play_source(schedule)
    assert all(strike.fired for strike in schedule.strikes)
    return checker


@pytest.mark.parametrize("case", slow_except("relay", CASES))
def test_each_record_lands_once_after_a_kill_or_a_power_cut_at_each_step(case):
    """After a power cut, the restart comes when `journal.keyHours` has passed."""
    wanted = QUEUE_STEPS if "queue" in case else STEPS
    strikes = every_strike(play(**CASES[case]).cluster.steps, wanted, ["kill", "power"])
    # The state on the disk changes only at these two steps, so "after" is the next one's "before".
    strikes = [s for s in strikes if s.step not in ("save", "sync") or s.when == "before"]
    for strike in strikes:
        strike.seconds = HOURS if strike.kind == "power" else 1
        assert list(play(strike, **CASES[case]).copies().values()) == [1] * 6
    assert {strike.step for strike in strikes} >= wanted - {"move", "delete"}


@pytest.mark.parametrize("start", slow_except(0, range(2)))
def test_each_record_lands_once_in_random_schedules(start):
    kinds, modes = set(), set()
    for seed in SEEDS[start::2]:
        print("seed", seed)
        play_source(schedule := random_source_schedule(seed))
        kinds.update(strike.kind for strike in schedule.strikes if strike.fired)
        modes.add(schedule.mode)
    assert len(kinds) >= len(KINDS) - 1
    assert modes == set(MODES)


def test_a_seed_always_plays_the_same_way():
    def history(seed):
        machine = play_source(random_source_schedule(seed)).cluster
        landed = [(path, file.data) for path, file, *_ in machine.server.appeared]
        return machine.steps, machine.partner_server.calls, landed

    for seed in range(5):
        assert history(seed) == history(seed)


@pytest.mark.parametrize("mode", ["watch", "loads"])
def test_a_failed_file_delivers_nothing_and_its_correction_arrives_once(mode):
    assert not play(mode=mode, actions=[Action("bad", file=2)]).copies()
    checker = play(Strike("rename", "kill", "after"), mode=mode, actions=[Action("bad")])
    assert list(checker.copies().values()) == [1] * 6


@pytest.mark.parametrize("mode", ["watch", "loads", "relay"])
@pytest.mark.parametrize("kind", ["again", "copy"])
def test_identical_content_that_arrives_during_an_outage_is_not_repeated(mode, kind):
    actions = [Action("upload"), Action(kind, after=15)]
    kill = Strike("rename", "kill", "after")
    checker = play(kill, mode=mode, actions=actions, skipIdentical=True)
    assert list(checker.copies().values()) == [1] * 6


def test_a_restart_in_another_hour_lands_only_the_rest():
    checker = play(Strike("outcome", "power", seconds=HOURS))
    assert [path.split("/")[5] for path, *_ in checker.server.appeared] == ["08", "10"]


def test_a_log_that_is_made_and_rotated_during_an_outage_is_read():
    """The source is killed when it has seen the first rotation, but no new log."""
    actions = [*ROTATION, Action("rotate", 3, after=5)]
    case = {"mode": "tail", "actions": actions, "pollIntervalSecs": 0.3}
    history = play(**case)
    polls = sum(
        step == "examine" and moment < history.uploads[1].time - 0.1
        for moment, step in history.cluster.steps
    )
    assert play(Strike("examine", "kill", skip=polls - 1), **case).copies().total() == 9


def test_a_load_waits_for_a_folder_that_could_not_be_listed():
    schedule = one_file(mode="loads")
    schedule.partner_faults = [Fault("stat", "fail", path="/outbox", times=4)]
    assert play_source(schedule).copies().total() == 6


def _a_new_key(*_):
    return BatchKey(secrets.token_hex(), True)


def _save_at_once(tracker, checkpoint, size=0, add=CheckpointTracker.add):
    checkpoint.receipt = checkpoint.on_synced = None
    add(tracker, checkpoint, size)


BUGS = {
    "no key": (("app.sources.sending.key_for", _a_new_key), [Strike("rename", "kill", "after")]),
    "the id is stored after sending": (
        ("app.sources.pipeline.store_reading", lambda *_: None),
        [Strike("rename", "kill", "after")],
    ),
    "the id is not synced": (
        (StateDatabase, "_sync_files", lambda _: None),
        [Strike("rename", "power", "after")],
    ),
    "a key ends before its position is synced": (
        (StateDatabase, "after_sync", lambda _, callback: callback()),
        [Strike("rename", "power", "after", skip=1, seconds=HOURS)],
    ),
    "a position is saved before its batch has landed": (
        (CheckpointTracker, "add", _save_at_once),
        [Strike("rename", "kill")],
    ),
    "delivery before the check": ((FilePipeline, "_needs_check", lambda *_: False), []),
}


@pytest.mark.parametrize("bug", BUGS)
def test_it_notices(monkeypatch, bug):
    change, strikes = BUGS[bug]
    case = {"actions": [Action("upload" if strikes else "bad", file=2)], "pollIntervalSecs": 10}
    play(*strikes, **case)
    monkeypatch.setattr(*change)
    monkeypatch.setattr("tests.simulation.sources.run.LONGEST_WAIT", 30)
    with pytest.raises(AssertionError, match=r"records were (repeated|lost)|of a failed file"):
        play(*strikes, **case)
