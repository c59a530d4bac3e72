"""`pull`, `schema`, `check`, and the service's routes and metrics."""

import json
import os
import pty
import signal
import time
from contextlib import suppress
from decimal import Decimal
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from app.config.root import parse
from app.sources.inspection import sample
from tests.integration.sources.rig import SkippingClock, numbered
from tests.support.programs import child_process, free_port, wait_until
from tests.support.receiver import Response
from tests.support.service import SFTPOST, product_environment, run_cli

pytestmark = pytest.mark.slow


def test_pull_reports_skips_what_was_read_and_reads_it_again_on_request(rig):
    rig.put("bad\x1b[2J", '{"n":"private"')
    rig.put("good", numbered(2))
    first, second = rig.command("pull", "in"), rig.command("pull", "in")
    assert (first.returncode, second.returncode, rig.records) == (1, 0, numbered(2))
    assert first.stdout.startswith("in: 2 records from 1 file, 1 record rejected, 1 file failed")
    assert first.stderr.startswith(f"sftpost: {rig.remote}/bad\\x1b[2J: line 1: ")
    assert "1 file failed in earlier runs" in second.stderr
    rig.command("pull", "in", "--again")
    assert rig.records == numbered(2) * 2


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGHUP])
def test_pull_shows_a_bar_on_a_terminal_and_repeats_nothing_after_a_signal(rig, stop, request):
    records = numbered(10_000, pad="x" * 1000)
    rig.put("a", records)
    rig.receiver.usual = lambda _: time.sleep(0.2) or Response()
    command = [*SFTPOST, "pull", "in", "--config", rig.config_file(readAheadBytes="1 MiB")]
    ours, theirs = pty.openpty()
    environment = product_environment({"TERM": "xterm", "COLUMNS": "120"})
    # Under nohup, the child would inherit that SIGHUP is ignored.
    request.addfinalizer(partial(signal.signal, stop, signal.signal(stop, signal.SIG_DFL)))
    with child_process(command, stderr=theirs, env=environment) as process:
        os.close(theirs)
        shown = b""
        while b"records" not in shown:
            shown += os.read(ours, 4096)
        process.send_signal(stop)
        with suppress(OSError):
            while more := os.read(ours, 4096):
                shown += more
        os.close(ours)
        assert (process.wait(60), b"stopped" in shown, b"%" in shown) == (1, True, True)
    rig.receiver.usual = lambda _: Response()
    assert rig.command("pull", "in").returncode == 0
    assert rig.records == records


def test_pull_names_the_sources_that_there_are(rig):
    result = rig.command("pull", "other")
    assert (result.returncode, result.stderr[-14:]) == (2, "there are: in\n")


async def test_a_pull_gives_up_on_a_lost_server_and_on_a_destination_that_needs_a_person(rig):
    rig.clock = SkippingClock()
    rig.put("a", numbered(1))
    rig.receiver.usual = lambda _: Response(401)
    assert "the destination failed" in (await rig.pull()).error
    assert "refused" in (await rig.pull(port=free_port())).error


async def test_what_schema_prints_can_be_pasted(rig):
    header = "id,zip,price,paid,day,at,no: #1,mixed,empty,long\n"
    rig.put("a.csv", header + "1,08010,2,true,2027-01-03,2027-01-03T04:05:06Z,x,1,,1\n")
    rig.put("b.csv", header + f"-2,10115,2.50,FALSE,,2027-01-03 04:05:06,é,2027-13-45,,{10**30}\n")
    rig.put("c.csv", "id,zip\n3,08010\n4,5,6\n")
    result = rig.command("schema", "in", format="csv")
    assert f"left out 1 bad record, the first in {rig.remote}/c.csv, line 3" in result.stderr
    (rig.folder / "c.csv").unlink()
    columns = yaml.safe_load(result.stdout)["columns"]
    types = "int64 string float64 bool date timestamp string string string string"
    expected = zip(header.strip().split(","), types.split(), strict=True)
    assert [(column["name"], column["type"]) for column in columns] == list(expected)
    assert not (rig.scratch / "state").exists()
    assert (await rig.pull(format="csv", columns=columns)).records == 2


