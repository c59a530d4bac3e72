"""What every store does, on every real server."""

import asyncio
import os
import random
import tempfile
from pathlib import Path

import pytest

from app.errors import Cause, RemoteError
from app.remote.filesystem import DirEntry, EntryType
from app.remote.refusals import RemoteNotFoundError, RemotePermissionError
from tests.support.filesystems import download, rest_of
from tests.support.ftp_servers import FTP_SERVERS
from tests.support.openssh import OpenSSH

SERVERS = {"openssh": OpenSSH, **FTP_SERVERS}
LARGE = random.Random(1).randbytes(2**20 + 7) * 6
ODD_NAMES = [
    *("two words.csv", " leading.csv", "trailing.csv ", "résumé 日本.csv", "-l", "~tilde"),
    *("[a]*?.csv", "{a,b}.csv", "back\\slash", 'say "hi"', "a;type=dir; b", "100%s", "tab\there"),
    "next\x85line\u2028",
]


@pytest.fixture(scope="module", params=SERVERS)
def server(request):
    with SERVERS[request.param](unprivileged=True) as started:
        yield started


@pytest.fixture
def store(open_store, server):
    return open_store(server)


@pytest.fixture
def local(server):
    folder = Path(tempfile.mkdtemp(dir=server.directory))
    folder.chmod(0o777)
    return folder


@pytest.fixture
def remote(server, local):
    return f"{server.remote_directory}/{local.name}"


async def listed(store, folder):
    """By name, with the `stat` that the protocol asks of its callers."""
    entries = {entry.name: entry for entry in await store.entries(folder)}
    for name, entry in entries.items():
        if entry.type is EntryType.OTHER or entry.size is None:
            entries[name] = await store.stat(f"{folder}/{name}")
    return entries


async def test_a_listing_gives_kind_size_and_time_to_the_second(store, local, remote):
    assert await store.entries(remote) == []
    (local / "sub").mkdir()
    (local / "old.csv").write_bytes(b"a\r\nb\n")
    os.utime(local / "old.csv", (0, 1_000_000_007))
    entries = await listed(store, remote)
    assert entries.keys() == {"sub", "old.csv"}
    assert entries["sub"].type is EntryType.FOLDER
    assert entries["old.csv"] == DirEntry("old.csv", EntryType.FILE, 5, 1_000_000_007)
    assert entries["old.csv"] == await store.stat(f"{remote}/old.csv")


async def test_a_relative_path_starts_at_home_whatever_was_listed(store, local, remote):
    (local / "a").write_bytes(b"x")
    await store.entries(remote)
    assert await download(store, f"inbox/{local.name}/a") == b"x"
    assert "inbox" in await listed(store, ".")
    assert "inbox" in [entry.name for entry in await store.entries("")]
    assert await store.real_path(f"inbox/{local.name}/a") == f"{remote}/a"
    assert await store.real_path(f"inbox/../inbox/{local.name}") == remote


async def test_odd_names(store, local, remote):
    (local / "a.csv").write_bytes(b"what a glob would match")
    for name in ODD_NAMES:
        await store.make_folder(f"{remote}/{name}")
        (local / name / name).write_bytes(b"data")
        assert (await listed(store, f"{remote}/{name}"))[name].size == 4
        assert await download(store, f"{remote}/{name}/{name}") == b"data"
        await store.rename(f"{remote}/{name}/{name}", f"{remote}/moved {name}")
        await store.remove(f"{remote}/moved {name}")
    assert sorted(path.name for path in local.rglob("*")) == sorted(["a.csv", *ODD_NAMES])
    kinds = {name: entry.type for name, entry in (await listed(store, remote)).items()}
    assert kinds == {"a.csv": EntryType.FILE} | dict.fromkeys(ODD_NAMES, EntryType.FOLDER)


async def test_a_name_that_is_not_utf8_fails_no_listing(store, local, remote):
    (local / "good").write_bytes(b"x")
    (local / os.fsdecode(b"caf\xe9")).write_bytes(b"y")
    names = [entry.name for entry in await store.entries(remote)]
    assert len(names) == 2
    assert "good" in names


async def test_ranges_are_exact(store, local, remote):
    (local / "large").write_bytes(LARGE)
    (local / "empty").touch()
    size, step = len(LARGE), 2**20
    ranges = [(0, size), (0, 1), (5, 5), (0, step), (3, step + 3), (3, 2 * step + 4)]
    ranges += [(size - 9, size), (size - 9, size + step), (size, size + 1), (size + 5, size + 9)]
    for start, end in ranges:
        same = await download(store, f"{remote}/large", start, end) == LARGE[start:end]
        assert same, (start, end)
    assert await download(store, f"{remote}/empty") == b""


async def test_growth_during_a_read_is_left_for_the_next(store, local, remote):
    (local / "log").write_bytes(LARGE)
    chunks = store.read(f"{remote}/log", 0, len(LARGE))
    first = await anext(chunks)
    with (local / "log").open("ab") as file:
        file.write(b"more")
    assert len(first + await rest_of(chunks)) == len(LARGE)
    assert await download(store, f"{remote}/log", len(LARGE)) == b"more"


