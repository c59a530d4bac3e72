"""The SFTP subsystem of `MockSftp`. It logs each call and runs the hooks on it."""

import os
from contextlib import asynccontextmanager

import asyncssh
from asyncssh.sftp import SFTPLimits, SFTPServerHandler
from asyncssh.stream import SSHServerStreamSession

from tests.support.mock_sftp.hooks import Call, DropConnectionError


class Session(SSHServerStreamSession):
    """An SSH session that offers only the SFTP subsystem."""

    def __init__(self, server, connection_number):
        super().__init__(None)
        self._mock = server
        self._connection_number = connection_number

    def subsystem_requested(self, subsystem):
        return subsystem == "sftp"

    def session_started(self):
        files = _Files(self._chan, self._mock, self._connection_number)
        streams = asyncssh.SSHReader(self, self._chan), asyncssh.SSHWriter(self, self._chan)
        self._conn.create_task(_Protocol(self._mock, files, *streams).run())


class _Protocol(SFTPServerHandler):
    """Sets the server's extensions and limits, for which asyncssh has no public option."""

    def __init__(self, server, files, reader, writer):
        super().__init__(files, reader, writer, sftp_version=3)
        announced = [name.encode() for name in server.extensions]
        self._extensions = [(name, b"2" if b"statvfs" in name else b"1") for name in announced]

        async def limits(_handler, _packet):
            longest = max(server.max_read, server.max_write)
            return SFTPLimits(longest + 1024, server.max_read, server.max_write, 0)

        handlers = {**self._packet_handlers, b"limits@openssh.com": limits}
        self._packet_handlers = {
            request: handler
            for request, handler in handlers.items()
            if isinstance(request, int) or request in announced
        }

    async def _process_packet(self, *request):
        if not self._writer.channel.is_closing():  # calls queued behind a drop are lost with it
            await super()._process_packet(*request)

    async def run(self):
        try:
            await super().run()
        finally:
            self._server.close_all()

    async def _cleanup(self, exc):
        self._file_handles.clear()  # the client did not close them, so no hook or log may see it
        await super()._cleanup(exc)


class _Files(asyncssh.SFTPServer):
    """Serves the account's home folder, with the hooks around each operation."""

    def __init__(self, channel, server, connection_number):
        super().__init__(channel, chroot=os.fsencode(server.home))
        self._mock = server
        self._connection_number = connection_number
        self._paths = {}  # of the open files

    @asynccontextmanager
    async def _call(self, operation, path, **details):
        call = Call(operation, os.fsdecode(path), connection=self._connection_number, **details)
        self._mock.calls.append(call)
        try:
            await self._mock.run_hooks(call, "before")
            yield
            await self._mock.run_hooks(call, "after")
        except DropConnectionError:
            self.connection.abort()
            await self.connection.wait_closed()
            raise asyncssh.SFTPConnectionLost("dropped") from None

    def close_all(self):
        for file in self._paths:
            file.close()

    async def open(self, path, pflags, attrs):
        async with self._call("open", path, flags=pflags):
            file = super().open(path, pflags, attrs)
            self._paths[file] = path
            return file

    async def write(self, file, offset, data):
        async with self._call("write", self._paths[file], offset=offset, size=len(data)):
            if len(data) > self._mock.max_write:
                raise asyncssh.SFTPFailure("Write too long")
            return super().write(file, offset, data)

    async def read(self, file, offset, size):
        async with self._call("read", self._paths[file], offset=offset, size=size):
            return super().read(file, offset, min(size, self._mock.max_read))

    async def fsync(self, file):
        async with self._call("fsync", self._paths[file]):
            file.flush()  # a real fsync would only slow the tests down

    async def close(self, file):
        with file:
            async with self._call("close", self._paths.pop(file)):
                file.close()

    async def rename(self, oldpath, newpath):
        rename = super().posix_rename if self._mock.rename_overwrites else super().rename
        async with self._call("rename", oldpath, target=os.fsdecode(newpath)):
            os.lstat(self.map_path(oldpath))  # as on OpenSSH, a missing source is reported first
            rename(oldpath, newpath)

    async def posix_rename(self, oldpath, newpath):
        async with self._call("rename", oldpath, target=os.fsdecode(newpath), posix=True):
            super().posix_rename(oldpath, newpath)

    async def mkdir(self, path, attrs):
        async with self._call("mkdir", path):
            super().mkdir(path, attrs)

    async def rmdir(self, path):
        async with self._call("rmdir", path):
            super().rmdir(path)

    async def remove(self, path):
        async with self._call("remove", path):
            super().remove(path)

    async def realpath(self, path):
        async with self._call("realpath", path):
            return super().realpath(path)

    async def stat(self, path):
        async with self._call("stat", path):
            return super().stat(path)

    async def lstat(self, path):
        async with self._call("stat", path):
            return super().lstat(path)

    async def fstat(self, file):
        async with self._call("stat", self._paths[file]):
            return super().fstat(file)

    async def setstat(self, path, attrs):
        async with self._call("setstat", path):
            super().setstat(path, attrs)

    async def fsetstat(self, file, attrs):
        async with self._call("setstat", self._paths[file]):
            super().fsetstat(file, attrs)

    async def scandir(self, path):
        async with self._call("list", path):
            with os.scandir(self.map_path(path)) as entries:
                found = [(entry.name, entry.stat(follow_symlinks=False)) for entry in entries]
        for name, status in found:
            yield asyncssh.SFTPName(name, attrs=asyncssh.SFTPAttrs.from_local(status))
