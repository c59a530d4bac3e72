"""Whole files and `ifExists: replace` under faults, and the order in which one name is used."""

import asyncio
from functools import partial

import pytest

from app.delivery.server import replacement
from app.delivery.server.direct_upload import DirectUpload
from app.delivery.server.directory import RemoteDirectory
from app.delivery.turns import Turns
from app.delivery.upload import FileStatus
from app.journal.intents import FileIntent
from app.paths import temporary_name
from tests.simulation.named_files import (
    CONTROL,
    SERVERS,
    every_step,
    play_named,
    random_named_schedule,
)
from tests.simulation.server import Server
from tests.simulation.virtual_time import on_virtual_time
from tests.simulation.world import World

REPLACE = {"format": "file", "ifExists": "replace"}
SEEDS = [*range(200), 1054]  # `make simulate` plays many more
slow = pytest.mark.slow


def contents(server):
    return {path.removeprefix("/inbox/"): bytes(file.data) for path, file in server.files.items()}


def two_step_server(**files):
    server = Server()
    server.offers_posix_rename = False
    for name, data in files.items():
        server.plant(f"/inbox/{name}", data)
    return server


@pytest.mark.parametrize(
    ("server", "settings"),
    [
        ("posix", REPLACE),
        pytest.param("posix", {"format": "file"}, marks=slow),
        pytest.param("overwriting", REPLACE, marks=slow),
        pytest.param("discarding", REPLACE, marks=slow),
        pytest.param("blind", REPLACE, marks=slow),
        pytest.param("posix", REPLACE | {"controlFile": CONTROL}, marks=slow),
        pytest.param("two-step", REPLACE | {"controlFile": CONTROL}, marks=slow),
    ],
)
def test_a_name_holds_a_whole_file_with_each_fault_at_each_step(server, settings):
    struck = set()
    for schedule in every_step(settings, SERVERS[server]):
        print(schedule)
        play_named(schedule)
        struck.update(fault.operation for fault in schedule.faults if fault.fired)
    assert struck >= {"connect", "open", "write", "sync", "close", "rename"}


@pytest.mark.parametrize("start", [0, pytest.param(1, marks=slow)])
def test_a_name_holds_a_whole_file_in_random_schedules(start):
    statuses = set()
    for seed in SEEDS[start::2]:
        print("seed", seed)
        statuses.update(reply.status for reply in play_named(random_named_schedule(seed)).replies)
    assert statuses >= {200, 409, 503, None}


async def _nothing(*_, **__):
    return False


@pytest.mark.parametrize(
    ("change", "server", "words"),
    [
        ((RemoteDirectory, "withdraw", _nothing), "posix", "older file|describes another"),
        ((replacement._OldFile, "move_aside", _nothing), "posix", "describes another file"),
        ((replacement, "_REFUSALS_BEFORE_MOVING", 1), "overwriting", "empty for a moment"),
        ((replacement.Replacements, "end", _nothing), "two-step", "not put back"),
        ((Turns, "wait", _nothing), "posix", "older file|describes another"),
        (
            (
                DirectUpload,
                "_mark_landed",
                lambda t, **_: setattr(t.upload, "status", FileStatus.LANDED),
            ),
            "posix",
            "empty for a moment",
        ),
    ],
)
@slow
def test_the_checker_notices_a_missing_safeguard(monkeypatch, change, server, words):
    def play_all():
        settings = REPLACE | {"controlFile": CONTROL, "retryForSecs": 30 * (change[0] is Turns)}
        for schedule in every_step(settings, SERVERS[server]):
            if schedule.faults[0].operation in ("rename", "remove"):
                play_named(schedule)

    monkeypatch.setattr(*change)
    if change[0] is Turns:  # the journal keeps the order too
        monkeypatch.setattr(FileIntent, "_wait_for_turn", _nothing)
    with pytest.raises(AssertionError, match=words):
        play_all()


@on_virtual_time
async def test_files_for_one_name_land_in_the_order_of_their_requests():
    async with World(**REPLACE) as world:
        first = asyncio.create_task(world.put("a", b"first", parts=3, pause=1))
        await asyncio.sleep(0.5)
        replies = await asyncio.gather(first, world.put("a", b"second"))

    assert [reply.status for reply in replies] == [200, 200]
    assert [bytes(file.data) for _, file, *_ in world.server.appeared] == [b"first", b"second"]


