"""Debian's PostgreSQL server, on a loopback port and in a folder of its own."""

import itertools
import os
import signal
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import psycopg

from tests.support.account import NOBODY
from tests.support.daemon import Daemon
from tests.support.programs import IS_ROOT, LOOPBACK, require, skip_for

USER = "journal_user"
PASSWORD = "staple-of-the-database"
_SETTINGS = {
    "listen_addresses": LOOPBACK,
    "unix_socket_directories": "",
    # These leave nothing in the machine's shared memory when the server is killed.
    "shared_memory_type": "mmap",
    "dynamic_shared_memory_type": "mmap",
    "shared_buffers": "32MB",
    "fsync": "off",  # no test cuts the power
}


class PostgreSql(Daemon):
    """`url` names an empty database, whose owner has no other privilege.

    `stop` kills the server, so the next `start` recovers from a crash. Keyword arguments are
    server settings, such as `fsync="on"`.
    """

    def __init__(self, **settings):
        super().__init__()
        self._settings = {**_SETTINGS, "port": self.port, **settings}
        self._numbers = itertools.count()
        self.admin_url = f"postgresql://admin@{LOOPBACK}:{self.port}/postgres"

    def prepare(self):
        self.environment = {"PATH": os.defpath}
        self._data = self.folder / "data"
        self._data.mkdir(mode=0o700)
        if IS_ROOT:
            os.chown(self._data, NOBODY, NOBODY)
        options = "--username=admin", "--auth=trust", "--encoding=UTF8", "--locale=C", "--no-sync"
        command = [*_program("initdb"), *options, self._data]
        done = subprocess.run(command, cwd=self.folder, capture_output=True, check=False)
        assert done.returncode == 0, done.stderr.decode()
        rules = f"host all admin {LOOPBACK}/32 trust\nhost all all {LOOPBACK}/32 scram-sha-256\n"
        (self._data / "pg_hba.conf").write_text(rules)

    def command(self):
        # After a kill, the file may name a process that has not been reaped yet.
        (self._data / "postmaster.pid").unlink(missing_ok=True)
        settings = (f"--{name}={value}" for name, value in self._settings.items())
        return [*_program("postgres"), "-D", self._data, *settings]

    def is_ready(self):
        with suppress(psycopg.OperationalError):
            return self.query("SELECT 1")
        return False

    def __enter__(self):
        super().__enter__()
        self._resources.callback(self.shut_down)
        self.query(f"CREATE ROLE {USER} LOGIN PASSWORD '{PASSWORD}'")
        self.url = self.new_database()
        return self

    def new_database(self, options=""):
        """Returns its URL. `options` go to `CREATE DATABASE`."""
        name = f"journal_{next(self._numbers)}"
        self.query(f"CREATE DATABASE {name} OWNER {USER} {options}")
        return f"postgresql://{USER}:{PASSWORD}@{LOOPBACK}:{self.port}/{name}"

    def drop_database(self, url):
        self.query(f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")

    def query(self, statement, url=None):
        """Runs it as the superuser, or as `url` says, and returns its rows."""
        with psycopg.connect(url or self.admin_url, autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else []

    def shut_down(self):
        """Ends it in good order, as `pg_ctl stop` does. `start` starts it again."""
        self.process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(10)
        self.stop()

    def freeze(self):
        """Pauses all its processes. Connections are still accepted, and nothing is answered."""
        self._signal(signal.SIGSTOP)

    def thaw(self):
        self._signal(signal.SIGCONT)

    @contextmanager
    def frozen(self):
        self.freeze()
        try:
            yield
        finally:
            self.thaw()

    def _signal(self, number):
        self.process.send_signal(number)
        for child in psutil.Process(self.pid).children():
            with suppress(psutil.NoSuchProcess):
                child.send_signal(number)


def _program(name):
    """Its command. PostgreSQL refuses to run as root, so root runs it as `nobody`."""
    setpriv = require("setpriv", "util-linux")
    found = Path("/usr/lib/postgresql").glob(f"*/bin/{name}")
    path = max(found, key=lambda path: float(path.parts[-3]), default=None)
    as_nobody = [setpriv, f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
    return [*(as_nobody if IS_ROOT else []), path or skip_for(name, "postgresql")]
