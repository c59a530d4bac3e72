"""Asks an SSH server for its host keys, without signing in."""

import asyncio
from dataclasses import dataclass

import asyncssh

from ..errors import Cause, RemoteError
from .algorithms import KEY_TYPES, host_key_algorithms
from .host_keys import HostKey
from .sign_in import Client
from .ssh_failures import no_connection, reach_remedy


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
        raise RemoteError(message, Cause.CONNECTION) from None
    except (asyncssh.Error, OSError, UnicodeError) as error:
        raise no_connection(error, host, port) from None
    raise RemoteError("the server has no algorithm in common with sftpost", Cause.SERVER)


async def _keys(host: str, port: int, patience: float, *, legacy: bool) -> list[HostKey]:
    """One connection for each key, one after another, as servers ban bursts."""
    keys: list[HostKey] = []
    types = [name for name in KEY_TYPES if host_key_algorithms([name], legacy=legacy)]
    while types:
        client = Client(accepts=lambda _: False)
        try:
            async with asyncio.timeout(patience):
                await client.connect((host, port), "keyscan", types, legacy=legacy)
        except asyncssh.KeyExchangeFailed:
            break
        except asyncssh.HostKeyNotVerifiable:
            if client.refused_key is None:
                raise
        assert client.refused_key, "a connection ends at its host key"
        keys.append(client.refused_key)
        types.remove(client.refused_key.type)
    return keys
