"""Destinations, sources, `check` and `keyscan` through real SOCKS5 and HTTP proxies."""

import asyncio
import socket
import ssl
from itertools import cycle

import pytest

from app.config.proxy import Proxy
from app.errors import Cause, RemoteError
from app.remote.proxy import connect_through
from app.write_coalescing import CoalescingTransport
from tests.integration.sources.rig import SERVERS, Rig, numbered
from tests.support.filesystems import download, store_on
from tests.support.ftp_servers import Pyftpdlib, write_certificate
from tests.support.in_process import failure, landed_paths
from tests.support.openssh import OpenSSH
from tests.support.programs import LOOPBACK, free_port
from tests.support.proxies import Microsocks, Tinyproxy
from tests.support.receiver import Receiver

pytestmark = pytest.mark.slow

RECORDS = [{"n": 1}]
EACH_KIND = pytest.mark.parametrize("kind", [Microsocks, Tinyproxy])


@pytest.fixture(scope="module")
def sshd():
    with OpenSSH() as server:
        yield server


@pytest.fixture(params=[Microsocks, Tinyproxy])
def proxy(request, running):
    return running(request.param(authenticates=True))


@EACH_KIND
def test_files_land_through_a_proxy_that_resolves_the_name(running, sshd, in_process, kind):
    proxy = running(kind())
    settings = {"url": proxy.url.replace("socks5", "socks5h")}
    service = in_process(sshd.settings(host="localhost", proxy=settings))
    (path,) = landed_paths(service.post(RECORDS))
    assert (sshd.directory / path).exists()
    assert proxy.targets == [f"localhost:{sshd.port}"]


def test_the_service_reconnects_when_the_proxy_restarts(running, sshd, serve):
    proxy = running(Tinyproxy(authenticates=True))
    service = serve(sshd, proxy=proxy.settings())
    for _ in range(2):
        landed_paths(service.post(RECORDS))
        proxy.restart()
    assert len(proxy.targets) >= 2
    assert proxy.password not in service.logs


def test_writes_are_coalesced(sshd, proxy, check, monkeypatch):
    written, write = [], CoalescingTransport.write
    monkeypatch.setattr(CoalescingTransport, "write", lambda t, b: (written.append(b), write(t, b)))
    assert check(sshd.settings(proxy=proxy.settings())).status == 0
    assert written[0].startswith(b"SSH-2.0-")
    assert proxy.targets == [f"{LOOPBACK}:{sshd.port}"]


def test_the_proxy_leads_to_the_jump_host(sshd, mock_sftp, proxy, check):
    bastion = sshd.settings(type=None, directory=None)
    assert check(mock_sftp.settings(jumpHost=bastion, proxy=proxy.settings())).status == 0
    assert proxy.targets == [f"{LOOPBACK}:{sshd.port}"]


@pytest.mark.parametrize(("name", "kind"), list(zip(SERVERS, cycle([Microsocks, Tinyproxy]))))
async def test_every_connection_of_a_source_goes_through_it(running, tmp_path, name, kind):
    proxy = running(kind(authenticates=True))
    rig = Rig(server := running(SERVERS[name]()), running(Receiver()), tmp_path)
    rig.put("a.ndjson", records := numbered(2000, pad="x" * 1000))
    run = await rig.pull(proxy=proxy.settings(), afterRead="delete")
    assert (run.state, rig.records, rig.left) == ("succeeded", records, [])
    if name == "openssh":
        assert proxy.targets == [f"{LOOPBACK}:{server.port}"]
    else:
        assert len(proxy.targets) == sum(map(server.commands.count, ("USER", "PASV"))) >= 3


