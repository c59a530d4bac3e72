"""The guarantees in the real process over real SSH, and faults that similar tools have shipped."""

import ctypes
import os
import random
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import asyncssh
import pytest

from tests.support.files import all_files, landed_records, temporary_files, visible_files
from tests.support.openssh import OpenSSH
from tests.support.programs import wait_until

ONE = [{"n": 1}]
IN_MOVED_TO = 0x80


def noise(count, size):
    dice = random.Random(0)
    return [{"n": n, "noise": dice.randbytes(size // 2).hex()} for n in range(count)]


def under(prefix):
    return {"headers": {"X-Destination-Prefix": prefix}}


def test_an_upload_held_midway_shows_no_file_and_no_answer_and_then_both(mock_sftp, serve):
    service, records = serve(mock_sftp, compression="none"), noise(1000, 1000)
    holds = [mock_sftp.hold("write", skip=2), *map(mock_sftp.hold, ("fsync", "close", "rename"))]
    with ThreadPoolExecutor() as threads:
        answer = threads.submit(service.post, records)
        for hold in holds:
            hold.wait()
            assert service.metric("sftpost_held_requests") == 1
            (temporary,) = temporary_files(mock_sftp.directory)
            assert temporary.stat().st_size > 0
            assert not visible_files(mock_sftp.directory)
            assert not answer.done()
            hold.release()
        (file,) = answer.result().json()["files"]
    assert all_files(mock_sftp.directory) == [mock_sftp.directory / file["path"]]
    assert landed_records(mock_sftp.directory) == records


def test_a_link_of_500_kb_a_second_lands_eight_large_files_at_once(openssh, relay_to, serve):
    relay = relay_to(openssh)
    service = serve(openssh, port=relay.port, compression="none", stallAfterSecs=15)
    relay.slow(500_000)
    # Together they keep the link busy for longer than stallAfterSecs.
    records = [r | {"__destination.prefix": f"{r['n'] % 8}-"} for r in noise(880, 10_000)]
    with ThreadPoolExecutor() as threads:
        answer = threads.submit(service.post, records)
        wait_until(lambda: visible_files(openssh.directory), 60, what="the first file")
        assert len(all_files(openssh.directory)) >= 8  # one may have both its names for a moment
        assert len(answer.result().json()["files"]) == 8
    assert sorted(record["n"] for record in landed_records(openssh.directory)) == list(range(880))
    assert service.metric("sftpost_stalls_total") == service.metric("sftpost_retries_total") == 0
    assert relay.connections == 1


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_rename_whose_answer_is_lost_lands_the_file_once(mock_sftp, serve, when):
    service = serve(mock_sftp, prefix="")
    mock_sftp.drop("rename", when=when)
    assert service.post(ONE).status_code == 200
    assert (landed_records(mock_sftp.directory), len(mock_sftp.calls_to("open"))) == (ONE, 1)
    assert service.metric("sftpost_retries_total", reason="connection") == 1


def test_a_lost_rename_is_not_acknowledged_when_the_directory_has_gone(mock_sftp, serve):
    service = serve(mock_sftp, prefix="")
    mock_sftp.on("rename", lambda _: mock_sftp.directory.rename(mock_sftp.home / "unmounted"))
    mock_sftp.drop("rename")
    problem = service.post(ONE).json()
    assert (problem["status"], len(problem["unconfirmed"])) == (503, 1)


def test_a_file_that_the_server_discards_with_its_session_is_resent(mock_sftp, serve):
    service = serve(mock_sftp, prefix="")
    mock_sftp.on("rename", lambda call: mock_sftp.local_path(call.path).unlink())
    mock_sftp.drop("rename")
    (file,) = service.post(ONE).json()["files"]
    assert all_files(mock_sftp.directory) == [mock_sftp.directory / file["path"]]
    assert landed_records(mock_sftp.directory) == ONE
    assert service.metric("sftpost_possible_duplicate_records_total") == 1


def test_a_file_under_both_of_its_names_is_read_back(mock_sftp, serve):
    def link(call):
        mock_sftp.local_path(call.target).hardlink_to(mock_sftp.local_path(call.path))

    service, records = serve(mock_sftp, prefix="", filePerBatch=True), noise(700, 1000)
    mock_sftp.on("rename", link)
    mock_sftp.drop("rename")
    assert service.post(records, headers={"X-File-Name": "pay.ndjson"}).status_code == 200
    assert all_files(mock_sftp.directory) == [mock_sftp.directory / "pay.ndjson"]
    assert len(mock_sftp.calls_to("read")) > 1


@pytest.mark.skipif(sys.platform != "linux", reason="needs inotify")
def test_a_partner_that_watches_with_inotify_sees_each_file_move_in(openssh, serve):
    service, libc = serve(openssh, prefix="", controlFile={}), ctypes.CDLL(None)
    with os.fdopen(libc.inotify_init1(os.O_NONBLOCK), "rb", buffering=0) as events:
        libc.inotify_add_watch(events.fileno(), bytes(openssh.directory), IN_MOVED_TO)
        (file,) = service.post(ONE).json()["files"]
        names = re.findall(rb"[0-9a-f]{32}[.a-z]+", events.read(4096) or b"")
    assert list(map(bytes.decode, names)) == [file["path"], f"{file['path']}.ctl"]


@pytest.mark.parametrize("status", [asyncssh.FX_FAILURE, asyncssh.FX_PERMISSION_DENIED])
def test_a_server_that_announces_posix_rename_and_refuses_it_gets_the_plain_one(
    mock_sftp, serve, status
):
    service = serve(mock_sftp, prefix="", retryForSecs=0)
    refusals = mock_sftp.fail("rename", status, times=None, where=lambda call: call.posix)
    assert [service.post(ONE).status_code for _ in range(5)] == [200] * 5
    assert (landed_records(mock_sftp.directory), len(refusals.calls)) == (ONE * 5, 3)


def test_a_server_that_drops_the_connection_on_posix_rename_gets_the_plain_one(mock_sftp, serve):
    service = serve(mock_sftp)
    drops = mock_sftp.drop("rename", times=None, where=lambda call: call.posix)
    assert [service.post(ONE).status_code for _ in range(2)] == [200] * 2
    assert (landed_records(mock_sftp.directory), len(drops.calls)) == (ONE * 2, 3)


def test_half_a_copy_under_the_final_name_is_not_acknowledged(mock_sftp, serve):
    mock_sftp.extensions = ()
    service = serve(mock_sftp, retryForSecs=1)
    mock_sftp.on("rename", lambda call: mock_sftp.local_path(call.target).write_bytes(b"half"))
    mock_sftp.drop("rename")
    problem = service.post(ONE).json()
    assert (problem["status"], len(problem["unconfirmed"])) == (503, 1)


def test_a_callers_name_never_gets_the_rename_that_replaces(mock_sftp, serve):
    service = serve(mock_sftp, filePerBatch=True, controlFile={})
    assert service.post(ONE, headers={"X-File-Name": "pay"}).status_code == 200
    assert [call.posix for call in mock_sftp.calls_to("rename")] == [False, False]


def test_a_server_that_dies_midway_leaves_no_caller_hanging(mock_sftp, serve):
    service = serve(mock_sftp, retryForSecs=1)
    write = mock_sftp.hold("write")
    with ThreadPoolExecutor() as threads:
        answer = threads.submit(service.post, ONE)
        write.wait()
        mock_sftp.stop()
        assert (answer.result().status_code, answer.result().json()["cause"]) == (503, "connection")
    assert service.metric("sftpost_destination_up") == 0
    assert service.metric("sftpost_orphaned_temp_files") == 1
    write.release()
    mock_sftp.start()
    assert service.post(ONE).status_code == 200
    wait_until(lambda: service.metric("sftpost_orphaned_temp_files_removed_total") == 1)
    assert (landed_records(mock_sftp.directory), temporary_files(mock_sftp.directory)) == (ONE, [])


def test_it_recovers_after_an_idle_disconnect(openssh, relay_to, serve):
    relay = relay_to(openssh)
    service = serve(openssh, port=relay.port, retryForSecs=0)
    for _ in range(3):
        assert service.post(ONE).status_code == 200
        relay.cut()
    assert landed_records(openssh.directory) == ONE * 3
    assert service.metric("sftpost_failures_total") == 0


def test_one_permission_error_blocks_no_other_upload(running, serve):
    server = running(OpenSSH.variant("unprivileged"))
    (server.directory / "locked").mkdir(mode=0o555)
    service = serve(server)
    assert service.post(ONE, **under("locked/")).json()["cause"] == "permission"
    assert service.post(ONE, **under("open/")).status_code == 200
    assert service.metric("sftpost_failures_total", cause="permission") == 1
    assert landed_records(server.directory) == ONE


def test_a_pinned_rsa_key_works_with_a_server_that_offers_only_sha2(running, serve):
    server = running(OpenSSH.variant("rsa-sha2"))
    assert server.host_key.public.startswith("ssh-rsa ")
    assert serve(server).post(ONE).status_code == 200
    assert landed_records(server.directory) == ONE


def test_a_failed_close_is_never_acknowledged(mock_sftp, serve):
    service = serve(mock_sftp, retryForSecs=0)
    mock_sftp.fail("close", when="after")
    assert service.post(ONE).status_code == 503
    assert (all_files(mock_sftp.directory), mock_sftp.calls_to("rename")) == ([], [])
