"""The test servers are what they claim to be."""

import asyncio
import time
from contextlib import asynccontextmanager
from functools import partial

import asyncssh
import pytest

from tests.support.account import KEY_TYPES
from tests.support.files import all_files
from tests.support.mock_sftp.server import FSYNC, LIMITS, MockSftp
from tests.support.openssh import VARIANTS, OpenSSH
from tests.support.other_servers import Dropbear, ProFTPD, Rclone

LOST = (asyncssh.SFTPConnectionLost, asyncssh.SFTPNoConnection, asyncssh.ConnectionLost, OSError)
LEGACY = {
    "kex_algs": "+diffie-hellman-group1-sha1",
    "encryption_algs": "+aes128-cbc",
    "server_host_key_algs": "ssh-rsa",
    "signature_algs": "ssh-rsa",
    "mac_algs": "hmac-sha1",
}
SERVERS = {
    **{f"openssh-{name}": partial(OpenSSH.variant, name) for name in VARIANTS},
    "openssh-ecdsa": partial(OpenSSH, host_keys=KEY_TYPES[::-1], client_key="ecdsa"),
    "mocksftp-keyboard": partial(MockSftp, sign_in="keyboard-interactive"),
    **{
        f"{server.__name__.lower()}-{sign_in}": partial(server, sign_in=sign_in)
        for server in (MockSftp, ProFTPD, Dropbear, Rclone)
        for sign_in in ("key", "password")
    },
}


@asynccontextmanager
async def connect(server, port=None, **options):
    settings = server.settings(port=port or server.port)
    defaults = {
        "username": settings["username"],
        "client_keys": settings.get("privateKey", {}).get("file"),
        "password": server.password if "password" in settings else None,
        "known_hosts": ([asyncssh.import_public_key(settings["hostKey"])], [], []),
        "config": None,
        "agent_path": None,
    }
    async with asyncssh.connect(settings["host"], settings["port"], **defaults | options) as ssh:
        yield await ssh.start_sftp_client()


async def land(sftp, server, content=b"data", name="file"):
    folder = server.remote_directory
    async with sftp.open(f"{folder}/.{name}.tmp", "wb") as file:
        await file.write(content, 0)
    await sftp.rename(f"{folder}/.{name}.tmp", f"{folder}/{name}")


def names(server):
    return [path.name for path in all_files(server.directory)]


@pytest.mark.parametrize("name", SERVERS)
async def test_a_restart_drops_sessions_and_the_same_settings_work_again(running, name):
    server = running(SERVERS[name]())
    options = LEGACY if name == "openssh-legacy" else {}
    async with connect(server, **options) as sftp:
        await land(sftp, server, name="first")
        server.restart()
        with pytest.raises(LOST):
            await land(sftp, server)
    async with connect(server, **options) as sftp:
        await land(sftp, server, name="second")
    assert names(server) == ["first", "second"]
    assert (server.directory / "second").read_bytes() == b"data"


@pytest.mark.parametrize("server_type", [OpenSSH, MockSftp, ProFTPD, Dropbear, Rclone])
async def test_a_wrong_password_is_refused(running, server_type):
    with pytest.raises(asyncssh.PermissionDenied):
        async with connect(running(server_type(sign_in="password")), password="wrong"):
            pass


@pytest.mark.slow
async def test_the_legacy_server_shares_no_modern_algorithm(running):
    with pytest.raises(asyncssh.KeyExchangeFailed):
        async with connect(running(OpenSSH.variant("legacy"))):
            pass


@pytest.mark.slow
async def test_an_unprivileged_session_meets_real_permissions(running):
    server = running(OpenSSH(unprivileged=True))
    server.directory.chmod(0o555)
    async with connect(server) as sftp:
        with pytest.raises(asyncssh.SFTPPermissionDenied):
            await land(sftp, server)


@pytest.mark.slow
async def test_a_chrooted_session_neither_leaves_nor_writes_its_root(running):
    server = running(OpenSSH(chrooted=True))
    async with connect(server) as sftp:
        assert not await sftp.exists(server.directory)
        with pytest.raises(asyncssh.SFTPError):
            await sftp.mkdir("/other")


