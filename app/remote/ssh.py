"""Connects and signs in to an SSH server, using nothing but the configuration."""

import asyncio
import os
from collections.abc import Sequence
from contextlib import ExitStack
from functools import lru_cache
from typing import Any

import asyncssh

from ..config.credentials import CredentialError
from ..config.ssh import SshAccount, SshSettings
from ..errors import Cause, RemoteError
from .base import Observer
from .sftp import SftpSession

_KEEPALIVE_SECS = 30
_NO_AMBIENT_STATE: dict[str, Any] = {
    "config": None,
    "agent_path": None,
    "gss_host": None,
    "x509_trusted_certs": None,
    "client_host_keysign": False,
}
_LEGACY: dict[str, Any] = {
    "kex_algs": "+diffie-hellman-group14-sha1,diffie-hellman-group-exchange-sha1,"
    "diffie-hellman-group1-sha1",
    "encryption_algs": "+aes128-cbc,aes192-cbc,aes256-cbc,3des-cbc",
    "mac_algs": "+hmac-sha1,hmac-sha1-96,hmac-md5",
}
_FASTEST_FIRST: dict[str, Any] = {
    "encryption_algs": "^aes128-gcm@openssh.com,aes256-gcm@openssh.com"
}


async def dial(
    settings: SshSettings, connect_within: float, stall_after: float, observer: Observer
) -> SftpSession:
    started = asyncio.get_running_loop().time()
    with ExitStack() as on_failure:
        try:
            async with asyncio.timeout(connect_within):
                tunnel = None
                if settings.jump_host:
                    tunnel = await _connect(settings.jump_host, None, "jumpHost: ")
                    on_failure.callback(tunnel.abort)
                connection = await _connect(settings, tunnel, "")
                on_failure.callback(connection.abort)
                client = await _start_sftp(connection)
        except TimeoutError:
            observer.stalled("connect")
            raise RemoteError(
                f"no connection within {connect_within:g}s: no answer within that time while "
                f"connecting and signing in. {_reach(settings.jump_host or settings)}",
                Cause.CONNECTION,
            ) from None
        on_failure.pop_all()
    observer.answered("connect", asyncio.get_running_loop().time() - started)
    route = _Tunnelled(connection, tunnel) if tunnel else connection
    return SftpSession(route, client, stall_after, observer)


def key_faults(account: SshAccount) -> list[str]:
    """What is wrong with the account's keys, each as `setting: fault`."""
    faults = []
    try:
        _pinned_keys(account)
    except ValueError:
        faults.append("hostKey: is not a whole public key; `sftpost keyscan HOST` prints it")
    try:
        _private_key(account)
    except CredentialError as error:
        faults.append(f"privateKey: {error}")
    if isinstance(account, SshSettings) and account.jump_host:
        faults += [f"jumpHost.{fault}" for fault in key_faults(account.jump_host)]
    return faults


def secrets_of(settings: SshSettings) -> int:
    """Changes when a credential does."""
    accounts = filter(None, (settings, settings.jump_host))
    places = [place for a in accounts for place in (a.password, a.private_key, a.passphrase)]
    try:
        return hash(tuple(place.read_bytes() for place in places if place))
    except CredentialError:
        return 0


class _Tunnelled:
    """A connection and the bastion's that carries it."""

    def __init__(
        self, inner: asyncssh.SSHClientConnection, outer: asyncssh.SSHClientConnection
    ) -> None:
        self._inner, self._outer = inner, outer
        self.is_closed = inner.is_closed
        self.wait_closed = inner.wait_closed

    def abort(self) -> None:
        self._inner.abort()
        self._outer.abort()


class _Client(asyncssh.SSHClient):
    """Accepts a host key by its fingerprint, and answers a password prompt in any language."""

    def __init__(self, host_keys: Sequence[str], password: str | None) -> None:
        self._host_keys = host_keys
        self._password = password
        self.shown: str | None = None

    def validate_host_public_key(
        self, host: str, addr: str, port: int, key: asyncssh.SSHKey
    ) -> bool:
        self.shown = f"{key.get_algorithm()} {key.get_fingerprint()}"
        return key.get_fingerprint() in self._host_keys

    def password_auth_requested(self) -> str | None:
        # Each sign-in shows the password once: a second refusal would count towards a lock-out.
        password, self._password = self._password, None
        return password

    def kbdint_auth_requested(self) -> str | None:
        return None if self._password is None else ""

    def kbdint_challenge_received(
        self, name: str, instructions: str, lang: str, prompts: Sequence[tuple[str, bool]]
    ) -> list[str] | None:
        if not prompts:
            return []
        password = self.password_auth_requested()
        return [password] if password and len(prompts) == 1 else None


