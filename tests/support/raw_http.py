"""Thousands of callers on plain sockets, and what a service does meanwhile."""

import asyncio
import json
import re
import resource
import threading
import time
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.support.background import BackgroundLoop
from tests.support.programs import LOOPBACK, wait_until
from tests.support.service import NDJSON

MIB = 2**20


@dataclass
class Reply:
    status: int
    headers: dict
    body: dict


def head(length, destination="partner", **headers):
    """A batch request up to its body. `Content_Type="…"` is that header; no length is chunked."""
    framing = {"Transfer_Encoding": "chunked"} if length is None else {"Content_Length": length}
    fields = {"Host": LOOPBACK, "Content_Type": NDJSON, **framing, **headers}
    lines = "".join(f"{name.replace('_', '-')}: {value}\r\n" for name, value in fields.items())
    return f"POST /v1/destinations/{destination}/batches HTTP/1.1\r\n{lines}\r\n".encode()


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
    """Callers connect first and then all send at once. As pools do, they keep their connections.

    `replies` grows as they are answered; a caller that gets no answer adds its error.
    """

    def __init__(self, port):
        self.replies = []
        self._port = port
        self._callers = []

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
        wait_until(lambda: len(self.replies) == len(self._callers), timeout, what="every answer")
        assert [reply for reply in self.replies if not isinstance(reply, Reply)] == []
        return self.replies

    def _start(self, requests, pause):
        together = asyncio.Barrier(len(requests))
        self._callers += [asyncio.create_task(self._one(r, pause, together)) for r in requests]

    async def _one(self, parts, pause, together):
        try:
            async with connection(self._port) as (reader, writer):
                await together.wait()
                sending = asyncio.create_task(send(writer, parts, pause))
                sending.add_done_callback(lambda task: task.cancelled() or task.exception())
                self.replies.append(await read_reply(reader))
                await asyncio.Event().wait()
        except (OSError, EOFError) as error:
            self.replies.append(error)


def memory(service, field="VmRSS"):
    status = Path(f"/proc/{service.pid}/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+)", status)[1]) * 1024


def peak_memory(service):
    """The kernel's own high-water mark, which misses no spike."""
    return memory(service, "VmHWM")


@contextmanager
def memory_cap(service, above_now):
    """Kills the service, as a container's limit would, if it grows by more than `above_now`."""
    start, done, peaks = memory(service), threading.Event(), []

    def watch():
        while not peaks or not done.is_set():
            done.wait(0.01)
            peaks[:] = [peak_memory(service) - start]
            if peaks[0] > above_now:
                service.process.kill()
                return

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
        assert peaks[0] <= above_now, f"killed at {peaks[0] // MIB} MiB above its idle size"


@contextmanager
def probing(service, path="/healthz"):
    """Gives a list of the seconds that `path` takes to answer, asked again and again."""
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
