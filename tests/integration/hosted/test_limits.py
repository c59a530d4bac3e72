"""Authentication, and the limits that keep one client from harming another."""

import asyncio
import ipaddress
import os
import threading
from contextlib import AsyncExitStack

import asyncssh
import pytest
from asyncssh import PermissionDenied, SFTPFailure
from asyncssh.packet import String, UInt32, UInt64

from app.remote.hosted import admission, server, session, store, upload
from app.units import MIB
from tests.integration.sources.rig import until
from tests.support.hosted import PASSWORD, RawSftp, lines, put
from tests.support.programs import LOOPBACK

OTHER = {"id": "other", "username": "other"}


@pytest.fixture
def waits(monkeypatch):
    """The waits of password checks, which are skipped."""
    asked = []

    async def sleep(seconds):
        asked.append(seconds)

    monkeypatch.setattr(server, "asyncio", type("Asyncio", (), vars(asyncio) | {"sleep": sleep}))
    return asked


async def sign_in(rig, password=PASSWORD, **options):
    usual = {"client_keys": None, "password": password, "preferred_auth": "password"}
    async with rig.connect(**usual | options):
        pass


async def other_account_works(rig, number=7):
    async with rig.session(username="other") as sftp:
        await put(sftp, "a", lines(number))
    await until(lambda: number in rig.numbers)


async def test_a_password_or_a_key_is_enough_and_a_new_password_needs_no_restart(rig, waits):
    await rig.start()
    await sign_in(rig)
    await sign_in(rig, preferred_auth="keyboard-interactive")
    stranger = asyncssh.generate_private_key("ssh-ed25519")
    async with rig.connect(client_keys=[stranger, rig.key]):
        assert rig.metric("connections", source="in") >= 1
    assert rig.metric("failed_sign_ins_total") == 0
    rig.password_file.write_text("new\n")
    await sign_in(rig, "new")
    for attempt in sign_in(rig), rig.connect(client_keys=[stranger]), sign_in(rig, "x"):
        with pytest.raises(PermissionDenied):
            await attempt
    await until(lambda: rig.metric("failed_sign_ins_total") == 3)
    assert rig.metric("sign_ins_total", source="in") == 4


async def test_no_refusal_shows_whether_a_user_exists_and_each_slows_the_next(rig, waits, caplog):
    keys_only = {"id": "keys", "username": "keys", "password": None}
    far = {"id": "far", "username": "far", "allowFrom": ["192.0.2.0/24"]}
    await rig.start(keys_only, far)
    attempts = [("acme", "wrong"), ("hunter2", PASSWORD), ("keys", PASSWORD), ("far", PASSWORD)]
    offers = set()
    for username, password in attempts * 2:
        options = {"config": None, "username": username}
        offers.add(tuple(await asyncssh.get_server_auth_methods(LOOPBACK, rig.port, **options)))
        with pytest.raises(PermissionDenied):
            await sign_in(rig, password, username=username)
    assert len(offers) == 1
    assert waits[::2] == [0, 0.25, 0.5, 1, 2, 4, 8, 8]
    assert len(waits[1::2]) == 8
    assert max(waits[1::2]) <= server.REFUSAL_SECS
    logged = [record.fields for record in caplog.records if record.msg == "a sign-in failed"]
    assert [fields["failures"] for fields in logged] == [1, 2, 4, 8]
    assert "hunter2" not in str(logged)
    with pytest.raises(PermissionDenied):
        await rig.connect(username="far")
    await sign_in(rig)


async def test_an_address_that_no_account_allows_is_dropped(rig):
    await rig.start(allowFrom=["192.0.2.7", "2001:db8::/32"])
    with pytest.raises((asyncssh.ConnectionLost, ConnectionError)):
        await rig.connect()
    assert rig.metric("refused_connections_total") == 1
    await rig.start(allowFrom=["127.0.0.0/8"])
    await sign_in(rig)


class Peer:
    def __init__(self, host):
        self.origin, self.is_dropped = admission.origin_of(admission.parse_address(host)), False

    def drop(self):
        self.is_dropped = True


def test_bad_addresses_cannot_keep_a_good_one_out_or_fill_memory():
    now = [0]
    limits, good = admission.Admission(lambda: now[0]), Peer("::ffff:192.0.2.1")
    assert good.origin == Peer("192.0.2.1").origin
    assert sum(limits.admit(Peer(f"2001:db8::{n:x}")) for n in range(100)) == 32
    assert limits.admit(good)
    for n in range(1000):
        limits.admit(Peer(f"198.51.100.{n % 50}"))
    assert (len(limits.pending), good.is_dropped) == (256, False)
    assert limits.admit(Peer("192.0.2.2"))
    for n in range(11_000):
        limits.count_failure(str(ipaddress.ip_address(n)))
    assert (len(limits._failures), limits.delay(good.origin)) == (10_000, 0)
    limits.count_failure(good.origin)
    now[0] = 601
    assert limits.delay(good.origin) == 0


async def test_connections_that_do_not_authenticate_are_limited(rig, monkeypatch):
    monkeypatch.setattr(admission, "MAX_PENDING_PER_ADDRESS", 3)
    await rig.start()
    async with rig.session() as sftp:
        streams = [await asyncio.open_connection(LOOPBACK, rig.port) for _ in range(5)]
        await until(lambda: rig.metric("refused_connections_total") == 2)
        assert rig.metric("pending_connections") == 3
        await put(sftp, "a", lines(1))
    for _, writer in streams:
        writer.close()
    await until(lambda: rig.metric("pending_connections") == 0)
    await sign_in(rig)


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
