"""Asks an SSH server for its host keys, without authenticating."""

import asyncio

import asyncssh

from ...errors import ConnectionLostError, ServerRefusalError
from .connect import no_connection, unreachable_hint
from .handshake import Handshake
from .host_keys import KEY_TYPES, HostKey, host_key_algorithms

_NO_KEY_REASON = "it has no algorithm in common with sftpost, or turns this machine away"


async def scan(host: str, port: int, timeout_secs: float) -> tuple[list[HostKey], bool]:
    """The server's host keys, and whether getting them took `legacyAlgorithms`."""
    try:
        for legacy in (False, True):
            if keys := await _fetch_all(host, port, timeout_secs, legacy=legacy):
                return keys, legacy
    except TimeoutError:
        message = f"no connection within {timeout_secs:g}s. {unreachable_hint(host, port)}"
        raise ConnectionLostError(message) from None
    except (asyncssh.Error, OSError, UnicodeError) as error:
        raise no_connection(error, host, port) from None
    raise ServerRefusalError(f"the server showed no key: {_NO_KEY_REASON}")


async def _fetch_all(host: str, port: int, timeout_secs: float, *, legacy: bool) -> list[HostKey]:
    """Makes one connection per key, in sequence, because servers ban a burst of connections."""
    keys: list[HostKey] = []
    types = [name for name in KEY_TYPES if host_key_algorithms([name], legacy=legacy)]
    while types:
        async with asyncio.timeout(timeout_secs):
            key = await Handshake(host, port, legacy).fetch_host_key(types)
        if key is None:
            break
        keys.append(key)
        types.remove(key.type)
    return keys
