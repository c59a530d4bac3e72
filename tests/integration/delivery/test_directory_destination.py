"""A `directory` destination: links, kinds of disk, syncs, and disks that are full or hang."""

import asyncio
import errno
import os
import threading
from pathlib import Path

import pytest

from app.paths import temporary_name
from app.remote.local import disk
from tests.support.files import all_files
from tests.support.in_process import failure, landed_paths
from tests.support.journals import eventually
from tests.support.programs import wait_until


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


def settings(folder, **more):
    return {"type": "directory", "directory": str(folder), "format": "file"} | more


def raising(code):
    def fail(*_, **__):
        raise OSError(code, os.strerror(code))

    return fail


@pytest.mark.parametrize("more", [{}, {"rename": False}, {"tempDirectory": "tmp"}])
@pytest.mark.parametrize("if_exists", ["fail", "replace"])
def test_no_name_prefix_or_link_leads_outside(out, tmp_path, in_process, more, if_exists):
    outside, entry = tmp_path / "outside", tmp_path / "entry"
    outside.mkdir()
    (outside / "file").write_text("kept")
    (out / "folder").symlink_to(outside)
    (out / "file").symlink_to(outside / "file")
    (out / "new").symlink_to(outside / "new")
    entry.symlink_to(out)
    service = in_process(settings(entry, ifExists=if_exists, retryForSecs=0, **more))
    assert landed_paths(service.put("a/b", b"x")) == ["a/b"]
    for prefix in ("../outside/", f"{outside}/", "a/../../outside/"):
        assert service.put("x", b"x", {"X-Destination-Prefix": prefix}).status_code == 422
    for path in ("folder/x", "folder/deeper/x"):
        assert "folder is a symbolic link" in failure(service.put(path, b"x"))
    for path in ("file", "new"):
        service.put(path, b"x")
    assert {path.name: path.read_text() for path in outside.iterdir()} == {"file": "kept"}


@pytest.mark.parametrize("kind", ["noreplace", "links", "neither"])
def test_a_name_that_is_taken_at_the_last_moment_is_kept(out, in_process, monkeypatch, kind):
    if kind != "noreplace":
        monkeypatch.setattr(disk, "_renameat2", None)
    if kind == "neither":
        monkeypatch.setattr(os, "link", raising(errno.EPERM))
    rename = disk.Disk.rename

    def take_first(self, old, new, **options):
        if new.endswith("taken"):
            Path(new).write_text("theirs")
        rename(self, old, new, **options)

    monkeypatch.setattr(disk.Disk, "rename", take_first)
    service = in_process(settings(out, fileMode="640"))
    assert [service.put(name, b"ours").status_code for name in ("free", "taken")] == [200, 409]
    assert {f.name: f.read_text() for f in all_files(out)} == {"free": "ours", "taken": "theirs"}
    assert (out / "free").stat().st_mode & 0o777 == 0o640


def test_the_file_and_its_folders_are_synced_even_if_a_sync_fails(out, in_process, monkeypatch):
    synced, errors, fsync = [], [OSError(errno.EIO, "input/output error")], os.fsync

    def record(descriptor):
        if (out / "new/a").exists() and errors:
            raise errors.pop()
        synced.append((os.fstat(descriptor).st_ino, (out / "new/a").exists()))
        fsync(descriptor)

    service = in_process(settings(out))
    monkeypatch.setattr(os, "fsync", record)
    assert landed_paths(service.put("new/a", b"x")) == ["new/a"]
    root, folder, file = (path.stat().st_ino for path in (out, out / "new", out / "new/a"))
    assert synced == [(root, False), (file, False), (folder, True)]
    assert all_files(out) == [out / "new/a"]


def test_unfinished_files_can_be_kept_beside_the_directory(out, tmp_path, in_process):
    service = in_process(settings(out, tempDirectory="../staging"))
    assert "Create tempDirectory" in failure(service.put("a", b"x"))
    (tmp_path / "staging").mkdir()
    assert landed_paths(service.put("a", b"x")) == ["a"]
    assert "is a file, where the prefix needs a folder" in failure(service.put("a/b", b"x"))
    assert all_files(out) + all_files(tmp_path / "staging") == [out / "a"]


