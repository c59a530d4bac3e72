"""The real product, from the ASGI front to `SftpSession`, on a simulated server."""

import asyncio
import json
import logging
import random
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace
from urllib.parse import quote

import pytest

from app.api.middleware import RequestMiddleware
from app.config.root import parse
from app.destination.factory import build_destination
from app.runtime import Runtime
from tests.simulation.database import simulated_journal
from tests.simulation.disk import DIRECTORY, wall_clock
from tests.simulation.metrics import LazyMetrics
from tests.simulation.server import Server
from tests.simulation.virtual_time import now

PASSWORD = "SIMULATED_PASSWORD"
API_KEY = "SIMULATED_API_KEY"
SECRETS = {PASSWORD: "first-password", API_KEY: "the-partners-api-key", "A": "a", "B": "b"}
_PRUNE_SECS = 30
"""Instead of 5, as no journal here fills up, and idle pruning took a third of a tier's time."""

ACCOUNT = {
    "type": "sftp",
    "host": "sftp.example.com",
    "username": "acme",
    "password": PASSWORD,
    "hostKey": "SHA256:" + "A" * 43,
}
_DESTINATION = {
    "id": "partner",
    **ACCOUNT,
    "directory": DIRECTORY,
    "prefix": "",
    "compression": "none",
}


def ndjson(records):
    return b"".join(json.dumps(record).encode() + b"\n" for record in records)


def under(prefix, **fields):
    return {"__destination": {"prefix": prefix}, **fields}


@dataclass
class Reply:
    """`status` is None if the caller hung up before there was an answer."""

    sent: float
    seconds: float = 0
    status: int | None = None
    headers: dict = field(default_factory=dict)
    body: dict = field(default_factory=dict)

    def paths(self, member="files"):
        return [f"{DIRECTORY}/{file['path']}" for file in self.body.get(member, ())]


def configuration(settings, top=None):
    return parse({"destinations": [_DESTINATION | settings], **(top or {})})


class Surroundings(logging.Handler):
    """Gives the product its credentials and the simulated clock, and takes its logs."""

    def __init__(self):
        super().__init__()
        self.logs = []
        self.bugs = []

    @contextmanager
    def installed(self):
        asyncio.get_running_loop().set_exception_handler(lambda _, what: self.bugs.append(what))
        with pytest.MonkeyPatch.context() as change:
            for name, value in SECRETS.items():
                change.setenv(name, value)
            change.setattr(logging.getLogger("sftpost"), "handlers", [self])
            change.setattr(logging.getLogger("sftpost"), "propagate", False)
            change.setattr("app.delivery.server.orphans.time", SimpleNamespace(time=wall_clock))
            change.setattr("app.runtime.Metrics", LazyMetrics)
            change.setattr("app.journal.pruning._LONGEST_PAUSE", _PRUNE_SECS)
            yield self

    def emit(self, record):
        line = {"message": record.getMessage(), **record.fields}
        (self.bugs if record.levelno >= logging.ERROR else self.logs).append(line)

    async def check_clean_end(self):
        await asyncio.sleep(0.1)
        assert not self.bugs, self.bugs
        assert asyncio.all_tasks() == {asyncio.current_task()}, "a task was left running"


