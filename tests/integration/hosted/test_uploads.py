"""Which uploads count, and that each of those is delivered once."""

import asyncio
import errno
import os

import asyncssh
import pytest
from asyncssh import FXF_CREAT, FXF_WRITE, SFTPFailure, SFTPNoSuchFile, SFTPPermissionDenied

from app.remote.hosted import upload
from tests.integration.sources.rig import until
from tests.support.hosted import lines, put

AFTER_READ = pytest.mark.parametrize("action", ["keep", "delete", {"moveTo": "done"}], ids=str)


async def break_off(rig, name, content):
    async with rig.connect() as connection:
        file = await (await connection.start_sftp_client()).open(name, "wb")
        await file.write(content)
        connection.abort()
    await until(lambda: not rig.store.open_uploads)


async def test_a_close_wakes_the_source(rig):
    await rig.start()
    async with rig.session() as sftp:
        for number in range(3):
            await put(sftp, f"{number}.ndjson", lines(number))
            await until(lambda number=number: number in rig.numbers)
    assert await rig.settle() == [0, 1, 2]
    assert rig.metric("uploads_total", source="in", outcome="finished") == 3


async def test_a_close_succeeds_only_after_the_file_and_its_folder_are_synced(rig, monkeypatch):
    await rig.start()
    synced, fsync = [], os.fsync
    monkeypatch.setattr(os, "fsync", lambda fd: (fsync(fd), synced.append(os.fstat(fd).st_ino)))
    async with rig.session() as sftp:
        await put(sftp, "a.tmp", lines(1))
    path = rig.store.index.path_of(rig.store.file_at("a.tmp").id)
    assert {path.stat().st_ino, path.parent.stat().st_ino} <= set(synced)


@pytest.mark.parametrize("ending", ["connection", "session", "server"])
async def test_a_file_that_is_open_when_its_session_ends_is_not_read_until_resumed(rig, ending):
    await rig.start()
    async with rig.connect() as connection:
        sftp = await connection.start_sftp_client()
        await (await sftp.open("a", "wb")).write(lines(1))
        assert await rig.settle() == []
        if ending == "server":
            await rig.start()
        else:
            (connection.abort if ending == "connection" else sftp.exit)()
        await until(lambda: not rig.store.open_uploads)
    assert await rig.settle() == []
    async with rig.session() as sftp:
        assert (await sftp.stat("a")).size == len(lines(1))
        async with sftp.open("a", "ab") as file:
            await file.write(lines(2))
    assert await rig.settle() == [1, 2]


async def test_a_broken_upload_is_not_finished_by_a_rename_or_an_empty_resume(rig):
    await rig.start()
    await break_off(rig, "a.part", lines(1))
    async with rig.session() as sftp:
        with pytest.raises(SFTPFailure, match="broke off"):
            await (await sftp.open("a.part", "r+b")).close()
        await sftp.rename("a.part", "a")
        await sftp.utime("a", (5, 5))
    assert await rig.settle() == []


async def test_an_upload_that_starts_over_keeps_nothing_of_the_broken_one(rig):
    await rig.start()
    await break_off(rig, "a", lines(1, 2))
    async with rig.session() as sftp, sftp.open("a", "r+b") as file:
        await file.write(lines(3))
    assert await rig.settle() == [3]


async def test_a_resume_takes_over_from_a_session_that_seems_alive(rig):
    await rig.start()
    async with rig.session() as stale, rig.session() as sftp:
        first = await stale.open("a", "wb")
        await first.write(lines(1))
        async with sftp.open("a", "ab") as file:
            await file.write(lines(2))
        for call in (lambda: first.write(lines(3)), first.close):
            with pytest.raises(SFTPFailure):
                await call()
    assert await rig.settle() == [1, 2]


async def test_writes_may_overlap_and_come_in_any_order(rig):
    await rig.start()
    content = lines(1, 2, 3)
    async with rig.session() as sftp, sftp.open("a", "wb") as file:
        await file.truncate(100)
        await file.write(b"x" * 30, 10)
        for start, end in (16, 24), (0, 10), (8, 17):
            await file.write(content[start:end], start)
        await file.truncate(len(content))
    assert await rig.settle() == [1, 2, 3]