@pytest.mark.slow
async def test_an_upload_only_account_cannot_look(running):
    server = running(OpenSSH.variant("upload-only"))
    async with connect(server) as sftp:
        for look in (sftp.stat, sftp.listdir):
            with pytest.raises(asyncssh.SFTPPermissionDenied):
                await look(server.remote_directory)


async def test_a_held_rename_acts_on_release_even_if_the_client_has_left(mock_sftp):
    hold = mock_sftp.hold("rename")
    acted = mock_sftp.on("rename", lambda _: None, when="after")
    async with connect(mock_sftp) as sftp:
        landing = asyncio.create_task(land(sftp, mock_sftp))
        await asyncio.to_thread(hold.wait)
        assert names(mock_sftp) == [".file.tmp"]
        landing.cancel()
    hold.release()
    assert acted.wait().target == "/inbox/file"
    assert names(mock_sftp) == ["file"]
    assert [call.operation for call in mock_sftp.calls] == ["open", "write", "close", "rename"]


@pytest.mark.parametrize(
    ("operation", "when", "left"),
    [
        ("open", "before", []),
        ("open", "after", [".file.tmp"]),
        ("write", "after", [".file.tmp"]),
        ("rename", "before", [".file.tmp"]),
        ("rename", "after", ["file"]),
    ],
)
async def test_a_dropped_call_gets_no_answer_and_is_the_last(mock_sftp, operation, when, left):
    mock_sftp.drop(operation, when=when)
    async with connect(mock_sftp) as sftp:
        with pytest.raises(LOST):
            await land(sftp, mock_sftp, bytes(1_000_000))
    assert names(mock_sftp) == left
    assert mock_sftp.calls_to(operation) == mock_sftp.calls[-1:]


async def test_a_failure_is_limited_by_path_and_count(mock_sftp):
    mock_sftp.fail("close", asyncssh.FX_PERMISSION_DENIED, path="*bad*", times=2)
    async with connect(mock_sftp) as sftp:
        await land(sftp, mock_sftp, name="good")
        for _ in range(2):
            with pytest.raises(asyncssh.SFTPPermissionDenied):
                await land(sftp, mock_sftp, name="bad")
        await land(sftp, mock_sftp, name="bad")
        assert sorted(await sftp.listdir("/inbox")) == ["bad", "good"]


async def test_the_mock_server_announces_what_it_is_told_to(running):
    server = running(MockSftp(extensions=[FSYNC, LIMITS], max_write=50_000))
    async with connect(server) as sftp:
        await land(sftp, server, bytes(100_000))
        assert [call.size for call in server.calls_to("write")] == [50_000, 50_000]
        with pytest.raises(asyncssh.SFTPOpUnsupported):
            await sftp.posix_rename("/inbox/file", "/inbox/other")
        with pytest.raises(asyncssh.SFTPFailure):
            await land(sftp, server)
        server.rename_overwrites = True
        await land(sftp, server, b"new")
        async with sftp.open("/inbox/file", "rb") as file:
            assert await file.read() == b"new"


async def test_a_relay_freezes_cuts_and_refuses(mock_sftp, relay_to):
    relay = relay_to(mock_sftp)
    async with connect(mock_sftp, relay.port) as sftp:
        relay.freeze()
        landing = asyncio.create_task(land(sftp, mock_sftp))
        await asyncio.sleep(0.2)
        assert mock_sftp.calls == []
        relay.thaw()
        await landing
        relay.cut()
        with pytest.raises(LOST):
            await land(sftp, mock_sftp, name="lost")
    relay.refuse()
    with pytest.raises(ConnectionRefusedError):
        await asyncio.open_connection("127.0.0.1", relay.port)
    relay.accept()
    async with connect(mock_sftp, relay.port) as sftp:
        assert await sftp.listdir("/inbox") == ["file"]
    assert relay.connections == 2


@pytest.mark.parametrize(("fault", "amount"), [("slow", 500_000), ("delay", 0.1)])
async def test_a_slow_or_distant_link_takes_its_time(mock_sftp, relay_to, fault, amount):
    relay = relay_to(mock_sftp)
    async with connect(mock_sftp, relay.port) as sftp:
        getattr(relay, fault)(amount)
        started = time.monotonic()
        await land(sftp, mock_sftp, bytes(200_000))
        assert time.monotonic() - started > 0.35
    assert (mock_sftp.directory / "file").read_bytes() == bytes(200_000)
