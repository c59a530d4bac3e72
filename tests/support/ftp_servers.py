"""vsftpd, ProFTPD and pyftpdlib on loopback, plain or with TLS.

`with Vsftpd(tls="explicit") as server:`, or `FTP_SERVERS[name](**options)` for each of them.
"""

import datetime
import ipaddress
import json
import os
import re
import shutil
import sys
from functools import partial
from pathlib import Path

import psutil
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support.account import NOBODY, PASSWORD, USERNAME, Account
from tests.support.daemon import Daemon
from tests.support.other_servers import proftpd_command
from tests.support.programs import IS_ROOT, LOOPBACK, require


def write_certificate(folder, address=LOOPBACK):
    """Write a self-signed certificate for `address` and its key, and return their paths."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "test server")])
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    addresses = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(address))])
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - day)
        .not_valid_after(now + day)
        .add_extension(addresses, critical=False)
        .sign(key, hashes.SHA256())
    )
    pem, paths = serialization.Encoding.PEM, (folder / "certificate.pem", folder / "key.pem")
    paths[0].write_bytes(certificate.public_bytes(pem))
    paths[1].write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return paths


class FtpServer(Daemon):
    """`directory` is the local path of the folder that clients know as `remote_directory`.

    tls           None, `explicit` or `implicit`
    unprivileged  the server never runs as root, so that `chmod(0)` forbids reading
    certified     the address that its certificate names
    """

    username = USERNAME
    password = PASSWORD

    def __init__(self, *, tls=None, unprivileged=False, certified=LOOPBACK):
        super().__init__()
        self.tls = tls
        self.uid = NOBODY if unprivileged and IS_ROOT else os.getuid()
        self._certified = certified

    def prepare(self):
        self.home = self.folder / "home"
        self.directory = self.home / "inbox"
        self.directory.mkdir(parents=True)
        self.password_file = self.write("password", self.password)
        self.certificate, self.key = write_certificate(self.folder, self._certified)
        for path in (self.home, self.directory, self.log_file, self.key):
            os.chown(path, self.uid, -1)

    def settings(self, **overrides):
        """A source's connection settings. An override of None leaves a setting out."""
        settings = {
            "type": "ftps" if self.tls else "ftp",
            "host": LOOPBACK,
            "port": self.port,
            "username": self.username,
            "password": {"file": str(self.password_file)},
            "tls": self.tls,
            "caFile": self.tls and str(self.certificate),
            **overrides,
        }
        return {name: value for name, value in settings.items() if value is not None}

    def destination(self, **overrides):
        return self.settings(**{"directory": self.remote_directory, **overrides})


