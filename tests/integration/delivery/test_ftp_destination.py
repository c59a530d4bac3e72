"""What is particular to uploads over FTP and FTPS."""

import asyncio
import itertools
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from app.config.root import parse
from app.delivery.server.connect import open_session
from app.delivery.upload import MemoryBody
from app.errors import Cause, ConnectionLostError, MalformedError, ServerRefusalError
from app.paths import temporary_name
from app.remote.ftp import pool
from app.remote.ftp import session as ftp_session
from app.remote.ftp.mlsx import parse_list
from app.remote.ftp.upload_connection import UploadConnection
from app.remote.refusals import RemoteExistsError, RemoteNotFoundError, RemoteUnsupportedError
from app.remote.sftp.watchdog import CallObserver
from tests.support.files import all_files
from tests.support.ftp_servers import ProFTPDFtp, Pyftpdlib, Vsftpd
from tests.support.in_process import failure, landed_paths
from tests.support.programs import wait_until
from tests.support.proxies import Microsocks, Tinyproxy

CONTENT = random.Random(1).randbytes(300_000)
LOOKING = ["SIZE", "MLST", "MLSD", "NLST", "LIST", "MDTM", "RETR"]
SERVERS = {"vsftpd": Vsftpd, "proftpd": ProFTPDFtp, "pyftpdlib": Pyftpdlib}
each_server = pytest.mark.parametrize("make", SERVERS.values(), ids=SERVERS)
plain_and_tls = pytest.mark.parametrize("tls", [None, "explicit"])


@pytest.fixture
def serve_files(in_process):
    def serve(server, unchecked=None, **overrides):
        defaults = {"format": "file", "retryForSecs": 0, "orphans": "ignore"}
        return in_process(server.destination(**defaults | overrides), **unchecked or {})

    return serve


async def session_to(server, **unchecked):
    (settings,) = parse({"destinations": [{"id": "a", **server.destination()}]}).destinations
    return closing(await open_session(settings.model_copy(update=unchecked), CallObserver()))


def contents(folder):
    return {path.name: path.read_bytes() for path in all_files(folder)}


def status(service):
    return service.get("/v1/destinations/partner").json()


@plain_and_tls
@pytest.mark.parametrize("forbidden", [[], LOOKING], ids=["sees sizes", "upload-only"])
def test_a_cut_upload_that_the_server_confirms_gets_no_name(running, serve_files, tls, forbidden):
    server = running(Pyftpdlib(tls=tls, faults=["cut"], forbidden=forbidden))
    service = serve_files(server)
    failure(service.put("a", CONTENT))
    assert contents(server.directory) == {}
    assert "RNTO" not in server.commands
    landed_paths(service.put("a", CONTENT))
    assert contents(server.directory) == {"a": CONTENT}


def test_a_reply_before_the_end_of_the_data_shows_a_cut(running, serve_files, monkeypatch):
    monkeypatch.setattr("app.remote.ftp.upload_connection._EARLY_REPLY_SECS", 60)
    server = running(Pyftpdlib(faults=["swallow"], forbidden=LOOKING))
    assert "the data connection broke" in failure(serve_files(server).put("a", CONTENT))
    assert contents(server.directory) == {}


@pytest.mark.parametrize(
    "without", [[], ["SIZE"], ["SIZE", "MLST", "MLSD"]], ids=["SIZE", "MLST", "LIST"]
)
def test_a_short_file_is_found_and_sent_again(running, serve_files, without):
    server = running(Pyftpdlib(faults=["short", "short"], without=without))
    assert "stored 299,999 of 300,000 bytes" in failure(serve_files(server).put("a", CONTENT))
    assert contents(server.directory) == {}
    landed_paths(serve_files(server, retryForSecs=30).put("a", CONTENT))
    assert contents(server.directory) == {"a": CONTENT}