async def test_an_abandoned_read_leaves_no_stale_answer(open_store, server, local, remote):
    store = open_store(server, parallelFiles=1)
    (local / "large").write_bytes(LARGE)
    for _ in range(4):
        chunks = store.read(f"{remote}/large", 0, len(LARGE))
        await anext(chunks)
        await chunks.aclose()
        assert (await store.stat(f"{remote}/large")).size == len(LARGE)
    assert await download(store, f"{remote}/large", 7, 20) == LARGE[7:20]


async def test_a_cancelled_read_harms_no_other(store, local, remote):
    (local / "large").write_bytes(LARGE)
    for turns in (1, 3, 10, 100):
        reading = asyncio.create_task(download(store, f"{remote}/large"))
        for _ in range(turns):
            await asyncio.sleep(0)
        reading.cancel()
        await asyncio.gather(reading, return_exceptions=True)
        assert await download(store, f"{remote}/large", 7, 20) == LARGE[7:20]


async def test_paused_reads_block_nothing(open_store, server, local, remote):
    store = open_store(server, parallelFiles=1)
    (local / "large").write_bytes(LARGE)
    reads = [store.read(f"{remote}/large", start, len(LARGE)) for start in range(4)]
    firsts = [await anext(chunks) for chunks in reads]
    assert len(await store.entries(remote)) == 1
    for start, chunks in enumerate(reads):
        same = firsts[start] + await rest_of(chunks) == LARGE[start:]
        assert same


async def test_many_files_at_once(store, local, remote):
    contents = [str(n).encode() * n for n in range(1, 41)]
    for n, content in enumerate(contents):
        (local / str(n)).write_bytes(content)
    reads = (download(store, f"{remote}/{n}", 0, len(c)) for n, c in enumerate(contents))
    assert await asyncio.gather(*reads) == contents


async def test_what_is_missing_is_reported_as_missing(store, remote):
    assert await store.entries(remote) == []
    calls = [store.entries, store.stat, store.remove, lambda path: download(store, path)]
    calls += [lambda path: download(store, path, 3), lambda path: store.rename(path, f"{path}2")]
    for path in (f"{remote}/none", f"{remote}/no/such/thing"):
        for call in calls:
            with pytest.raises(RemoteNotFoundError, match=remote):
                await call(path)


@pytest.mark.parametrize("mode", [0o000, 0o111])
async def test_an_unreadable_folder_is_neither_empty_nor_missing(store, local, remote, mode):
    (local / "shut").mkdir()
    (local / "shut/a").touch()
    (local / "shut").chmod(mode)
    assert [entry.name for entry in await store.entries(remote)] == ["shut"]
    with pytest.raises(RemotePermissionError, match="shut"):
        await store.entries(f"{remote}/shut")


async def test_a_forbidden_file_is_not_missing(store, local, remote):
    for name in ("secret", "open"):
        (local / name).write_bytes(b"data")
    (local / "secret").chmod(0)
    local.chmod(0o555)
    for start in (0, 2):
        with pytest.raises(RemotePermissionError, match="secret"):
            await download(store, f"{remote}/secret", start)
        assert await download(store, f"{remote}/open") == b"data"
    with pytest.raises(RemotePermissionError):
        await store.remove(f"{remote}/open")
    with pytest.raises(RemotePermissionError):
        await store.rename(f"{remote}/open", f"{remote}/moved")
    with pytest.raises(RemotePermissionError):
        await store.make_folder(f"{remote}/new")


async def test_links_are_followed_and_a_loop_can_be_seen(store, local, remote):
    (local / "sub").mkdir()
    (local / "file").write_bytes(b"longer than its name")
    (local / "link").symlink_to("file")
    (local / "sub/up").symlink_to("..")
    assert (await listed(store, remote))["link"].size == 20
    assert (await listed(store, f"{remote}/sub"))["up"].type is EntryType.FOLDER
    assert await store.identity(f"{remote}/sub/up") == await store.identity(remote)
    assert await store.identity(f"{remote}/sub") != await store.identity(remote)


async def test_a_lost_connection_is_an_error_and_the_next_call_reconnects(
    store, server, local, remote
):
    (local / "large").write_bytes(LARGE * 8)
    chunks = store.read(f"{remote}/large", 0, 8 * len(LARGE))
    await anext(chunks)
    server.restart()
    with pytest.raises(RemoteError) as caught:
        await rest_of(chunks)
    assert caught.value.cause is Cause.CONNECTION
    assert await download(store, f"{remote}/large", 0, 9) == LARGE[:9]


@pytest.mark.parametrize("server", ["openssh", "vsftpd-explicit"], indirect=True)
async def test_a_frozen_server_is_a_stall(open_store, server, remote, relay_to):
    relay = relay_to(server)
    store = open_store(server, port=relay.port, stallAfterSecs=5)  # it also limits the greeting
    await store.connect()
    relay.freeze()
    with pytest.raises(RemoteError) as caught:
        await store.stat(remote)
    assert caught.value.cause is Cause.STALL
