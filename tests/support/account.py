"""A partner's account on a test server: its keys, password and folders."""

import os
from pathlib import Path

import asyncssh
import bcrypt

from tests.support.programs import IS_ROOT, LOOPBACK, skip_for

USERNAME = "partner"
PASSWORD = "correct-horse-battery"
NOBODY = 65534

_ALGORITHMS = {"ed25519": "ssh-ed25519", "rsa": "ssh-rsa", "ecdsa": "ecdsa-sha2-nistp256"}
KEY_TYPES = tuple(_ALGORITHMS)


class Key:
    """A fresh key pair: the private half in the file `path`, the public line in `public`."""

    def __init__(self, path, key_type="ed25519"):
        key = asyncssh.generate_private_key(_ALGORITHMS[key_type])
        self.path = path
        self.public = key.export_public_key().decode().strip()
        self.fingerprint = key.get_fingerprint()
        path.touch(mode=0o600)
        key.write_private_key(path)
        key.write_public_key(f"{path}.pub")


class Account:
    """What all SFTP test servers share. `directory` is the local path of the inbox.

    `sign_in` is `key` or `password`. `host_keys` names the types of key that the server holds;
    `settings` pins the first.
    """

    username = USERNAME
    password = PASSWORD

    def __init__(self, *, sign_in="key", host_keys=("ed25519",), client_key="ed25519"):
        super().__init__()
        self.sign_in = sign_in
        self._host_key_types = host_keys
        self._client_key_type = client_key

    def create_account(self, folder):
        self.home = folder / "home"
        self.directory = self.home / "inbox"
        self.directory.mkdir(parents=True)
        self.remote_directory = str(self.directory)
        self.host_keys = {kind: Key(folder / f"host_{kind}", kind) for kind in self._host_key_types}
        self.host_key = self.host_keys[self._host_key_types[0]]
        self.client_key = Key(folder / "client_key", self._client_key_type)
        self.authorized_keys = Path(f"{self.client_key.path}.pub")
        self.password_file = folder / "password"
        self.password_file.write_text(self.password)

    def settings(self, **overrides):
        """A destination's connection settings. An override of None leaves a setting out."""
        if self.sign_in == "key":
            credential = {"privateKey": {"file": str(self.client_key.path)}}
        else:
            credential = {"password": {"file": str(self.password_file)}}
        settings = {
            "type": "sftp",
            "host": LOOPBACK,
            "port": self.port,
            "username": self.username,
            **credential,
            "hostKey": self.host_key.public,
            "directory": self.remote_directory,
            **overrides,
        }
        return {name: value for name, value in settings.items() if value is not None}

    def _write_user_database(self, folder, unprivileged):
        """Write `passwd` and `group` files that hold this account, and return their paths."""
        uid, gid = (NOBODY, NOBODY) if unprivileged and IS_ROOT else (os.getuid(), os.getgid())
        for path in (self.home, self.directory):
            os.chown(path, uid, gid)
        hashed = bcrypt.hashpw(self.password.encode(), bcrypt.gensalt(rounds=4)).decode()
        passwd, group = folder / "passwd", folder / "group"
        passwd.write_text(
            f"{self.username}:{hashed}:{uid}:{gid}::{self.home}:/bin/sh\n"
            f"sshd:*:{NOBODY - 1}:{NOBODY}::/:/bin/false\n"
        )
        group.write_text(f"{self.username}:x:{gid}:\n")
        return passwd, group

    def private_user_environment(self, folder, *, unprivileged=False):
        """An environment in which a program sees this account in place of the machine's."""
        library = next(Path("/usr").glob("lib*/*/libnss_wrapper.so"), None)
        passwd, group = self._write_user_database(folder, unprivileged)
        return {
            "PATH": f"{os.defpath}:/usr/sbin",
            "LD_PRELOAD": str(library or skip_for("libnss_wrapper.so", "libnss-wrapper")),
            "NSS_WRAPPER_PASSWD": str(passwd),
            "NSS_WRAPPER_GROUP": str(group),
        }
