"""A source runs on the clock, the file system and the sink that it is given, and on no others."""

import asyncio
import json
from contextlib import aclosing, asynccontextmanager, closing
from itertools import pairwise

from app.config.root import parse
from app.errors import Cause, ConnectionLostError
from app.metrics import Metrics
from app.receipts import FileShare, Outcome, Receipt
from app.remote.filesystem import DirEntry, EntryType
from app.sources.context import Clock
from app.sources.source import build_sources
from app.state.sqlite import StateDatabase

START = 1_600_000_000


class ManualClock(Clock):
    """Moves only when the source sleeps."""

    def __init__(self):
        self.now = START

    def time(self):
        return self.now

    monotonic = time

    async def sleep(self, seconds, wake=None):
        self.now += seconds
        await asyncio.sleep(0)


class MemoryFolder:
    """One folder of files that were all written at `START`."""

    def __init__(self, clock, files, down=False):
        self.clock, self.files, self.down = clock, files, down
        self.connected_at = []

    async def connect(self):
        self.connected_at.append(self.clock.now)
        if self.down:
            raise ConnectionLostError("the server is down", Cause.CONNECTION)

    async def identity(self, folder):
        return folder

    async def entries(self, folder):
        return [
            DirEntry(name, EntryType.FILE, len(data), START) for name, data in self.files.items()
        ]

    async def stat(self, path):
        return DirEntry(path, EntryType.FILE, len(self.files[path]), START)

    async def read(self, path, start, end):
        yield self.files[path][start:end]

    async def aclose(self):
        pass


class MemorySink:
    needs_originals = False
    max_error_count = 0
    default_prefix = staticmethod(lambda _: "")

    def __init__(self):
        self.records = []

    async def submit(self, batch, series=None, key=None):
        [records] = batch.groups.values()
        lines = [line for block in records.json_lines(batch.rejects) for line in block.values()]
        self.records += map(json.loads, lines)
        receipt = Receipt(series)
        receipt.settle(Outcome(files=[FileShare("out", len(lines), 0, "")]))
        return receipt

    def release_key(self, key):
        pass

    def flush(self):
        pass


@asynccontextmanager
async def source_on(folder, sink, state_dir):
    account = {"type": "ftp", "host": "ftp.example.com", "username": "anonymous"}
    reading = {"paths": ["*.json"], "format": "ndjson", "minimumAgeSecs": 600}
    config = parse(
        {
            "destinations": [{"id": "out", "type": "http", "url": "https://example.com"}],
            "sources": [{"id": "in", "destination": "out", **account, **reading}],
        }
    )
    with closing(StateDatabase(state_dir)) as database:
        sources = build_sources(
            config, {"out": sink}, database, Metrics(), folder.clock, lambda _: folder
        )
        async with aclosing(sources["in"]) as source:
            yield source


async def pull(folder, sink, state_dir):
    async with source_on(folder, sink, state_dir) as source:
        run = source.new_run("pull")
        await source.run_once(run)
        return run.summary


async def test_a_run_waits_for_the_minimum_age_and_reads_each_file_once(tmp_path):
    clock, sink = ManualClock(), MemorySink()
    folder = MemoryFolder(clock, {"b.json": b'{"n":2}\n', "a.json": b'{"n":1}\n', "c.txt": b"x"})
    assert [(await pull(folder, sink, tmp_path)).files_read for _ in range(2)] == [2, 0]
    assert (sink.records, clock.now - START) == ([{"n": 1}, {"n": 2}], 600)


async def test_a_run_tries_a_server_five_times_with_a_doubling_delay(tmp_path):
    folder = MemoryFolder(ManualClock(), {}, down=True)
    assert (await pull(folder, MemorySink(), tmp_path)).error == "the server is down"
    delays = [later - earlier for earlier, later in pairwise(folder.connected_at)]
    for delay, longest in zip(delays, [0.25, 0.5, 1, 2], strict=True):
        assert longest / 2 <= delay <= longest
