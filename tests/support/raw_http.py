"""HTTP clients on plain sockets, for load, slow bodies and other things that httpx hides."""

import asyncio
import json
import resource
import time
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass

from app.units import MIB
from tests.support.background import BackgroundLoop
from tests.support.programs import LOOPBACK, wait_until
from tests.support.service import NDJSON


@dataclass
class Reply:
    """An HTTP response with a JSON body."""

    status: int
    headers: dict
    body: dict


def head(length, destination="partner", **headers):
    """A batch request's head. `_` in a header's name is `-`; a `length` of None is chunked."""
    framing = {"Transfer_Encoding": "chunked"} if length is None else {"Content_Length": length}
    fields = {"Host": LOOPBACK, "Content_Type": NDJSON, **framing, **headers}
    lines = "".join(f"{name.replace('_', '-')}: {value}\r\n" for name, value in fields.items())
    return f"POST /v1/destinations/{destination}/batches HTTP/1.1\r\n{lines}\r\n".encode()


def put_head(path, length, destination="partner", **headers):
    """The head of a request that puts a whole file."""
    batches = f"POST /v1/destinations/{destination}/batches".encode()
    files = f"PUT /v1/destinations/{destination}/files/{path}".encode()
    return head(length, destination, **headers).replace(batches, files)


def request(body, destination="partner", **headers):
    return [head(len(body), destination, **headers), body]


async def read_reply(reader):
    first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
    headers = {name.lower(): value for name, _, value in (line.partition(": ") for line in lines)}
    content = await reader.readexactly(int(headers["content-length"]))
    return Reply(int(first.split()[1]), headers, json.loads(content))


@asynccontextmanager
async def connection(port):
    reader, writer = await asyncio.open_connection(LOOPBACK, port)
    try:
        yield reader, writer
    finally:
        writer.transport.abort()


async def send(writer, parts, pause=0):
    for part in parts:
        for start in range(0, len(part), MIB // 4):
            writer.write(memoryview(part)[start : start + MIB // 4])
            await writer.drain()
        if pause:
            await asyncio.sleep(pause)


class ConcurrentClients:
    """Clients that connect first, then all send at once, and keep their connections open.

    `replies` grows with each response; a client that gets none adds its error.
    """

    def __init__(self, port):
        self.replies = []
        self._port = port
        self._clients = []

    def __enter__(self):
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 65_536), hard))
        self._loop = BackgroundLoop()
        return self

    def __exit__(self, *_):
        self._loop.close()

    def call(self, requests, pause=0):
        """Each request is a list of parts, with `pause` seconds between them."""
        self._loop.call(self._start, requests, pause)

    def wait(self, timeout=120):
        wait_until(lambda: len(self.replies) == len(self._clients), timeout, what="every response")
        assert [reply for reply in self.replies if not isinstance(reply, Reply)] == []
        return self.replies

    def _start(self, requests, pause):
        together = asyncio.Barrier(len(requests))
        self._clients += [
            asyncio.create_task(self._run_client(r, pause, together)) for r in requests
        ]

    async def _run_client(self, parts, pause, together):
        try:
            async with connection(self._port) as (reader, writer):
                await together.wait()
                sending = asyncio.create_task(send(writer, parts, pause))
                sending.add_done_callback(lambda task: task.cancelled() or task.exception())
                self.replies.append(await read_reply(reader))
                await asyncio.Event().wait()
        except (OSError, EOFError) as error:
            self.replies.append(error)


@contextmanager
def probing(service, path="/healthz"):
    """Requests `path` every 10 ms, and yields the growing list of response times in seconds."""
    seconds = []

    async def probe():
        async with connection(service.port) as (reader, writer):
            while True:
                started = time.monotonic()
                writer.write(f"GET {path} HTTP/1.1\r\nHost: {LOOPBACK}\r\n\r\n".encode())
                assert (await read_reply(reader)).status == 200
                seconds.append(time.monotonic() - started)
                await asyncio.sleep(0.01)

    loop = BackgroundLoop()
    try:
        probes = loop.call(lambda: [asyncio.create_task(probe())])
        yield seconds
        assert not probes[0].done(), probes[0].exception()
    finally:
        loop.close()