@plain_and_tls
def test_a_server_that_takes_each_file_at_its_close(running, serve_files, tls):
    server = running(Pyftpdlib(tls=tls, collects=True, faults=["cut"]))
    service = serve_files(server, rename=False, fileMode="600")
    failure(service.put("cut", CONTENT))
    landed_paths(service.put("whole", CONTENT))
    assert contents(server.collected)["whole"] == CONTENT
    assert "set rename: false" in failure(serve_files(server).put("renamed", CONTENT))


def test_a_rename_whose_reply_is_lost_is_not_repeated(running, serve_files):
    server = running(Pyftpdlib(faults=["lose the reply to RNTO"]))
    service = serve_files(server, retryForSecs=30, ifUnconfirmed="fail")
    landed_paths(service.put("a", CONTENT * 8))
    assert contents(server.directory) == {"a": CONTENT * 8}
    assert [server.commands.count(verb) for verb in ("STOR", "RNTO", "RETR")] == [1, 1, 1]


def test_a_stall_ends_and_is_counted(running, serve_files):
    service = serve_files(running(Pyftpdlib(faults=["stall"])), {"stall_after_secs": 1})
    response = service.put("a", CONTENT * 50)
    assert (response.status_code, response.json()["cause"]) == (503, Cause.STALL)
    assert 'operation="write"} 1.0' in "".join(
        line for line in service.get("/metrics").text.splitlines() if "stalls_total" in line
    )


async def test_a_pause_in_the_body_is_not_a_stall(running):
    async def body():
        yield CONTENT
        await asyncio.sleep(1.2)
        yield CONTENT

    server = running(Pyftpdlib())
    with await session_to(server, stall_after_secs=1) as session:
        await session.write_and_close(await session.create("inbox/a"), body(), 1)
    assert contents(server.directory) == {"a": CONTENT * 2}


async def test_little_is_queued_for_a_slow_server(running):
    """A long queue would still be draining when the wait for the server's reply times out."""

    async def body():
        while True:
            sent.append(len(CONTENT))
            yield CONTENT

    server, sent = running(Pyftpdlib(faults=["stall"])), []
    with await session_to(server, stall_after_secs=1) as session:
        handle = await session.create("inbox/a")
        with pytest.raises(ConnectionLostError):
            await session.write_and_close(handle, body(), 1)
    assert sum(sent) < 2_000_000


async def test_closing_ends_a_blocked_upload_and_its_thread(running):
    server, others = running(Pyftpdlib(faults=["stall"])), set(threading.enumerate())
    with await session_to(server) as session:
        handle = await session.create("inbox/a")
        body = MemoryBody([CONTENT] * 100).read()
        writing = asyncio.create_task(session.write_and_close(handle, body, 1))
        await asyncio.to_thread(wait_until, lambda: "stalled" in server.logs)
    with pytest.raises(ConnectionLostError) as caught:
        await writing
    assert caught.value.cause is Cause.CONNECTION
    wait_until(lambda: all(t.name != "ftp" for t in set(threading.enumerate()) - others))


@plain_and_tls
@pytest.mark.parametrize("name", SERVERS)
async def test_a_body_that_fails_is_not_taken_for_a_whole_file(running, name, tls):
    async def body():
        yield CONTENT
        raise MalformedError("cut off")

    options = {
        "vsftpd": {"config": ["delete_failed_uploads=YES", "cmds_denied=NOOP"]},
        "proftpd": {"config": ["DeleteAbortedStores on"]},
        "pyftpdlib": {"collects": True},
    }
    server = running(SERVERS[name](tls=tls, **options[name]))
    with await session_to(server) as session:
        with pytest.raises(MalformedError):
            await session.write_and_close(await session.create("inbox/a"), body(), 1)
        assert await session.find("inbox")
    assert contents(getattr(server, "collected", server.directory)) == {}