class Vsftpd(FtpServer):
    """It has no MLSD, and with TLS demands reuse of the session. `config` is more lines.

    Named users need PAM and root, so the account is the anonymous one, with a password.
    """

    username = "ftp"

    def __init__(self, *, config=(), **options):
        self._vsftpd = require("vsftpd", "vsftpd")
        super().__init__(**options)
        self.config = list(config)

    def prepare(self):
        super().prepare()
        self.remote_directory = str(self.directory)
        # An unprivileged user may be unable to enter the checkout.
        self._vsftpd = shutil.copy(self._vsftpd, self.folder)

    @property
    def commands(self):
        """The verbs that clients have sent."""
        return re.findall(r'FTP command: Client "[^"]*", "([^ "]*)', self.logs)

    def is_ready(self):
        """Looks for the listening socket, as a connection would count against `max_per_ip`."""
        held = psutil.Process(self.pid).net_connections("tcp")
        return any(socket.status == psutil.CONN_LISTEN for socket in held)

    def command(self):
        on = [
            *("listen", "run_as_launching_user", "anonymous_enable", "secure_email_list_enable"),
            *("write_enable", "anon_mkdir_write_enable", "anon_other_write_enable"),
            "anon_upload_enable",
            *("xferlog_enable", "log_ftp_protocol", "no_log_lock"),
        ]
        off = ["background", "anon_world_readable_only", "seccomp_sandbox", "isolate"]
        if self.tls:
            on += ["ssl_enable", "allow_anon_ssl", "require_ssl_reuse"]
            on += ["force_anon_logins_ssl", "force_anon_data_ssl"]
            on += ["implicit_ssl"] if self.tls == "implicit" else []
        lines = [
            *(f"{name}=YES" for name in on),
            *(f"{name}=NO" for name in (*off, "isolate_network")),
            f"listen_address={LOOPBACK}",
            f"listen_port={self.port}",
            f"anon_root={self.home}",
            f"email_password_file={self.password_file}",
            f"vsftpd_log_file={self.log_file}",
            f"rsa_cert_file={self.certificate}",
            f"rsa_private_key_file={self.key}",
            "anon_umask=022",
            "delay_failed_login=0",
            "max_per_ip=0",
            *self.config,
        ]
        config = self.write("vsftpd.conf", "\n".join([*lines, ""]))
        os.chown(config, self.uid, -1)
        if self.uid == os.getuid():
            return [self._vsftpd, config]
        as_nobody = [f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
        return [require("setpriv", "util-linux"), *as_nobody, self._vsftpd, config]


class ProFTPDFtp(FtpServer):
    """ProFTPD speaking FTP. It has MLSD and SITE CHMOD. `config` is more lines."""

    _write_user_database = Account._write_user_database
    private_user_environment = Account.private_user_environment

    def __init__(self, *, config=(), **options):
        require("proftpd", "proftpd-core")
        super().__init__(**options)
        self.config = list(config)

    def prepare(self):
        super().prepare()
        self.remote_directory = str(self.directory)
        self.environment = self.private_user_environment(self.folder)

    def command(self):
        tls = ["LoadModule mod_tls.c", "TLSEngine on", "TLSRequired on"]
        tls += [f"TLSECCertificateFile {self.certificate}", f"TLSECCertificateKeyFile {self.key}"]
        tls += ["TLSOptions UseImplicitSSL"] if self.tls == "implicit" else []
        return proftpd_command(
            self, [*(tls if self.tls else ()), "AllowOverwrite on", *self.config]
        )


class Pyftpdlib(FtpServer):
    """It has MLSD, a root of its own, and no implicit TLS.

    without  commands that it answers as unknown
    handler  attributes to set on its FTPHandler, such as `masquerade_address`
    listing_reply  the reply that ends a listing, instead of 226
    most_listed    cuts listings off after so many lines; only those then get `listing_reply`
    forbidden  commands that it answers with 550
    in_use     paths for which it answers SIZE with 451
    collects   it moves each complete upload to the folder `collected` at once
    faults     a list, of which each happens once and in turn: `cut`, `swallow`, `stall`, `short`
               or `lose the reply to VERB`
    """

    remote_directory = "/inbox"

    def __init__(self, *, without=(), handler=None, **options):
        quirks = {"listing_reply": None, "most_listed": None}
        quirks |= {"forbidden": [], "in_use": [], "collects": False, "faults": []}
        self._quirks = {name: options.pop(name, default) for name, default in quirks.items()}
        super().__init__(**options)
        self._without = list(without)
        self._handler = handler or {}

    def prepare(self):
        super().prepare()
        self._quirks["collected"] = None
        if self._quirks.pop("collects"):
            self.collected = self.home / "collected"
            self.collected.mkdir()
            self._quirks["collected"] = str(self.collected)

    @property
    def commands(self):
        """The verbs that clients have sent."""
        return [line.split()[1] for line in self.logs.split("\n") if line.startswith("command ")]

    def command(self):
        tls = {"certfile": str(self.certificate), "keyfile": str(self.key)}
        tls |= {"tls_control_required": True, "tls_data_required": True}
        options = {
            "address": [LOOPBACK, self.port],
            "account": [self.username, self.password, str(self.home)],
            "uid": self.uid,
            "without": self._without,
            **self._quirks,
            "attributes": {"auth_failed_timeout": 0, **(tls if self.tls else {}), **self._handler},
        }
        return [sys.executable, "-P", Path(__file__).with_name("pyftpd.py"), json.dumps(options)]


FTP_SERVERS = {
    "vsftpd": Vsftpd,
    "vsftpd-explicit": partial(Vsftpd, tls="explicit"),
    "vsftpd-implicit": partial(Vsftpd, tls="implicit"),
    "pyftpdlib": Pyftpdlib,
    "pyftpdlib-explicit": partial(Pyftpdlib, tls="explicit"),
}
