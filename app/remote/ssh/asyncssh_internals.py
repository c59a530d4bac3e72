"""The uses of asyncssh's undocumented behaviour that are needed; `fast_sending` has the rest.

tests/unit/remote/test_asyncssh_internals.py fails if a release of asyncssh changes one of them,
or, for certificates and partial success, tests/integration/delivery/test_two_methods.py.
"""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import asyncssh
from asyncssh.constants import MSG_USERAUTH_FAILURE
from asyncssh.packet import SSHPacket
from asyncssh.public_key import CERT_TYPE_USER

from ...config.proxy import Proxy
from ...write_coalescing import CoalescingProtocol
from ..proxy import connect_through


@dataclass(frozen=True)
class CoalescingTunnel:
    """A TCP connection with coalesced writes. asyncssh documents only SSH as a `tunnel`."""

    proxy: Proxy | None = None
    connect_timeout: float = 30

    async def create_connection(
        self, session_factory: Callable[[], asyncio.Protocol], host: str, port: int
    ) -> tuple[asyncio.Transport, asyncio.Protocol]:
        peer: dict[str, Any] = {"host": host, "port": port}
        if self.proxy:  # time out before the caller does, whose error would not name the proxy
            seconds = 0.9 * self.connect_timeout
            peer = {"sock": await connect_through(self.proxy, host, port, seconds)}
        transport, protocol = await asyncio.get_running_loop().create_connection(
            lambda: CoalescingProtocol(session_factory()), **peer
        )
        return transport, protocol.inner


def key_pairs(
    key: asyncssh.SSHKey, certificate: asyncssh.SSHCertificate | None, *, also_sha1: bool
) -> list[asyncssh.SSHKeyPair]:
    """The ways to offer `key`. Old servers do not say that they need SHA-1 for an RSA key.

    asyncssh's own options cannot offer one key with SHA-2 and then SHA-1 on one connection. They
    would also offer the bare key after its certificate, which costs one more failed attempt.
    """
    twice = also_sha1 and key.get_algorithm() == "ssh-rsa"
    pairs = list(asyncssh.load_keypairs([key, key] if twice else [key]))
    if certificate:
        for pair in pairs:
            pair.set_certificate(certificate)
    if twice:
        pairs[1].sig_algorithms = [b"ssh-rsa"]
    return pairs


def is_user_certificate(certificate: asyncssh.SSHCertificate) -> bool:
    return getattr(certificate, "cert_type", None) == CERT_TYPE_USER


def watch_auth_failures(
    connection: asyncssh.SSHClientConnection, report: Callable[[Sequence[str], bool], None]
) -> None:
    """Reports each failure's methods and "partial success" flag, which asyncssh keeps to itself."""
    handlers: Any = connection._packet_handlers

    def handle(owner: Any, kind: int, number: int, packet: SSHPacket) -> Any:
        copy = SSHPacket(packet.get_remaining_payload())
        report([name.decode("latin-1") for name in copy.get_namelist()], copy.get_boolean())
        return handlers[MSG_USERAUTH_FAILURE](owner, kind, number, packet)

    connection._packet_handlers = handlers | {MSG_USERAUTH_FAILURE: handle}