@each_server
def test_the_sweep_finds_hidden_orphans_and_follows_no_link(running, serve_files, make):
    server = running(make())
    folder, outside = server.directory / "2027" / " -a*", server.home / "outside"
    orphans = [folder / temporary_name("a"), folder / temporary_name("a", ".prg")]
    kept = [folder / "data", outside / temporary_name("a")]
    for path in orphans + kept:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        os.utime(path, (time.time() - 86400,) * 2)
    (server.directory / "link").symlink_to(outside)
    (current := folder / temporary_name("b")).touch()
    service = serve_files(server, orphans="remove", tempExtension=".prg")
    wait_until(lambda: status(service)["sweep"] != "pending")
    assert status(service)["sweep"] == "on"
    assert {*all_files(server.directory / "2027"), *all_files(outside)} == {*kept, current}


@pytest.mark.parametrize(
    ("make", "limit"),
    [(Vsftpd, "max_per_ip=3"), (ProFTPDFtp, "MaxClientsPerUser 1")],
    ids=["vsftpd-3", "proftpd-1"],
)
def test_a_limit_on_connections_fails_no_file(running, in_process, make, limit):
    server = running(make(config=[limit]))
    service = in_process(server.destination(filePerBatch=True, retryForSecs=0))
    paths = [landed_paths(r)[0] for r in service.post_together([[{"n": n}] for n in range(12)])]
    assert set(all_files(server.directory)) == {server.directory / path for path in paths}
    assert status(service)["lastError"] is None


@pytest.mark.slow
@pytest.mark.parametrize("limit", [1, 3])
def test_slow_clients_leave_a_connection_for_other_files(running, serve_files, limit):
    async def slowly():
        yield CONTENT * 8
        await asyncio.to_thread(rest_is_due.wait)
        yield b"end"

    server, rest_is_due = running(Vsftpd(config=[f"max_per_ip={limit}"])), threading.Event()
    service = serve_files(server)
    with ThreadPoolExecutor() as clients:
        slow = [clients.submit(service.put, f"slow{n}", slowly()) for n in range(3)]
        try:
            wait_until(lambda: "Connection refused: too many" in server.logs)
            wait_until(lambda: server.commands.count("STOR") == limit - 1)
            landed_paths(clients.submit(service.put, "quick", b"data").result(30))
        finally:
            rest_is_due.set()
    assert [landed_paths(each.result()) for each in slow] == [["slow0"], ["slow1"], ["slow2"]]
    whole = {f"slow{n}": CONTENT * 8 + b"end" for n in range(3)}
    assert contents(server.directory) == {"quick": b"data", **whole}


@pytest.mark.slow
async def test_a_connection_that_is_still_logging_in_counts_as_room(running):
    class SecondLoginWaits(UploadConnection):
        def open(self):
            super().open()
            if next(logins) == 2:
                second_is_open.set()
                may_finish.wait(30)

    logins, second_is_open, may_finish = itertools.count(1), threading.Event(), threading.Event()
    server = running(Vsftpd(config=["max_per_ip=2"]))
    (settings,) = parse({"destinations": [{"id": "a", **server.destination()}]}).destinations
    with closing(await pool.FtpPool(settings, SecondLoginWaits).open()) as connections:
        await connections.acquire()
        second = asyncio.create_task(connections.acquire())
        await asyncio.to_thread(second_is_open.wait, 30)
        with pytest.raises(ServerRefusalError, match="no more connections"):
            await connections.acquire(wait=False)
        has_room = asyncio.create_task(connections.grow_to(2))
        await asyncio.sleep(0)
        may_finish.set()
        assert await has_room
        assert await second in connections.lent
        assert not await connections.grow_to(3)


@pytest.mark.slow
async def test_the_only_connection_is_not_waited_for_and_others_may_try_again(running):
    server = running(ProFTPDFtp(config=["MaxClientsPerUser 1"]))
    with await session_to(server) as session:
        with pytest.raises(ConnectionLostError, match="maximum number"):  # not a wrong password
            await session_to(server)
        handle = await session.create("inbox/a")
        with pytest.raises(ServerRefusalError, match="no more connections"):
            await session.remove("inbox/a")
        await session.write_and_close(handle, MemoryBody([b"data"]).read(), 1)