@pytest.mark.parametrize(
    "quirk", [{"handler": {"masquerade_address": "127.0.0.9"}}, {"without": ["PASV"]}]
)
async def test_data_connections_go_to_host_whatever_the_server_says(running, quirk):
    server, proxy = running(Pyftpdlib(**quirk)), running(Microsocks())
    (server.directory / "a").write_bytes(b"0123456789")
    store = store_on(server, host="localhost", proxy=proxy.settings())
    assert await download(store, "/inbox/a", 4) == b"456789"
    await store.aclose()
    assert [target.partition(":")[0] for target in proxy.targets] == ["localhost"] * 2


async def test_a_data_port_that_the_proxy_forbids_is_not_reached_directly(running):
    server = running(Pyftpdlib())
    proxy = running(Tinyproxy(config=[f"ConnectPort {server.port}"]))
    store = store_on(server, proxy=proxy.settings())
    with pytest.raises(RemoteError, match=r"no data connection: the proxy .* does not allow"):
        await store.entries("/inbox")
    await store.aclose()
    assert "MLSD" not in server.commands


@pytest.mark.parametrize("secure", [False, True])
def test_an_http_destination_posts_through_it(running, proxy, in_process, check, tmp_path, secure):
    certificate, key = write_certificate(tmp_path)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    receiver = running(Receiver(tls=tls if secure else None))
    settings = {"type": "http", "url": receiver.url, "proxy": proxy.settings()}
    if secure:
        assert "not trusted" in failure(in_process(settings).post(RECORDS))
    before, settings = len(proxy.targets), settings | {"caFile": certificate}
    assert check(settings).status == 0
    landed_paths(in_process(settings).post(RECORDS))
    assert [post.records for post in receiver.posts] == [RECORDS]
    assert receiver.header("Proxy-Authorization") == [None]
    assert proxy.targets[before:][:2] == [f"{LOOPBACK}:{receiver.port}"] * 2


def test_an_http_destination_backs_off_from_a_refusal(running, proxy, relay_to, in_process):
    relay = relay_to(proxy)
    proxy.password_file.write_text("outdated")
    settings = proxy.settings() | {"url": f"{proxy.scheme}://{LOOPBACK}:{relay.port}"}
    service = in_process({"type": "http", "url": running(Receiver()).url, "proxy": settings})
    for _ in range(5):
        assert "refused user egress" in failure(service.post(RECORDS))
    assert relay.connections <= 2  # the service also connects once as it starts
    proxy.password_file.write_text(proxy.password)
    landed_paths(service.post(RECORDS))


@pytest.mark.parametrize("protocol", ["sftp", "http"])
def test_a_failure_says_which_side_of_the_proxy_it_is_on(mock_sftp, proxy, fails, protocol):
    def through(settings, port=mock_sftp.port):
        http = {"type": "http", "url": f"http://{LOOPBACK}:{port}"}
        server = mock_sftp.settings(port=port) if protocol == "sftp" else http
        return server | {"proxy": settings, "retryForSecs": 0}

    good, down = proxy.settings(), f"{proxy.scheme}://{LOOPBACK}:{free_port()}"
    fails(through({"url": down}), "connection", f"proxy {down} is unreachable: Connection refused")
    fails(through({"url": proxy.url}), "sign_in", "the proxy", "Set proxy.username")
    fails(through(good | {"username": "stranger"}), "sign_in", "the proxy", "refused user stranger")
    fails(through(good, free_port()), "connection", "the proxy", f"could not reach host {LOOPBACK}")
    assert mock_sftp.connections == 0


def test_a_port_that_the_proxy_forbids_fails_at_once(running, mock_sftp, fails):
    proxy = running(Tinyproxy(config=["ConnectPort 443"]))
    fails(mock_sftp.settings(proxy=proxy.settings()), "connection", "does not allow", "403")


def test_the_wrong_scheme_is_suggested(running, mock_sftp, fails):
    proxy = {"url": f"http://{LOOPBACK}:{running(Microsocks()).port}"}
    fails(mock_sftp.settings(proxy=proxy, retryForSecs=0), "connection", "proxy", "right scheme")


