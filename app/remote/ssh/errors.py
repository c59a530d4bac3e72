"""Turns a failed SSH connection into an error that says why, and what to change."""

import os
import re
from collections.abc import Sequence

import asyncssh

from ...config.ssh import SshAccount
from ...errors import Cause, ConnectionLostError, RemoteError, ServerRefusalError
from .handshake import Handshake
from .host_keys import HostKey, host_key_algorithms, pins_for

LEGACY_HINT = "For an old server, set legacyAlgorithms: true"
_NO_MATCH = re.compile(r"No matching (.+) algorithm found, sent \S+ and received (\S+)")
_AUTH_DISCONNECT = re.compile(r"authentication fail|too many|locked", re.IGNORECASE)


def explain(
    error: Exception, account: SshAccount, handshake: Handshake, refused: Sequence[HostKey]
) -> RemoteError:
    """`refused` are the host keys that the server has presented so far, none of them pinned."""
    if isinstance(error, asyncssh.HostKeyNotVerifiable):
        return wrong_host_key(refused)
    if isinstance(error, asyncssh.KeyExchangeFailed):
        return _no_common_algorithm(error.reason, account, refused)
    if isinstance(error, asyncssh.PermissionDenied) or (
        isinstance(error, asyncssh.DisconnectError) and _AUTH_DISCONNECT.search(error.reason)
    ):
        return ServerRefusalError(_auth_message(account, handshake), Cause.SIGN_IN, permanent=True)
    if isinstance(error, asyncssh.ChannelOpenError):
        return ConnectionLostError(
            f"no connection: jumpHost answered {error.reason[:200]!r}. Check that it allows TCP "
            f"forwarding, and can reach host {account.host} on port {account.port}",
            Cause.CONNECTION,
        )
    return no_connection(error, account.host, account.port)


def no_connection(error: Exception, host: str, port: int) -> RemoteError:
    if isinstance(error, ConnectionError) and error.errno:
        reason = os.strerror(error.errno)
    else:
        reason = (getattr(error, "strerror", None) or str(error))[:200]
    hint = unreachable_hint(host, port)
    if isinstance(error, asyncssh.Error | ConnectionResetError):
        hint += ", that it serves SSH there, and that the partner admits this machine's address"
    return ConnectionLostError(f"no connection: {reason}. {hint}", Cause.CONNECTION)


def unreachable_hint(host: str, port: int) -> str:
    return f"Check that this machine can reach host {host} on port {port}"


def wrong_host_key(refused: Sequence[HostKey], offered: str = "") -> RemoteError:
    shown = ", ".join(f"{key.type} {key.fingerprint}" for key in refused)
    detail = f"it showed {shown}" if shown else f"it has no key of that type, only {offered}"
    return ServerRefusalError(
        f"the server's host key is not the one configured{f': {detail}' * bool(shown or offered)}. "
        "Check that host names the right server and that hostKey is its current key",
        Cause.HOST_KEY,
        permanent=True,
    )


def _no_common_algorithm(
    reason: str, account: SshAccount, refused: Sequence[HostKey]
) -> RemoteError:
    found = _NO_MATCH.match(reason)
    step, offered = (found[1], found[2][:300]) if found else ("", "")
    if step == "host key":
        old_types = pins_for(account.host_key).types_left(refused, legacy=True)
        if set(offered.split(",")).isdisjoint(host_key_algorithms(old_types, legacy=True)):
            return wrong_host_key(refused, offered)
        if refused:
            return wrong_host_key(refused).with_hint(LEGACY_HINT)
    message = (
        f"no {step} algorithm in common: the server offers {offered}" if found else reason[:200]
    )
    hint = "Ask the partner for a newer one" if account.legacy_algorithms else LEGACY_HINT
    return ServerRefusalError(f"{message}. {hint}", Cause.SERVER, permanent=True)


def _auth_message(account: SshAccount, handshake: Handshake) -> str:
    secret = "password" if account.password else "private key"
    refused = f"the server refused the {secret} given for user {account.username}"
    if handshake.password_expired:
        return f"{refused}: it has expired. Change it, and put the new one in the credential"
    if handshake.wanted_more:
        return f"{refused}: it asks for more, such as a code. Ask the partner for a privateKey"
    if account.password and not handshake.sent_password:
        return f"{refused}: it takes no passwords. Check username, or set privateKey"
    if not handshake.key:
        return f"{refused}. Check username, and that the credential holds that user's password"
    hint = "Check username, and that the server has the public half of privateKey for that user"
    if handshake.key.get_algorithm() in ("ssh-rsa", "ssh-dss") and not account.legacy_algorithms:
        hint += f". {LEGACY_HINT}"
    return f"{refused}. {hint}"
