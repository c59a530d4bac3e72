"""Runs SFTP on a channel, within the account's limits, and refuses everything else.

It subclasses undocumented classes of asyncssh, whose documented ones cannot tell a client's close
from the end of its session, and limit neither handles nor buffers. The tests in
tests/integration/hosted/ fail if a release of asyncssh changes them.
"""

import asyncio
import errno
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, ClassVar, cast

import asyncssh
from asyncssh import constants
from asyncssh.packet import SSHPacket
from asyncssh.sftp import SFTPLimits, SFTPServerHandler
from asyncssh.stream import SSHServerStreamSession

from ... import logs
from ...units import KIB, MIB
from .account import HostedAccount
from .sftp import SftpRequests

MAX_OPEN_FILES = 256
MAX_OPEN_FOLDERS = 32
"""For each account. An open folder holds a list of its names."""
MAX_PACKET_BYTES = 256 * KIB
"""The same as OpenSSH's, so no client that works with that sends more."""
_MAX_DATA_BYTES = MAX_PACKET_BYTES - KIB
_MAX_UNSENT_BYTES = 16 * MIB
_READ_AHEAD_BYTES = 2 * MAX_PACKET_BYTES
_TIME_SLICE_SECS = 0.002
_ONLY_SFTP = b"This server offers only SFTP. Use sftp, or scp from OpenSSH 9 on without -O.\n"

_EXTENSIONS = {
    b"posix-rename@openssh.com": b"1",
    b"fsync@openssh.com": b"1",
    b"lsetstat@openssh.com": b"1",
    b"limits@openssh.com": b"1",
    b"statvfs@openssh.com": b"2",
    b"fstatvfs@openssh.com": b"2",
}
_REQUESTS = [
    getattr(constants, f"FXP_{name}")
    for name in (
        *("OPEN", "CLOSE", "READ", "WRITE", "STAT", "LSTAT", "FSTAT", "SETSTAT", "FSETSTAT"),
        *("OPENDIR", "READDIR", "REMOVE", "MKDIR", "RMDIR", "REALPATH", "RENAME"),
    )
]
_Process = Callable[[Any, SSHPacket], Awaitable[Any]]
_ASYNCSSH: dict[Any, Any] = SFTPServerHandler._packet_handlers


def _reporting(process: _Process) -> _Process:
    """Counts refusals for lack of room, and keeps an unexpected error's text from the client."""

    async def run(handler: "_Handler", packet: SSHPacket) -> Any:
        try:
            return await process(handler, packet)
        except OSError as error:
            if error.errno in (errno.EDQUOT, errno.ENOSPC):
                handler.account.metrics.no_room.inc()
            raise
        except (asyncssh.SFTPError, asyncssh.packet.PacketDecodeError):
            raise
        except Exception as error:  # noqa: BLE001 - the session goes on
            logs.bug("could not answer a request", error, source=handler.account.settings.id)
            raise asyncssh.SFTPFailure("The server failed") from None

    return run


class _Request(SSHPacket):
    def check_end(self) -> None:
        """Allows bytes after the last field, as OpenSSH does. rclone's last write has some."""