@pytest.mark.parametrize("by", ["write", "fsetstat", "setstat"])
async def test_a_file_with_a_hole_fails_its_close_and_keeps_what_came_before(rig, by):
    await rig.start()
    async with rig.session() as sftp:
        file = await sftp.open("a", "wb")
        await file.write(lines(1))
        if by == "write":
            await file.write(lines(3), 16)
        else:
            await (file.truncate(24) if by == "fsetstat" else sftp.truncate("a", 24))
        with pytest.raises(SFTPFailure, match="byte 8, so the file has a hole"):
            await file.close()
        assert (await sftp.stat("a")).size == 8
    assert await rig.settle() == []
    assert rig.store.used_bytes == 8


@pytest.mark.parametrize("call", ["pwritev", "fsync"])
async def test_a_disk_error_fails_the_close(rig, monkeypatch, call):
    await rig.start()
    errors, real = [OSError(errno.EIO, "Input/output error")], getattr(os, call)

    def fail_once(*arguments):
        if errors:
            raise errors.pop()
        return real(*arguments)

    async with rig.session() as sftp:
        await rig.settle()
        monkeypatch.setattr(upload, "os", type("Os", (), vars(os) | {call: fail_once}))
        with pytest.raises(SFTPFailure, match="Input/output error"):
            await put(sftp, "a", lines(1))
        assert await rig.settle() == []
        await put(sftp, "a", lines(2))
    assert await rig.settle() == [2]
    assert (rig.store.used_bytes, rig.store.buffered_bytes) == (8, 0)


async def test_a_file_that_is_removed_while_open_is_not_read(rig):
    await rig.start()
    async with rig.session() as sftp:
        file = await sftp.open("a", "wb")
        await file.write(lines(1))
        await sftp.remove("a")
        with pytest.raises(SFTPFailure, match="removed before"):
            await file.close()
    assert await rig.settle() == []
    assert not rig.store.files


@AFTER_READ
async def test_every_upload_under_one_name_arrives_in_order_after_an_outage(rig, action):
    await rig.start(afterRead=action)
    rig.is_down = True
    async with rig.session() as sftp:
        for number in range(6):  # all of one size and time
            name = "a" if number < 2 else "a.filepart"
            await put(sftp, name, lines(number))
            await sftp.utime(name, (5, 5))
            if number in (2, 3):
                await sftp.posix_rename(name, "a")
            elif number > 3:
                await sftp.remove("a")
                await sftp.rename(name, "a")
        assert await sftp.listdir() == ["a"]
    await until(lambda: rig.receiver.posts)
    await rig.start(afterRead=action)
    rig.is_down = False
    await until(lambda: len(rig.numbers) >= 6)
    assert await rig.settle() == list(range(6))
    await until(lambda: len(rig.store.files) == {"keep": 1, "delete": 0}.get(str(action), 6))


async def test_two_sessions_that_write_one_name_at_once_make_two_files(rig):
    await rig.start()
    async with (
        rig.session() as one,
        rig.session() as other,
        one.open("a", "wb") as first,
        other.open("a", "wb") as second,
    ):
        await first.write(lines(1, 2))
        await second.write(lines(3))
    assert sorted(await rig.settle()) == [1, 2, 3]


@AFTER_READ
async def test_a_file_that_was_read_can_be_touched_and_renamed_and_is_not_read_again(rig, action):
    await rig.start(afterRead=action)
    async with rig.session() as sftp:
        await put(sftp, "a", lines(1))
        assert await rig.settle() == [1]
        assert (await sftp.stat("a")).size == 8
        await sftp.utime("a", (5, 5))
        await sftp.chmod("a", 0o600)
        await sftp.rename("a", "b")
        assert (await sftp.stat("b")).mtime == 5
        assert not await sftp.exists("a")
        assert await sftp.listdir() == {"keep": ["b"], "delete": []}.get(str(action), ["done"])
        await put(sftp, "a", lines(2))
        assert await rig.settle() == [1, 2]
    await rig.start(afterRead=action)
    assert await rig.settle() == [1, 2]


async def test_a_deleted_file_stops_answering_stat_after_a_minute(rig):
    await rig.start(afterRead="delete")
    async with rig.session() as sftp:
        await put(sftp, "a", lines(1))
        await rig.settle()
        rig.clock.ahead = 61
        with pytest.raises(SFTPNoSuchFile):
            await sftp.stat("a")


@AFTER_READ
async def test_a_rename_while_the_destination_has_the_records_repeats_nothing(rig, action):
    await rig.start(afterRead=action)
    respond, loop, renamed = rig.receiver.usual, asyncio.get_running_loop(), asyncio.Event()

    def after_rename(post):
        asyncio.run_coroutine_threadsafe(renamed.wait(), loop).result(60)
        return respond(post)

    rig.receiver.usual = after_rename
    async with rig.session() as sftp:
        await put(sftp, "a.unusual", lines(1))
        await until(lambda: rig.receiver.posts)
        await sftp.rename("a.unusual", "a")
        await put(sftp, "a.unusual", lines(2))
        renamed.set()
    assert await rig.settle() == [1, 2]


