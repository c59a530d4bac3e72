"""The one suite that every server, real or imitated, has to pass."""

import hashlib
import random
import shutil
from functools import partial
from typing import NamedTuple

import pytest
import yaml

from app.paths import is_temporary_name
from tests.support.account import KEY_TYPES
from tests.support.files import all_files, read_records
from tests.support.ftp_servers import FtpServer, ProFTPDFtp, Pyftpdlib, Vsftpd
from tests.support.in_process import InProcessService, landed_paths, write_config
from tests.support.mock_sftp import vendors
from tests.support.openssh import OpenSSH
from tests.support.other_servers import Dropbear, ProFTPD, Rclone
from tests.support.programs import LOOPBACK
from tests.support.service import ndjson

UPLOAD_ONLY = ["<Limit STAT LSTAT OPENDIR READDIR RETR DELE>", "DenyAll", "</Limit>"]
FTP_UPLOAD_ONLY = ["<Limit DIRS READ DELE RMD>", "DenyAll", "</Limit>"]


class Kind(NamedTuple):
    make: object
    needs: dict = {}  # noqa: RUF012 - never changed
    deletes: bool = True
    sets_modes: bool = True


SFTP_KINDS = {
    "openssh": Kind(partial(OpenSSH, host_keys=KEY_TYPES)),
    "openssh-password": Kind(partial(OpenSSH.variant, "password")),
    "openssh-chrooted": Kind(partial(OpenSSH.variant, "chrooted")),
    "openssh-upload-only": Kind(
        partial(OpenSSH.variant, "upload-only"), deletes=False, sets_modes=False
    ),
    "openssh-rsa-sha2": Kind(partial(OpenSSH.variant, "rsa-sha2")),
    "openssh-legacy": Kind(partial(OpenSSH.variant, "legacy"), {"legacyAlgorithms": True}),
    "proftpd": Kind(partial(ProFTPD, host_keys=KEY_TYPES, client_key="rsa")),
    "proftpd-password-upload-only-rekeying": Kind(
        partial(ProFTPD, sign_in="password", config=[*UPLOAD_ONLY, "SFTPRekey required 3600 1"]),
        deletes=False,
    ),
    "dropbear": Kind(partial(Dropbear, host_keys=KEY_TYPES, client_key="ecdsa")),
    "dropbear-password": Kind(partial(Dropbear, sign_in="password")),
    "rclone": Kind(partial(Rclone, host_keys=KEY_TYPES), sets_modes=False),
    "rclone-password": Kind(partial(Rclone, sign_in="password"), sets_modes=False),
    "like-aws-transfer": Kind(vendors.AwsTransfer, sets_modes=False),
    "like-azure-blob": Kind(vendors.AzureBlob, sets_modes=False),
    "like-old-windows": Kind(vendors.OldWindows),
    "like-a-drop-box": Kind(vendors.DropBox, deletes=False, sets_modes=False),
    "like-sterling": Kind(vendors.Sterling, {"parallelFiles": 1}),
    "collects-on-rename": Kind(partial(vendors.Collector, "rename", hidden=False)),
    "collects-on-close": Kind(partial(vendors.Collector, "close", hidden=True), {"rename": False}),
    "like-minio": Kind(vendors.NoRename, {"rename": False}),
    "like-a-jail": Kind(vendors.Jail),
}
FTP_KINDS = {
    "vsftpd": Kind(Vsftpd, sets_modes=False),
    "vsftpd-explicit": Kind(
        partial(Vsftpd, tls="explicit", config=["strict_ssl_read_eof=YES"]), sets_modes=False
    ),
    "vsftpd-implicit": Kind(partial(Vsftpd, tls="implicit"), sets_modes=False),
    "proftpd-ftp": Kind(ProFTPDFtp),
    "proftpd-ftps": Kind(partial(ProFTPDFtp, tls="explicit")),
    "proftpd-ftp-upload-only": Kind(partial(ProFTPDFtp, config=FTP_UPLOAD_ONLY), deletes=False),
    "pyftpdlib-explicit": Kind(partial(Pyftpdlib, tls="explicit")),
}
KINDS = SFTP_KINDS | FTP_KINDS
only_sftp = pytest.mark.parametrize("kind", SFTP_KINDS, indirect=True, scope="module")


@pytest.fixture(scope="module", params=KINDS)
def kind(request):
    return KINDS[request.param]


@pytest.fixture(scope="module")
def server(kind):
    with kind.make() as started:
        yield started
        assert not getattr(started, "violations", None)


@pytest.fixture(scope="module")
def settings(kind, server):
    # With no retries, a server that only sometimes copes does not pass.
    of_server = server.destination if isinstance(server, FtpServer) else server.settings
    return partial(of_server, retryForSecs=0, **kind.needs)


@pytest.fixture(scope="module")
def received(server):
    """The folder in which the partner has the files."""
    return getattr(server, "collected", server.directory)


@pytest.fixture(scope="module")
def plain(settings, tmp_path_factory):
    with InProcessService(write_config(tmp_path_factory.mktemp("plain"), settings())) as in_process:
        yield in_process


@pytest.fixture(scope="module")
def named(settings, tmp_path_factory):
    control = {"lines": {"sum": "{sha256}"}}
    chosen = settings(filePerBatch=True, compression="none", controlFile=control)
    with InProcessService(write_config(tmp_path_factory.mktemp("named"), chosen)) as in_process:
        yield in_process


def test_a_batch_lands_in_folders_that_are_made_for_it(plain, received):
    records = [{"n": n, "city": "Zürich"} for n in range(3)]
    (path,) = landed_paths(plain.post(records, prefix="new/año 1/"))
    assert all_files(received / "new") == [received / path]
    assert read_records(received / path) == records


