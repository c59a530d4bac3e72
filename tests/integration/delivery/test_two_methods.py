"""A key and a password together, and OpenSSH user certificates."""

import subprocess
from contextlib import closing

import asyncssh
import pytest

from app.remote.ssh.handshake import Handshake, PinnedHostKeys
from app.remote.ssh.sign_in import Secrets
from tests.support.account import Key
from tests.support.filesystems import store_on
from tests.support.in_process import failure, landed_paths
from tests.support.openssh import OpenSSH
from tests.support.programs import LOOPBACK, require

pytestmark = pytest.mark.slow

RECORDS = [{"n": 1}]
KEY_FIRST, PASSWORD_FIRST = "publickey,password", "password,publickey"


def demanding(methods, *config, **options):
    lines = ["PasswordAuthentication yes", f"AuthenticationMethods {methods}", "LogLevel VERBOSE"]
    return OpenSSH(config=[*lines, *config], **options)


def with_both(server, **overrides):
    return server.settings(**{"password": {"file": str(server.password_file)}, **overrides})


def failed_attempts(server):
    return server.logs.count("Failed password") + server.logs.count("Failed publickey")


@pytest.mark.parametrize("methods", [KEY_FIRST, PASSWORD_FIRST, "publickey", "password"])
async def test_both_sign_in_without_a_failed_attempt(running, in_process, methods):
    server = running(demanding(methods))
    (path,) = landed_paths(in_process(with_both(server)).post(RECORDS))
    source = store_on(server, password={"file": str(server.password_file)})
    assert (await source.stat(f"{server.directory}/{path}")).size
    await source.aclose()
    assert failed_attempts(server) == 0


def test_either_is_enough_where_the_server_takes_either(running, check, tmp_path):
    server = running(demanding("any"))
    assert check(with_both(server)).status == 0
    assert "password" not in server.logs
    wrong_key = {"file": Key(tmp_path / "stranger").path}
    assert check(with_both(server, privateKey=wrong_key)).status == 0
    server.password_file.write_text("wrong")
    out = check(with_both(server, privateKey=wrong_key)).out
    assert "refused the private key and the password" in out


@pytest.mark.parametrize(
    ("methods", "missing", "words"),
    [
        (KEY_FIRST, "password", "accepted the private key, but wants a second method"),
        (KEY_FIRST, "privateKey", "takes no passwords for user partner, or first wants"),
        (PASSWORD_FIRST, "privateKey", "accepted the password, but wants a second method"),
        (PASSWORD_FIRST, "password", "takes no keys for user partner, or first wants"),
    ],
)
def test_the_missing_setting_is_named(running, fails, methods, missing, words):
    server = running(demanding(methods))
    fails(with_both(server, **{missing: None}), "sign_in", words, f"set {missing}")
    assert failed_attempts(server) == 0


def test_a_demand_for_two_keys_is_reported(running, fails):
    server = running(demanding("publickey,publickey"))
    fails(with_both(server), "sign_in", "wants a second method", "at most one key")
    assert failed_attempts(server) == 0


@pytest.mark.parametrize(
    ("methods", "wrong", "words"),
    [
        (KEY_FIRST, "password", "accepted the private key, but refused the password given"),
        (KEY_FIRST, "key", "the server refused the private key given"),
        (PASSWORD_FIRST, "key", "accepted the password, but refused the private key given"),
        (PASSWORD_FIRST, "password", "the server refused the password given"),
    ],
)
def test_the_refused_one_is_named_and_tried_once(running, in_process, methods, wrong, words):
    server = running(demanding(methods))
    if wrong == "key":
        server.authorized_keys.write_text(server.host_key.public)
    else:
        server.password_file.write_text("wrong")
    service = in_process(with_both(server))
    for _ in range(3):
        assert words in failure(service.post(RECORDS))
    assert failed_attempts(server) == 1