async def test_the_pool_grows_again_when_the_server_has_room(running, monkeypatch):
    monkeypatch.setattr(pool, "LIMITED_SECS", 0)
    server = running(Pyftpdlib(faults=["lose the reply to RMD", "lose the reply to USER"]))
    with await session_to(server) as first, await session_to(server) as session:
        with pytest.raises(ConnectionLostError):
            await first.remove_folder("a")
        await asyncio.gather(*(session.stat("inbox") for _ in "ab"))  # the second login fails
        assert all([await session.create(f"inbox/{name}") for name in "abc"])


async def test_a_refused_password_limits_the_pool_only_until_it_changes(running, monkeypatch):
    monkeypatch.setattr(pool, "LIMITED_SECS", 0)
    server = running(Pyftpdlib())
    with await session_to(server) as session:
        server.password_file.write_text("outdated")
        for _ in range(3):
            await asyncio.gather(*(session.stat("inbox") for _ in "ab"))
        assert server.commands.count("PASS") == 2
        server.password_file.write_text(server.password)
        assert all([await session.create(f"inbox/{name}") for name in "abc"])


def test_an_idle_destination_stays_up_until_the_server_goes(running, serve_files, monkeypatch):
    monkeypatch.setattr(ftp_session, "NOOP_SECS", 0.02)
    monkeypatch.setattr("app.delivery.server.uploader._MAX_RECONNECT_DELAY_SECS", 0.05)
    server = running(Pyftpdlib(faults=["lose the reply to NOOP"]))
    service = serve_files(server)
    wait_until(lambda: server.commands.count("NOOP") > 2)
    assert (status(service)["up"], status(service)["lastError"]) == (True, None)
    server.stop()
    wait_until(lambda: not status(service)["up"])


@pytest.mark.slow
def test_a_file_is_replaced_where_rnto_refuses_a_taken_name(running, serve_files):
    server = running(ProFTPDFtp(config=["<Directory />", "AllowOverwrite off", "</Directory>"]))
    service = serve_files(server, ifExists="replace")
    for content in (b"first", b"second", b"third"):
        landed_paths(service.put("a", content))
        assert contents(server.directory) == {"a": content}


@pytest.mark.slow
def test_a_small_file_takes_five_commands(running, in_process):
    server = running(Vsftpd())
    service = in_process(server.destination(prefix="", orphans="ignore"))
    landed_paths(service.post([{"n": 1}]))
    commands = [verb for verb in server.commands if verb != "NOOP"]
    assert commands[commands.index("PASV") :] == ["PASV", "STOR", "SIZE", "RNFR", "RNTO"]


@pytest.mark.slow
def test_an_account_that_may_not_look_replaces_nothing(running, serve_files, check):
    server = running(Vsftpd(config=[f"cmds_denied={','.join(LOOKING)}"]))
    assert "the stored size cannot be checked" in check(server.destination()).out
    service = serve_files(server)
    landed_paths(service.put("a", b"first"))
    assert service.put("a", b"second").status_code == 409
    assert contents(server.directory) == {"a": b"first"}


def test_a_file_that_is_in_use_is_not_replaced(running, serve_files):
    server = running(Pyftpdlib(in_use=["/inbox/a"]))
    (server.directory / "a").write_bytes(b"first")
    assert serve_files(server).put("a", b"second").status_code == 409
    assert contents(server.directory) == {"a": b"first"}


@pytest.mark.parametrize("name", ["vsftpd", "proftpd"])
async def test_a_forbidden_file_is_not_reported_as_missing(running, name):
    config = {
        "vsftpd": ["cmds_denied=SIZE,RNFR,DELE"],
        "proftpd": ["<Limit CWD LIST NLST MLSD MLST SIZE RNFR DELE>", "DenyAll", "</Limit>"],
    }
    server = running(SERVERS[name](config=config[name]))
    (server.directory / ".a").touch()
    with await session_to(server) as session:
        for call in (session.remove("inbox/.a"), session.rename("inbox/.a", "inbox/b")):
            with pytest.raises(ServerRefusalError) as caught:
                await call
            assert not isinstance(caught.value, RemoteNotFoundError), caught.value
        assert await session.find("inbox/b") is None


