"""Loads, expiry and restarts of a hosted source."""

import pytest

from app.config.root import parse
from app.errors import SftpostError
from app.sources.hosted import handover
from app.sources.inspection import check_source, sample
from tests.integration.sources.rig import until
from tests.support.hosted import PASSWORD, lines, put

DAY = 86400


def loads(rig, **settings):
    key = {"file": str(rig.password_file)}
    return {"directory": "ctl", "apiKey": key, "tables": {"t": {}}, **settings}


def control(name):
    return f"uploadFilename={name}\nuserAPIKey={PASSWORD}\nrunTaskJob=j\ntargetTableName=t".encode()


def removed(rig):
    return {file.path: file.error for file in rig.history() if file.state == "removed"}


async def expire(rig):
    await rig.runtime.hosting.handovers["in"].expire()


@pytest.mark.parametrize("action", ["keep", "delete"])
@pytest.mark.parametrize("same_control", [True, False])
async def test_each_control_file_loads_the_data_that_it_followed(rig, action, same_control):
    await rig.start(controlFiles=loads(rig), afterRead=action)
    rig.is_down = True
    async with rig.session() as sftp:
        for number in range(1, 6):
            await put(sftp, "a", lines(number) if number != 4 else b"{")
            if number != 2:
                await put(sftp, f"ctl/{0 if same_control else 9 - number}.ctl", control("a"))
    rig.is_down = False
    await until(lambda: 5 in rig.numbers)
    assert await rig.settle() == [1, 3, 5]
    history = rig.running_source.history
    assert sum(run.loads_failed for run in history.runs(1000)) == 1


async def test_a_control_file_that_is_sent_again_loads_nothing_twice(rig):
    await rig.start(controlFiles=loads(rig), home="/up")
    async with rig.session() as sftp:
        await put(sftp, "a", lines(1))
        for name in "/up/a", "a":
            await put(sftp, "ctl/a.ctl", control(name))
            assert await rig.settle() == [1]
    assert rig.running_source.failed_files == 0


async def test_files_expire_with_a_line_each_unless_they_await_their_destination(
    rig, monkeypatch, caplog
):
    monkeypatch.setattr(handover, "_MAX_CHANGED_FILES", 2)
    await rig.start(keepDays=10)
    async with rig.session() as sftp:
        for name, content in {"read": lines(1), "bad": b"{", "a.tmp": lines(2)}.items():
            await put(sftp, name, content)
        await (await sftp.open("broken", "wb")).write(lines(3))
    await until(lambda: not rig.store.open_uploads)
    await rig.settle()
    rig.is_down = True
    async with rig.session() as sftp:
        await put(sftp, "waits", lines(4))
        await sftp.utime("read", (0, 0))
    rig.clock.ahead = 9 * DAY
    await expire(rig)
    assert not removed(rig)
    rig.clock.ahead = 11 * DAY
    await until(lambda: len(removed(rig)) == 4)
    assert removed(rig) == {
        "/read": None,
        "/bad": "it had failed, and expired after 10 days",
        "/a.tmp": "it was not delivered, and expired after 10 days",
        "/broken": "its upload broke off, and it expired after 10 days",
    }
    warned = {getattr(line, "fields", {}).get("detail") for line in caplog.records}
    assert "/a.tmp: it was not delivered, and expired after 10 days" in warned
    rig.is_down = False
    assert await rig.settle() == [1, 4]
    assert rig.running_source.status.warnings == []
    await expire(rig)
    assert not list((rig.store.index.folder / "files").iterdir())
    assert (rig.store.used_bytes, rig.running_source.failed_files) == (0, 0)


async def test_a_load_that_awaits_its_destination_keeps_its_files(rig):
    await rig.start(controlFiles=loads(rig), mode="once")
    async with rig.session() as sftp:
        await put(sftp, "named", lines(1))
        await put(sftp, "never-named", lines(2))
        await put(sftp, "ctl/a.ctl", control("named"))
    rig.clock.ahead = 181 * DAY
    await expire(rig)
    assert await rig.settle() == [1]
    await expire(rig)
    assert removed(rig) == {
        "/named": None,
        "/ctl/a.ctl": None,
        "/never-named": "it was not delivered, and expired after 180 days",
    }


async def test_pull_delivers_what_was_received_and_again_repeats_it(rig):
    await rig.start(mode="once")
    async with rig.session() as sftp:
        for number, name in enumerate("aab"):
            await put(sftp, name, lines(number))
    settings = parse(rig.config()).source("in")
    assert "2 files match" in await check_source(settings)
    assert (await sample(settings)).columns == {"n": "int64"}
    for again, expected in (False, [0, 2, 1]), (False, []), (True, [1, 2]):
        await rig.start(polling=False)
        rig.records = []
        if again:
            rig.running_source.forget_files()
        await rig.running_source.run_once(run := rig.running_source.new_run("pull"))
        assert (run.summary.state, rig.numbers) == ("succeeded", expected)


async def test_a_lost_index_stops_the_start_and_deletes_nothing(rig):
    await rig.start()
    async with rig.session() as sftp:
        await put(sftp, "a.tmp", lines(1))
    await rig.stop()
    (rig.store.index.folder / "index.sqlite").unlink()
    with pytest.raises(SftpostError, match=r"index\.sqlite is missing"):
        await rig.start()
    assert rig.store.index.path_of(1).read_bytes() == lines(1)


async def test_a_port_that_is_taken_is_named(rig):
    rig.port = rig.receiver.port
    with pytest.raises(SftpostError, match=f"cannot listen for SFTP on 127.0.0.1 port {rig.port}"):
        await rig.start()
