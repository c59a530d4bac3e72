"""The limits that keep one account from harming another."""

import asyncio
import itertools
import os
import threading
import time
from contextlib import AsyncExitStack

import asyncssh
import pytest
from asyncssh import SFTPFailure
from asyncssh.packet import String, UInt32, UInt64

from app.remote.hosted import server, session, store, upload
from app.units import MIB
from tests.integration.sources.rig import until
from tests.support.hosted import RawSftp, lines, put

OTHER = {"id": "other", "username": "other"}


async def other_account_works(rig, number=7):
    async with rig.session(username="other") as sftp:
        await put(sftp, "a", lines(number))
    await until(lambda: number in rig.numbers)


async def test_an_account_at_its_limits_leaves_another_working(rig, monkeypatch):
    monkeypatch.setattr(server, "MAX_CONNECTIONS", 2)
    monkeypatch.setattr(server, "MAX_SESSIONS", 3)
    await rig.start(OTHER)
    async with AsyncExitStack() as stack:
        first, second = [await stack.enter_async_context(rig.connect()) for _ in range(2)]
        with pytest.raises(asyncssh.Error):
            await stack.enter_async_context(rig.session())
        sftp, raw, _ = [
            await each
            for each in (first.start_sftp_client(), RawSftp.open(second), RawSftp.open(second))
        ]
        with pytest.raises(asyncssh.ChannelOpenError, match="at most 3 sessions"):
            await first.start_sftp_client()
        for n in range(session.MAX_OPEN_FILES):
            await sftp.open(str(n), "wb")
        with pytest.raises(SFTPFailure, match="at most 256 open files"):
            await sftp.open("more", "wb")
        codes = [(await raw.request("OPENDIR", String(".")))[0] for _ in range(40)]
        assert codes.count(asyncssh.FX_OK) == session.MAX_OPEN_FOLDERS
        await other_account_works(rig)
    account = rig.account
    await until(lambda: not (account.connections or account.sessions))
    assert (account.open_files, account.open_folders, rig.store.open_uploads) == (0, 0, {})


async def test_an_account_whose_disk_calls_hang_delays_no_other_and_buffers_little(
    rig, monkeypatch
):
    await rig.start(OTHER)
    released, write = threading.Event(), upload.UploadWriter._write

    def hang(writer, batch):
        assert writer._store is not rig.store or released.wait(60)
        write(writer, batch)

    monkeypatch.setattr(upload.UploadWriter, "_write", hang)
    async with rig.session() as sftp:
        files = [await sftp.open(f"{n}.tmp", "wb") for n in range(12)]
        writing = asyncio.gather(*(file.write(bytes(MIB + 1000)) for file in files))
        await until(lambda: rig.store.buffered_bytes > 8 * MIB)
        await other_account_works(rig)
        assert rig.store.buffered_bytes < 9 * MIB
        released.set()
        await writing
        await asyncio.gather(*(file.close() for file in files))
    assert (rig.store.buffered_bytes, rig.store.used_bytes) == (0, 12 * (MIB + 1000))


@pytest.mark.parametrize("window", [2**16, 2**32 - 1])
async def test_a_client_that_reads_no_responses_is_sent_no_more(rig, window):
    await rig.start(OTHER)
    async with rig.session() as sftp:
        await put(sftp, "a.tmp", bytes(MIB))
    await until(lambda: not rig.runtime.hosting.server.clients)
    async with rig.connect() as connection:
        [client] = rig.runtime.hosting.server.clients
        raw = await RawSftp.open(connection, window=window)
        _, handle = await raw.request("OPEN", String("a.tmp"), UInt32(1), UInt32(0))
        connection._transport.pause_reading()
        for _ in range(2000):
            raw.send("READ", handle, UInt64(0), UInt32(2**32 - 1))
        [channel] = client.connection._channels.values()

        def unsent():
            return client.connection._deferred_bytes + channel.get_write_buffer_size()

        await until(unsent)
        await other_account_works(rig)
        assert unsent() < MIB
        connection.abort()
    await until(lambda: not rig.account.sessions)


async def test_a_client_that_writes_faster_than_the_disk_is_held_to_its_window(rig, monkeypatch):
    await rig.start()
    write, queued = upload.UploadWriter._write, []

    def write_slowly(writer, batch):
        queued.append(sum(len(data) for data, _ in list(channel._recv_buf)))
        time.sleep(0.02)
        write(writer, batch)

    monkeypatch.setattr(upload.UploadWriter, "_write", write_slowly)
    async with rig.connect() as connection:
        raw = await RawSftp.open(connection)
        [client] = rig.runtime.hosting.server.clients
        [channel] = client.connection._channels.values()
        _, handle = await raw.request("OPEN", String("a.tmp"), UInt32(0x1A), UInt32(0))
        for n in range(100):
            raw.send("WRITE", handle, UInt64(n * 250_000), String(bytes(250_000)))
        for _ in range(100):
            await raw.receive()
    assert 0 < max(queued) <= server._WINDOW_BYTES


