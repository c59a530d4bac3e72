"""An SFTP server on loopback, with fresh keys, and a client, for the demo."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import asyncssh

HOST = "127.0.0.1"


@dataclass(frozen=True)
class DemoServer:
    """What a client needs to connect to the running server."""

    port: int
    host_key: str
    private_key: str


@asynccontextmanager
async def demo_server(folder: Path) -> AsyncIterator[DemoServer]:
    """Serves `folder` as its root, to whoever holds the private key."""
    host_key = asyncssh.generate_private_key("ssh-ed25519")
    client_key = asyncssh.generate_private_key("ssh-ed25519")
    authorized = asyncssh.import_authorized_keys(client_key.export_public_key().decode())
    server = await asyncssh.listen(
        HOST,
        0,
        config=None,
        gss_host=None,
        server_host_keys=[host_key],
        authorized_client_keys=authorized,
        sftp_factory=lambda channel: asyncssh.SFTPServer(channel, chroot=bytes(folder)),
    )
    public, private = host_key.export_public_key(), client_key.export_private_key()
    with closing(server):
        yield DemoServer(server.get_port(), public.decode(), private.decode())


async def demo_upload(port: int, username: str, password: str, name: str, content: bytes) -> None:
    """Uploads to this process's own hosted server, as a partner would."""
    options: dict[str, Any] = {"username": username, "password": password, "known_hosts": None}
    options |= {"config": None, "client_keys": None, "agent_path": None, "gss_host": None}
    async with (
        asyncssh.connect(HOST, port, **options) as connection,
        connection.start_sftp_client() as client,
        client.open(name, "wb") as file,
    ):
        await file.write(content)
