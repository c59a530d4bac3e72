"""Each failure gives its cause and remedy, in the 503 and in `sftpost check`."""

import re

import asyncssh
import pytest

from tests.support.files import all_files, landed_records
from tests.support.in_process import failure, landed_paths
from tests.support.mock_sftp import vendors
from tests.support.mock_sftp.server import STATVFS, MockSftp
from tests.support.openssh import OpenSSH
from tests.support.programs import LOOPBACK, free_port

RECORDS = [{"n": 1}]
MAY_WRITE = "Check that the user may create files and folders in directory and rename files there"


def test_another_host_key(openssh, fails):
    fails(
        openssh.settings(hostKey=openssh.client_key.public),
        "host_key",
        "the server's host key is not the one configured",
        openssh.host_key.fingerprint,
        "Check that host names the right server and that hostKey is its current key",
    )


def test_a_host_key_of_a_type_that_the_server_lacks(running, openssh, fails):
    other = running(MockSftp(host_keys=["ecdsa"]))
    settings = openssh.settings(hostKey=other.host_key.public)
    fails(settings, "host_key", "not the one configured", "ssh-ed25519")


@pytest.mark.slow
def test_a_refused_password(running, fails):
    server = running(OpenSSH(sign_in="password"))
    server.password_file.write_text("not-the-password")
    words = "the server refused the password given for user partner", "that user's password"
    assert "not-the-password" not in fails(server.settings(), "sign_in", *words).text


def test_a_refused_private_key(openssh, fails):
    settings = openssh.settings(privateKey={"file": openssh.host_key.path})
    fails(settings, "sign_in", "refused the private key given for user partner", "public half")


def test_a_closed_port(mock_sftp, fails, command):
    port = free_port()
    words = "Connection refused", f"can reach host {LOOPBACK} on port {port}"
    fails(mock_sftp.settings(port=port, retryForSecs=0), "connection", *words)
    result = command("keyscan", LOOPBACK, "--port", port)
    assert (result.status, result.out) == (1, "")
    assert all(word in result.err for word in words)


def test_a_host_that_says_nothing(mock_sftp, relay_to, fails, monkeypatch):
    monkeypatch.setattr("app.config.destination._CONNECT_SECS", 0.2)
    relay = relay_to(mock_sftp)
    relay.freeze()
    settings = mock_sftp.settings(port=relay.port, retryForSecs=0)
    fails(settings, "connection", "no connection within 0.2s", f"on port {relay.port}")


@pytest.mark.parametrize("operation", ["mkdir", "write", "rename"])
def test_a_server_that_stops_answering(mock_sftp, in_process, operation):
    held = mock_sftp.hold(operation, times=None)
    service = in_process(mock_sftp.settings(retryForSecs=0), stall_after_secs=1)
    while not held.calls:  # on a busy machine, an earlier step can take that second
        detail = failure(service.post(RECORDS))
    assert re.match("writing /inbox/.*: no answer within 1s.*raise stallAfterSecs", detail)


@pytest.mark.slow
def test_an_account_without_sftp(running, fails):
    server = running(OpenSSH(config=["ForceCommand echo This account is not available"]))
    fails(server.settings(retryForSecs=0), "connection", "did not start SFTP", "Ask the partner")


@pytest.mark.slow
@pytest.mark.parametrize("prefix", ["", "%Y/%m/"])
def test_permission_denied_until_it_is_granted(running, fails, in_process, monkeypatch, prefix):
    monkeypatch.setattr("app.delivery.deliverer.FAIL_FAST_SECS", 0)
    server = running(OpenSSH(unprivileged=True))
    server.directory.chmod(0o555)
    fails(server.settings(prefix=prefix), "permission", "permission denied", MAY_WRITE)
    service = in_process(server.settings(prefix=prefix))
    failure(service.post(RECORDS))
    server.directory.chmod(0o755)
    landed_paths(service.post(RECORDS))


@pytest.mark.slow
def test_an_account_that_may_not_make_folders(running, fails, in_process):
    server = running(OpenSSH(denied="mkdir"))
    fails(server.settings(), "permission", 'set prefix: ""')
    landed_paths(in_process(server.settings(prefix="")).post(RECORDS))


