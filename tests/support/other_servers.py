"""ProFTPD, Dropbear and rclone as SFTP servers. Each takes the options of an `Account`."""

import subprocess
from pathlib import Path

import asyncssh

from tests.support.account import Account
from tests.support.daemon import Daemon
from tests.support.openssh import SFTP_SERVER
from tests.support.programs import LOOPBACK, require, skip_for

_MOD_SFTP = Path("/usr/lib/proftpd/mod_sftp.so")


def proftpd_command(server, lines):
    """Writes proftpd.conf, with `lines` after what SFTP and FTP share."""
    shared = [
        f"ModulePath {_MOD_SFTP.parent}",
        f"DefaultAddress {LOOPBACK}",
        f"Port {server.port}",
        "SocketBindTight on",
        "UseIPv6 off",
        "UseReverseDNS off",
        f"PidFile {server.folder}/pid",
        f"ScoreboardFile {server.folder}/scoreboard",
        "DelayEngine off",
        "DelayTable none",
        "ControlsEngine off",
        "WtmpLog off",
        "TransferLog none",
        "AuthOrder mod_auth_unix.c",
        "PersistentPasswd off",
        f"User {server.username}",
        f"Group {server.username}",
        "RootLogin on",
        "UseFtpUsers off",
    ]
    config = server.write("proftpd.conf", "\n".join([*shared, *lines, ""]))
    return [require("proftpd", "proftpd-core"), "--nodaemon", "--config", config]


class ProFTPD(Account, Daemon):
    """ProFTPD with mod_sftp. `config` is more lines for proftpd.conf."""

    def __init__(self, *, config=(), **account):
        require("proftpd", "proftpd-core")
        if not _MOD_SFTP.exists():
            skip_for("mod_sftp", "proftpd-mod-crypto")
        super().__init__(**account)
        self.config = list(config)

    def prepare(self):
        self.create_account(self.folder)
        self.environment = self.private_user_environment(self.folder)
        key = asyncssh.read_public_key(self.authorized_keys)
        self.authorized_keys = self.write("authorized", key.export_public_key("rfc4716").decode())

    def command(self):
        lines = [
            "LoadModule mod_sftp.c",
            "SFTPEngine on",
            f"SFTPLog {self.log_file}",
            *(f"SFTPHostKey {key.path}" for key in self.host_keys.values()),
            f"SFTPAuthorizedUserKeys file:{self.authorized_keys}",
            f"SFTPAuthMethods {'publickey' if self.sign_in == 'key' else 'password'}",
            *self.config,
        ]
        return proftpd_command(self, lines)


class Dropbear(Account, Daemon):
    """Dropbear, which leaves the SFTP protocol itself to OpenSSH's sftp-server."""

    def __init__(self, **account):
        self._dropbear = require("dropbear", "dropbear-bin")
        require(SFTP_SERVER, "openssh-sftp-server")
        super().__init__(**account)

    def prepare(self):
        self.create_account(self.folder)
        self.environment = self.private_user_environment(self.folder)
        authorized = self.client_key.public if self.sign_in == "key" else ""
        self.authorized_keys = self.write("home/.ssh/authorized_keys", f"{authorized}\n")
        for folder in (self.home, self.authorized_keys.parent):
            folder.chmod(0o755)
        convert = [require("dropbearconvert", "dropbear-bin"), "openssh", "dropbear"]
        for key in self.host_keys.values():
            subprocess.run([*convert, key.path, f"{key.path}.db"], check=True, capture_output=True)

    def command(self):
        return [
            self._dropbear,
            *("-F", "-E", "-p", f"{LOOPBACK}:{self.port}", "-P", self.folder / "pid"),
            *(word for key in self.host_keys.values() for word in ("-r", f"{key.path}.db")),
            *(["-s"] if self.sign_in == "key" else []),
        ]


class Rclone(Account, Daemon):
    """`rclone serve sftp`, with its folder cache off so that it sees what a test does on disk."""

    def __init__(self, **account):
        self._rclone = require("rclone", "rclone")
        super().__init__(**account)

    def prepare(self):
        self.create_account(self.folder)
        self.remote_directory = "/inbox"
        self.environment = {"HOME": str(self.folder)}

    def command(self):
        if self.sign_in == "key":
            credential = ["--authorized-keys", self.authorized_keys]
        else:
            credential = ["--authorized-keys", "", "--pass", self.password]
        return [
            *(self._rclone, "serve", "sftp", self.home, "--addr", f"{LOOPBACK}:{self.port}"),
            *(word for key in self.host_keys.values() for word in ("--key", key.path)),
            *("--dir-cache-time", "0s", "--user", self.username, *credential),
        ]
