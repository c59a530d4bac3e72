"""What is particular to FTP and FTPS."""

import asyncio
import os
import random
import socket
import threading

import pytest

from app.errors import Cause, RemoteError
from app.remote.filesystem import DirEntry, EntryType
from app.remote.ftp import pool
from app.remote.ftp.mlsx import parse_mlsd, split_lines
from app.remote.refusals import RemoteNotFoundError, RemoteUnsupportedError
from tests.support.filesystems import download, rest_of
from tests.support.ftp_servers import FTP_SERVERS, Pyftpdlib, Vsftpd, write_certificate
from tests.support.programs import free_port

WITH_TLS = ["vsftpd-explicit", "vsftpd-implicit", "pyftpdlib-explicit"]
LARGE = random.Random(1).randbytes(2**20 + 7) * 6


async def failure(call, cause):
    with pytest.raises(RemoteError) as caught:
        await call
    assert caught.value.cause is cause, caught.value
    return str(caught.value)


@pytest.mark.parametrize("name", WITH_TLS)
async def test_an_unknown_certificate_gets_no_password(open_store, running, tmp_path, name):
    server = running(FTP_SERVERS[name]())
    for trusted in (None, str(write_certificate(tmp_path)[0])):
        store = open_store(server, caFile=trusted)
        assert "caFile" in await failure(store.connect(), Cause.HOST_KEY)
    assert "USER" not in server.commands
    assert await open_store(server, caFile=None, verify=False).entries("inbox") == []


@pytest.mark.parametrize("name", WITH_TLS)
async def test_a_trusted_certificate_for_another_host_is_refused(open_store, running, name):
    server = running(FTP_SERVERS[name](certified="192.0.2.1"))
    assert "mismatch" in await failure(open_store(server).connect(), Cause.HOST_KEY)


@pytest.mark.slow
async def test_an_unusable_ca_file_is_named(open_store, running):
    server = running(Vsftpd(tls="explicit"))
    store = open_store(server, caFile=str(server.password_file))
    assert "caFile: holds no certificate" in await failure(store.connect(), Cause.HOST_KEY)


@pytest.mark.slow
async def test_ftps_never_falls_back_to_plain_text(open_store, running):
    server = running(Vsftpd())
    for tls in ("explicit", "implicit"):
        store = open_store(server, type="ftps", tls=tls)
        assert "type and tls" in await failure(store.connect(), Cause.CONNECTION)
    assert "USER" not in server.commands


@pytest.mark.slow
async def test_plain_ftp_to_a_server_that_wants_tls_says_so(open_store, running):
    store = open_store(running(Vsftpd(tls="explicit")), type="ftp", tls=None, caFile=None)
    assert "type ftps" in await failure(store.connect(), Cause.SIGN_IN)


@pytest.mark.slow
async def test_a_closed_port_is_named(open_store, running):
    port = free_port()
    store = open_store(running(Vsftpd()), port=port)
    assert f"port {port}" in await failure(store.connect(), Cause.CONNECTION)


@pytest.mark.slow
async def test_closing_during_a_login_that_hangs_ends_its_thread(open_store, running, monkeypatch):
    monkeypatch.setattr(pool, "_JOIN_SECS", 60)
    others = set(threading.enumerate())
    with socket.create_server(("127.0.0.1", 0)) as listener:
        store = open_store(running(Pyftpdlib()), port=listener.getsockname()[1])
        connecting = asyncio.create_task(store.connect())
        control, _ = await asyncio.to_thread(listener.accept)
        with control:
            control.sendall(b"220 ready\r\n")
            assert (await asyncio.to_thread(control.recv, 4)) == b"USER"
            (thread,) = (t for t in set(threading.enumerate()) - others if t.name == "ftp")
            await store.aclose()
            assert not thread.is_alive()
    await asyncio.wait([connecting])
    assert connecting.cancelled()


@pytest.mark.parametrize("kind", [Vsftpd, Pyftpdlib])
async def test_a_wrong_password_is_tried_once_until_it_changes(open_store, running, tmp_path, kind):
    server, password = running(kind()), tmp_path / "password"
    password.write_text("not-the-password")
    store = open_store(server, password={"file": str(password)})
    for message in await asyncio.gather(*(failure(store.stat("a"), Cause.SIGN_IN) for _ in "abc")):
        assert "not-the-password" not in message
    await failure(store.connect(), Cause.SIGN_IN)
    assert server.commands.count("PASS") == 1
    password.write_text(server.password)
    assert await store.entries("inbox") == []


@pytest.mark.parametrize("name", FTP_SERVERS)
async def test_a_small_file_takes_two_commands(open_store, running, name):
    server = running(FTP_SERVERS[name]())
    (server.directory / "a").write_bytes(b"data")
    store = open_store(server)
    await store.connect()
    before = len(server.commands)
    for _ in range(3):
        assert await download(store, "inbox/a", 0, 4) == b"data"
    assert server.commands[before:] == ["PASV", "RETR"] * 3


@pytest.mark.slow
async def test_a_large_file_is_one_transfer_while_others_are_examined(open_store, running):
    server = running(Vsftpd())
    (server.directory / "a").write_bytes(LARGE)
    store = open_store(server, parallelFiles=1)
    async for _ in store.read("inbox/a", 0, len(LARGE)):
        await store.stat("inbox/a")
    assert server.commands.count("RETR") == 1