@pytest.mark.parametrize("kind", ["ndjson", "parquet"])
async def test_schema_keeps_the_types_that_files_have(rig, kind):
    rows = [{"n": 1, "text": "1", "in": {"a": [1]}, "x": 1.5}]
    expected = {"n": "int64", "text": "string", "in": "json", "x": "float64"}
    rig.put("a", rows)
    if kind == "parquet":
        table = pa.Table.from_pylist([rows[0] | {"price": Decimal("1.10"), "raw": b"\xff"}])
        pq.write_table(table, rig.folder / "a")
        expected |= {"price": "decimal(3,2)", "raw": "bytes"}
    assert (await sample(parse(rig.config(format=kind)).sources[0])).columns == expected


def test_check_proves_each_source(rig):
    rig.put("a", numbered(1))
    config = rig.config()
    config["sources"] += rig.config(id="lost", paths=[f"{rig.remote}/absent"])["sources"]
    (path := rig.scratch / "both.json").write_text(json.dumps(config))
    result = run_cli("check", "--config", path)
    good, bad = result.stdout.splitlines()[-2:]
    assert (result.returncode, good) == (1, "ok    source in: signed in, and 1 file matches")
    assert bad.startswith(f"FAIL  source lost: {rig.remote}/absent does not exist")


def test_runs_on_request_with_status_metrics_and_tokens(rig, start_service):
    rig.put("bad", '{"n":1}\n{"secret-name":"secret-value"}\n')
    rig.put("good", numbered(3))
    columns = [{"name": "n", "type": "int64"}]
    tokens = [
        {"name": "operator", "token": "OPERATOR", "sources": ["in"]},
        {"name": "poster", "token": "POSTER", "destinations": ["out"]},
    ]
    config = rig.config(mode="once", columns=columns) | {"tokens": tokens}
    service = start_service(config, env={"OPERATOR": "o" * 32, "POSTER": "p" * 32})
    client, poster = service.client, {"Authorization": "Bearer " + "p" * 32}
    assert client.get("/v1/sources").status_code == 401
    assert client.get("/v1/sources", headers=poster).json() == {"sources": []}
    assert client.post("/v1/sources/in/runs", headers=poster).status_code == 403
    client.headers["Authorization"] = "Bearer " + "o" * 32
    wrong = ("other/runs", "in/runs/9", "in/runs?limit=0", f"in/runs/{10**30}")
    assert [client.get(f"/v1/sources/{path}").status_code for path in wrong] == [404, 404, 400, 400]
    wait_until(lambda: service.metric("sftpost_source_up", source="in"))
    assert (rig.records, service.metric("sftpost_source_files_total")) == ([], 0)

    started = client.post("/v1/sources/in/runs")
    assert (started.status_code, started.json()["state"]) == (202, "running")
    wait_until(lambda: client.get(started.headers["Location"]).json()["finished"])
    [run] = client.get("/v1/sources/in/runs").json()["runs"]
    assert (run["state"], run["records"], rig.records) == ("failed", 3, numbered(3))
    assert [(file["state"], file["records"]) for file in run["files"]] == [
        ("failed", 0),
        ("read", 3),
    ]
    assert [(row["file"], row["line"]) for row in run["rejected"]] == [(f"{rig.remote}/bad", 2)]
    assert client.get(started.headers["Location"] + "?skip=1").json()["files"] == run["files"][1:]

    [status] = client.get("/v1/sources").json()["sources"]
    assert (status["up"], status["failedFiles"], status["lastRun"]["id"]) == (True, 1, run["id"])
    outcomes = [service.metric("sftpost_source_files_total", outcome=o) for o in ("read", "failed")]
    assert (outcomes, service.metric("sftpost_source_records_total")) == ([1, 1], 3)
    assert service.metric("sftpost_source_pending_bytes") == 0
    assert service.metric("sftpost_source_last_poll_timestamp_seconds") > 1e9
    assert "is not a declared column" in service.logs
    assert "secret-" not in service.logs