async def test_signals_and_window_sizes_are_not_kept(rig):
    await rig.start()
    async with rig.connect() as connection:
        raw = await RawSftp.open(connection)
        raw.writer.channel.send_signal("INT")
        raw.writer.channel.send_break(1)
        raw.writer.channel.change_terminal_size(80, 24)
        assert (await raw.request("STAT", String(".")))[0] == asyncssh.FX_OK


async def test_retries_at_the_quota_do_not_keep_the_server_searching_for_room(rig, monkeypatch):
    await rig.start(mode="once")
    async with rig.session() as sftp:
        await put(sftp, "a", lines(1))
        await sftp.remove("a")
    pauses, cpu = [], itertools.count(step=60)

    async def sleep(seconds):
        pauses.append(seconds)

    clock = {"monotonic": lambda: 0, "thread_time": lambda: next(cpu)}
    monkeypatch.setattr(store, "time", type("Time", (), clock))
    monkeypatch.setattr(store, "asyncio", type("Asyncio", (), vars(asyncio) | {"sleep": sleep}))
    for _ in range(3):
        await rig.store.make_room()
    assert pauses == [0, 600, 600]


async def test_the_folders_of_removed_files_count_until_those_are_read(rig, monkeypatch):
    monkeypatch.setattr(store, "MAX_ENTRIES", 4)
    await rig.start(mode="once")
    async with rig.session() as sftp:
        await sftp.makedirs("a/b")
        await put(sftp, "a/b/c", lines(1))
        await sftp.remove("a/b/c")
        with pytest.raises(SFTPFailure, match="at most 4 files and folders"):
            await sftp.rename("a", "d")
        assert await rig.settle() == [1]
        await until(lambda: rig.store.entry_count == 2)
        await sftp.rename("a", "d")


async def test_an_oversized_packet_ends_its_session_and_finishes_no_file(rig):
    await rig.start()
    async with rig.connect() as connection:
        raw = await RawSftp.open(connection)
        _, handle = await raw.request("OPEN", String("a"), UInt32(0x1A), UInt32(0))
        await raw.request("WRITE", handle, UInt64(0), String(lines(1)))
        raw.writer.write(UInt32(MIB))
        assert await raw.reader.read() == b""
    assert await rig.settle() == []


async def test_an_idle_connection_is_closed(rig, monkeypatch):
    await rig.start()
    monkeypatch.setattr(server, "IDLE_SECS", 0.05)
    async with rig.connect() as connection:
        await connection.wait_closed()
    await until(lambda: rig.metric("connections", source="in") == 0)


async def test_the_quota_counts_open_files_and_offsets_and_a_removal_frees_it(rig):
    await rig.start(OTHER, quotaBytes=2000)
    async with rig.session() as sftp:
        for attempt in (lambda file: file.write(b"x", 2**64 - 1), lambda f: f.truncate(2**62)):
            file = await sftp.open("huge", "wb")
            for call in attempt(file), file.close():
                with pytest.raises(SFTPFailure, match="at most 2000 bytes"):
                    await call
        async with sftp.open("a", "wb") as file:
            await file.write(lines(1) * 200)
            with pytest.raises(SFTPFailure, match="at most 2000 bytes"):
                await put(sftp, "b", lines(2) * 200)
        await other_account_works(rig)
        await rig.settle()
        for number in (3, 4):
            await put(sftp, "a", lines(number) * 200)
            await until(lambda: not rig.running_source.pending_bytes)
            await rig.settle()
    assert sorted(set(rig.numbers)) == [1, 3, 4, 7]
    assert rig.metric("used_bytes", source="in") == 1600
    assert rig.metric("no_room_total", source="in") >= 3


async def test_files_that_await_the_destination_count_against_the_quota(rig):
    await rig.start(quotaBytes=2000)
    rig.is_down = True
    async with rig.session() as sftp:
        await put(sftp, "a", lines(1) * 200)
        await sftp.remove("a")
        with pytest.raises(SFTPFailure, match="at most 2000 bytes"):
            await put(sftp, "a", lines(2) * 200)
    rig.is_down = False
    assert set(await rig.settle()) == {1}


async def test_the_number_of_files_and_folders_is_limited(rig, monkeypatch):
    monkeypatch.setattr(store, "MAX_ENTRIES", 2)
    await rig.start()
    async with rig.session() as sftp:
        await sftp.mkdir("a")
        await put(sftp, "b", b"")
        for attempt in sftp.mkdir("c"), put(sftp, "c", b""):
            with pytest.raises(SFTPFailure, match="at most 2 files and folders"):
                await attempt
        await sftp.rmdir("a")
        await put(sftp, "c", b"")


async def test_uploads_leave_room_on_the_disk(rig, monkeypatch):
    await rig.start()
    blocks = {"total": 2**30, "free": upload.KEEP_FREE_BYTES // 4096}
    disk = os.statvfs_result((4096, 4096, blocks["total"], 0, blocks["free"], 0, 0, 0, 0, 255))
    monkeypatch.setattr(os, "fstatvfs", lambda _: disk)
    async with rig.session() as sftp:
        with pytest.raises(SFTPFailure, match="disk is full"):
            await put(sftp, "a", lines(1))
    assert await rig.settle() == []
    assert rig.metric("no_room_total", source="in") == 1
