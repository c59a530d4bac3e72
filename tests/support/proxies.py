"""Real proxies on loopback: microsocks for SOCKS5, and tinyproxy for HTTP."""

import re

from tests.support.daemon import Daemon
from tests.support.programs import LOOPBACK, require


class ProxyServer(Daemon):
    """With `authenticates`, it demands `username` and `password`."""

    username, password = "egress", "staple-of-the-proxy"

    def __init__(self, *, authenticates=False):
        super().__init__()
        self.authenticates = authenticates
        self.url = f"{self.scheme}://{LOOPBACK}:{self.port}"

    def prepare(self):
        self.password_file = self.write("password", self.password)

    @property
    def targets(self):
        """The `host:port` of each connection that it was asked for, from its log."""
        return re.findall(self.logged_target, self.logs)

    def settings(self):
        account = {"username": self.username, "password": {"file": str(self.password_file)}}
        return {"url": self.url, **(account if self.authenticates else {})}


class Microsocks(ProxyServer):
    scheme, logged_target = "socks5", r"connected to (\S+)"

    def command(self):
        account = ["-u", self.username, "-P", self.password] if self.authenticates else []
        addresses = ["-i", LOOPBACK, "-p", self.port, "-b", LOOPBACK]
        return [require("microsocks", "microsocks"), *addresses, *account]


class Tinyproxy(ProxyServer):
    """`config` is more lines."""

    scheme, logged_target = "http", r"CONNECT (\S+) HTTP"

    def __init__(self, *, config=(), **options):
        super().__init__(**options)
        self.config = list(config)

    def command(self):
        lines = [f"Listen {LOOPBACK}", f"Port {self.port}", "LogLevel Connect", *self.config]
        lines += [f"BasicAuth {self.username} {self.password}"] if self.authenticates else []
        config = self.write("tinyproxy.conf", "\n".join([*lines, "Timeout 600", ""]))
        return [require("tinyproxy", "tinyproxy-bin"), "-d", "-c", config]
