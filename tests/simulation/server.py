"""An SFTP server in memory, behind the objects that asyncssh would hand to `SftpSession`."""

import asyncio
import math
import posixpath
from collections import Counter, deque
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from types import SimpleNamespace

import asyncssh

from app.errors import Cause, ConnectionLostError
from app.remote.sftp.session import SftpSession
from tests.simulation.disk import Disk
from tests.simulation.virtual_time import PROCESS, call_outside, now

_REFUSALS = {"fail": asyncssh.SFTPFailure, "deny": asyncssh.SFTPPermissionDenied}


@dataclass
class Fault:
    """What goes wrong with the calls that it matches.

    kind  `cut` the connection; `exit` the SFTP process but keep the connection; `freeze`;
          respond with `fail` or `deny`; or be `slow` by `seconds`
    when  `before` the server acts, or `after` it has acted and before it responds
    late  seconds after the connection's end at which the server runs the calls that it still has
    """

    operation: str
    kind: str
    when: str = "before"
    skip: int = 0
    times: float = 1
    path: str = "*"
    late: float | None = None
    seconds: float = 0
    fired: list[float] = field(default_factory=list)

    def fires_on(self, operation, path):
        if operation != self.operation or len(self.fired) >= self.times:
            return False
        if not fnmatchcase(path, self.path):
            return False
        self.skip -= 1
        if self.skip < 0:
            self.fired.append(now())
        return self.skip < 0


class Server(Disk):
    """A `Disk` that is reached over connections, with latency and injected faults."""

    def __init__(self):
        super().__init__()
        self.faults = []
        self.forbidden = set()  # operations that the account may not use
        self.offers_sync = True
        self.offers_posix_rename = True
        self.discards_uploads = False  # whether a session's hidden files go when it breaks
        self.loses_directory_for = 0  # seconds after a session breaks, as when a disk is remounted
        self.max_write = self.max_read = 32_768
        self.latency = 0.002
        self.bytes_per_second = math.inf
        self.reachable = True
        self.dial_refusal = lambda: None
        self.dials = []
        self.calls = []  # (time, operation, path)
        self.round_trips = 0  # requests sent when no other was awaiting its response
        self.most_unanswered_bytes = 0
        self.connections = []
        self.last_late_call = 0  # when a call of a connection that has ended still runs
        self.stalls = Counter()  # of frozen calls on which the client gave up, by operation

    def inject(self, *args, **options):
        self.faults.append(Fault(*args, **options))
        return self.faults[-1]

    def fault_for(self, operation, path):
        self.calls.append((now(), operation, path))
        return next((fault for fault in self.faults if fault.fires_on(operation, path)), None)

    def on_call(self, connection, request, when):
        """Runs `before` and `after` the server acts on a request, and may end the connection."""

    def count(self, operation):
        return sum(called == operation for _, called, _ in self.calls)

    def disconnect(self):
        for connection in self.connections:
            connection.end()

    def go_down(self):
        self.reachable = False
        self.disconnect()

    def come_up(self):
        self.reachable = True

    async def dial(self, stall_after, observer):
        self.dials.append(now())
        fault = self.fault_for("connect", "")
        if fault and fault.kind == "slow":
            await asyncio.sleep(fault.seconds)
            fault = None
        await asyncio.sleep(stall_after if fault and fault.kind == "freeze" else 5 * self.latency)
        if not self.reachable or (fault and fault.when == "before"):
            raise ConnectionLostError("no connection", Cause.CONNECTION)
        if refusal := self.dial_refusal():
            raise refusal
        connection = _Connection(self, stall_after)
        self.connections.append(connection)
        if fault:
            connection.end()
        return SftpSession(connection, _SftpClient(self, connection), stall_after, observer)


@dataclass
class _Request:
    operation: str
    path: str
    act: object
    corrupt: object
    size: int
    seconds: float
    response: asyncio.Future