async def test_a_listing_that_may_hide_a_name_does_not_show_that_it_is_free(running):
    with await session_to(running(Pyftpdlib(without=["SIZE", "MLST", "MLSD"]))) as session:
        assert await session.find("inbox/a") is None
        with pytest.raises(ServerRefusalError):
            await session.find("inbox/.a")


@each_server
def test_names_are_only_text(running, serve_files, make):
    server = running(make())
    service = serve_files(server, directory="inbox", fileMode=None if make is Vsftpd else "640")
    paths = [
        "-l a/-l a",
        " a  b/ a  b",
        "*",
        "[a]?{b,c}",
        "ÿ 日本/ÿ ü",
        '"a" %s;#',
        "~root/~",
        "z ",
    ]
    for path in paths:
        landed_paths(service.put(path, path.encode()))
    found = {file.read_text(): file for file in all_files(server.directory)}
    assert found == {path: server.directory / path for path in paths}


async def test_an_exclusive_open_keeps_a_file_and_no_name_becomes_a_command(running):
    server = running(Pyftpdlib())
    (server.directory / "a").write_text("old")
    with await session_to(server) as session:
        with pytest.raises(RemoteExistsError):
            await session.create("inbox/a", exclusive=True)
        for name in ("b\r\nDELE inbox/a", "b\0", os.fsdecode(b"b\xff\xf4")):
            for call in (session.create(name), session.rename("inbox/a", name)):
                with pytest.raises(RemoteUnsupportedError):
                    await call
    assert not {"STOR", "RNFR", "DELE"} & set(server.commands)


@pytest.mark.slow
def test_refused_dot_names_and_modes_get_advice(running, fails, check):
    server = running(ProFTPDFtp(config=['PathDenyFilter "(^|/)[.][^/]*$"']))
    fails(server.destination(), "permission", "set tempExtension")
    for settings in ({"tempExtension": ".part"}, {"rename": False, "prefix": "new/"}):
        assert check(server.destination(**settings)).status == 0
    assert contents(server.directory) == {}
    fails(running(Vsftpd()).destination(fileMode="644"), "permission", "remove fileMode")


@pytest.mark.parametrize(
    ("make", "tls"),
    [(Microsocks, "explicit"), (Tinyproxy, None)],
    ids=["socks5-vsftpd", "http-vsftpd"],
)
def test_uploads_go_through_a_proxy(running, serve_files, make, tls):
    server, proxy = running(Vsftpd(tls=tls)), running(make(authenticates=True))
    service = serve_files(server, proxy=proxy.settings())
    files = {"empty": b"", "small": b"data", "large": CONTENT * 20}
    for name, content in files.items():
        landed_paths(service.put(name, content))
    assert contents(server.directory) == files
    assert len(proxy.targets) > len(files)


def test_an_unusable_ca_file_stops_the_start(check, tmp_path):
    account = {"type": "ftps", "host": "ftp.example.com", "username": "a"}
    result = check({**account, "caFile": tmp_path / "missing"}, "--offline")
    assert result.status != 0
    assert "destinations[0].caFile: No such file" in result.err


def test_sizes_in_unix_and_windows_listings():
    lines = [
        "total 3",
        "-rw-r--r--    1 0        0            1234 Jan 04 15:07  a 5 Jan 1 2020 b",
        "drwxr-xr-x    2 ftp      ftp          4096 Dec 31  2025 in",
        "01-04-27  03:07PM                 1234 12 c.csv",
        "01-04-2027  15:07       <DIR>          out",
    ]
    assert {name: (e.type.name, e.size) for name, e in parse_list(lines).items()} == {
        " a 5 Jan 1 2020 b": ("FILE", 1234),
        "in": ("FOLDER", 4096),
        "12 c.csv": ("FILE", 1234),
        "out": ("FOLDER", None),
    }