async def test_mlsd_needs_no_request_for_each_file(open_store, running):
    server = running(Pyftpdlib())
    for n in range(300):
        (server.directory / str(n)).write_bytes(bytes(n))
    entries = await open_store(server).entries("inbox")
    assert {(e.name, e.type, e.size) for e in entries} == {
        (str(n), EntryType.FILE, n) for n in range(300)
    }
    assert server.commands[-3:] == ["CWD", "PASV", "MLSD"]


@pytest.mark.slow
async def test_asking_for_a_free_name_does_not_list_its_folder(open_store, running):
    for server in (running(Vsftpd()), running(Pyftpdlib())):
        store = open_store(server)
        await store.entries("inbox")
        with pytest.raises(RemoteNotFoundError):
            await store.stat("inbox/free.csv")
        assert server.commands.count("MLSD") + server.logs.count('"NLST -a"') == 1


async def test_the_address_in_a_pasv_answer_is_ignored(open_store, running):
    server = running(Pyftpdlib(handler={"masquerade_address": "127.0.0.2"}, without=["EPSV"]))
    assert await open_store(server).entries("inbox") == []


async def test_a_server_without_rest_is_read_from_an_offset(open_store, running):
    server = running(Pyftpdlib(without=["REST"]))
    (server.directory / "a").write_bytes(LARGE)
    store, start = open_store(server), len(LARGE) - 9
    assert await download(store, "inbox/a", start) == LARGE[start:]
    assert await download(store, "inbox/a", start + 99) == b""


async def test_a_server_without_times_or_sizes(open_store, running):
    timeless = running(Pyftpdlib(without=["MLST", "MLSD", "MDTM"]))
    sizeless = running(Pyftpdlib(without=["MLST", "MLSD", "SIZE"]))
    for server in (timeless, sizeless):
        (server.directory / "a").write_bytes(b"data")
    assert await open_store(timeless).entries("inbox") == [
        DirEntry("a", EntryType.OTHER, None, None)
    ]
    assert await open_store(timeless).stat("inbox/a") == DirEntry("a", EntryType.FILE, 4, None)
    with pytest.raises(RemoteUnsupportedError, match="SIZE"):
        await open_store(sizeless).stat("inbox/a")


@pytest.mark.slow
async def test_a_name_that_is_not_utf8_can_be_read(open_store, running):
    server, name = running(Vsftpd()), os.fsdecode(b"caf\xe9")
    (server.directory / name).write_bytes(b"data")
    store = open_store(server)
    assert [entry.name for entry in await store.entries("inbox")] == [name]
    assert await download(store, f"inbox/{name}") == b"data"


@pytest.mark.parametrize("kind", [Vsftpd, Pyftpdlib])
async def test_a_line_break_in_a_name_is_reported_and_never_sent(open_store, running, kind):
    server = running(kind())
    for name in ("a", "two\nlines"):
        (server.directory / name).touch()
    store = open_store(server)
    assert {entry.name for entry in await store.entries("inbox")} == {"a", "two\nlines"}
    for call in (download(store, "inbox/two\nlines"), store.rename("inbox/a", "b\r\nNOOP")):
        with pytest.raises(RemoteUnsupportedError, match="line break"):
            await call
    assert "NOOP" not in server.commands


@pytest.mark.parametrize("kind", [Vsftpd, Pyftpdlib])
async def test_names_that_start_with_a_dot_are_listed(open_store, running, kind):
    server = running(kind())
    (server.directory / ".a").touch()
    assert [entry.name for entry in await open_store(server).entries("inbox")] == [".a"]


@pytest.mark.slow
@pytest.mark.parametrize("tls", [None, "explicit"])
@pytest.mark.parametrize("most", [1, 2])
async def test_a_server_that_allows_few_connections(open_store, running, tls, most):
    server = running(Vsftpd(tls=tls, config=[f"max_per_ip={most}"]))
    (server.directory / "a").write_bytes(LARGE)
    store = open_store(server)

    async def read_and_check(start):
        chunks = store.read("inbox/a", start, len(LARGE))
        first = await anext(chunks)
        await store.stat("inbox/a")
        return first + await rest_of(chunks) == LARGE[start:]

    assert all(await asyncio.gather(*map(read_and_check, range(4))))


@pytest.mark.slow
async def test_a_read_goes_on_after_a_long_pause(open_store, running, monkeypatch):
    server = running(Vsftpd())
    (server.directory / "a").write_bytes(LARGE)
    chunks = open_store(server).read("inbox/a", 0, len(LARGE))
    first = await anext(chunks)
    server.restart()
    with monkeypatch.context() as later:
        later.setattr(pool, "IDLE_SECS", 0)
        second = await anext(chunks)
    same = first + second + await rest_of(chunks) == LARGE
    assert same


@pytest.mark.slow
async def test_a_file_that_was_replaced_in_a_pause_is_not_spliced(open_store, running, monkeypatch):
    server = running(Vsftpd())
    (server.directory / "a").write_bytes(LARGE)
    chunks = open_store(server).read("inbox/a", 0, len(LARGE))
    await anext(chunks)
    (server.directory / "a").write_bytes(LARGE[::-1])
    monkeypatch.setattr(pool, "IDLE_SECS", 0)
    assert "changed" in await failure(anext(chunks), Cause.SERVER)


def test_facts_as_other_servers_spell_them():
    listing = (
        b"Type=cdir;Modify=20240102030405; /in\n"
        b"type=pdir; ..\n"
        b"Type=File;Size=12;Modify=20240102030405.678; a b\n"
        b"type=OS.unix=symlink;size=3; link\n"
    )
    assert parse_mlsd(split_lines(listing)) == [
        DirEntry("a b", EntryType.FILE, 12, 1704164645),
        DirEntry("link", EntryType.OTHER, 3, None),
    ]