@pytest.mark.parametrize("order", [["key", "prompt"], ["prompt", "key"]])
async def test_a_server_that_lists_both_but_insists_on_an_order(order):
    """OpenSSH prompts only through PAM, which a test cannot configure."""
    host_key, key = (asyncssh.generate_private_key("ssh-ed25519") for _ in range(2))
    left, answers = list(order), []

    class Server(asyncssh.SSHServer):
        def connection_made(self, connection):
            succeed = connection.send_userauth_success

            async def pass_one_step():
                left.pop(0)
                connection.send_userauth_failure(True) if left else await succeed()

            connection.send_userauth_success = pass_one_step

        def public_key_auth_supported(self):
            return "key" in left

        def validate_public_key(self, username, offered):
            return left[0] == "key" and offered.public_data == key.public_data

        def kbdint_auth_supported(self):
            return "prompt" in left

        def get_kbdint_challenge(self, username, lang, submethods):
            return "", "", "", [("Password: ", False)]

        def validate_kbdint_response(self, username, responses):
            answers.extend(responses)
            return left[0] == "prompt"

    options = {"config": None, "gss_host": None, "server_host_keys": [host_key]}
    with closing(await asyncssh.listen(LOOPBACK, 0, server_factory=Server, **options)) as server:
        pins, secrets = PinnedHostKeys([host_key.get_fingerprint()]), Secrets("secret", key)
        client = Handshake(LOOPBACK, server.get_port(), pins=pins, legacy=False, secrets=secrets)
        async with await client.connect("user", ["ssh-ed25519"]):
            assert (left, answers) == ([], ["secret"])


class Authority:
    """Signs certificates with ssh-keygen, always into the one file that `setting` names."""

    def __init__(self, folder):
        self.key, self._public = Key(folder / "authority"), folder / "user.pub"
        self.file = folder / "user-cert.pub"
        self.setting = {"file": str(self.file)}

    def server(self, methods="publickey", *config, **options):
        trust = [f"TrustedUserCAKeys {self.key.path}.pub", "AuthorizedKeysFile none"]
        return demanding(methods, *trust, *config, **options)

    def sign(self, key, *options, principal="partner"):
        self._public.write_text(key.public)
        keygen = [require("ssh-keygen", "openssh-client"), "-q", "-s", self.key.path, "-I", "test"]
        subprocess.run([*keygen, "-n", principal, *options, self._public], check=True)


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path)


@pytest.mark.parametrize("key_type", ["ed25519", "ecdsa", "rsa"])
def test_a_certificate_signs_in(running, authority, check, key_type):
    server = running(authority.server(client_key=key_type))
    authority.sign(server.client_key)
    assert check(server.settings(certificate=authority.setting)).status == 0
    assert failed_attempts(server) == 0
    assert "refused the private key" in check(server.settings()).out


def test_an_old_server_gets_the_certificate_with_sha1(running, authority, check):
    only_sha1 = "PubkeyAcceptedAlgorithms ssh-rsa-cert-v01@openssh.com"
    server = running(authority.server("publickey", only_sha1, client_key="rsa"))
    authority.sign(server.client_key)
    assert check(server.settings(certificate=authority.setting, legacyAlgorithms=True)).status == 0


def test_a_jump_host_takes_a_certificate_and_a_password(running, authority, mock_sftp, check):
    bastion = running(authority.server(PASSWORD_FIRST))
    authority.sign(bastion.client_key)
    account = with_both(bastion, type=None, directory=None, certificate=authority.setting)
    assert check(mock_sftp.settings(jumpHost=account)).status == 0


def test_a_replaced_certificate_is_used_at_once(running, authority, in_process):
    server = running(authority.server())
    authority.sign(server.client_key, "-V", "20200101Z:20200102Z")
    service = in_process(server.settings(certificate=authority.setting))
    assert "certificate: expired on 2020-01-02 00:00 UTC" in failure(service.post(RECORDS))
    assert failed_attempts(server) == 0
    authority.sign(server.client_key, principal="stranger")
    assert "its principals" in failure(service.post(RECORDS))
    assert failed_attempts(server) == 1
    authority.sign(server.client_key, "-V", "-1h:+1h")
    landed_paths(service.post(RECORDS))


def test_an_unusable_certificate_stops_the_start(mock_sftp, authority, check):
    def error(**overrides):
        result = check(mock_sftp.settings(**{"certificate": authority.setting, **overrides}))
        assert result.status == 2
        return result.err.partition("destinations[0].certificate: ")[2]

    authority.sign(mock_sftp.host_key)
    assert f"is for the key {mock_sftp.host_key.fingerprint}" in error()
    authority.sign(mock_sftp.client_key, "-h")
    assert "not an OpenSSH user's" in error()
    assert "needs privateKey" in error(privateKey=None, password={"file": mock_sftp.password_file})
    key = mock_sftp.client_key
    for text in (key.public, key.path.read_text(), authority.file.read_text()[:200], "é"):
        authority.file.write_text(text)
        assert "is not an OpenSSH certificate" in error()