@pytest.mark.parametrize(
    ("if_exists", "cause"), [("replace", "superseded"), ("fail", "name_taken")]
)
@on_virtual_time
async def test_a_slow_client_is_overtaken_and_never_replaces_the_newer_file(if_exists, cause):
    async with World(format="file", ifExists=if_exists) as world:
        older = asyncio.create_task(world.put("a", b"older", parts=3, pause=10))
        await asyncio.sleep(1)
        newer = await world.put("a", b"newer")
        await older

    assert (newer.status, round(newer.seconds)) == (200, 5)
    assert (older.result().status, older.result().body["cause"]) == (409, cause)
    assert contents(world.server) == {"a": b"newer"}


@on_virtual_time
async def test_a_small_batch_does_not_pass_a_large_one():
    async with World(filePerBatch=True, fileName="a", ifExists="replace") as world:
        batches = [[{"n": n, "text": "x" * 2_000_000 * (n % 2)}] for n in range(9)]
        await asyncio.gather(*map(world.post, batches))

    assert [file.data[6] - 48 for _, file, *_ in world.server.appeared] == list(range(9))


@pytest.mark.parametrize("slots", [1, 2, 8])
@on_virtual_time
async def test_slow_clients_leave_upload_slots_for_others(slots):
    async with World(format="file", parallelFiles=slots) as world:
        sending = asyncio.gather(
            *(world.put(f"{n}", b"slow", parts=4, pause=10) for n in range(20))
        )
        await asyncio.sleep(15)
        assert len(world.server.hidden()) == slots // 2
        quick = await world.put("quick", b"x")
        assert (quick.status, quick.seconds < 1) == (200, True)
        assert {reply.status for reply in await sending} == {200}


@on_virtual_time
async def test_a_large_file_that_would_fill_the_spool_midway_is_refused_at_once():
    async with World(format="file", top={"spoolBytes": 10_000}) as world:
        put = partial(world.post, content_type=None)
        first = asyncio.create_task(put(bytes(6000), route="PUT files/a", parts=3, pause=10))
        await asyncio.sleep(1)
        large = await put(bytes(6000), route="PUT files/b", parts=3, pause=1)
        small = await put(bytes(600), route="PUT files/c")
        assert (large.status, large.seconds, small.status, (await first).status) == (
            429,
            0,
            200,
            200,
        )
        await asyncio.sleep(1)
        assert (await put(bytes(10_000), route="PUT files/b")).status == 200


@on_virtual_time
async def test_a_body_that_stops_gets_a_408():
    async with World(format="file") as world:
        reply = await world.put("a", b"stops", parts=2, pause=61)

    assert (reply.status, round(reply.seconds), world.server.files) == (408, 60, {})


@on_virtual_time
async def test_each_cut_of_a_long_upload_has_its_own_retry_time():
    async with World(format="file", retryForSecs=10) as world:
        for moment in (25, 55, 85):
            asyncio.get_running_loop().call_at(moment, world.server.disconnect)
        reply = await world.put("a", bytes(3_000_000), parts=10, pause=10)

    assert (reply.status, world.metric("retries_total")) == (200, 3)


@on_virtual_time
async def test_a_cut_that_a_long_upload_survived_does_not_shorten_the_next_outage():
    async with World(format="file", retryForSecs=10) as world:
        server, loop = world.server, asyncio.get_running_loop()
        for moment, event in ((25, server.disconnect), (72, server.go_down), (75, server.come_up)):
            loop.call_at(moment, event)
        long = asyncio.create_task(world.put("long", bytes(3_000_000), parts=10, pause=10))
        await asyncio.sleep(73)
        replies = [await world.put("short", b"x"), await long]

    assert [reply.status for reply in replies] == [200, 200]


@on_virtual_time
async def test_a_folder_is_never_replaced():
    for forbidden in (set(), {"stat", "list"}):
        server = two_step_server(**{"a/kept": b"kept"})
        server.forbidden = forbidden
        server.inject("rename", "fail", times=99, path="/inbox/a")
        async with World(server, **REPLACE) as world:
            reply = await world.put("a", b"new")

        assert (reply.status, contents(server)) == (409, {"a/kept": b"kept"})


