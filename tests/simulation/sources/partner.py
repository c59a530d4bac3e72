"""The partner, who writes the files that the source reads, and keeps a list of them."""

import asyncio
import posixpath
from dataclasses import dataclass, field

from tests.simulation.disk import File
from tests.simulation.sources.machine import OUTBOX
from tests.simulation.virtual_time import now
from tests.simulation.world import API_KEY, SECRETS, ndjson, under

CONTROL_FOLDER = f"{OUTBOX}/ctl"
LONGEST_WAIT = 700
"""Seconds without a fault within which a file must have arrived."""
_FIRST = "-first."
"""In the name of the first of a load's two files."""
_HEADER = b"id,padding\n"
_BAD_ROWS = {"ndjson": b'{"id": "bad\n', "csv": b"bad,row,with,more,cells\n"}


@dataclass
class Action:
    """One thing that the partner does, `after` so many seconds.

    kind      `upload` a new file; `replace` one; `append` to one; upload one that ends in a `bad`
              row, and later its correction; upload the content of one `again`, or as a `copy`
              under a new name; `rotate` a log by renaming it, or `truncate` it after copying it
    file      which of the files, counted from the newest
    waits     whether it first waits until all that it has uploaded has arrived
    in_place  whether it writes under the final name, in two parts
    """

    kind: str
    records: int = 6
    after: float = 0
    file: int = 0
    waits: bool = False
    in_place: bool = False


@dataclass(eq=False)
class Upload:
    """One version of a file, or in mode `tail` the lines of one write."""

    path: str
    ids: list[str]
    data: bytes
    time: float = field(default_factory=now)
    is_bad: bool = False
    """Whether it, or another file of its load, ends in a bad row."""
    replaced_by: "Upload | None" = None


class Partner:
    """`has_arrived()` says whether the destination's server has all that is due."""

    def __init__(self, machine, schedule, uploads, has_arrived):
        self._machine, self._server, self._schedule = machine, machine.partner_server, schedule
        self._uploads, self._has_arrived = uploads, has_arrived
        self._format = "csv" if schedule.source["format"] == "csv" else "ndjson"
        self._latest = {}  # by path
        self._records = self._names = 0

    async def act(self):
        for action in self._schedule.actions:
            if action.waits:
                await self._wait_for_arrival()
            await asyncio.sleep(action.after)
            if self._schedule.mode == "tail":
                await self._write_log(action)
            else:
                await self._write_file(action)

    async def _wait_for_arrival(self):
        started = now()
        while not self._has_arrived():
            calm = max(started, self._machine.last_trouble())
            if now() > calm + LONGEST_WAIT:
                return  # the checker reports what is missing
            await asyncio.sleep(max(0.5, calm - now()))

    async def _write_file(self, action):
        paths = [path for path in reversed(self._latest) if _FIRST not in path]
        old = self._latest[paths[action.file % len(paths)]] if paths else None
        path, ids = self._new_path(), self._new_ids(action.records)
        match action.kind if old or action.kind == "bad" else "upload":
            case "replace":
                path = old.path
            case "append":
                path, ids = old.path, old.ids + ids
            case "again":
                path, ids = old.path, old.ids
            case "copy":
                ids = old.ids
        is_bad = action.kind == "bad"
        if self._schedule.mode == "loads" and action.kind in ("upload", "bad") and action.file:
            await self._upload(_first_of(path), self._new_ids(action.records), action, is_bad)
        await self._upload(path, ids, action, is_bad)
        self._name_in_control_file(path)
        if is_bad:
            await asyncio.sleep(action.after + 8)
            if action.file < 2:  # otherwise it is not corrected
                await self._upload(path, ids, action)
                self._name_in_control_file(path)

    async def _upload(self, path, ids, action, is_bad=False):
        """Of the files of a bad load, only the last has the bad row."""
        data = self._encode(ids, is_first=True)
        data += _BAD_ROWS[self._format] * (is_bad and _FIRST not in path)
        if old := self._latest.get(path):
            await asyncio.sleep(old.time + 1.5 - now())  # or size and time could both be the same
        upload = self._note(Upload(path, ids, data, is_bad=is_bad))
        if not is_bad and (first := self._latest.get(_first_of(path))) and first.is_bad:
            self._note(Upload(first.path, first.ids, first.data))  # its load is good now
        if action.in_place:
            self._server.folders.setdefault(posixpath.dirname(path), 0)
            await self._write_in_two_parts(self._server.open(path, exclusive=False), data)
        else:
            self._server.plant(path, data)
        return upload

    def _note(self, upload):
        if old := self._latest.pop(upload.path, None):
            old.replaced_by = upload
        self._uploads.append(upload)
        self._latest[upload.path] = upload
        return upload

    def _name_in_control_file(self, path):
        if self._schedule.mode == "loads":
            stem = path.removeprefix(f"{OUTBOX}/").partition(".")[0]
            lines = f"uploadFilename={stem}*\nuserAPIKey={SECRETS[API_KEY]}\n"
            lines += "runTaskJob=daily\ntargetTableName=rows\n"
            self._server.plant(f"{CONTROL_FOLDER}/{stem[-3:]}.ctl", lines.encode())

    async def _write_log(self, action):
        server, path = self._server, f"{OUTBOX}/app.log"
        if action.kind in ("rotate", "truncate") and path in server.files:
            count = sum(name.startswith(f"{path}.") for name in server.files)
            for number in range(count, 0, -1):
                server.rename(f"{path}.{number}", f"{path}.{number + 1}")
            log = server.files[path]
            if action.kind == "rotate":
                server.rename(path, f"{path}.1")
            else:
                server.files[f"{path}.1"] = File(log.modified, bytearray(log.data))
                log.data.clear()
            await asyncio.sleep(1)  # the order of rotated files shows only in their times
        log = server.files.get(path) or server.open(path, exclusive=True)
        ids = self._new_ids(action.records)
        self._uploads.append(upload := Upload(path, ids, self._encode(ids, is_first=not log.data)))
        if action.in_place:
            await self._write_in_two_parts(log, upload.data)
        else:
            server.write(log, upload.data, len(log.data))

    async def _write_in_two_parts(self, file, data):
        self._server.write(file, data[: len(data) // 2], len(file.data))
        await asyncio.sleep(0.4)
        self._server.write(file, data[len(data) // 2 :], len(file.data))

    def _new_path(self):
        self._names += 1
        return f"{OUTBOX}/{'sub/' * (self._names % 3 == 0)}f{self._names:02}.{self._format}"

    def _new_ids(self, count):
        self._records += count
        return [f"r{number:04}" for number in range(self._records - count, self._records)]

    def _encode(self, ids, *, is_first):
        records = list(map(record_of, ids))
        if self._format == "ndjson":
            if self._schedule.source.get("recordPrefixes"):
                records = [under("own/", **r) if r["id"][-1] in "147" else r for r in records]
            return ndjson(records)
        return _HEADER * is_first + "".join(f"{r['id']},{r['padding']}\n" for r in records).encode()


def _first_of(path):
    return path.replace(".", _FIRST)


def record_of(id_):
    """All have one size, so that a file's size says little about its content."""
    return {"id": id_, "padding": id_ * 12}