def test_many_small_files_at_once_are_whole(plain, received):
    """Each one's write, sync and close are sent without waiting between them."""
    batches = [[{"n": n, "__destination.prefix": f"many/{n % 3}/{n}-"}] for n in range(24)]
    for n, answer in enumerate(plain.post_together(batches)):
        (path,) = landed_paths(answer)
        assert read_records(received / path) == [{"n": n}]
    assert len(all_files(received / "many")) == len(batches)


def test_a_large_file_and_its_control_file_are_exact(named, received):
    noise = random.Random(1)
    body = ndjson({"noise": noise.randbytes(50_000).hex()} for _ in range(30))
    (path,) = landed_paths(named.post(body, prefix="large/"))
    assert (received / path).read_bytes() == body
    assert (received / f"{path}.ctl").read_text() == f"sum={hashlib.sha256(body).hexdigest()}\n"


def test_a_named_file_is_never_replaced(named, server, received):
    options = {"prefix": "named/", "name": "PAY 001.ndjson"}
    (path,) = landed_paths(named.post([{"n": 1}], **options))
    if received != server.directory:  # the collector has not come by yet
        (received / path).rename(server.directory / path)
    second = named.post([{"n": 2}], **options)
    assert second.status_code == 409, second.text
    assert read_records(server.directory / path) == [{"n": 1}]


def test_whole_files_land_unchanged_and_keep_their_names(in_process, settings, server, received):
    service = in_process(settings(format="file"))
    for size in (0, 3 * 2**20 + 1):
        path, content = f"whole/{size}.bin", random.Random(size).randbytes(size)
        assert landed_paths(service.put(path, content)) == [path]
        (received / path).rename(server.directory / path)  # as if no collector had come by yet
        assert service.put(path, b"second").status_code == 409
        assert (server.directory / path).read_bytes() == content


def test_a_file_and_its_control_file_are_replaced(in_process, kind, settings, server, received):
    control = {"lines": {"size": "{bytes}"}}
    service = in_process(settings(format="file", ifExists="replace", controlFile=control))
    folder = server.directory / "replaced"
    folder.mkdir()
    shutil.chown(folder, server.directory.stat().st_uid)
    for name in ("a", "a.ctl"):
        (folder / name).write_text("old")
    for content in (b"first", b"second"):
        landed_paths(service.put("replaced/a", content))
        assert (received / "replaced/a").read_bytes() == content
        assert (received / "replaced/a.ctl").read_text() == f"size={len(content)}\n"
    left = {path.name for path in folder.iterdir()} - {"a", "a.ctl"}
    assert all(map(is_temporary_name, left))
    assert not (left and kind.deletes)


def test_temp_extension_and_file_mode(in_process, kind, settings, server, received):
    # A collector would take a file that is not hidden.
    extension = ".prg" if received == server.directory and "rename" not in kind.needs else None
    mode = "604" if kind.sets_modes else None
    service = in_process(settings(format="file", tempExtension=extension, fileMode=mode))
    landed_paths(service.put("mode/a.csv", b"data"))
    (file,) = all_files(received / "mode")
    assert (file.name, file.read_bytes()) == ("a.csv", b"data")
    assert (file.stat().st_mode & 0o777 == 0o604) == kind.sets_modes


def test_check_passes_and_gives_a_collector_nothing(check, kind, settings, server, received):
    def everything():
        return {*server.directory.rglob("*"), *received.rglob("*")}

    before = everything()
    result = check(settings())
    assert result.status == 0, result
    assert "ok    destination partner: signed in, wrote" in result.out
    left = everything() - before
    assert bool(left) != kind.deletes
    assert all(is_temporary_name(path.name) and path.name in result.out for path in left)


@only_sftp
def test_keyscan_prints_settings_that_work(command, check, kind, settings, server):
    result = command("keyscan", LOOPBACK, "--port", server.port)
    assert result.status == 0, result
    found = yaml.safe_load(result.out)
    assert set(found["hostKey"]) == {key.public for key in server.host_keys.values()}
    assert all(key.fingerprint in result.out for key in server.host_keys.values())
    assert found.get("legacyAlgorithms") == kind.needs.get("legacyAlgorithms")
    assert check(settings(**found)).status == 0


@only_sftp
def test_each_fingerprint_works_alone_and_a_wrong_one_does_not(check, settings, server):
    for key in server.host_keys.values():
        assert check(settings(hostKey=key.fingerprint)).status == 0
    for wrong in (server.client_key.fingerprint, server.client_key.public):
        assert "host key is not the one configured" in check(settings(hostKey=wrong)).out


def test_a_missing_directory_is_named_and_not_made(fails, settings, server):
    missing = settings(directory=f"{server.remote_directory}/missing")
    fails(missing, "no_directory", "file not found", "Create directory on the server")
    assert not (server.directory / "missing").exists()


def test_a_wrong_user_is_named(fails, settings, server):
    if isinstance(server, Rclone) and server.sign_in == "key":
        wrong = settings(privateKey={"file": server.host_key.path})  # it takes a key for any user
    else:
        wrong = settings(username="stranger")
    fails(wrong, "sign_in", "the server refused", f"user {wrong['username']}", "Check username")


def test_a_dropped_idle_connection_costs_the_caller_nothing(in_process, settings, server, relay_to):
    relay = relay_to(server)
    service = in_process(settings(port=relay.port))
    landed_paths(service.post([{"n": 1}], prefix="idle/"))
    before = relay.connections  # FTP may have opened a second one for the sweep
    relay.cut()
    landed_paths(service.post([{"n": 2}], prefix="idle/"))
    assert relay.connections > before
