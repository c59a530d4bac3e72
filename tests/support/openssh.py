"""A real OpenSSH server on loopback, with its own configuration, keys and account."""

import subprocess
from pathlib import Path

import pytest

from tests.support.account import Account
from tests.support.daemon import Daemon
from tests.support.programs import IS_ROOT, LOOPBACK, require

SFTP_SERVER = "/usr/lib/openssh/sftp-server"

_ALL_BUT_UPLOADS = "read,opendir,readdir,stat,lstat,fstat,setstat,fsetstat,remove,rmdir"
_RSA = {"host_keys": ["rsa"], "client_key": "rsa"}

VARIANTS = {
    "plain": {},
    "password": {"sign_in": "password"},
    "unprivileged": {"unprivileged": True},
    "chrooted": {"chrooted": True},
    "upload-only": {"denied": _ALL_BUT_UPLOADS},
    "rsa-sha2": {
        **_RSA,
        "config": [
            "HostKeyAlgorithms rsa-sha2-512,rsa-sha2-256",
            "PubkeyAcceptedAlgorithms rsa-sha2-512,rsa-sha2-256",
        ],
    },
    "legacy": {
        **_RSA,
        "config": [
            "HostKeyAlgorithms ssh-rsa",
            "PubkeyAcceptedAlgorithms ssh-rsa",
            "KexAlgorithms diffie-hellman-group1-sha1",
            "Ciphers aes128-cbc,3des-cbc",
            "MACs hmac-sha1",
        ],
    },
}

# sshd wants every folder above a ChrootDirectory to be root's alone, which /tmp is not.
_WITH_JAIL_UNDER_RUN = """
mount -t tmpfs -o mode=755 run /run
mkdir -p /run/sshd /run/jail/inbox
mount --bind "$0" /run/jail/inbox
exec "$@"
"""

# Only root may use ChrootDirectory, so an ordinary user's sessions chroot themselves.
_SESSION_IN_JAIL = """
mkdir -p ../jail && mount -t tmpfs jail ../jail
mkdir ../jail/inbox && mount --bind inbox ../jail/inbox
for name in usr lib lib64 dev etc; do
    if [ -e /$name ]; then mkdir ../jail/$name && mount --rbind /$name ../jail/$name; fi
done
mount -o remount,bind,ro ../jail
exec unshare --root=../jail "$@"
"""


class OpenSSH(Account, Daemon):
    """`with OpenSSH() as server:`, or `OpenSSH.variant("chrooted")` for one of `VARIANTS`.

    config        more sshd_config lines, which win over ours
    denied        requests to refuse, as for `sftp-server -P`
    unprivileged  sessions never run as root, so that `directory.chmod(0o555)` forbids writing
    chrooted      sessions see a root that they cannot write to, with the folder `/inbox`
    """

    def __init__(self, *, config=(), denied="", unprivileged=False, chrooted=False, **account):
        self._sshd = require("sshd", "openssh-server")
        super().__init__(**account)
        self.config = list(config)
        self._sftp_options = f"-P {denied}" if denied else ""
        self._unprivileged = unprivileged or chrooted
        self._chrooted = chrooted

    @classmethod
    def variant(cls, name, **options):
        return cls(**{**VARIANTS[name], **options})

    def prepare(self):
        self.create_account(self.folder)
        self.environment = self.private_user_environment(
            self.folder, unprivileged=self._unprivileged
        )
        if IS_ROOT:
            Path("/run/sshd").mkdir(mode=0o755, exist_ok=True)  # its service would make this
        if self._chrooted:
            self.remote_directory = "/inbox"
            require_mount_namespaces()

    def command(self):
        config = self.write("sshd_config", "\n".join([*self.config, *self._own_config(), ""]))
        sshd = [self._sshd, "-D", "-e", "-f", config]
        if self._chrooted and IS_ROOT:
            return ["unshare", "--mount", "sh", "-ec", _WITH_JAIL_UNDER_RUN, self.directory, *sshd]
        return sshd

    def _own_config(self):
        return [
            f"ListenAddress {LOOPBACK}:{self.port}",
            *(f"HostKey {key.path}" for key in self.host_keys.values()),
            f"AuthorizedKeysFile {self.authorized_keys}",
            f"PubkeyAuthentication {'yes' if self.sign_in == 'key' else 'no'}",
            f"PasswordAuthentication {'yes' if self.sign_in == 'password' else 'no'}",
            "KbdInteractiveAuthentication no",
            "PermitRootLogin yes",
            "StrictModes no",
            "PidFile none",
            "MaxStartups 1000",
            "MaxSessions 100",
            *self._sftp_config(),
        ]

    def _sftp_config(self):
        internal = f"Subsystem sftp internal-sftp {self._sftp_options}"
        if not self._chrooted:
            return [internal]
        if IS_ROOT:
            return [internal, "ChrootDirectory /run/jail"]
        script = self.write("jail.sh", _SESSION_IN_JAIL)
        return [f"Subsystem sftp unshare -rm sh -e {script} {SFTP_SERVER} {self._sftp_options}"]


def require_mount_namespaces():
    command = [require("unshare", "util-linux"), "-m" if IS_ROOT else "-rm", "true"]
    attempt = subprocess.run(command, capture_output=True, text=True, check=False)
    if attempt.returncode:
        pytest.skip(f"needs a private mount namespace: {attempt.stderr}")
