"""Fails when a release of asyncssh changes what app/remote/ssh/asyncssh_internals.py relies on."""

import random
from contextlib import closing

import asyncssh
import pytest

from app.config.ssh import SshSettings
from app.delivery.upload import MemoryBody
from app.remote.sftp.watchdog import CallObserver
from app.remote.ssh import fast_sending
from app.remote.ssh.connect import open_session
from app.remote.ssh.handshake import Handshake, PinnedHostKeys
from app.remote.ssh.sign_in import Secrets
from app.write_coalescing import CoalescingTransport
from tests.support.in_process import InProcessService, write_config
from tests.support.mock_sftp.server import MockSftp

CHANGED = f"asyncssh {asyncssh.__version__} has changed; adapt app/remote/ssh/asyncssh_internals.py"
HOST_KEY = asyncssh.generate_private_key("ssh-ed25519")


@pytest.fixture(scope="module")
def rsa_key():
    return asyncssh.generate_private_key("ssh-rsa")


async def authenticate(key, *, legacy, refusals=0):
    """The algorithms that `key` signed with. The server refuses the first `refusals` offers."""
    algorithms, offers = [], []

    class Server(asyncssh.SSHServer):
        def public_key_auth_supported(self):
            return True

        def validate_public_key(self, username, key):
            offers.append(key)
            return len(offers) > refusals

    def sign(data, algorithm, sign=key.sign):
        algorithms.append(algorithm.decode())
        return sign(data, algorithm)

    server = await asyncssh.listen(
        "127.0.0.1",
        0,
        config=None,
        gss_host=None,
        server_factory=Server,
        server_host_keys=[HOST_KEY],
        pubkey_signature_algs="rsa-sha2-256,ssh-rsa",
    )
    pins = PinnedHostKeys([HOST_KEY.get_fingerprint()])
    handshake = Handshake(
        "127.0.0.1", server.get_port(), pins=pins, legacy=legacy, secrets=Secrets(key=key)
    )
    with closing(server), pytest.MonkeyPatch.context() as patch:
        patch.setattr(key, "sign", sign)
        async with await handshake.connect("user", ["ssh-ed25519"]):
            return algorithms


async def test_legacy_algorithms_sign_with_sha2_first(rsa_key):
    assert await authenticate(rsa_key, legacy=True) == ["rsa-sha2-256"], CHANGED


async def test_legacy_algorithms_offer_a_refused_rsa_key_again_with_sha1(rsa_key):
    try:
        assert await authenticate(rsa_key, legacy=True, refusals=1) == ["ssh-rsa"], CHANGED
    except asyncssh.PermissionDenied:
        pytest.fail(CHANGED)


async def test_without_legacy_algorithms_a_key_is_offered_once(rsa_key):
    with pytest.raises(asyncssh.PermissionDenied):
        await authenticate(rsa_key, legacy=False, refusals=1)


async def test_asyncssh_writes_through_the_coalescing_tunnel(rsa_key, monkeypatch):
    written, write = [], CoalescingTransport.write

    def record(transport, data):
        written.append(data)
        write(transport, data)

    monkeypatch.setattr(CoalescingTransport, "write", record)
    await authenticate(rsa_key, legacy=False)
    assert b"".join(written).startswith(b"SSH-2.0-"), CHANGED


def test_fast_sending_applies_to_the_installed_release():
    assert asyncssh.__version__.startswith(fast_sending.CHECKED_RELEASE), (
        "compare app/remote/ssh/fast_sending.py with this release, then raise CHECKED_RELEASE"
    )


@pytest.mark.parametrize(
    "options",
    [
        {"encryption_algs": "aes128-gcm@openssh.com"},
        {"encryption_algs": "aes256-gcm@openssh.com", "rekey_bytes": 1},
        {"encryption_algs": "aes128-gcm@openssh.com", "compression_algs": "zlib@openssh.com"},
        {"encryption_algs": "aes128-gcm@openssh.com", "window": 50_000, "max_pktsize": 4099},
        {"encryption_algs": "chacha20-poly1305@openssh.com", "rekey_bytes": 1},
        {"encryption_algs": "aes128-ctr"},
    ],
)
def test_files_arrive_whole_under_each_cipher_and_across_key_changes(running, tmp_path, options):
    server = running(MockSftp(ssh_options=options))
    service = running(InProcessService(write_config(tmp_path, server.settings(format="file"))))
    for size in (*range(17), 40_000, 600_000):
        data = random.Random(size).randbytes(size)
        assert service.put(f"{size}", data).status_code == 200, CHANGED
        assert (server.directory / f"{size}").read_bytes() == data
    assert server.connections == 1, CHANGED


async def test_fast_sending_counts_towards_our_own_key_change(mock_sftp):
    settings = SshSettings.model_validate(mock_sftp.settings(directory=None, type=None))
    with closing(await open_session(settings, 30, 30, CallObserver())) as session:
        connection = session._connection
        first, connection._rekey_bytes = connection._send_encryption, 500_000
        body = MemoryBody([bytes(3_000_000)])
        await session.write_and_close(await session.create("a"), body.read(), 2**20)
        assert connection._send_encryption is not first, CHANGED
    assert (mock_sftp.home / "a").read_bytes() == bytes(3_000_000)
