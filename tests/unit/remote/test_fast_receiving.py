"""Downloads through app/remote/ssh/fast_receiving.py, and the input that it leaves to asyncssh."""

import random
from contextlib import aclosing, closing

import pytest

from app.config.source import SftpSource
from app.config.ssh import SshSettings
from app.errors import ConnectionLostError
from app.remote.sftp.sftp_fs import SftpFileSystem
from app.remote.sftp.watchdog import CallObserver
from app.remote.ssh.connect import open_session
from tests.support.mock_sftp.server import MockSftp

GCM = {"encryption_algs": "aes128-gcm@openssh.com"}


@pytest.mark.parametrize(
    "options",
    [
        GCM,
        GCM | {"rekey_bytes": 1},
        GCM | {"compression_algs": "zlib@openssh.com"},
        {"encryption_algs": "chacha20-poly1305@openssh.com"},
    ],
)
async def test_files_are_read_whole_under_each_cipher_and_across_key_changes(running, options):
    server = running(MockSftp(ssh_options=options))
    settings = server.settings(id="in", directory=None, paths=["a"], format="file", destination="d")
    async with aclosing(SftpFileSystem(SftpSource.model_validate(settings))) as fs:
        for size in (*range(1, 18), 32_755, 40_000, 3_000_000):
            data = random.Random(size).randbytes(size)
            (server.home / "a").write_bytes(data)
            assert b"".join([chunk async for chunk in fs.read("a", 0, size)]) == data
    assert server.connections == 1


@pytest.fixture
async def session(running):
    server = running(MockSftp(ssh_options=GCM))
    settings = SshSettings.model_validate(server.settings(directory=None, type=None))
    with closing(await open_session(settings, 30, 30, CallObserver())) as opened:
        await opened.stat(".")
        assert opened._connection._recv_handler.__qualname__ == "GcmReceiver.receive"
        yield opened


@pytest.mark.parametrize(
    "packet", [b"\0\0\0\x20" + bytes(48), b"\xff" * 64], ids=["a wrong tag", "too long"]
)
async def test_a_damaged_ssh_packet_ends_the_connection(session, packet):
    session._connection.data_received(packet)
    with pytest.raises(ConnectionLostError):
        await session.stat(".")


@pytest.mark.parametrize(
    "response",
    [b"\0\0\0\x05\x65\x7f\0\0\0", b"Welcome to our server\n", bytes(9)],
    ids=["an unknown request", "text", "empty"],
)
async def test_a_response_to_no_request_ends_the_session(session, response):
    session.client._handler._writer.channel._accept_data(response)
    with pytest.raises(ConnectionLostError):
        await session.stat(".")
