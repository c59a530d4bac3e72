"""Connects to an SSH server, for SFTP or for its host keys. A failure says what to change."""

import asyncio
import os
import re
from contextlib import ExitStack

import asyncssh

from ...config.credentials import CredentialError
from ...config.proxy import Proxy
from ...config.ssh import SshAccount, SshSettings
from ...errors import Cause, ConnectionLostError, RemoteError, ServerRefusalError, remote_error
from ..reconnect import hash_secrets
from ..sftp.session import SftpSession
from ..sftp.watchdog import CallObserver
from .asyncssh_internals import CoalescingTunnel
from .fast_sending import speed_up
from .handshake import KEY_TYPES, Handshake, HostKey, Tunnel, host_key_algorithms, pins_for
from .sign_in import LEGACY_HINT, read_secrets

_NO_MATCH = re.compile(r"No matching (.+) algorithm found, sent \S+ and received (\S+)")
_LOCKED_OUT = re.compile(r"authentication fail|too many|locked", re.IGNORECASE)


async def open_session(
    settings: SshSettings, connect_timeout: float, stall_after: float, observer: CallObserver
) -> SftpSession:
    started = asyncio.get_running_loop().time()
    tcp, tunnel = CoalescingTunnel(settings.proxy, connect_timeout), None
    with ExitStack() as on_failure:
        try:
            async with asyncio.timeout(connect_timeout):
                if settings.jump_host:
                    tunnel = await _connect_to_jump_host(settings.jump_host, tcp)
                    on_failure.callback(tunnel.abort)
                connection = await _Connector(settings, tunnel or tcp).connect()
                on_failure.callback(connection.abort)
                client = await _start_sftp(connection)
        except TimeoutError:
            observer.on_stall("connect")
            raise _timeout_error(settings, connect_timeout, tunnel or tcp) from None
        on_failure.pop_all()
    speed_up(connection, client)
    observer.on_response("connect", asyncio.get_running_loop().time() - started)
    return SftpSession(connection, client, stall_after, observer, tunnel)


async def scan_host_keys(
    host: str, port: int, seconds: float, proxy: Proxy | None
) -> tuple[list[HostKey], bool]:
    """The server's host keys, without authenticating, and whether they took `legacyAlgorithms`."""
    tcp = CoalescingTunnel(proxy, seconds)
    try:
        for legacy in (False, True):
            if keys := await _fetch_host_keys(host, port, tcp, legacy=legacy):
                return keys, legacy
    except TimeoutError:
        message = f"no connection within {seconds:g}s. {_unreachable_hint(host, port, tcp)}"
        raise ConnectionLostError(message) from None
    except (asyncssh.Error, OSError, UnicodeError) as error:
        raise _no_connection(error, host, port, tcp) from None
    reason = "it has no algorithm in common with sftpost, or turns this machine away"
    raise ServerRefusalError(f"the server showed no key: {reason}")


async def _fetch_host_keys(
    host: str, port: int, tcp: CoalescingTunnel, *, legacy: bool
) -> list[HostKey]:
    """Makes one connection per key, in sequence, because servers ban a burst of connections."""
    keys: list[HostKey] = []
    types = [name for name in KEY_TYPES if host_key_algorithms([name], legacy=legacy)]
    while types:
        async with asyncio.timeout(tcp.connect_timeout):
            key = await Handshake(host, port, tcp, legacy=legacy).fetch_host_key(types)
        if key is None:
            break
        keys.append(key)
        types.remove(key.type)
    return keys


def key_errors(account: SshAccount) -> list[str]:
    """What is wrong with the account's keys, each as `setting: reason`."""
    errors = []
    try:
        if not pins_for(account.host_key).types_left([], legacy=account.legacy_algorithms):
            errors.append(f"hostKey: is a DSA key. {LEGACY_HINT}")
    except ValueError:
        errors.append("hostKey: is not a whole public key; `sftpost keyscan HOST` prints it")
    try:
        read_secrets(account)
    except CredentialError as error:
        errors.append(str(error))
    if isinstance(account, SshSettings) and account.jump_host:
        errors += [f"jumpHost.{error}" for error in key_errors(account.jump_host)]
    return errors


def credentials_hash(settings: SshSettings) -> int:
    """A value that changes when one of the passwords, keys, passphrases or certificates does."""
    accounts = filter(None, (settings, settings.jump_host))
    secrets = (
        s for a in accounts for s in (a.password, a.private_key, a.passphrase, a.certificate)
    )
    return hash_secrets(*secrets, proxy=settings.proxy)


