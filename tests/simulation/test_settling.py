"""What becomes of a keyed file whose uploader died, was paused or got no answer."""

import asyncio
import json
from copy import deepcopy
from dataclasses import replace

import pytest

from tests.simulation.tier.cluster import Strike
from tests.simulation.tier.run import play_one, play_tier
from tests.simulation.tier.schedule import CONTROL, one_caller
from tests.simulation.virtual_time import on_virtual_time
from tests.simulation.world import World

LEAVES_NO_TRACE = {"takes_after": 0.0005, "discards_uploads": True}
UPLOAD_ONLY = {"forbidden": {"stat", "list", "read", "remove"}}
KILL_BEFORE = Strike("rename", "kill", "before")


def appeared(checker):
    return [path for path, *_ in checker.server.appeared]


def test_a_resent_file_stays_marked_when_its_uploader_reports_late():
    strike = Strike("rename", "db-down", "after", seconds=45)
    checker = play_one(strike, layout="whole", server=LEAVES_NO_TRACE)
    assert checker.exceptions == {("resend", "file", True): 1}


def test_a_200_that_lists_both_copies_of_a_resent_file_counts_its_records_once():
    strike = Strike("rename", "db-down", "after", seconds=45)
    schedule = one_caller(strike, server=LEAVES_NO_TRACE)
    schedule.callers[0].repeats_after = 60
    body = play_tier(schedule).replies[-1].body
    assert sum(file["records"] for file in body["files"]) > body["records"] == 7


def test_a_paused_settler_does_not_assume_what_another_has_disproved():
    pause = Strike("settling", "pause", "after", seconds=45)
    assert not play_one(KILL_BEFORE, pause, layout="whole", ifUnconfirmed="assumeLanded").exceptions


def test_an_admin_answers_for_each_file_of_a_batch():
    options = {"server": LEAVES_NO_TRACE, "ifUnconfirmed": "fail", "database_latency": 0.05}
    checker = play_one(Strike("rename", "kill", "after", skip=1), **options)
    assert checker.exceptions.keys() == {("admin", "file", True), ("admin", "file", False)}


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("step", ["rename", "control"])
def test_after_an_admins_answer_the_partner_has_one_file_and_one_control_file(step, when):
    options = {"server": LEAVES_NO_TRACE, "ifUnconfirmed": "fail", **CONTROL}
    checker = play_one(Strike(step, "kill", when), layout="whole", **options)
    assert checker.exceptions.total() == 1
    assert appeared(checker) == ["/inbox/a/pay", "/inbox/a/pay.ctl"]


@pytest.mark.parametrize("step", ["intent", "rename"])
def test_a_repeat_is_not_superseded_by_a_later_request_with_its_key(step):
    kill = Strike(step, "kill", "after")
    schedule = one_caller(kill, layout="whole-replacing", server=LEAVES_NO_TRACE)
    vars(schedule.callers[0]).update(twin=True, timeouts=[])
    for seed in range(4):  # either of the two may get the claim
        checker = play_tier(replace(deepcopy(schedule), seed=seed))
        assert [reply.status for reply in checker.replies] == [200]


def test_a_repeat_that_waits_for_its_claim_does_not_supersede_a_later_batch():
    schedule = one_caller(Strike("intent", "kill", "after"), layout="replacing-batch")
    first = replace(schedule.callers[0], timeouts=[])
    schedule.callers = [first, replace(first, start=10)]
    checker = play_tier(schedule)
    assert [reply.status for reply in checker.replies_to[1]] == [200]
    assert json.loads(checker.server.files["/inbox/a/pay"].data.splitlines()[0])["batch"] == 1


def test_nothing_is_decided_while_the_directory_is_missing():
    strike, server = Strike("rename", "cut", "after", seconds=0), {"loses_directory_for": 5}
    assert not play_one(strike, layout="whole", server=server).exceptions


def test_an_account_that_may_only_upload_still_finds_a_file_that_was_not_renamed():
    assert not play_one(KILL_BEFORE, layout="whole", server=UPLOAD_ONLY).exceptions


@pytest.mark.parametrize("step", ["rename", "control"])
def test_a_repeat_that_cannot_tell_whose_file_has_its_name_asks_for_an_admin(step):
    checker = play_one(Strike(step, "kill", "after"), layout="whole", server=UPLOAD_ONLY, **CONTROL)
    assert "unconfirmed" in [reply.body.get("cause") for reply in checker.replies]
    assert appeared(checker) == ["/inbox/a/pay", "/inbox/a/pay.ctl"]


@on_virtual_time
async def test_a_late_rename_cannot_follow_a_resent_file_where_the_account_may_not_delete():
    async with World(tempDirectory="staging") as world:
        vars(world.server).update(UPLOAD_ONLY)
        world.server.inject("rename", "cut", late=20)
        world.server.inject("rename", "fail", times=2)
        assert (await world.post([{"n": 1}], idempotency_key="k")).status == 200
        world.server.collect()
        await asyncio.sleep(30)
        assert len(world.server.appeared) == 1


@on_virtual_time
async def test_with_rename_false_the_right_size_does_not_show_that_a_file_is_whole():
    async with World(rename=False, retryForSecs=0) as world:
        world.server.inject("close", "cut")
        assert (await world.post([{"n": 1}], idempotency_key="k")).status == 503
        (file,) = world.server.files.values()
        file.data[:4] = bytes(4)
        assert (await world.post([{"n": 1}], idempotency_key="k")).status == 200
        assert world.records() == [{"n": 1}]