async def _connect(
    account: SshAccount, tunnel: asyncssh.SSHClientConnection | None, place: str
) -> asyncssh.SSHClientConnection:
    os.environ.setdefault("USER", "sftpost")  # asyncssh needs one, even under a UID with no name
    try:
        key = await asyncio.to_thread(_private_key, account)
        client = _Client(account.host_key, account.password.read() if account.password else None)
    except CredentialError as error:
        setting = "password" if account.password else "privateKey"
        raise RemoteError(f"{place}{setting}: {error}", Cause.SIGN_IN, permanent=True) from None
    try:
        return await asyncssh.connect(
            account.host,
            account.port,
            tunnel=tunnel,
            username=account.username,
            client_factory=lambda: client,
            client_keys=[key] if key else None,
            known_hosts=(_pinned_keys(account), [], []),
            compression_algs=["none", "zlib@openssh.com", "zlib"],
            keepalive_interval=_KEEPALIVE_SECS,
            **_NO_AMBIENT_STATE,
            **(_LEGACY if account.legacy_algorithms else _FASTEST_FIRST),
        )
    except (asyncssh.Error, OSError, UnicodeError) as error:
        message, cause = _explain(error, account, client.shown)
        raise RemoteError(place + message, cause, permanent=cause != Cause.CONNECTION) from None


async def _start_sftp(connection: asyncssh.SSHClientConnection) -> asyncssh.SFTPClient:
    try:
        return await connection.start_sftp_client(path_errors="surrogateescape")
    except (asyncssh.Error, OSError) as error:
        message = f"signed in, but the server did not start SFTP: {error}"
        raise RemoteError(message, Cause.CONNECTION) from None


def _explain(error: Exception, account: SshAccount, shown: str | None) -> tuple[str, Cause]:
    wrong_key = (
        "the server's host key is not the one configured{}. "
        "Check that host names the right server and that hostKey is its current key"
    )
    if isinstance(error, asyncssh.HostKeyNotVerifiable):
        return wrong_key.format(f": it showed {shown}" if shown else ""), Cause.HOST_KEY
    if isinstance(error, asyncssh.KeyExchangeFailed):
        if "host key" in error.reason:
            return wrong_key.format(": it has no key of that type"), Cause.HOST_KEY
        return f"{error.reason}. For an old server, set legacyAlgorithms: true", Cause.SERVER
    if isinstance(error, asyncssh.PermissionDenied):
        secret = "password" if account.password else "private key"
        return (
            f"the server refused the {secret} given for user {account.username}. Check username, "
            f"and that the credential holds a {secret} that the server accepts for that user"
        ), Cause.SIGN_IN
    reason = (
        os.strerror(error.errno) if isinstance(error, ConnectionError) and error.errno else error
    )
    return f"no connection: {reason}. {_reach(account)}", Cause.CONNECTION


def _reach(account: SshAccount) -> str:
    return f"Check that this machine can reach host {account.host} on port {account.port}"


def _pinned_keys(account: SshAccount) -> list[asyncssh.SSHKey]:
    return [asyncssh.import_public_key(key) for key in account.host_key if " " in key]


def _private_key(account: SshAccount) -> asyncssh.SSHKey | None:
    if account.private_key is None:
        return None
    return _import_key(
        account.private_key.read(), account.passphrase.read() if account.passphrase else None
    )


@lru_cache(maxsize=64)
def _import_key(text: str, passphrase: str | None) -> asyncssh.SSHKey:
    try:
        return asyncssh.import_private_key(text.strip() + "\n", passphrase)
    except ValueError:
        raise CredentialError(
            "is not an RSA, ed25519 or ECDSA private key in OpenSSH or PEM format, "
            "or it is encrypted and passphrase does not unlock it"
        ) from None