class _Connection:
    """Serves requests one at a time, in order."""

    def __init__(self, server, stall_after):
        self.serving = True
        self.uploads = set()
        self.client = PROCESS.get()
        self._server = server
        self._stall_after = stall_after
        self._loop = asyncio.get_running_loop()
        self._closed = asyncio.Event()
        self._queue = deque()
        self._late = None
        self._frozen = None
        self.is_closed = self._closed.is_set
        self.wait_closed = self._closed.wait

    def abort(self):
        if self.serving and self._frozen and now() - self._frozen[0] > self._stall_after - 1:
            self._server.stalls[self._frozen[1]] += 1
        self.end()

    def end(self, late=None):
        """`late` is as in `Fault`."""
        self._late = self._late if late is None else late
        self._closed.set()
        self._stop_serving()

    async def request(self, operation, path, act, corrupt=None, size=0):
        if not self.serving:
            raise asyncssh.SFTPNoConnection("Connection not open")
        seconds = self._server.latency + size / self._server.bytes_per_second
        request = _Request(operation, path, act, corrupt, size, seconds, self._loop.create_future())
        self._queue.append(request)
        unanswered = sum(each.size for each in self._queue)
        self._server.most_unanswered_bytes = max(self._server.most_unanswered_bytes, unanswered)
        if len(self._queue) == 1:
            self._server.round_trips += 1
            call_outside(seconds, self._receive)
        return await request.response

    def _receive(self):
        if self.serving:
            fault = self._server.fault_for(self._queue[0].operation, self._queue[0].path)
            if fault and fault.kind == "slow":
                call_outside(fault.seconds, self._serve, None)
            else:
                self._serve(fault)

    def _serve(self, fault):
        if not self.serving:
            return
        request = self._queue[0]
        self._server.on_call(self, request, "before")
        if not self.serving:
            return
        response = self._act(request) if not fault or fault.when == "after" else None
        self._server.on_call(self, request, "after")
        if not self.serving:
            return
        if fault and fault.kind not in _REFUSALS:
            self._break(fault, request)
            return
        if fault:
            response = _REFUSALS[fault.kind]("Failure")
            if request.corrupt:
                request.corrupt()
        _respond(self._queue.popleft(), response)
        if self._queue:
            call_outside(self._queue[0].seconds, self._receive)

    def _act(self, request):
        act, request.act = request.act, lambda: None
        if request.operation in self._server.forbidden:
            return asyncssh.SFTPPermissionDenied("Permission denied")
        try:
            return act()
        except asyncssh.SFTPError as error:
            return error

    def _break(self, fault, request):
        self._late = fault.late
        if fault.kind == "freeze":
            self._frozen = (now(), request.operation)
        elif fault.kind == "exit":
            self._stop_serving()
        else:
            self.end()

    def _stop_serving(self):
        if self.serving:
            self._server.directory_missing_until = now() + self._server.loses_directory_for
            if self._server.discards_uploads:
                self._server.discard(self.uploads)
        self.serving = False
        requests, self._queue = self._queue, deque()
        for request in requests:
            _respond(request, asyncssh.SFTPConnectionLost("Connection closed"))
        if self._late is not None and requests:
            self._server.last_late_call = max(self._server.last_late_call, now() + self._late)
            call_outside(self._late, lambda: [self._act(each) for each in requests])


def _respond(request, response):
    if not request.response.done():
        failed = isinstance(response, Exception)
        (request.response.set_exception if failed else request.response.set_result)(response)


class _SftpClient:
    """Stands in for `asyncssh.SFTPClient`."""

    def __init__(self, server, connection):
        self.limits = SimpleNamespace(max_write_len=server.max_write, max_read_len=server.max_read)
        self._server = server
        self._connection = connection

    def _request(self, operation, *paths, **options):
        paths = [posixpath.normpath(path) for path in paths]
        act = partial(getattr(self._server, operation), *paths, **options)
        return self._connection.request(operation, paths[-1], act)

    async def open(self, path, mode, **_):
        if "r" in mode:
            act = partial(self._server.open_to_read, posixpath.normpath(path))
            return _Reader(
                self._connection, path, await self._connection.request("read", path, act)
            )
        file = await self._request("open", path, exclusive="x" in mode)
        self._connection.uploads.add(file)
        return _Writer(self._server, self._connection, path, file)

    async def mkdir(self, path):
        await self._request("mkdir", path)

    async def rename(self, old, new):
        await self._request("rename", old, new)

    async def posix_rename(self, old, new):
        if not self._server.offers_posix_rename:
            raise asyncssh.SFTPOpUnsupported("POSIX rename not supported by server")
        await self._request("rename", old, new, posix=True)

    async def remove(self, path):
        await self._request("remove", path)

    async def stat(self, path):
        return await self._request("stat", path)

    async def realpath(self, path):
        return posixpath.normpath(path)  # there are no links

    async def scandir(self, folder):
        for name in await self._request("list", folder):
            yield name


class _Reader:
    def __init__(self, connection, path, file):
        self._request = partial(connection.request, "read", path)
        self._file = file

    async def read(self, size, offset):
        return await self._request(lambda: bytes(self._file.data[offset : offset + size]))

    async def close(self):
        await self._request(lambda: None)


class _Writer:
    """A refused write, sync or close loses bytes, as on a full disk or over NFS."""

    def __init__(self, server, connection, path, file):
        self._server, self._connection, self._path, self._file = server, connection, path, file

    async def write(self, data, offset):
        await self._request(
            "write", partial(self._server.write, self._file, data, offset), len(data)
        )

    async def fsync(self):
        if not self._server.offers_sync:
            raise asyncssh.SFTPOpUnsupported("fsync not supported by server")
        await self._request("sync", partial(setattr, self._file, "synced", True))

    async def close(self):
        if self._connection.serving:  # on a dead session, asyncssh's close reports no error
            await self._request("close", partial(setattr, self._file, "closed", True))

    def _request(self, operation, act, size=0):
        return self._connection.request(operation, self._path, act, self._corrupt, size)

    def _corrupt(self):
        self._file.data[-8:] = b"\0"
