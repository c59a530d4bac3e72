"""An FTP client whose control and data connections can go through a proxy. It blocks."""

import asyncio
import ftplib
import socket
from contextlib import ExitStack

from ...config.proxy import Proxy
from ...errors import ConnectionLostError, RemoteError
from ..proxy import connect_through


class ProxiedFtp(ftplib.FTP):
    """Without a `proxy`, this is `ftplib.FTP`, which has no hook for opening its sockets."""

    proxy: Proxy | None = None

    def open(self, host: str, port: int, seconds: float) -> None:
        """Connects, and reads the server's greeting."""
        if not self.proxy:
            self.connect(host, port, seconds)
            return
        self.host, self.timeout = host, seconds
        self.sock = self._open_socket(port)
        self.file = self.sock.makefile("r", encoding=self.encoding)
        self.getresp()

    def ntransfercmd(
        self, cmd: str, rest: int | str | None = None
    ) -> tuple[socket.socket, int | None]:
        if not self.proxy:
            return super().ntransfercmd(cmd, rest)
        # Like ftplib, use only the port of the reply: its address is often a private one.
        try:
            _, port = ftplib.parse227(self.sendcmd("PASV"))  # noqa: S321
        except (ftplib.error_perm, ftplib.error_temp):  # the proxy may reach the server by IPv6
            _, port = ftplib.parse229(self.sendcmd("EPSV"), (self.host,))  # noqa: S321
        with ExitStack() as on_failure:
            try:
                data = on_failure.enter_context(self._open_socket(port))
            except RemoteError as error:
                message = f"no data connection: {error}"
                raise ConnectionLostError(message, permanent=error.permanent) from None
            if rest is not None:
                self.sendcmd(f"REST {rest}")
            if (reply := self.sendcmd(cmd)).startswith("2"):  # some servers send 200 before 150
                reply = self.getresp()
            if not reply.startswith("1"):
                raise ftplib.error_reply(reply)  # noqa: S321
            on_failure.pop_all()
        return data, None

    def _open_socket(self, port: int) -> socket.socket:
        assert self.proxy
        assert self.timeout
        sock = asyncio.run(connect_through(self.proxy, self.host, port, self.timeout))
        sock.settimeout(self.timeout)
        return sock
