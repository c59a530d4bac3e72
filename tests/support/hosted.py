"""The hosted server in the test's process, and the clients that upload to it."""

import asyncio
import subprocess
from contextlib import AsyncExitStack, asynccontextmanager

import asyncssh
from asyncssh.packet import Byte, SSHPacket, String, UInt32

from app.config.root import parse
from app.runtime import Runtime
from app.sources.context import Clock
from tests.support.programs import LOOPBACK, free_port, require
from tests.support.receiver import Response

PASSWORD = "correct horse"


class MovableClock(Clock):
    """The real time plus `ahead`. It skips most of each back-off, but not the wait for a wake."""

    ahead = 0.0

    def time(self):
        return super().time() + self.ahead

    async def sleep(self, seconds, wake=None):
        await super().sleep(0.02 if seconds and seconds < 15 else seconds, wake)


class Partner:
    """An account's credentials, and the command lines of programs that use them."""

    def __init__(self, folder, port=None, username="acme"):
        self.port = port or free_port()
        self.username = username
        self.key = asyncssh.generate_private_key("ssh-ed25519")
        self.key_file = folder / "partner_key"
        self.key_file.write_bytes(self.key.export_private_key())
        self.key_file.chmod(0o600)
        self.password_file = folder / "partner_password"
        self.password_file.write_text(PASSWORD)

    def source(self, **settings):
        """The settings of a source with this account."""
        return {
            "id": "in",
            "type": "hosted",
            "username": self.username,
            "password": {"file": str(self.password_file)},
            "authorizedKeys": [self.key.export_public_key().decode()],
            **settings,
        }

    def connect(self, **options):
        usual = {"username": self.username, "client_keys": [self.key], "known_hosts": None}
        isolated = {"config": None, "agent_path": None, "gss_host": None}
        return asyncssh.connect(LOOPBACK, self.port, **usual | isolated | options)

    @asynccontextmanager
    async def session(self, **options):
        async with self.connect(**options) as connection, connection.start_sftp_client() as sftp:
            yield sftp

    def openssh(self, program):
        """The start of a command line for `ssh`, `sftp` or `scp`."""
        options = ["StrictHostKeyChecking=no", "UserKnownHostsFile=/dev/null", "LogLevel=ERROR"]
        options += [f"Port={self.port}", f"User={self.username}", "IdentityAgent=none"]
        options += ["IdentitiesOnly=yes", "BatchMode=yes"]
        start = [require(program, "openssh-client"), "-F", "/dev/null", "-i", self.key_file]
        return [*start, *(f"-o{option}" for option in options)]

    def sftp(self, *commands, flags=()):
        command = [*self.openssh("sftp"), *flags, "-b", "-", LOOPBACK]
        return run_program(command, input="\n".join(commands))


def run_program(command, **options):
    words = list(map(str, command))
    return subprocess.run(
        words, capture_output=True, text=True, check=False, timeout=120, **options
    )


class HostedRig(Partner):
    """A hosted source `in`, whose records go to `receiver` unless `is_down`.

    It polls once a day, so a test passes only if the server wakes it.
    """

    def __init__(self, receiver, folder):
        super().__init__(folder)
        self.folder = folder
        self.clock = MovableClock()
        self.records = []
        self.is_down = False
        self.receiver = receiver
        receiver.usual = self._respond
        self._running = AsyncExitStack()

    def config(self, *others, **settings):
        usual = {"format": "ndjson", "destination": "out", "pollIntervalSecs": 86400}
        out = {"id": "out", "type": "http", "url": self.receiver.url, "retryForSecs": 0}
        return {
            "server": {"port": self.port},
            "destinations": [out],
            "sources": [self.source(**usual | each) for each in (settings, *others)],
            "stateDir": str(self.folder / "state"),
        }

    async def start(self, *others, polling=True, **settings):
        """`others` are the settings of more accounts."""
        await self.stop()
        runtime = Runtime(
            parse(self.config(*others, **settings)), clock=self.clock, polling=polling
        )
        self.runtime = await self._running.enter_async_context(runtime)
        self.account = runtime.hosting.accounts["in"]
        self.store = self.account.store
        self.running_source = runtime.sources["in"]

    async def stop(self):
        await self._running.aclose()

    async def settle(self):
        """Returns the numbers of all records, once all that can be read has been."""
        run = self.running_source.request_run()
        while run.state == "running":
            await asyncio.sleep(0.005)
        return self.numbers

    @property
    def numbers(self):
        return [int(record["n"]) for record in self.records]

    def history(self):
        """Each file's entry in every run, oldest first."""
        history = self.running_source.history
        runs = reversed(history.runs(1000))
        return [file for run in runs for file in history.details(run, 1000).files]

    def metric(self, name, **labels):
        return self.runtime.metrics.registry.get_sample_value(f"sftpost_hosted_{name}", labels)

    def _respond(self, post):
        if self.is_down:
            return Response(503)
        self.records += post.records
        return Response()


def lines(*numbers):
    return b"".join(b'{"n":%d}\n' % number for number in numbers)


async def put(sftp, name, content):
    async with sftp.open(name, "wb") as file:
        await file.write(content)


class RawSftp:
    """An SFTP session without a client library, for requests that no library would send."""

    @classmethod
    async def open(cls, connection, version=3, **options):
        self = cls()
        self.writer, self.reader, _ = await connection.open_session(
            subsystem="sftp", encoding=None, **options
        )
        self.writer.write(String(Byte(asyncssh.constants.FXP_INIT) + UInt32(version)))
        greeting = await self.receive()
        greeting.get_byte()
        self.version, self.extensions = greeting.get_uint32(), []
        while greeting:
            self.extensions.append(greeting.get_string())
            greeting.get_string()
        return self

    def send(self, kind, *fields):
        """`kind` is a request's name or number, or an extension's name in bytes."""
        if isinstance(kind, bytes):
            kind, fields = "EXTENDED", (String(kind), *fields)
        number = getattr(asyncssh.constants, f"FXP_{kind}") if isinstance(kind, str) else kind
        self.writer.write(String(Byte(number) + UInt32(0) + b"".join(fields)))

    async def receive(self):
        size = int.from_bytes(await self.reader.readexactly(4))
        return SSHPacket(await self.reader.readexactly(size))

    async def request(self, kind, *fields):
        """The status code, which is 0 for any other response, and the rest of the response."""
        self.send(kind, *fields)
        packet = await self.receive()
        is_status, _ = packet.get_byte() == asyncssh.constants.FXP_STATUS, packet.get_uint32()
        return packet.get_uint32() if is_status else 0, packet.get_remaining_payload()
