"""Keyed records reach the partner once, whatever strikes three replicas on one journal."""

import pytest

from app.journal import leases
from app.journal.intents import FileIntent
from tests.simulation.test_schedules import slow_except
from tests.simulation.tier.cluster import KINDS, Strike
from tests.simulation.tier.run import play_one, play_tier
from tests.simulation.tier.schedule import CONTROL, every_strike, random_tier_schedule

SEEDS = [*range(120), 5842]  # `make simulate` plays many more
CASES = {
    "batches": {"layout": "batches"},
    "whole": {"layout": "whole-numbered", **CONTROL},
    "replacing": {"layout": "whole-replacing"},
}
STEPS = {"claim", "counter", "intent", "rename", "control", "outcome"}
SETTLING = {"takeover", "adopt", "settling", "settle"}


def strike_each_step(*first, wanted, kinds=KINDS, **case):
    """Returns the steps that were struck. Nothing here takes a file, so there is no exception."""
    strikes = list(every_strike(play_one(*first, **case).cluster.steps, wanted, kinds))
    for strike in strikes:
        checker = play_one(*first, strike, **case)
        assert any(reply.status == 200 for reply in checker.replies)
        assert not checker.exceptions
    return {strike.step for strike in strikes}


@pytest.mark.parametrize("case", slow_except("replacing", CASES))
def test_records_land_once_with_each_fault_at_each_step(case):
    struck = strike_each_step(wanted=STEPS, **CASES[case])
    assert struck == STEPS - (set() if case == "whole" else {"counter", "control"})


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "when"), [("batches", "after"), ("whole-replacing", "before")])
def test_records_land_once_with_each_fault_at_each_step_of_the_settling(layout, when):
    kill = Strike("rename", "kill", when)
    assert strike_each_step(kill, wanted=SETTLING, kinds=KINDS[:4], layout=layout) == SETTLING


@pytest.mark.parametrize("step", ["claim", "intent", "rename"])
def test_a_repeat_gets_its_200_within_30_seconds_of_a_kill(step):
    reply = play_one(Strike(step, "kill", "after"), layout="whole").replies[-1]
    assert reply.status == 200
    assert 15 < reply.sent + reply.seconds < 30


@pytest.mark.parametrize("choice", ["resend", "assumeLanded", "fail"])
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_file_under_neither_name_is_the_one_exception(choice, when):
    server = {"takes_after": 1, "discards_uploads": True}
    kill = Strike("rename", "kill", when)
    checker = play_one(kill, layout="whole", server=server, ifUnconfirmed=choice)
    assert checker.exceptions == {(choice.replace("fail", "admin"), "file", when == "after"): 1}
    copies = (when == "after") + (choice == "resend")
    assert len(checker.server.appeared) == (1 if choice == "fail" else copies)
    assert any(r.body.get("cause") == "unconfirmed" for r in checker.replies) == (choice == "fail")


@pytest.mark.parametrize("start", slow_except(0, range(4)))
def test_records_land_once_in_random_schedules(start):
    kinds = set()
    for seed in SEEDS[start::4]:
        print("seed", seed)
        play_tier(schedule := random_tier_schedule(seed))
        kinds.update(strike.kind for strike in schedule.strikes if strike.fired)
    assert kinds == set(KINDS)


def test_a_seed_always_plays_the_same_way():
    def steps(seed):
        return play_tier(random_tier_schedule(seed)).cluster.steps

    for seed in range(4):
        assert steps(seed) == steps(seed)


async def _commit_nothing(_):
    return True


@pytest.mark.parametrize(
    ("change", "strike"),
    [
        ((FileIntent, "confirm", _commit_nothing), Strike("rename", "kill", "after")),
        ((leases, "is_held", lambda *_: True), Strike("close", "pause", "after", seconds=45)),
        (("app.destination.ingest.landed_ranges", lambda _: []), Strike("intent", "kill", skip=1)),
    ],
    ids=["the intent after the rename", "no fencing", "a repeat that writes everything"],
)
def test_it_notices(monkeypatch, change, strike):
    play_one(strike, parallelFiles=1)
    monkeypatch.setattr(*change)
    with pytest.raises(AssertionError, match="reached the partner twice"):
        play_one(strike, parallelFiles=1)
