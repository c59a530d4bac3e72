"""Authentication, and the limits on clients that have not authenticated."""

import asyncio
import ipaddress

import asyncssh
import pytest
from asyncssh import PermissionDenied

from app.remote.hosted import admission, server
from tests.integration.sources.rig import until
from tests.support.hosted import PASSWORD, lines, put
from tests.support.programs import LOOPBACK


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
    for allowed in "127.0.0.0/8", "::ffff:127.0.0.1", "::ffff:127.0.0.0/104":
        await rig.start(allowFrom=[allowed])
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
    crowd = [Peer(f"2001:db8::{n:x}") for n in range(100)]
    assert all(map(limits.admit, crowd))
    assert [peer.is_dropped for peer in crowd] == [True] * 68 + [False] * 32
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
        await sign_in(rig)  # from the same address
    for _, writer in streams:
        writer.close()
    await until(lambda: rig.metric("pending_connections") == 0)
    await sign_in(rig)
