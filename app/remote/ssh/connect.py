"""Connects and signs in to an SSH server, using nothing but the configuration."""

import asyncio
from contextlib import ExitStack

import asyncssh

from ...config.credentials import CredentialError
from ...config.ssh import SshAccount, SshSettings
from ...errors import Cause, ConnectionLostError, RemoteError, ServerRefusalError, remote_error
from ..base import CallObserver
from ..sftp.session import SftpSession
from .algorithms import KEY_TYPES
from .auth import Client, read_secrets
from .errors import LEGACY_REMEDY, explain, no_connection, reach_remedy, wrong_host_key
from .host_keys import HostKey, pins_for
from .keyscan import shown_key


async def open_session(
    settings: SshSettings, connect_within: float, stall_after: float, observer: CallObserver
) -> SftpSession:
    started = asyncio.get_running_loop().time()
    tunnel = None
    with ExitStack() as on_failure:
        try:
            async with asyncio.timeout(connect_within):
                if settings.jump_host:
                    tunnel = await _connect_to_bastion(settings.jump_host)
                    on_failure.callback(tunnel.abort)
                connection = await _connect(settings, tunnel)
                on_failure.callback(connection.abort)
                client = await _start_sftp(connection)
        except TimeoutError:
            observer.on_stall("connect")
            raise _too_slow(settings, connect_within, past_bastion=tunnel is not None) from None
        on_failure.pop_all()
    observer.on_response("connect", asyncio.get_running_loop().time() - started)
    route = _Tunnelled(connection, tunnel) if tunnel else connection
    return SftpSession(route, client, stall_after, observer)


def key_errors(account: SshAccount) -> list[str]:
    """What is wrong with the account's keys, each as `setting: fault`."""
    faults = []
    try:
        if not pins_for(account.host_key).types_left([], legacy=account.legacy_algorithms):
            faults.append(f"hostKey: is a DSA key. {LEGACY_REMEDY}")
    except ValueError:
        faults.append("hostKey: is not a whole public key; `sftpost keyscan HOST` prints it")
    try:
        read_secrets(account)
    except CredentialError as error:
        faults.append(str(error))
    if isinstance(account, SshSettings) and account.jump_host:
        faults += [f"jumpHost.{fault}" for fault in key_errors(account.jump_host)]
    return faults


def credentials_hash(settings: SshSettings) -> int:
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


async def _connect(
    account: SshAccount, tunnel: asyncssh.SSHClientConnection | None
) -> asyncssh.SSHClientConnection:
    try:
        secrets = await asyncio.to_thread(read_secrets, account)
    except CredentialError as error:
        raise ServerRefusalError(str(error), Cause.SIGN_IN, permanent=True) from None
    pins, legacy = pins_for(account.host_key), account.legacy_algorithms
    refused: list[HostKey] = []
    while types := pins.types_left(refused, legacy=legacy):
        client = Client(pins.accepts, *secrets)
        try:
            return await client.connect(
                (account.host, account.port), account.username, types, legacy=legacy, tunnel=tunnel
            )
        except (asyncssh.Error, OSError, UnicodeError) as error:
            if client.was_turned_away(error):
                raise await _why_turned_away(error, account, refused, tunnel) from None
            if client.refused_key is None:
                raise explain(error, account, client, refused) from None
            refused.append(client.refused_key)
    raise wrong_host_key(refused)


async def _why_turned_away(
    error: Exception,
    account: SshAccount,
    refused: list[HostKey],
    tunnel: asyncssh.SSHClientConnection | None,
) -> RemoteError:
    """Asks once more, for any key by any algorithm, and without signing in."""
    lost = no_connection(error, account.host, account.port)
    pins = pins_for(account.host_key)
    wanted = pins.types_left(refused, legacy=True)
    others = [name for name in KEY_TYPES if name not in (*wanted, *(k.type for k in refused))]
    try:
        address = (account.host, account.port)
        key = await shown_key(address, wanted + others, legacy=True, tunnel=tunnel)
    except (asyncssh.Error, OSError):
        return lost
    if key is None:
        return wrong_host_key(refused) if refused else lost
    if not pins.accepts(key) and (key.type not in wanted or wanted == [key.type]):
        return wrong_host_key([*refused, key])
    return lost if account.legacy_algorithms else lost.with_hint(LEGACY_REMEDY)


async def _connect_to_bastion(account: SshAccount) -> asyncssh.SSHClientConnection:
    try:
        return await _connect(account, None)
    except RemoteError as error:
        raise remote_error(f"jumpHost: {error}", error.cause, permanent=error.permanent) from None


async def _start_sftp(connection: asyncssh.SSHClientConnection) -> asyncssh.SFTPClient:
    try:
        return await connection.start_sftp_client(path_errors="surrogateescape")
    except (asyncssh.Error, OSError) as error:
        raise ConnectionLostError(
            f"signed in, but the server did not start SFTP: {str(error)[:200]}. "
            "Ask the partner whether the account may use SFTP, and has a session to spare",
            Cause.CONNECTION,
        ) from None


def _too_slow(settings: SshSettings, seconds: float, *, past_bastion: bool) -> RemoteError:
    fault = f"no connection within {seconds:g}s: connecting and signing in did not finish"
    if past_bastion:
        remedy = f"Check that jumpHost can reach host {settings.host} on port {settings.port}"
    elif bastion := settings.jump_host:
        fault, remedy = f"jumpHost: {fault}", reach_remedy(bastion.host, bastion.port)
    else:
        remedy = reach_remedy(settings.host, settings.port)
    return ConnectionLostError(f"{fault}. {remedy}", Cause.CONNECTION)
