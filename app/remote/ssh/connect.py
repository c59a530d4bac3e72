"""Opens an SFTP session: connects, checks the host key and authenticates."""

import asyncio
from contextlib import ExitStack

import asyncssh

from ...config.credentials import CredentialError
from ...config.ssh import SshAccount, SshSettings
from ...errors import Cause, ConnectionLostError, RemoteError, ServerRefusalError, remote_error
from ..base import CallObserver
from ..reconnect import hash_secrets
from ..sftp.session import SftpSession
from .errors import LEGACY_HINT, explain, no_connection, unreachable_hint, wrong_host_key
from .handshake import Handshake, read_secrets
from .host_keys import KEY_TYPES, HostKey, pins_for
from .keyscan import fetch_host_key


async def open_session(
    settings: SshSettings, connect_timeout: float, stall_after: float, observer: CallObserver
) -> SftpSession:
    started = asyncio.get_running_loop().time()
    tunnel = None
    with ExitStack() as on_failure:
        try:
            async with asyncio.timeout(connect_timeout):
                if settings.jump_host:
                    tunnel = await _connect_to_jump_host(settings.jump_host)
                    on_failure.callback(tunnel.abort)
                connection = await _connect(settings, tunnel)
                on_failure.callback(connection.abort)
                client = await _start_sftp(connection)
        except TimeoutError:
            observer.on_stall("connect")
            raise _timeout_error(settings, connect_timeout, tunnel is not None) from None
        on_failure.pop_all()
    observer.on_response("connect", asyncio.get_running_loop().time() - started)
    return SftpSession(connection, client, stall_after, observer, tunnel)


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
    """A value that changes when one of the passwords, private keys or passphrases does."""
    accounts = filter(None, (settings, settings.jump_host))
    return hash_secrets(*(s for a in accounts for s in (a.password, a.private_key, a.passphrase)))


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
        handshake = Handshake(pins.accepts, *secrets)
        try:
            return await handshake.connect(
                (account.host, account.port), account.username, types, legacy=legacy, tunnel=tunnel
            )
        except (asyncssh.Error, OSError, UnicodeError) as error:
            if handshake.closed_before_host_key(error):
                raise await _explain_early_close(error, account, refused, tunnel) from None
            if handshake.refused_key is None:
                raise explain(error, account, handshake, refused) from None
            refused.append(handshake.refused_key)
    raise wrong_host_key(refused)


async def _explain_early_close(
    error: Exception,
    account: SshAccount,
    refused: list[HostKey],
    tunnel: asyncssh.SSHClientConnection | None,
) -> RemoteError:
    """Finds out why the server closed before presenting a key.

    It connects again with every key type and algorithm, and does not authenticate.
    """
    lost = no_connection(error, account.host, account.port)
    pins = pins_for(account.host_key)
    wanted = pins.types_left(refused, legacy=True)
    others = [name for name in KEY_TYPES if name not in (*wanted, *(k.type for k in refused))]
    try:
        address = (account.host, account.port)
        key = await fetch_host_key(address, wanted + others, legacy=True, tunnel=tunnel)
    except (asyncssh.Error, OSError):
        return lost
    if key is None:
        return wrong_host_key(refused) if refused else lost
    if not pins.accepts(key) and (key.type not in wanted or wanted == [key.type]):
        return wrong_host_key([*refused, key])
    return lost if account.legacy_algorithms else lost.with_hint(LEGACY_HINT)


async def _connect_to_jump_host(account: SshAccount) -> asyncssh.SSHClientConnection:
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


def _timeout_error(settings: SshSettings, seconds: float, past_jump_host: bool) -> RemoteError:
    message = f"no connection within {seconds:g}s: connecting and signing in did not finish"
    if past_jump_host:
        hint = f"Check that jumpHost can reach host {settings.host} on port {settings.port}"
    elif jump_host := settings.jump_host:
        message, hint = f"jumpHost: {message}", unreachable_hint(jump_host.host, jump_host.port)
    else:
        hint = unreachable_hint(settings.host, settings.port)
    return ConnectionLostError(f"{message}. {hint}", Cause.CONNECTION)