class Service:
    """One sftpost with one destination, and the requests that a client can send to it.

    `shrink` sets the destination's settings, by their Python names, below their allowed ranges,
    so that small batches meet the limits.
    """

    def __init__(self, server, shrink):
        self.server = server
        self._shrink = shrink or {}

    def build_runtime(self, config, open_journal):
        self.runtime = Runtime(config, build_destination=self._build, open_journal=open_journal)
        self._front = RequestMiddleware(config, self.runtime.destinations, None)
        return self.runtime

    def metric(self, name, **labels):
        return self.runtime.metrics.total(name, **labels)

    def start(self, *args, **options):
        return asyncio.create_task(self.post(*args, **options))

    async def put(self, name, body, **options):
        """Sends a whole file without a length, so that even a small one is uploaded as it comes."""
        chunked = {"content_length": None, "transfer_encoding": "chunked"}
        return await self.post(body, route=f"PUT files/{name}", **chunked | options)

    async def post(
        self, body, *, wait=0, hang_up_after=None, parts=1, pause=0, route="POST batches", **headers
    ):
        """Sends records or bytes, in `parts` with a `pause` before each. `x_a` is header `X-A`."""
        body = ndjson(body) if isinstance(body, list) else body
        usual = {"content_type": "application/x-ndjson", "content_length": len(body)}
        headers = usual | {"prefer": None if wait is None else f"wait={wait}"} | headers
        method, path = route.replace(" ", " /v1/destinations/partner/", 1).split(" ", 1)
        scope = {
            "type": "http",
            "method": method,
            "path": path,
            "raw_path": quote(path).encode(),
            "headers": [
                (name.replace("_", "-").encode(), str(value).encode())
                for name, value in headers.items()
                if value is not None
            ],
        }
        reply, messages = Reply(now()), []
        caller = _Caller(body, parts, pause, hang_up_after)

        async def send(message):
            messages.append(message)

        await self._front(scope, caller.receive, send)
        reply.seconds = now() - reply.sent
        assert len(messages) == 2 or (not messages and caller.left), "not exactly one answer"
        if messages:
            reply.status = messages[0]["status"]
            reply.headers = {k.decode(): v.decode() for k, v in messages[0]["headers"]}
            reply.body = json.loads(messages[1]["body"])
        return reply

    def _build(self, settings, metrics, spool, queues):
        self.settings = settings = settings.model_copy(update=self._shrink)

        async def open_session(settings, observer):
            return await self.server.dial(settings.stall_after_secs, observer)

        self.destination = build_destination(
            settings, metrics, spool, queues, offload=_offload, open_session=open_session
        )
        self.ingest = getattr(self.destination, "_ingest", None)
        return self.destination


class World(Service):
    """`async with World(retryForSecs=5) as world:`, on virtual time. `top` is the top level."""

    def __init__(self, server=None, *, top=None, shrink=None, **settings):
        super().__init__(server or Server(), shrink)
        self._surroundings = Surroundings()
        self.logs, self.bugs = self._surroundings.logs, self._surroundings.bugs
        self._document = settings, top
        self._stack = AsyncExitStack()

    async def __aenter__(self):
        self._stack.enter_context(self._surroundings.installed())
        runtime = self.build_runtime(configuration(*self._document), simulated_journal)
        await self._stack.enter_async_context(runtime)
        return self

    async def __aexit__(self, kind, *_):
        await self._stack.aclose()
        if kind is None:
            await self._surroundings.check_clean_end()
            assert self.destination.buffer_bytes == 0, "the buffer did not return to zero"

    def records(self):
        """Of the delivered files, which must be plain NDJSON."""
        files = self.server.delivered().values()
        return [json.loads(line) for file in files for line in file.data.splitlines()]


class _Caller:
    def __init__(self, body, parts, pause, hang_up_after):
        size = len(body) // parts + 1
        self._parts = [(now() + (n + 1) * pause, body[n * size :][:size]) for n in range(parts)]
        self._leaves = None if hang_up_after is None else now() + hang_up_after
        self.left = False

    async def receive(self):
        if self._parts and (self._leaves is None or self._parts[0][0] <= self._leaves):
            await asyncio.sleep(self._parts[0][0] - now())
            _, part = self._parts.pop(0)
            return {"type": "http.request", "body": part, "more_body": bool(self._parts)}
        if self._leaves is None:
            await asyncio.Future()
        await asyncio.sleep(self._leaves - now())
        self.left = True
        return {"type": "http.disconnect"}


async def _offload(work):
    """Takes a moment, as a thread would, in which anything else may happen."""
    await asyncio.sleep(random.choice([0, 0.001, 0.02]))
    return work()
