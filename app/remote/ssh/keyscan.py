"""Asks an SSH server for its host keys, without authenticating."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

import asyncssh

from ...errors import Cause, ConnectionLostError, ServerRefusalError
from .errors import no_connection, unreachable_hint
from .handshake import Handshake
from .host_keys import KEY_TYPES, HostKey, host_key_algorithms


@dataclass(frozen=True)
class ScanResult:
    """A server's host keys, and whether getting them took `legacyAlgorithms`."""

    keys: list[HostKey]
    needs_legacy: bool


async def scan(host: str, port: int, timeout_secs: float) -> ScanResult:
    try:
        for legacy in (False, True):
            if keys := await _fetch_all(host, port, timeout_secs, legacy=legacy):
                return ScanResult(keys, legacy)
    except TimeoutError:
        message = f"no connection within {timeout_secs:g}s. {unreachable_hint(host, port)}"
        raise ConnectionLostError(message, Cause.CONNECTION) from None
    except (asyncssh.Error, OSError, UnicodeError) as error:
        raise no_connection(error, host, port) from None
    raise ServerRefusalError(
        "the server showed no key: it has no algorithm in common with sftpost, or turns this "
        "machine away",
        Cause.SERVER,
    )


async def fetch_host_key(
    address: tuple[str, int],
    types: Sequence[str],
    *,
    legacy: bool,
    tunnel: asyncssh.SSHClientConnection | None = None,
) -> HostKey | None:
    """The server's key of the first of `types` that it has. None if no algorithm matches."""
    handshake = Handshake(accepts=lambda _: False)
    try:
        await handshake.connect(address, "keyscan", types, legacy=legacy, tunnel=tunnel)
    except (asyncssh.Error, OSError) as error:
        no_match = isinstance(error, asyncssh.KeyExchangeFailed)
        if not (handshake.refused_key or no_match or handshake.closed_before_host_key(error)):
            raise
    return handshake.refused_key


async def _fetch_all(host: str, port: int, timeout_secs: float, *, legacy: bool) -> list[HostKey]:
    """Makes one connection per key, in sequence, because servers ban a burst of connections."""
    keys: list[HostKey] = []
    types = [name for name in KEY_TYPES if host_key_algorithms([name], legacy=legacy)]
    while types:
        async with asyncio.timeout(timeout_secs):
            key = await fetch_host_key((host, port), types, legacy=legacy)
        if key is None:
            break
        keys.append(key)
        types.remove(key.type)
    return keys