@on_virtual_time
async def test_a_replacement_stays_if_its_control_file_fails():
    server = two_step_server(**{"a": b"old", "a.ctl": b"old"})
    server.inject("open", "deny", path="*.ctl*")
    async with World(server, controlFile={}, **REPLACE) as world:
        reply = await world.put("a", b"new")

    assert (reply.status, reply.paths("landed")) == (503, ["/inbox/a"])
    assert contents(server) == {"a": b"new"}


@on_virtual_time
async def test_without_a_rename_the_old_control_file_goes_before_the_data_is_overwritten():
    server = two_step_server(**{"a": b"old", "a.ctl": b"old"})
    async with World(server, controlFile={"text": "{bytes}"}, rename=False, **REPLACE) as world:
        await world.put("a", b"newer")

    changes = [call[1:] for call in server.calls if call[1] in ("open", "remove")]
    assert changes == [("remove", "/inbox/a.ctl"), ("open", "/inbox/a"), ("open", "/inbox/a.ctl")]
    assert contents(server) == {"a": b"newer", "a.ctl": b"5"}


@pytest.mark.parametrize(
    ("age_of_upload", "has_name", "left"),
    [
        (10_000, False, {"a": b"old"}),  # a crash between the two renames
        (None, True, {"a": b"new"}),  # a crash after them
        (None, False, {"aside": b"old"}),  # and the partner has collected the new file
        (10, False, {"aside": b"old", "upload": b"new"}),  # another replica is between them now
    ],
)
@on_virtual_time
async def test_the_sweep_never_removes_the_only_file_of_a_name(age_of_upload, has_name, left):
    names = {"upload": temporary_name("a", tag="1-2-123456789")}
    names["aside"] = temporary_name("a", tag="1-2-123456789-old")
    server = two_step_server(**({"a": b"new"} if has_name else {}))
    server.plant(f"/inbox/{names['aside']}", b"old", age=100_000)
    if age_of_upload:
        server.plant(f"/inbox/{names['upload']}", b"new", age=age_of_upload)
    async with World(server, **REPLACE):
        await asyncio.sleep(5)

    assert contents(server) == {names.get(name, name): data for name, data in left.items()}


@on_virtual_time
async def test_the_sweep_does_not_put_an_old_file_back_after_a_newer_was_collected():
    server = two_step_server()
    for name, tag in (("a", ""), ("a", "-old"), ("a.ctl", "-old")):  # as after a crash
        server.plant(f"/inbox/{temporary_name(name, tag=f'1-2-123456789{tag}')}", b"old")
    async with World(server, controlFile={}, **REPLACE) as world:
        assert (await world.put("a", b"new")).status == 200
        server.collect()
        await asyncio.sleep(4 * 3600)

    assert server.visible() == {}


@pytest.mark.parametrize("whole", [True, False])
@on_virtual_time
async def test_the_last_request_wins_although_it_equals_an_abandoned_one(whole):
    settings = {"format": "file"} if whole else {"filePerBatch": True}
    async with World(fileName="a", ifExists="replace", **settings) as world:
        send = partial(world.put, "a") if whole else world.post
        world.server.go_down()
        for state in (b"1", b"2"):
            await send(b'{"n":%b}\n' % state, hang_up_after=1)
        world.server.come_up()
        last = await send(b'{"n":1}\n')
        await asyncio.sleep(60)

    assert (last.status, contents(world.server)) == (200, {"a": b'{"n":1}\n'})


@on_virtual_time
async def test_a_repeat_whose_first_request_fails_never_replaces_a_newer_file():
    async with World(retryForSecs=0, **REPLACE) as world:
        world.server.inject("sync", "slow", seconds=2)
        world.server.inject("close", "fail")
        put = partial(world.put, "a", b"older", idempotency_key="k")
        first = asyncio.create_task(put())
        await asyncio.sleep(1)
        repeat = asyncio.create_task(put(parts=3, pause=10))
        await asyncio.sleep(5)
        replies = [await world.put("a", b"newer"), await first, await repeat]

    assert [reply.status for reply in replies] == [200, 503, 409]
    assert contents(world.server) == {"a": b"newer"}