async def test_renaming_a_folder_releases_its_files_once(rig):
    await rig.start()
    async with rig.session() as sftp:
        await sftp.makedirs("_temporary/0")
        await put(sftp, "_temporary/0/a", lines(1))
        assert await rig.settle() == []
        await sftp.rename("_temporary", "day")
        assert await rig.settle() == [1]
        await sftp.rename("day", "night")
    await rig.start()
    assert await rig.settle() == [1]
    assert rig.store.file_at("night/0/a")


async def test_a_change_to_a_finished_file_makes_a_new_one_and_no_change_makes_none(rig):
    await rig.start(mode="once")
    async with rig.session() as sftp:
        await put(sftp, "a", lines(1, 2))
        async with sftp.open("a", "r+b") as file:
            await file.utime((5, 5))
            await file.truncate(16)
        with pytest.raises(SFTPPermissionDenied, match="cannot be resized"):
            await sftp.truncate("a", 8)
        async with sftp.open("a", "ab") as file:
            await file.write(lines(3))
        async with sftp.open("a", FXF_WRITE | FXF_CREAT, encoding=None) as file:  # as scp does
            await file.write(lines(4))
            await file.truncate(8)
    assert await rig.settle() == [1, 2, 1, 2, 3, 4]


async def test_a_failed_file_is_read_again_under_a_name_that_corrects_it(rig):
    await rig.start()
    async with rig.session() as sftp:
        await put(sftp, "a.gz", lines(1))
        await put(sftp, "b", b"{")
        assert await rig.settle() == []
        assert rig.running_source.failed_files == 2
        await sftp.rename("a.gz", "a")
        await put(sftp, "b", lines(2))
    assert await rig.settle() == [1, 2]
    assert rig.running_source.failed_files == 0


async def test_a_failed_file_is_moved_and_can_be_moved_back(rig):
    await rig.start(onFailure={"moveTo": "failed"})
    async with rig.session() as sftp:
        await put(sftp, "a.gz", lines(1))
        assert await rig.settle() == []
        await sftp.rename("failed/a.gz", "a")
    assert await rig.settle() == [1]


@AFTER_READ
async def test_a_marker_releases_only_the_upload_that_it_follows(rig, action):
    await rig.start(marker="{name}.done", afterRead=action, mode="once")
    async with rig.session() as sftp:
        for number in range(1, 5):
            await put(sftp, "a", lines(number))
            if number != 2:
                await put(sftp, "a.done", b"")
        assert await rig.settle() == [1, 3, 4]
        await put(sftp, "a", lines(5))
        assert await rig.settle() == [1, 3, 4]
        await put(sftp, "a.done", b"")
    assert await rig.settle() == [1, 3, 4, 5]
    [replaced] = [file for file in rig.history() if file.state == "removed"]
    assert replaced.error == "it was not delivered, and was replaced or removed by the partner"


@pytest.mark.parametrize("pattern", ["in/*.json", "/up/in/a.json", "in"])
async def test_paths_choose_files_and_their_folders_are_made(rig, pattern):
    await rig.start(home="/up", paths=[pattern])
    async with rig.session() as sftp:
        await put(sftp, "other.json", lines(0))
        for number in (1, 2):
            await put(sftp, "in/a.json", lines(number))
            await rig.settle()
        with pytest.raises(SFTPPermissionDenied):
            await sftp.rename("in", "out")
    assert await rig.settle() == [1, 2]


async def test_a_partner_can_download_what_it_has_uploaded(rig):
    await rig.start()
    content = os.urandom(700_000)
    async with rig.session() as sftp:
        await put(sftp, "a.tmp", content)
        async with sftp.open("a.tmp", "rb") as file:
            assert await file.read() == content
            with pytest.raises(asyncssh.SFTPError, match="only for reading"):
                await file.write(b"x")


async def test_skip_identical_passes_over_a_second_upload_of_the_same_content(rig):
    await rig.start(skipIdentical=True)
    async with rig.session() as sftp:
        for number in 1, 1, 2:
            await put(sftp, "a", lines(number))
    await until(lambda: 2 in rig.numbers)
    assert await rig.settle() == [1, 2]
