"""A source's server, a receiver that acknowledges at once, and the product between them."""

import asyncio
import json
import os
import time
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from app.config.root import parse
from app.runtime import Runtime
from app.sources.context import Clock
from tests.support.ftp_servers import FTP_SERVERS
from tests.support.openssh import OpenSSH
from tests.support.service import ndjson, run_cli

SERVERS = {"openssh": OpenSSH, **FTP_SERVERS}
ONLY_OPENSSH = pytest.mark.parametrize("server", ["openssh"], indirect=True)
LONG_AGO = 1_600_000_000


def numbered(count, first=0, **more):
    return [{"n": n, **more} for n in range(first, first + count)]


async def until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {condition}"
        await asyncio.sleep(0.01)
    return result


async def polls(source, count=3):
    """Waits until the source has listed its server that many more times."""
    for _ in range(count):
        await until(lambda before=source.status.last_poll: source.status.last_poll != before)


class SkippingClock(Clock):
    """Skips all but 20 ms of each sleep, so that back-offs take no time."""

    skipped = 0.0

    def monotonic(self):
        return super().monotonic() + self.skipped

    async def sleep(self, seconds, wake=None):
        await super().sleep(seconds and min(seconds, 0.02), wake)
        self.skipped += max(0, (seconds or 0) - 0.02)


class Rig:
    """Runs a source from `server` to `receiver`. `folder` is the local path of `remote`."""

    def __init__(self, server, receiver, scratch):
        self.server = server
        self.receiver = receiver
        self.scratch = scratch
        self.clock = Clock()
        self.folder = server.directory / scratch.name
        self.remote = f"{server.remote_directory}/{scratch.name}"
        self.folder.mkdir()
        self.folder.chmod(0o777)
        self.destination = {"id": "out", "type": "http", "url": receiver.url, "retryForSecs": 0}

    @property
    def records(self):
        return [record for post in list(self.receiver.posts) for record in post.records]

    @property
    def left(self):
        """The files that are on the server."""
        found = (path for path in self.folder.rglob("*") if not path.is_dir())
        return sorted(str(path.relative_to(self.folder)) for path in found)

    def put(self, name, content, modified=LONG_AGO):
        """Makes a file appear whole. `content` is bytes, text or a list of records."""
        path, draft = self.folder / name, self.folder / ".draft.tmp"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.parent.chmod(0o777)
        draft.write_bytes(_bytes(content))
        if modified:
            os.utime(draft, (modified, modified))
        return draft.replace(path)

    def append(self, name, content):
        with (self.folder / name).open("ab") as file:
            file.write(_bytes(content))

    def config(self, **settings):
        usual = {
            "id": "in",
            "directory": None,
            "paths": [self.remote],
            "format": "ndjson",
            "destination": "out",
            "minimumAgeSecs": 0,
            "pollIntervalSecs": 0.02,
        }
        return {
            "destinations": [self.destination],
            "sources": [self.server.settings(**usual | settings)],
            "stateDir": str(self.scratch / "state"),
        }

    async def pull(self, **settings):
        """One run in this process. Gives the run's summary and its lists, as one object."""
        async with Runtime(
            parse(self.config(**settings)), polling=False, clock=self.clock
        ) as runtime:
            source = runtime.sources["in"]
            run = source.new_run("pull")
            await source.run_once(run)
            return report(source, run.summary)

    @asynccontextmanager
    async def serving(self, **settings):
        async with Runtime(parse(self.config(**settings)), clock=self.clock) as runtime:
            yield runtime.sources["in"]

    def config_file(self, **settings):
        path = self.scratch / "config.json"
        path.write_text(json.dumps(self.config(**settings)))
        return path

    def command(self, *words, **settings):
        return run_cli(*words, "--config", self.config_file(**settings))


def report(source, summary):
    details = source.history.details(summary, 10_000)
    errors = {file.path.rpartition("/")[2]: file.error for file in details.files if file.error}
    return SimpleNamespace(**vars(summary), **vars(details), errors=errors)


def _bytes(content):
    if isinstance(content, list):
        return ndjson(content)
    return content.encode() if isinstance(content, str) else content
