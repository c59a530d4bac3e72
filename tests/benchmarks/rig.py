"""OpenSSH writing to tmpfs, the load generator, and the check that what was acknowledged landed."""

import json
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import duckdb
import fastavro
import psutil

from tests.support.files import read_bytes, visible_files
from tests.support.openssh import OpenSSH
from tests.support.programs import require
from tests.support.service import Service

SCRIPT = Path(__file__).with_name("cycle.lua")
TOKEN = "benchmark-token"


@dataclass
class Result:
    input_bytes: int
    seconds: float
    batches: int = 1
    median_secs: float = 0
    bytes_per_record: float = 0
    peak_mib: float = 0

    @property
    def rate(self):
        """MB of input a second."""
        return self.input_bytes / self.seconds / 1e6


@dataclass
class Rig:
    server: OpenSSH
    folder: Path
    seconds: int
    megabytes: int
    deliveries: int

    def empty_folder(self, name="inbox"):
        shutil.rmtree(self.folder / name, ignore_errors=True)
        (self.folder / name).mkdir()
        return self.folder / name

    def destination(self, name="partner", **settings):
        return {
            "id": name,
            **self.server.settings(directory=str(self.folder / "inbox"), **settings),
        }

    def service(self, *, tokens=False, database=None, destinations=1, **settings):
        self.empty_folder()
        names = ["partner", *(f"partner-{n}" for n in range(1, destinations))]
        config = {"destinations": [self.destination(name, **settings) for name in names]}
        if tokens:
            config["tokens"] = [{"name": "bench", "token": "TOKEN"}]
        config |= {"database": "DATABASE"} if database else {}
        return Service(config, env={"TOKEN": TOKEN, "DATABASE": database or ""})

    def wrk(self, url, method, path, bodies, headers, connections, seconds=None):
        file = self.folder / "bodies"
        file.write_bytes(b"".join(b"%d\n%b" % (len(body), body) for body in bodies))
        command = [require("wrk", "wrk"), "-t1", f"-c{connections}", "--timeout", "120"]
        # Unfinished requests do not count, so a run must be long beside what is in flight.
        stretch = 4 if connections * len(bodies[0]) > 10**8 else 1
        command += ["-d", str(stretch * (seconds or self.seconds)), "-s", SCRIPT]
        command += [f"--header={name}: {value}" for name, value in headers.items()]
        output = subprocess.check_output([*command, url, "--", file, method, path], text=True)
        summary = json.loads(output.splitlines()[-1])
        assert not summary["broken"], output
        batches = summary["answers"] - summary["refused"]
        size = batches * sum(map(len, bodies)) // len(bodies)
        return Result(size, summary["seconds"], batches, summary["median"])

    def check_landed(self, result, records):
        """At least the acknowledged records must be there; `wrk` leaves some unanswered."""
        assert records, "nothing was acknowledged"
        files = visible_files(self.folder / "inbox")
        landed = count_records(files)
        assert landed >= records, f"{records} records were acknowledged, and {landed} landed"
        result.bytes_per_record = sum(file.stat().st_size for file in files) / landed
        return result


@contextmanager
def start_rig(seconds, megabytes, deliveries):
    memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    with OpenSSH() as server, tempfile.TemporaryDirectory(dir=memory) as folder:
        yield Rig(server, Path(folder), seconds, megabytes, deliveries)


def count_records(files):
    kinds = files[0].suffixes
    if ".parquet" in kinds:
        return duckdb.read_parquet(list(map(str, files))).count("*").fetchall()[0][0]
    if ".avro" in kinds:
        return sum(map(_count_avro, files))
    other_lines = 2 if ".json" in kinds else 1 if ".csv" in kinds else 0
    return sum(read_bytes(file).count(b"\n") - other_lines for file in files)


def _count_avro(path):
    with path.open("rb") as file:
        return sum(block.num_records for block in fastavro.block_reader(file))


def peak_mib(pid):
    status = Path(f"/proc/{pid}/status")
    if not status.exists():
        return psutil.Process(pid).memory_info().rss / 2**20
    return int(status.read_text().partition("VmHWM:")[2].split()[0]) / 1024
