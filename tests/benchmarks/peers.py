"""The tools that sftpost is measured against, doing the same work on the same server."""

import json
import subprocess
import time
from functools import partial

import duckdb
import fastavro
import psutil

from tests.benchmarks.rig import Result
from tests.support import sample_records
from tests.support.daemon import Daemon
from tests.support.files import visible_files
from tests.support.programs import LOOPBACK, require, wait_until

_AVRO_TYPES = {bool: "boolean", int: "long", float: "double", str: "string"}


def rclone_config(server, port=None):
    return f"""
[partner]
type = sftp
host = {LOOPBACK}
port = {port or server.port}
user = {server.username}
key_file = {server.client_key.path}
disable_hashcheck = true
set_modtime = false
shell_type = none
"""


def rclone(rig, *words):
    """Runs rclone, in which both `partner:` and `other:` are the server."""
    config = rig.folder / "rclone.conf"
    remote = rclone_config(rig.server)
    config.write_text(remote + remote.replace("[partner]", "[other]"))
    options = ["--config", config, "--log-level", "ERROR"]
    subprocess.run([require("rclone", "rclone"), *options, *words], check=True)


class Gateway(Daemon):
    """rclone serving WebDAV over SFTP: one PUT, and one file, for each batch."""

    def __init__(self, rig, *, compress, port=None):
        super().__init__()
        inbox = f"partner:{rig.empty_folder()}"
        self._remote = "packed:" if compress else inbox
        self._config = rclone_config(rig.server, port)
        self._config += f"[packed]\ntype = compress\nremote = {inbox}\nlevel = 1\n"

    def command(self):
        config = self.write("rclone.conf", self._config)
        serve = ["serve", "webdav", self._remote, "--addr", f"{LOOPBACK}:{self.port}"]
        return [require("rclone", "rclone"), "--config", config, *serve]


def gateway(rig, load, *, compress, port=None):
    bodies = load.bodies()
    with Gateway(rig, compress=compress, port=port) as peer:
        url = f"http://{LOOPBACK}:{peer.port}"
        # It signs in once for each caller, which can take a whole round.
        warm_up = partial(rig.wrk, url, "PUT", "/warm-%d.ndjson", bodies, {}, load.connections, 4)
        wait_until(lambda: warm_up().batches >= load.connections, 120)
        wait_until(lambda: psutil.Process(peer.pid).cpu_percent(0.3) < 5, 120)
        result = rig.wrk(url, "PUT", "/batch-%d.ndjson", bodies, {}, load.connections)
    files = visible_files(rig.folder / "inbox")
    data = [file for file in files if file.name.startswith("batch") and file.suffix != ".json"]
    assert len(data) >= result.batches > 0
    return result


def sftp(rig, command, port=None):
    server = rig.server
    known = rig.folder / "known_hosts"
    known.write_text(f"partner {server.host_key.public}\n")
    options = ["-F", "none", "-oHostKeyAlias=partner", f"-oUserKnownHostsFile={known}"]
    options += ["-i", server.client_key.path, "-P", str(port or server.port)]
    program = [require("sftp", "openssh-client"), "-q", "-b", "-", *options]
    target = f"{server.username}@{LOOPBACK}"
    subprocess.run([*program, target], input=command.encode(), check=True, capture_output=True)


def timed(size, work):
    started = time.perf_counter()
    work()
    return Result(size, time.perf_counter() - started)


def convert_and_put(rig, shape, format_name):
    """DuckDB for Parquet and CSV, fastavro for Avro; then `sftp put`."""
    lines = sample_records.lines(shape)
    source = rig.folder / "input.ndjson"
    source.write_bytes(b"".join(lines))
    made = rig.folder / {"csv": "made.csv.gz"}.get(format_name, f"made.{format_name}")
    inbox = rig.empty_folder()
    schema = _nullable([json.loads(line) for line in lines[:1000]], "record")[1]

    def work():
        if format_name == "avro":
            with source.open("rb") as records, made.open("wb") as file:
                fastavro.writer(file, schema, map(json.loads, records), codec="deflate")
        else:
            options = f"FORMAT {format_name}, COMPRESSION gzip"
            duckdb.sql(f"COPY (FROM read_json('{source}')) TO '{made}' ({options})")
        sftp(rig, f"put {made} {inbox}")

    return rig.check_landed(timed(source.stat().st_size, work), len(lines))


def _nullable(values, name):
    present = [value for value in values if value is not None]
    if isinstance(present[0], dict):
        fields = [
            {"name": key, "type": _nullable([value[key] for value in present], key)}
            for key in present[0]
        ]
        return ["null", {"type": "record", "name": name, "fields": fields}]
    if isinstance(present[0], list):
        items = _nullable([item for value in present for item in value], name)
        return ["null", {"type": "array", "items": items}]
    return ["null", _AVRO_TYPES[type(present[0])]]