def test_a_missing_directory_is_not_made(out, fails):
    fails(settings(out / "gone", format="ndjson"), "no_directory", "gone", "Create directory")
    assert not list(out.iterdir())


def test_a_read_only_disk_is_named(out, fails, monkeypatch):
    monkeypatch.setattr(disk.DiskFile, "open", raising(errno.EROFS))
    fails(settings(out, format="ndjson"), "permission", "read-only file system")


def test_a_full_disk_is_named_and_keeps_no_part_of_a_file(out, fails, monkeypatch):
    monkeypatch.setattr(disk.DiskFile, "_write", raising(errno.ENOSPC))
    fails(settings(out, format="ndjson", retryForSecs=0), "server", "no space left", "free space")
    assert all_files(out) == []


def test_a_sweep_removes_only_old_temporary_files(out, tmp_path, in_process):
    (out / "a").mkdir()
    (out / "link").symlink_to(tmp_path)
    old, young = out / "a" / temporary_name("x"), out / temporary_name("y")
    others = [out / ".theirs.tmp", tmp_path / temporary_name("z")]
    for path in (old, young, *others):
        path.touch()
    for path in (old, *others):
        os.utime(path, (1, 1))
    in_process(settings(out))
    wait_until(lambda: not old.exists(), what="the sweep")
    assert all(path.exists() for path in (young, *others))


@pytest.fixture
def thaw():
    event = threading.Event()
    yield event
    event.set()


async def test_a_hung_mount_stalls_only_its_destination_and_few_threads(
    out, tmp_path, start_replica, monkeypatch, thaw
):
    stuck, parent_of = [], disk.Disk.parent_of

    def hang(self, path):
        if path.startswith(str(out)) and not thaw.is_set():
            stuck.append(threading.current_thread())
            thaw.wait()
        return parent_of(self, path)

    hung = settings(out, id="partner", retryForSecs=0, parallelFiles=1, inFlight=1)
    replica = await start_replica({"destinations": [hung, settings(tmp_path, id="other")]})
    assert landed_paths(await replica.put("before", b"x")) == ["before"]
    limits = vars(replica.runtime.config.destinations[0])
    session = replica.runtime.destinations["partner"]._deliverer._uploader._connection.current
    session._stall_after = limits["stall_after_secs"] = 0.05
    monkeypatch.setattr(disk.Disk, "parent_of", hang)
    for _ in range(9):
        assert (await replica.put("a", b"x")).json()["cause"] == "stall"
    other = await replica.client.put("/v1/destinations/other/files/b", content=b"x")
    assert landed_paths(other) == ["b"]
    assert 0 < len(stuck) <= 7
    assert all(thread.daemon for thread in stuck)
    limits["stall_after_secs"] = 30
    thaw.set()
    async with asyncio.timeout(60):
        while (await replica.put("a", b"x")).status_code != 200:
            pass
    assert [path.name for path in all_files(out)] == ["a", "before"]


@pytest.mark.parametrize("has_renamed", [False, True])
async def test_a_rename_that_outlives_its_process_repeats_nothing(
    out, start_replica, monkeypatch, thaw, has_renamed
):
    calls, ended, rename = [], threading.Event(), disk.Disk.rename

    def hang_once(*arguments, **options):
        calls.append(arguments)
        if len(calls) > 1 or has_renamed:
            rename(*arguments, **options)
        if len(calls) == 1:
            thaw.wait()
            with pytest.raises(FileNotFoundError):
                rename(*arguments, **options)
            ended.set()

    monkeypatch.setattr(disk.Disk, "rename", hang_once)
    destination = settings(out, id="partner", format="ndjson", prefix="")
    config = {"destinations": [destination], "shutdownSecs": 0}
    first = await start_replica(config)
    posting = asyncio.create_task(first.post([{"n": 1}], "key"))
    await eventually(lambda: calls and Path(calls[0][2]).exists() == has_renamed)
    await first.runtime.shut_down()
    assert (await posting).status_code == 503
    (path,) = landed_paths(await (await start_replica(config)).post([{"n": 1}], "key"))
    thaw.set()
    await eventually(ended.is_set)
    await eventually(lambda: all_files(out) == [out / path])