@pytest.mark.parametrize("scheme", ["socks5", "http"])
async def test_a_silent_proxy_is_named(scheme):
    with socket.create_server((LOOPBACK, 0)) as silent:
        proxy = Proxy(url=f"{scheme}://{LOOPBACK}:{silent.getsockname()[1]}")
        with pytest.raises(RemoteError, match=r"the proxy .* no answer in time"):
            await connect_through(proxy, LOOPBACK, free_port(), 0.1)


@pytest.mark.parametrize("name", ["openssh", "pyftpdlib"])
async def test_a_refused_password_is_sent_once_until_it_changes(running, proxy, relay_to, name):
    relay = relay_to(proxy)
    proxy.password_file.write_text("outdated")
    settings = proxy.settings() | {"url": f"{proxy.scheme}://{LOOPBACK}:{relay.port}"}
    store = store_on(running(SERVERS[name]()), proxy=settings)
    for _ in range(3):
        with pytest.raises(RemoteError, match="refused user egress") as raised:
            await store.connect()
        assert raised.value.cause is Cause.SIGN_IN
    assert relay.connections == 1
    proxy.password_file.write_text(proxy.password)
    await store.connect()
    await store.aclose()


def test_keyscan_goes_through_it(sshd, proxy, command, monkeypatch):
    words = ("keyscan", LOOPBACK, "--port", sshd.port, "--proxy", proxy.url)
    assert "wants credentials" in command(*words).err
    words += ("--proxy-username", proxy.username)
    assert "SFTPOST_PROXY_PASSWORD" in command(*words).err
    monkeypatch.setenv("SFTPOST_PROXY_PASSWORD", proxy.password)
    assert sshd.host_key.public in command(*words).out
    assert f"{LOOPBACK}:{sshd.port}" in proxy.targets


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"url": f"socks5://me:hunter2@{LOOPBACK}:1"}, "no user name or password"),
        ({"url": f"http://me:hunter2/x@{LOOPBACK}:1"}, "no user name or password"),
        ({"url": f"https://{LOOPBACK}:1"}, "socks5://HOST:PORT"),
        ({"url": f"socks5://{LOOPBACK}"}, "socks5://HOST:PORT"),
        ({"url": f"socks5://{LOOPBACK}:65536"}, "socks5://HOST:PORT"),
        ({"username": "me"}, "both username and password"),
        ({"username": "me", "password": "hunter2"}, "never the secret itself"),
        ({"username": "me:hunter2", "password": "ACCENTED"}, "no colon"),
        ({"username": "me", "password": "ACCENTED"}, "ASCII"),
    ],
)
def test_a_wrong_setting_stops_the_start(sshd, check, command, monkeypatch, settings, words):
    monkeypatch.setenv("ACCENTED", "hunter2é")
    results = [
        check(sshd.settings(proxy={"url": f"socks5://{LOOPBACK}:1"} | settings), "--offline")
    ]
    if "url" in settings:
        results.append(
            command("keyscan", LOOPBACK, "--port", sshd.port, "--proxy", settings["url"])
        )
    for result in results:
        assert (result.status, words in result.err, "hunter2" in result.err) == (2, True, False)


async def test_a_greeting_that_arrives_with_the_proxys_response_is_kept():
    async def respond(reader, writer):
        requests.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(b"HTTP/1.1 200 OK\r\nVia: test\r\n\r\nSSH-2.0-server\r\n")
        writer.close()

    requests = []
    async with await asyncio.start_server(respond, LOOPBACK, 0) as server:
        proxy = Proxy(url=f"http://{LOOPBACK}:{server.sockets[0].getsockname()[1]}")
        with await connect_through(proxy, "::1", 22, 60) as sock:
            assert await asyncio.get_running_loop().sock_recv(sock, 99) == b"SSH-2.0-server\r\n"
            assert sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
    assert requests[0].startswith(b"CONNECT [::1]:22 HTTP/1.1\r\n")
