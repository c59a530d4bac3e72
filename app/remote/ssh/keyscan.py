"""Asks an SSH server for its host keys, without signing in."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

import asyncssh

from ...errors import Cause, ConnectionLostError, ServerRefusalError
from .algorithms import KEY_TYPES, host_key_algorithms
from .auth import Client
from .errors import no_connection, reach_remedy
from .host_keys import HostKey


@dataclass(frozen=True)
class Scan:
    keys: list[HostKey]
    needs_legacy: bool


async def scan(host: str, port: int, patience: float) -> Scan:
    try:
        for legacy in (False, True):
            if keys := await _keys(host, port, patience, legacy=legacy):
                return Scan(keys, legacy)
    except TimeoutError:
        message = f"no connection within {patience:g}s. {reach_remedy(host, port)}"
        raise ConnectionLostError(message, Cause.CONNECTION) from None
    except (asyncssh.Error, OSError, UnicodeError) as error:
        raise no_connection(error, host, port) from None
    raise ServerRefusalError(
        "the server showed no key: it has no algorithm in common with sftpost, or turns this "
        "machine away",
        Cause.SERVER,
    )


async def shown_key(
    address: tuple[str, int],
    types: Sequence[str],
    *,
    legacy: bool,
    tunnel: asyncssh.SSHClientConnection | None = None,
) -> HostKey | None:
    """The server's key of the first of those types that it has, if it will show one."""
    client = Client(accepts=lambda _: False)
    try:
        await client.connect(address, "keyscan", types, legacy=legacy, tunnel=tunnel)
    except (asyncssh.Error, OSError) as error:
        no_match = isinstance(error, asyncssh.KeyExchangeFailed) or client.was_turned_away(error)
        if client.refused_key is None and not no_match:
            raise
    return client.refused_key


async def _keys(host: str, port: int, patience: float, *, legacy: bool) -> list[HostKey]:
    """One connection for each key, one after another, as servers ban bursts."""
    keys: list[HostKey] = []
    types = [name for name in KEY_TYPES if host_key_algorithms([name], legacy=legacy)]
    while types:
        async with asyncio.timeout(patience):
            key = await shown_key((host, port), types, legacy=legacy)
        if key is None:
            break
        keys.append(key)
        types.remove(key.type)
    return keys
