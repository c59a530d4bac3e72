"""A TCP relay on loopback that behaves like a bad network."""

import asyncio
import socket
import time

from tests.support.background import BackgroundLoop
from tests.support.programs import LOOPBACK, free_port

_CHUNK_BYTES = 256 * 1024


class Relay:
    """`with Relay(server.port) as relay:`, then connect to `server.settings(port=relay.port)`.

    `connections` counts those accepted so far; `sent` and `received` count the clients' bytes.
    """

    def __init__(self, target_port):
        self.target_port = target_port
        self.port = free_port()
        self.connections = 0
        self._up, self._down = _Direction(), _Direction()
        self._bytes_per_second = None
        self._latency = 0
        self._freeze_new = False
        self._links = {}  # the task of each connection, and the event that lets it flow
        self._listener = None

    def __enter__(self):
        self._loop = BackgroundLoop()
        self.accept()
        return self

    def __exit__(self, *_):
        self.refuse()
        self.cut()
        self._loop.close()

    @property
    def sent(self):
        return self._up.bytes

    @property
    def received(self):
        return self._down.bytes

    def cut(self):
        """Drop the live connections and the bytes on their way. New ones still work."""
        self._loop.call(self._cut)

    def freeze(self, *, new_connections=True):
        """Pass nothing on, not even a close, until `thaw`."""
        self._loop.call(self._set_frozen, True, new_connections)

    def thaw(self):
        self._loop.call(self._set_frozen, False, False)

    def refuse(self):
        """Refuse new connections until `accept`. Live ones go on."""
        self._loop.call(self._stop_listening)

    def accept(self):
        self._loop.call(self._listen)

    def slow(self, bytes_per_second):
        """Limit each direction, over all connections together. None lifts the limit."""
        self._bytes_per_second = bytes_per_second

    def delay(self, round_trip_secs):
        """Add latency without limiting bandwidth. 0 removes it."""
        self._latency = round_trip_secs / 2

    def _listen(self):
        if self._listener is None:
            self._listener = socket.create_server((LOOPBACK, self.port), backlog=1024)
            self._listener.setblocking(False)
            asyncio.get_running_loop().add_reader(self._listener, self._accept_one)

    def _stop_listening(self):
        if self._listener is not None:
            asyncio.get_running_loop().remove_reader(self._listener)
            self._listener.close()
            self._listener = None

    def _accept_one(self):
        client, _ = self._listener.accept()
        self.connections += 1
        flowing = asyncio.Event()
        if not self._freeze_new:
            flowing.set()
        link = asyncio.create_task(self._link(client, flowing))
        self._links[link] = flowing
        link.add_done_callback(lambda _: client.close())
        link.add_done_callback(self._links.pop)

    async def _cut(self):
        links = list(self._links)
        # A TaskGroup swallows a cancellation that comes together with an error.
        while links := [link for link in links if link.cancel()]:
            await asyncio.wait(links, timeout=0.01)

    def _set_frozen(self, frozen, new_connections):
        self._freeze_new = new_connections
        for flowing in self._links.values():
            (flowing.clear if frozen else flowing.set)()

    async def _link(self, client, flowing):
        with socket.socket() as server:
            try:
                for end in (client, server):
                    end.setblocking(False)
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                await asyncio.get_running_loop().sock_connect(server, (LOOPBACK, self.target_port))
                ways = [(client, server, self._up), (server, client, self._down)]
                async with asyncio.TaskGroup() as tasks:
                    for source, sink, direction in ways:
                        in_flight = asyncio.Queue()
                        tasks.create_task(self._take(source, in_flight))
                        tasks.create_task(self._deliver(in_flight, sink, direction, flowing))
            except* OSError:
                await flowing.wait()

    async def _take(self, source, in_flight):
        while True:
            # A slow link moves in steps of 20 ms, not in bursts.
            size = min(_CHUNK_BYTES, int((self._bytes_per_second or 2**40) / 50) + 1)
            chunk = await asyncio.get_running_loop().sock_recv(source, size)
            in_flight.put_nowait((time.monotonic() + self._latency, chunk))
            if not chunk:
                return
            if self._latency:
                await asyncio.sleep(0)
            else:
                await in_flight.join()

    async def _deliver(self, in_flight, sink, direction, flowing):
        while True:
            due, chunk = await in_flight.get()
            await asyncio.sleep(due - time.monotonic())
            if rate := self._bytes_per_second:
                await direction.occupy(len(chunk) / rate)
            await flowing.wait()
            if not chunk:
                sink.shutdown(socket.SHUT_WR)
                return
            direction.bytes += len(chunk)
            await asyncio.get_running_loop().sock_sendall(sink, chunk)
            in_flight.task_done()


class _Direction:
    """The byte count and the rate limit of one direction."""

    def __init__(self):
        self.bytes = 0
        self._free_at = 0

    async def occupy(self, seconds):
        """Wait until the link has carried a chunk. 20 ms of credit makes up for late timers."""
        now = time.monotonic()
        self._free_at = max(self._free_at, now - 0.02) + seconds
        await asyncio.sleep(self._free_at - now)