class _Handler(SFTPServerHandler):
    """Takes one request at a time, so unanswered ones wait in the channel's window."""

    _extensions = list(_EXTENSIONS.items())  # noqa: RUF012 - asyncssh's own attribute

    def __init__(self, session: "SftpOnlySession", channel: Any) -> None:
        self.account, self._on_request = session.account, session.on_request
        self._requests = SftpRequests(session.account)
        self._connection = channel.get_connection()
        self._slice_end = 0.0
        streams = asyncssh.SSHReader(session, channel), asyncssh.SSHWriter(session, channel)
        super().__init__(cast("asyncssh.SFTPServer", self._requests), *streams, sftp_version=3)

    async def serve(self) -> None:
        try:
            with suppress(EOFError, OSError):
                await self.run()
        finally:
            await self._cleanup(None)

    async def recv_packet(self) -> SSHPacket:
        assert self._reader
        if time.monotonic() > self._slice_end:  # let other sessions and HTTP have their turn
            await asyncio.sleep(0)
            self._slice_end = time.monotonic() + _TIME_SLICE_SECS
        while self._connection._deferred_bytes > MAX_PACKET_BYTES:  # noqa: ASYNC110 - no event
            await asyncio.sleep(0.005)  # the client is not reading its responses
        size = int.from_bytes(await self._reader.readexactly(4))
        if size > MAX_PACKET_BYTES + KIB:
            raise asyncssh.SFTPBadMessage(f"A packet may have at most {MAX_PACKET_BYTES} bytes")
        packet = _Request(await self._reader.readexactly(size))
        self._on_request()
        return packet

    def log_received_packet(self, *_: object, **__: object) -> None:
        """asyncssh would format a message for each packet, though nothing logs it."""

    log_sent_packet = log_received_packet

    async def _cleanup(self, exc: Exception | None) -> None:
        """asyncssh would close the files that are still open, as if the client had."""
        files, self._file_handles = list(self._file_handles.values()), {}
        self.account.open_files -= len(files)
        self.account.open_folders -= len(self._dir_handles)
        self._dir_handles = {}
        for handle in files:
            await self._requests.abandon(cast("Any", handle))
        if self._writer and not exc:  # scp fails without an exit status
            cast("asyncssh.SSHServerChannel[bytes]", self._writer.channel).exit(0)
        await super()._cleanup(exc)

    async def _open(self, packet: SSHPacket) -> bytes:
        if self.account.open_files >= MAX_OPEN_FILES:
            raise asyncssh.SFTPFailure(f"An account may have at most {MAX_OPEN_FILES} open files")
        self.account.open_files += 1
        try:
            return await self._process_open(packet)
        except BaseException:
            self.account.open_files -= 1
            raise

    async def _open_folder(self, packet: SSHPacket) -> bytes:
        if self.account.open_folders >= MAX_OPEN_FOLDERS:
            reason = f"An account may have at most {MAX_OPEN_FOLDERS} open folders"
            raise asyncssh.SFTPFailure(reason)
        handle = await self._process_opendir(packet)
        self.account.open_folders += 1
        return handle

    async def _close(self, packet: SSHPacket) -> None:
        files, folders = len(self._file_handles), len(self._dir_handles)
        try:
            await self._process_close(packet)
        finally:
            self.account.open_files -= files - len(self._file_handles)
            self.account.open_folders -= folders - len(self._dir_handles)

    async def _read(self, packet: SSHPacket) -> tuple[bytes, bool]:
        handle: Any = self._file_handles.get(packet.get_string())
        offset, size = packet.get_uint64(), min(packet.get_uint32(), _MAX_DATA_BYTES)
        if not handle:
            raise asyncssh.SFTPInvalidHandle("Invalid file handle")
        if not (data := await self._requests.read(handle, offset, size)):
            raise asyncssh.SFTPEOFError
        return data, False

    async def _limits(self, _packet: SSHPacket) -> SFTPLimits:
        return SFTPLimits(MAX_PACKET_BYTES, _MAX_DATA_BYTES, _MAX_DATA_BYTES, MAX_OPEN_FILES)

    _own: ClassVar[dict[Any, _Process]] = {
        constants.FXP_OPEN: _open,
        constants.FXP_OPENDIR: _open_folder,
        constants.FXP_CLOSE: _close,
        constants.FXP_READ: _read,
        b"limits@openssh.com": _limits,
    }
    _packet_handlers = {  # noqa: RUF012 - asyncssh's own attribute
        kind: _reporting(process)
        for kind, process in (_ASYNCSSH | _own).items()
        if kind in _REQUESTS or kind in _EXTENSIONS
    }


class SftpOnlySession(SSHServerStreamSession[bytes]):
    """One channel. A shell or a command gets a message and exit status 1."""

    def __init__(
        self,
        account: HostedAccount,
        on_request: Callable[[], None],
        start: Callable[[Coroutine[Any, Any, None]], object],
    ) -> None:
        super().__init__(None)
        self.account = account
        self.on_request = on_request
        self._start = start

    def connection_made(self, chan: Any) -> None:
        super().connection_made(chan)
        self._limit = _READ_AHEAD_BYTES
        chan._recv_limited = True  # or the window reopens while earlier requests are still queued
        chan.log_sent_packet = chan.log_received_packet = lambda *_: None

    def exception_received(self, exc: Exception) -> None:
        """Ignores signals, breaks and window sizes, which asyncssh would queue without limit."""

    def shell_requested(self) -> bool:
        return True

    def exec_requested(self, command: str) -> bool:
        return True

    def subsystem_requested(self, subsystem: str) -> bool:
        return subsystem == "sftp"

    def session_started(self) -> None:
        channel: Any = self._chan
        if channel.get_subsystem() == "sftp":
            self._start(self._serve(channel))
        else:
            channel.write_stderr(_ONLY_SFTP)
            channel.exit(1)

    async def _serve(self, channel: Any) -> None:
        if self._connection_lost:
            return
        await _Handler(self, channel).serve()


def limit_unsent(connection: asyncssh.SSHServerConnection) -> None:
    """Drops a client that makes requests and reads no responses. asyncssh allows it 128 MiB."""
    inner: Any = connection
    defer = inner._defer_packet

    def defer_or_abort(*arguments: object) -> None:
        defer(*arguments)
        if inner._deferred_bytes > _MAX_UNSENT_BYTES:
            connection.abort()

    inner._defer_packet = defer_or_abort
    inner.log_sent_packet = inner.log_received_packet = lambda *_: None
