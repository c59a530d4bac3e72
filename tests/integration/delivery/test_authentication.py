"""Host keys, private keys, passwords, old algorithms and bastions."""

import shutil
import subprocess

import pytest

from tests.support.account import KEY_TYPES, Key
from tests.support.in_process import failure, landed_paths
from tests.support.mock_sftp.server import MockSftp
from tests.support.openssh import OpenSSH
from tests.support.programs import LOOPBACK, free_port, require

pytestmark = pytest.mark.slow

RECORDS = [{"n": 1}]


@pytest.fixture(scope="module")
def sshd():
    with OpenSSH(host_keys=KEY_TYPES) as server:
        yield server


@pytest.fixture
def new_key(sshd, tmp_path):
    """Has ssh-keygen make a private key that `sshd` accepts."""

    def make(*options, passphrase=""):
        path = tmp_path / "key"
        keygen = [require("ssh-keygen", "openssh-client"), "-q", "-a", "1", "-f", path]
        subprocess.run([*keygen, "-N", passphrase, *options], check=True)
        with sshd.authorized_keys.open("a") as authorized:
            authorized.write(path.with_suffix(".pub").read_text())
        return path

    return make


def test_host_keys_are_taken_as_people_paste_them(sshd, check):
    def output(program, *words):
        command = [require(program, "openssh-client"), *map(str, words)]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    rsa, scan = sshd.host_keys["rsa"], ("ssh-keyscan", "-T", 60, "-p", sshd.port)
    for pasted in (
        output(*scan, LOOPBACK),
        output(*scan, "-H", "-t", "ecdsa", LOOPBACK),
        output("ssh-keygen", "-l", "-f", f"{rsa.path}.pub"),
        f"{rsa.public} root@server\r\n",
        rsa.public.replace("ssh-rsa", "rsa-sha2-512"),
        f"{rsa.fingerprint}=",
    ):
        assert check(sshd.settings(hostKey=pasted)).status == 0, pasted


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda key: key[:-7], "cut off"),
        (lambda key: key[:-8], "not a whole public key"),
        (lambda key: f"@revoked * {key}", "@revoked"),
        (lambda _: "MD5:" + ":".join(["ab"] * 16), "sftpost keyscan"),
        (lambda _: [], "sftpost keyscan"),
    ],
)
def test_an_unusable_host_key_stops_the_start(sshd, check, spoil, words):
    result = check(sshd.settings(hostKey=spoil(sshd.host_key.public)))
    assert result.status == 2
    assert "destinations[0].hostKey" in result.err
    assert words in result.err


@pytest.mark.parametrize("form", ["public", "fingerprint"])
@pytest.mark.parametrize("next_type", ["ed25519", "ecdsa"])
def test_a_list_carries_over_a_key_rotation(mock_sftp, in_process, tmp_path, form, next_type):
    keys = [mock_sftp.host_key, Key(tmp_path / "next", next_type)]
    service = in_process(mock_sftp.settings(hostKey=[getattr(key, form) for key in keys]))
    landed_paths(service.post(RECORDS))
    mock_sftp.host_keys = {"next": keys[1]}
    mock_sftp.restart()
    landed_paths(service.post(RECORDS))

    stranger = Key(tmp_path / "stranger", next_type)
    mock_sftp.host_keys = {"stranger": stranger}
    mock_sftp.restart()
    mock_sftp.sign_ins.clear()
    assert stranger.fingerprint in failure(service.post(RECORDS))
    assert mock_sftp.sign_ins == []


@pytest.mark.parametrize("passphrase", ["", "pässword one"], ids=["plain", "locked"])
@pytest.mark.parametrize(
    "options",
    [
        "-t ed25519",
        "-t ecdsa -b 521",
        "-t ecdsa -b 384 -m PEM",
        "-t ecdsa -m PKCS8",
        "-t rsa -b 2048",
        "-t rsa -b 2048 -m PEM",
    ],
)
def test_keys_from_ssh_keygen_sign_in(sshd, new_key, check, monkeypatch, options, passphrase):
    key = new_key(*options.split(), passphrase=passphrase)
    monkeypatch.setenv("PHRASE", passphrase)
    settings = sshd.settings(privateKey={"file": key}, passphrase="PHRASE" if passphrase else None)
    assert check(settings).status == 0
    if passphrase:
        assert "passphrase is not set" in check(settings | {"passphrase": None}).err
        monkeypatch.setenv("PHRASE", "another")
        assert "passphrase does not unlock it" in check(settings).err