class _Connector:
    """Connects to one server, once for each type of host key until one is pinned."""

    def __init__(self, account: SshAccount, tunnel: Tunnel) -> None:
        self._account, self._tunnel = account, tunnel
        self._address = account.host, account.port
        self._legacy = account.legacy_algorithms
        self._pins = pins_for(account.host_key)
        self._refused: list[HostKey] = []

    async def connect(self) -> asyncssh.SSHClientConnection:
        try:
            secrets = await asyncio.to_thread(read_secrets, self._account)
            secrets.check_expiry()
        except CredentialError as error:
            raise ServerRefusalError(str(error), Cause.SIGN_IN, permanent=True) from None
        while types := self._pins.types_left(self._refused, legacy=self._legacy):
            handshake = Handshake(
                *self._address, self._tunnel, self._pins, legacy=self._legacy, secrets=secrets
            )
            try:
                return await handshake.connect(self._account.username, types)
            except (asyncssh.Error, OSError, UnicodeError) as error:
                if handshake.closed_before_host_key(error):
                    raise await self._explain_early_close(error) from None
                if handshake.refused_key is None:
                    raise self._explain(error, handshake) from None
                self._refused.append(handshake.refused_key)
        raise self._wrong_host_key()

    async def _explain_early_close(self, error: Exception) -> RemoteError:
        """Connects again with every key type and algorithm, without authenticating."""
        lost = _no_connection(error, *self._address, self._tunnel)
        wanted = self._pins.types_left(self._refused, legacy=True)
        others = [t for t in KEY_TYPES if t not in (*wanted, *(k.type for k in self._refused))]
        handshake = Handshake(*self._address, self._tunnel, legacy=True)
        try:
            key = await handshake.fetch_host_key(wanted + others)
        except (asyncssh.Error, OSError):
            return lost
        if key is None:
            return self._wrong_host_key() if self._refused else lost
        if not self._pins.accepts(key) and (key.type not in wanted or wanted == [key.type]):
            self._refused.append(key)
            return self._wrong_host_key()
        return lost if self._legacy else lost.with_hint(LEGACY_HINT)

    def _explain(self, error: Exception, handshake: Handshake) -> RemoteError:
        account = self._account
        if isinstance(error, asyncssh.HostKeyNotVerifiable):
            return self._wrong_host_key()
        if isinstance(error, asyncssh.KeyExchangeFailed):
            return self._no_common_algorithm(error.reason)
        locked = isinstance(error, asyncssh.DisconnectError) and _LOCKED_OUT.search(error.reason)
        if locked or isinstance(error, asyncssh.PermissionDenied):
            message = handshake.explain_refusal(account.username)
            return ServerRefusalError(message, Cause.SIGN_IN, permanent=True)
        if isinstance(error, asyncssh.ChannelOpenError):
            return ConnectionLostError(
                f"no connection: jumpHost answered {error.reason[:200]!r}. Check that it allows "
                f"TCP forwarding, and can reach host {account.host} on port {account.port}"
            )
        return _no_connection(error, *self._address, self._tunnel)

    def _no_common_algorithm(self, reason: str) -> RemoteError:
        found = _NO_MATCH.match(reason)
        step, offered = (found[1], found[2][:300]) if found else ("", "")
        if step == "host key":
            old_types = self._pins.types_left(self._refused, legacy=True)
            if set(offered.split(",")).isdisjoint(host_key_algorithms(old_types, legacy=True)):
                return self._wrong_host_key(offered)
            if self._refused:
                return self._wrong_host_key().with_hint(LEGACY_HINT)
        no_match = f"no {step} algorithm in common: the server offers {offered}"
        hint = "Ask the partner for a newer one" if self._legacy else LEGACY_HINT
        return ServerRefusalError(f"{no_match if found else reason[:200]}. {hint}", permanent=True)

    def _wrong_host_key(self, offered: str = "") -> RemoteError:
        message = "the server's host key is not the one configured"
        if shown := ", ".join(f"{key.type} {key.fingerprint}" for key in self._refused):
            message += f": it showed {shown}"
        elif offered:
            message += f": it has no key of that type, only {offered}"
        hint = "Check that host names the right server and that hostKey is its current key"
        return ServerRefusalError(f"{message}. {hint}", Cause.HOST_KEY, permanent=True)


async def _connect_to_jump_host(
    account: SshAccount, tcp: CoalescingTunnel
) -> asyncssh.SSHClientConnection:
    try:
        return await _Connector(account, tcp).connect()
    except RemoteError as error:
        raise remote_error(f"jumpHost: {error}", error.cause, permanent=error.permanent) from None


async def _start_sftp(connection: asyncssh.SSHClientConnection) -> asyncssh.SFTPClient:
    try:
        return await connection.start_sftp_client(path_errors="surrogateescape")
    except (asyncssh.Error, OSError) as error:
        raise ConnectionLostError(
            f"signed in, but the server did not start SFTP: {str(error)[:200]}. "
            "Ask the partner whether the account may use SFTP, and has a session to spare"
        ) from None


def _timeout_error(settings: SshSettings, seconds: float, tunnel: Tunnel) -> RemoteError:
    message = f"no connection within {seconds:g}s: connecting and signing in did not finish"
    server: SshAccount = settings
    if settings.jump_host and isinstance(tunnel, CoalescingTunnel):
        message, server = f"jumpHost: {message}", settings.jump_host
    return ConnectionLostError(f"{message}. {_unreachable_hint(server.host, server.port, tunnel)}")


def _no_connection(error: Exception, host: str, port: int, tunnel: Tunnel) -> RemoteError:
    if isinstance(error, ConnectionError) and error.errno:
        reason = os.strerror(error.errno)
    else:
        reason = (getattr(error, "strerror", None) or str(error))[:200]
    hint = _unreachable_hint(host, port, tunnel)
    if isinstance(error, asyncssh.Error | ConnectionResetError):
        address = f"{_origin(tunnel)}'s address"
        hint += f", that it serves SSH there, and that the partner admits {address}"
    return ConnectionLostError(f"no connection: {reason}. {hint}")


def _unreachable_hint(host: str, port: int, tunnel: Tunnel) -> str:
    return f"Check that {_origin(tunnel)} can reach host {host} on port {port}"


def _origin(tunnel: Tunnel) -> str:
    """Where the server sees the connection come from."""
    if not isinstance(tunnel, CoalescingTunnel):
        return "jumpHost"
    return "the proxy" if tunnel.proxy else "this machine"
