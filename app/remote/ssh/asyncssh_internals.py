"""All uses of asyncssh's undocumented behaviour.

tests/unit/remote/test_asyncssh_internals.py fails if a release of asyncssh changes one of them.
"""

import asyncio
from collections.abc import Callable

import asyncssh

from ...write_coalescing import CoalescingProtocol


class CoalescingTunnel:
    """A TCP connection with coalesced writes. asyncssh documents only SSH as a `tunnel`."""

    async def create_connection(
        self, session_factory: Callable[[], asyncio.Protocol], host: str, port: int
    ) -> tuple[asyncio.Transport, asyncio.Protocol]:
        transport, protocol = await asyncio.get_running_loop().create_connection(
            lambda: CoalescingProtocol(session_factory()), host, port
        )
        return transport, protocol.inner


def signing_with_sha1(rsa_key: asyncssh.SSHKey) -> asyncssh.SSHKeyPair:
    """asyncssh's own options cannot offer one key with SHA-2 and then SHA-1 on one connection."""
    (pair,) = asyncssh.load_keypairs([rsa_key])
    pair.sig_algorithms = [b"ssh-rsa"]
    return pair
