"""The hosted server's listener, and each connection from its first byte to its last."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import asyncssh

from ... import logs
from ...config.hosted import ServerSettings
from ...errors import SftpostError
from ...metrics import Metrics
from ...tasks import TaskSet
from ...units import KIB, MIB
from .account import HostedAccount
from .admission import Admission, origin_of, parse_address
from .host_key import host_key
from .metrics import ServerMetrics
from .session import SftpOnlySession, limit_unsent

MAX_CONNECTIONS = 32
MAX_SESSIONS = 32
"""For each account."""
IDLE_SECS = 600.0
"""A connection is closed when it has made no SFTP request for this long."""
REFUSAL_SECS = 1.0
"""Every wrong password takes this long, whether or not the user exists."""
_LOGIN_SECS = 60
_KEEPALIVE_SECS = 30
_MAX_AUTH_TRIES = 10
"""An SSH agent offers each of its keys, and each counts."""
_WINDOW_BYTES = 2 * MIB
_SSH_PACKET_BYTES = 256 * KIB
_KEY_EXCHANGES = "-diffie-hellman-group-exchange-*,diffie-hellman-*-sha512*,rsa*,*-sha1"
"""Leaves out those that hold up the event loop for 50 ms or more, before any authentication."""
_CIPHERS = "aes*-gcm@openssh.com,aes*-ctr,chacha20-poly1305@openssh.com"


class HostedServer:
    """Serves the accounts until `stop`."""

    def __init__(self, accounts: Sequence[HostedAccount], metrics: Metrics) -> None:
        self.accounts = {account.settings.username: account for account in accounts}
        self.admission = Admission()
        self.metrics = ServerMetrics(metrics)
        self.metrics.pending_connections.set_function(lambda: len(self.admission.pending))
        self.clients: set[_Client] = set()
        self.sessions = TaskSet()
        self._listener: asyncssh.SSHAcceptor | None = None

    async def start(self, settings: ServerSettings, state_dir: Path) -> None:
        key = await asyncio.to_thread(host_key, settings, state_dir)
        options: dict[str, Any] = {
            "config": None,
            "gss_host": None,
            "x509_trusted_certs": None,
            "server_version": "sftpost",
            "server_host_keys": [key],
            "kex_algs": _KEY_EXCHANGES,
            "encryption_algs": _CIPHERS,
            "compression_algs": ["none"],
            "host_based_auth": False,
            "allow_pty": False,
            "line_editor": False,
            "accept_env": None,
            "agent_forwarding": False,
            "x11_forwarding": False,
            "max_startups": None,  # `Admission` does this, without turning good clients away
            "max_auth_tries": _MAX_AUTH_TRIES,
            "login_timeout": _LOGIN_SECS,
            "keepalive_interval": _KEEPALIVE_SECS,
            "keepalive_count_max": 4,
        }
        try:
            self._listener = await asyncssh.listen(
                settings.host, settings.port, server_factory=lambda: _Client(self), **options
            )
        except OSError as error:
            where = f"{settings.host} port {settings.port}"
            raise SftpostError(f"cannot listen for SFTP on {where}: {error.strerror}") from None
        fields = {"host": settings.host, "port": self.port, "hostKey": key.get_fingerprint()}
        logs.info("listening for SFTP", **fields, accounts=list(self.accounts))

    @property
    def port(self) -> int:
        assert self._listener
        return self._listener.get_port()

    async def stop(self) -> None:
        """Open uploads break off, and are kept for their clients to resume."""
        if self._listener:
            self._listener.close()
        for client in list(self.clients):
            client.connection.abort()
        await self.sessions.wait()


class _Client(asyncssh.SSHServer):
    """One connection. The base class refuses every kind of forwarding."""

    def __init__(self, server: HostedServer) -> None:
        self._server = server
        self._account: HostedAccount | None = None
        self._proven: HostedAccount | None = None
        """The account whose password or key was last accepted."""
        self._refused_key_of: str | None = None
        self._last_request = time.monotonic()
        self._idle_timer: asyncio.TimerHandle | None = None

    def connection_made(self, conn: asyncssh.SSHServerConnection) -> None:
        self.connection, server = conn, self._server
        self._address = parse_address((conn.get_extra_info("peername") or ["0.0.0.0"])[0])  # noqa: S104
        self.origin = origin_of(self._address)
        server.clients.add(self)
        limit_unsent(conn)
        is_allowed = any(account.allows(self._address) for account in server.accounts.values())
        if not (is_allowed and server.admission.admit(self)):
            self.drop()

    def drop(self) -> None:
        self._server.metrics.refused_connections.inc()
        self.connection.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._server.clients.discard(self)
        self._server.admission.release(self)
        if self._idle_timer:
            self._idle_timer.cancel()
        if self._account:
            self._account.connections -= 1
        elif self._refused_key_of is not None:
            self._count_failure(self._refused_key_of, "key")

    # Every user name is offered both methods, so that the offer does not show who exists.

    def password_auth_supported(self) -> bool:
        return True

    def public_key_auth_supported(self) -> bool:
        return True

    async def validate_password(self, username: str, password: str) -> bool:
        admission = self._server.admission
        await asyncio.sleep(admission.delay(self.origin))
        refuse_at, account = time.monotonic() + REFUSAL_SECS, self._account_for(username)
        if account is not None and await asyncio.to_thread(account.has_password, password):
            self._proven = account
            return True
        self._count_failure(username, "password")
        await asyncio.sleep(refuse_at - time.monotonic())
        return False

    def validate_public_key(self, username: str, key: asyncssh.SSHKey) -> bool:
        """A refused key is counted only if no other is accepted, as clients offer all they have."""
        self._refused_key_of = username
        account = self._account_for(username)
        self._proven = account if account and key.public_data in account.keys else None
        return self._proven is not None

    def auth_completed(self) -> None:
        account = self._proven
        assert account
        assert account.settings.username == self.connection.get_extra_info("username")
        self._refused_key_of = None
        self._server.admission.authenticated(self)
        if account.connections >= MAX_CONNECTIONS:
            self._server.metrics.refused_connections.inc()
            reason = f"An account may have at most {MAX_CONNECTIONS} connections"
            self.connection.disconnect(asyncssh.DISC_TOO_MANY_CONNECTIONS, reason)
            return
        self._account = account
        account.connections += 1
        account.metrics.sign_ins.inc()
        logs.info("a partner signed in", source=account.settings.id, address=str(self._address))
        self._on_request()
        self._close_if_idle()

    def session_requested(self) -> Any:
        account = self._account
        if not account or account.sessions >= MAX_SESSIONS:
            reason = f"An account may have at most {MAX_SESSIONS} sessions"
            raise asyncssh.ChannelOpenError(asyncssh.OPEN_RESOURCE_SHORTAGE, reason)
        channel = self.connection.create_server_channel(
            encoding=None, window=_WINDOW_BYTES, max_pktsize=_SSH_PACKET_BYTES
        )
        account.sessions += 1
        tasks = TaskSet()
        self._server.sessions.start(_count_until_ended(account, channel, tasks))
        return channel, SftpOnlySession(account, self._on_request, tasks.start)

    def _account_for(self, username: str) -> HostedAccount | None:
        account = self._server.accounts.get(username)
        return account if account and account.allows(self._address) else None

    def _count_failure(self, username: str, method: str) -> None:
        """Logs an address's 1st, 2nd, 4th, 8th... failure. An unknown name may be a password."""
        self._refused_key_of = None
        self._server.metrics.failed_sign_ins.inc()
        count = self._server.admission.count_failure(self.origin)
        if count.bit_count() == 1:
            account, detail = self._server.accounts.get(username), "no such user"
            if account:
                detail = f"wrong {method}" if account.allows(self._address) else "not in allowFrom"
            fields = {"address": str(self._address), "failures": count, "detail": detail}
            logs.warning("a sign-in failed", source=account and account.settings.id, **fields)

    def _on_request(self) -> None:
        self._last_request = time.monotonic()

    def _close_if_idle(self) -> None:
        if (left := self._last_request + IDLE_SECS - time.monotonic()) > 0:
            self._idle_timer = asyncio.get_running_loop().call_later(left, self._close_if_idle)
        else:
            with suppress(OSError):
                reason = f"No request for {IDLE_SECS:g} seconds"
                self.connection.disconnect(asyncssh.DISC_BY_APPLICATION, reason)


async def _count_until_ended(account: HostedAccount, channel: Any, tasks: TaskSet) -> None:
    """A session counts until its last request is answered, which may be after its channel ends."""
    try:
        await channel.wait_closed()
        await tasks.wait()
    finally:
        account.sessions -= 1
