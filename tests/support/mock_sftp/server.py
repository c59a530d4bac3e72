"""An asyncssh SFTP server in a thread of the test's process, with injectable faults."""

import asyncio
import tempfile
from pathlib import Path

import asyncssh

from tests.support.account import Account
from tests.support.background import BackgroundLoop
from tests.support.mock_sftp.hooks import Hooks
from tests.support.mock_sftp.session import Session
from tests.support.programs import LOOPBACK, free_port

FSYNC = "fsync@openssh.com"
LIMITS = "limits@openssh.com"
POSIX_RENAME = "posix-rename@openssh.com"
STATVFS = "statvfs@openssh.com"


class MockSftp(Account, Hooks):
    """`with MockSftp() as server:`. It serves `home` as `/`; `Hooks` injects faults.

    sign_in            `key`, `password` or `keyboard-interactive` (which asks `prompt`)
    extensions         those that it announces; it refuses the others
    max_write          the longest write that it takes, announced if LIMITS is
    max_read           likewise; a longer read comes back short
    rename_overwrites  whether a plain rename replaces an existing file
    ssh_options        more options for `asyncssh.listen`, such as `rekey_bytes`

    These and `password` are attributes that a test may change while it runs. `connections`
    counts those accepted so far, and `sign_ins` lists whether each credential was accepted.
    """

    def __init__(
        self,
        *,
        extensions=(FSYNC, LIMITS, POSIX_RENAME),
        max_write=255 * 1024,
        max_read=255 * 1024,
        rename_overwrites=False,
        prompt="Password: ",
        ssh_options=None,
        **account,
    ):
        super().__init__(**account)
        self.extensions = extensions
        self.max_write = max_write
        self.max_read = max_read
        self.rename_overwrites = rename_overwrites
        self.prompt = prompt
        self.ssh_options = ssh_options or {}
        self.port = free_port()
        self.connections = 0
        self.sign_ins = []
        self.live_connections = set()

    def __enter__(self):
        self._temporary = tempfile.TemporaryDirectory(prefix="sftpost-test-")
        self.folder = Path(self._temporary.name).resolve()
        self.create_account(self.folder)
        self.remote_directory = "/inbox"
        self._loop = BackgroundLoop()
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        self._loop.close()
        self._temporary.cleanup()

    def local_path(self, remote_path):
        return self.home / remote_path.lstrip("/")

    def start(self):
        """Listen, always on the same port."""
        self._listener = self._loop.call(self._listen)

    def stop(self):
        """Stop listening and drop the live connections."""
        self._loop.call(self._stop_listening)
        self.disconnect()

    def restart(self):
        self.stop()
        self.start()

    def disconnect(self):
        """Drop the live connections, as a server does with idle ones."""
        self._loop.call(self._disconnect)

    async def _listen(self):
        return await asyncssh.listen(
            LOOPBACK,
            self.port,
            server_factory=lambda: _Connection(self),
            server_host_keys=[str(key.path) for key in self.host_keys.values()],
            reuse_address=True,
            encoding=None,
            config=None,
            gss_host=None,
            **self.ssh_options,
        )

    async def _stop_listening(self):
        # asyncio leaks a connection that it has accepted but not yet set up when a server closes.
        for listening in self._listener.sockets:
            asyncio.get_running_loop().remove_reader(listening)
        await _set_up_accepted_connections()
        self._listener.close()

    async def _disconnect(self):
        await _set_up_accepted_connections()
        for connection in list(self.live_connections):
            connection.abort()
            await connection.wait_closed()


async def _set_up_accepted_connections():
    """Yields to the loop, which needs a few iterations to set up an accepted connection."""
    for _ in range(5):
        await asyncio.sleep(0)


class _Connection(asyncssh.SSHServer):
    def __init__(self, server):
        self._server = server

    def connection_made(self, conn):
        self._connection = conn
        self._server.live_connections.add(conn)
        self._server.connections += 1
        self._number = self._server.connections

    def connection_lost(self, exc):
        self._server.live_connections.discard(self._connection)

    def session_requested(self):
        return Session(self._server, self._number)

    def public_key_auth_supported(self):
        return self._server.sign_in == "key"

    def validate_public_key(self, username, key):
        authorized = asyncssh.read_public_key_list(self._server.authorized_keys)
        return self._admit(username, key in authorized)

    def password_auth_supported(self):
        return self._server.sign_in == "password"

    def validate_password(self, username, password):
        return self._admit(username, password == self._server.password)

    def kbdint_auth_supported(self):
        return self._server.sign_in == "keyboard-interactive"

    def get_kbdint_challenge(self, username, lang, submethods):
        return "", "", "", [(self._server.prompt, False)]

    def validate_kbdint_response(self, username, responses):
        return self._admit(username, list(responses) == [self._server.password])

    def _admit(self, username, proven):
        admitted = proven and username == self._server.username
        self._server.sign_ins.append(admitted)
        return admitted