@pytest.mark.slow
def test_an_account_that_may_not_rename(running, fails, in_process):
    server = running(OpenSSH(denied="rename,posix-rename"))
    fails(server.settings(), "permission", "set rename: false")
    assert all_files(server.directory) == []
    landed_paths(in_process(server.settings(rename=False)).post(RECORDS))
    assert landed_records(server.directory) == RECORDS


@pytest.mark.parametrize("status", [asyncssh.FX_OP_UNSUPPORTED, asyncssh.FX_FAILURE])
def test_a_server_that_cannot_rename_gets_the_file_once(running, fails, status):
    server = running(vendors.NoRename(status))
    fails(server.settings(), "server", "set rename: false")
    assert len([call for call in server.calls_to("write") if ".ndjson" in call.path]) == 1
    assert all_files(server.directory) == []


def test_a_partner_who_collects_hidden_files(running, fails, in_process, check):
    server = running(vendors.Collector("close", hidden=True))
    answer = fails(server.settings(), "server", "set tempDirectory", "set rename: false")
    assert len(answer.json()["unconfirmed"]) == 1
    assert len(list(server.collected.rglob("*.ndjson*"))) == 1, "it was not uploaded again"

    server.local_path("/staging").mkdir()
    staged = server.settings(tempDirectory="/staging")
    before = all_files(server.collected)
    assert check(staged).status == 0
    (path,) = landed_paths(in_process(staged).post(RECORDS))
    assert all_files(server.directory) == [server.directory / path]
    assert all_files(server.collected) == before


@pytest.mark.parametrize("status", [asyncssh.FX_FAILURE, asyncssh.FX_PERMISSION_DENIED])
def test_a_server_that_allows_one_open_file(running, in_process, check, status):
    server = running(vendors.Sterling(status))
    assert "set parallelFiles: 1" in check(server.settings()).out
    batch = [{"__destination.prefix": f"{n}-"} for n in range(8)]
    assert "set parallelFiles: 1" in failure(
        in_process(server.settings(retryForSecs=0)).post(batch)
    )


def test_a_missing_temp_directory(openssh, fails):
    settings = openssh.settings(tempDirectory=str(openssh.home / "staging"))
    fails(settings, "no_directory", "Create tempDirectory on the server")


def test_a_missing_directory_beside_a_good_temp_directory(openssh, fails):
    settings = openssh.settings(tempDirectory=str(openssh.directory), directory="missing")
    fails(settings, "no_directory", "Create directory on the server")
    assert all_files(openssh.home) == []


def test_a_temp_directory_on_another_disk(running, fails, monkeypatch):
    def statvfs(_, path):
        return asyncssh.SFTPVFSAttrs(fsid=int(b"staging" in path))

    monkeypatch.setattr(asyncssh.SFTPServer, "statvfs", statvfs)
    server = running(MockSftp(extensions=[STATVFS]))
    server.fail("rename", times=None, where=lambda call: "staging" not in call.target)
    fails(server.settings(tempDirectory="staging"), "server", "tempDirectory", "on the same disk")


@pytest.mark.parametrize("wrong", [{"rename": False}, {"tempDirectory": "~/staging"}])
def test_a_temp_directory_that_cannot_work_stops_the_start(mock_sftp, check, wrong):
    result = check(mock_sftp.settings(**{"tempDirectory": "staging"} | wrong))
    assert result.status == 2
    assert "destinations[0].tempDirectory: cannot" in result.err


def test_a_file_where_the_prefix_needs_a_folder(openssh, fails):
    (openssh.directory / "orders").touch()
    fails(openssh.settings(prefix="orders/"), "server", "is a file, where the prefix needs a")


def test_a_name_that_the_servers_disk_cannot_hold_keeps_the_connection(openssh, fails):
    fails(openssh.settings(directory="x" * 300, retryForSecs=0), "server", "too long")
    assert openssh.logs.count("Accepted publickey") == 2, "one for the batch, one for the check"


def test_a_full_disk(mock_sftp, fails):
    mock_sftp.fail("write", times=None)
    fails(mock_sftp.settings(retryForSecs=0), "server", "free space and quota")
    assert all_files(mock_sftp.directory) == []