def test_a_key_saved_on_windows_signs_in(sshd, new_key, check):
    key = new_key("-t", "ed25519")
    key.write_text(key.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert check(sshd.settings(privateKey={"file": key})).status == 0


@pytest.mark.parametrize(
    ("text", "words"),
    [("ssh-ed25519 AAAAC3Nz", "is a public key"), ("PuTTY-User-Key-File-3: ssh-rsa", "puttygen")],
)
def test_another_kind_of_file_is_named_and_not_shown(sshd, check, monkeypatch, text, words):
    monkeypatch.setenv("KEY", text)
    result = check(sshd.settings(privateKey="KEY"))
    assert result.status == 2
    assert words in result.err
    assert text not in result.err


def test_the_users_own_ssh_files_are_not_used(sshd, check, monkeypatch, tmp_path):
    (tmp_path / ".ssh").mkdir()
    shutil.copy(sshd.client_key.path, tmp_path / ".ssh/id_ed25519")
    (tmp_path / ".ssh/config").write_text(f"Host *\nPort {free_port()}\nProxyCommand false\n")
    known = f"[{LOOPBACK}]:{sshd.port} {sshd.host_key.public}\n"
    (tmp_path / ".ssh/known_hosts").write_text(known)
    monkeypatch.setenv("HOME", str(tmp_path))
    stranger = Key(tmp_path / "stranger")
    assert check(sshd.settings()).status == 0
    assert "refused the private key" in check(sshd.settings(privateKey={"file": stranger.path})).out
    assert "not the one configured" in check(sshd.settings(hostKey=stranger.public)).out


@pytest.mark.parametrize("prompt", ["Password: ", "Kennwort: ", ""])
def test_the_password_answers_a_prompt_in_any_language(running, in_process, prompt):
    server = running(MockSftp(sign_in="keyboard-interactive", prompt=prompt))
    landed_paths(in_process(server.settings()).post(RECORDS))


def test_a_server_that_offers_prompts_and_has_none_gets_the_password(running, check):
    server = running(OpenSSH(sign_in="password", config=["KbdInteractiveAuthentication yes"]))
    assert check(server.settings()).status == 0


@pytest.mark.parametrize("way", ["password", "keyboard-interactive"])
def test_a_wrong_password_is_shown_once_until_it_is_changed(running, in_process, way):
    server = running(MockSftp(sign_in=way))
    server.password = "the-new-one"
    service = in_process(server.settings())
    for _ in range(3):
        assert "refused the password given for user partner" in failure(service.post(RECORDS))
    assert server.sign_ins == [False]
    server.password_file.write_text("the-new-one\n")
    landed_paths(service.post(RECORDS))


def test_a_password_for_a_server_that_takes_only_keys_names_private_key(sshd, fails):
    settings = sshd.settings(privateKey=None, password={"file": sshd.password_file})
    fails(settings, "sign_in", "takes no passwords", "set privateKey")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("HostKeyAlgorithms ssh-rsa", "server"),
        ("KexAlgorithms diffie-hellman-group14-sha1", "server"),
        ("Ciphers aes256-cbc", "server"),
        ("Ciphers aes128-ctr\nMACs hmac-sha1", "server"),
        ("PubkeyAcceptedAlgorithms ssh-rsa", "sign_in"),
    ],
)
def test_each_old_algorithm_names_the_setting_that_allows_it(running, fails, check, line, cause):
    server = running(OpenSSH(config=[line], host_keys=["rsa"], client_key="rsa"))
    fails(server.settings(), cause, "legacyAlgorithms: true")
    assert check(server.settings(legacyAlgorithms=True)).status == 0


def test_legacy_algorithms_do_not_break_a_modern_server(running, check):
    assert check(running(OpenSSH.variant("rsa-sha2")).settings(legacyAlgorithms=True)).status == 0


def as_bastion(server, **overrides):
    return server.settings(type=None, directory=None, **overrides)


def test_files_go_through_a_bastion_also_after_it_restarts(running, sshd, in_process):
    bastion = running(OpenSSH(sign_in="password"))
    pin = sshd.host_keys["rsa"].fingerprint
    service = in_process(sshd.settings(hostKey=pin, jumpHost=as_bastion(bastion)))
    for _ in range(2):
        (path,) = landed_paths(service.post(RECORDS))
        assert (sshd.directory / path).exists()
        bastion.restart()
    assert bastion.logs.count("Accepted password") >= 2


def test_a_failure_says_whether_it_is_the_bastions(sshd, mock_sftp, fails):
    def through(bastion, **overrides):
        return mock_sftp.settings(jumpHost=bastion, retryForSecs=0, **overrides)

    wrong, good = sshd.client_key.public, as_bastion(sshd)
    fails(through(good | {"hostKey": wrong}), "host_key", "jumpHost: the server's host key")
    fails(through(good | {"username": "stranger"}), "sign_in", "jumpHost: the server refused")
    fails(through(good | {"port": free_port()}), "connection", "jumpHost: no connection")
    fails(through(good, port=free_port()), "connection", "jumpHost answered", "can reach host")
    assert mock_sftp.connections == 0
    answer = fails(through(good, hostKey=wrong), "host_key", "not the one configured")
    assert "jumpHost" not in answer.text


def test_a_bastion_that_does_not_forward_is_named(running, sshd, fails):
    bastion = running(OpenSSH(config=["AllowTcpForwarding no"]))
    settings = sshd.settings(jumpHost=as_bastion(bastion), retryForSecs=0)
    fails(settings, "connection", "jumpHost", "allows TCP forwarding")
