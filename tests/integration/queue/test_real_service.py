"""Real processes with a queue: kill -9, the commands, sources, encryption and the manual."""

import hashlib
import itertools
import json
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from zoneinfo import ZoneInfo

import duckdb
import pytest
import yaml

from app.config.root import parse
from app.units import MIB
from tests.support.files import read_records, visible_files
from tests.support.manual import example, recipes
from tests.support.memory import memory_cap
from tests.support.programs import require, wait_until
from tests.support.queues import YEARLY, contents_by_path, numbered
from tests.support.service import SFTPOST, ndjson, product_environment, run_cli

pytestmark = pytest.mark.slow


def deliver(service, destination="partner"):
    service.client.post(f"/v1/destinations/{destination}/flush").raise_for_status()
    wait_until(lambda: not service.metric("sftpost_queue_deliveries"), 120, what="an empty queue")


@pytest.fixture
def config(openssh, tmp_path):
    def make(on=None, **settings):
        destination = openssh.settings(
            **{"id": "partner", "prefix": "", "queue": YEARLY} | settings
        )
        return {"destinations": [destination], **(on or {"stateDir": tmp_path / "state"})}

    return make


def test_what_three_killed_replicas_took_becomes_one_file(
    config, journal_settings, start_service, openssh
):
    layout = {
        "format": "csv",
        "fileName": "day{seq:03}.csv",
        "columns": [{"name": "n", "type": "int64"}, {"name": "amount", "type": "decimal(9,2)"}],
        "trailer": "T,{seq},{records},{sum.amount}\n",
        "controlFile": {"name": "{stem}.done", "text": "{name} {records} {sha256}"},
    }
    with ThreadPoolExecutor() as threads:
        tier = list(threads.map(start_service, [config(journal_settings, **layout)] * 3))
    for start, replica in zip(range(0, 600, 10), itertools.cycle(tier), strict=False):
        assert replica.post(numbered(start, start + 10, amount="0.25")).status_code == 202
    for replica in tier:
        replica.kill()
    assert visible_files(openssh.directory) == []
    tier[0].start()
    deliver(tier[0])
    lines = ["n,amount", *(f"{n},0.25" for n in range(600)), "T,1,600,150.00", ""]
    content = "\r\n".join(lines).encode()
    control = f"day001.csv 600 {hashlib.sha256(content).hexdigest()}".encode()
    assert contents_by_path(openssh.directory) == {"day001.csv": content, "day001.done": control}


def test_a_runs_memory_does_not_grow_with_it(config, start_service, openssh):
    service = start_service(config(format="csv", fileName="day.csv"))
    body = ndjson(numbered(0, 1000, text="x" * 4000))
    with memory_cap(service, 150 * MIB):
        for _ in range(75):
            assert service.post(body).status_code == 202
        deliver(service)
    assert (openssh.directory / "day.csv").stat().st_size > 300e6
    (openssh.directory / "day.csv").unlink()


def test_send_and_put_say_queued_and_the_commands_manage_the_queue(
    config, start_service, openssh, tmp_path
):
    both = config(fileName="day.ndjson")
    both["destinations"].append(openssh.settings(id="files", format="file", queue=YEARLY))
    service, path = start_service(both), tmp_path / "in.ndjson"
    path.write_bytes(ndjson(numbered(0, 3000)))

    def command(*words):
        result = run_cli(*words, "--url", service.url)
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout

    due = service.client.get("/v1/queues").json()["queues"][0]["nextRun"]
    assert (
        command("send", "partner", path, "--batch-size", "1KiB")
        == f"3,000 records queued for {due}\n"
    )
    put = re.fullmatch(
        rf"1 file queued for {due}\n  in.ndjson \(delivery (\w+)\)\n", command("put", "files", path)
    )
    assert re.search(
        rf"\nfiles +1 +{path.stat().st_size:,} +0:00:\d\d +{due[:19]} +-\npartner", command("queue")
    )
    assert re.search("state +cancelled", command("deliveries", put[1], "--cancel"))
    assert (
        json.loads(command("queue", "partner", "--flush", "--json"))["queues"][0]["stuckFiles"] == 0
    )
    wait_until(lambda: not service.metric("sftpost_queue_deliveries"))
    assert contents_by_path(openssh.directory) == {"day.ndjson": path.read_bytes()}

    path.write_bytes(path.read_bytes() + b"not JSON\n")
    failed = run_cli("send", "partner", path, "--batch-size", "8KiB", "--url", service.url)
    assert re.search(r"lines 1-\d+ queued; send the rest", failed.stderr)
    assert "landed" not in failed.stdout + failed.stderr


def test_a_sources_records_are_queued_in_order_with_their_types(
    config, start_service, openssh, tmp_path
):
    (outbox := openssh.home / "outbox").mkdir()
    records = [{"n": str(n), "text": "x" * 100} for n in range(30_000)]
    (outbox / "a.ndjson").write_bytes(ndjson(records))
    columns = [{"name": "n", "type": "int64"}, {"name": "text"}]
    source = openssh.settings(id="outbox", directory=None, paths=[str(outbox)], format="ndjson")
    source |= {"destination": "partner", "minimumAgeSecs": 0, "columns": columns, "prefix": "in/"}
    settings = config(format="parquet", prefix="%Y/", fileName="day.parquet")
    (file := tmp_path / "pull.json").write_text(
        json.dumps(settings | {"sources": [source]}, default=os.fspath)
    )
    result = run_cli("pull", "outbox", "--config", file)
    assert "30,000 records from 1 file, 30,000 records queued" in result.stdout, result.stderr
    deliver(start_service(settings))
    [path] = visible_files(openssh.directory)
    assert re.fullmatch(r".*/in/\d{4}/day\.parquet", str(path))
    assert duckdb.read_parquet(str(path)).fetchall() == [(n, "x" * 100) for n in range(30_000)]


def test_a_202_passes_through_an_http_destination(config, start_service, openssh):
    last = start_service(config())
    url = f"{last.url}/v1/destinations/partner/batches"
    first = start_service({"destinations": [{"id": "next", "type": "http", "url": url}]})
    assert first.post([{"n": 1}]).status_code == 202
    deliver(last)
    assert read_records(*visible_files(openssh.directory)) == [{"n": 1}]


@pytest.mark.parametrize("format_", ["file", "ndjson"])
def test_a_queued_file_is_encrypted_when_it_is_delivered(
    config, start_service, openssh, gpg, format_
):
    key = gpg.new_key()
    service = start_service(
        config(format=format_, compression="none", encrypt={"publicKey": gpg.public(key)})
    )
    content = ndjson(numbered(0, 3000, text="x" * 4000))
    assert (
        service.put("a", content) if format_ == "file" else service.post(content)
    ).status_code == 202
    deliver(service)
    [path] = visible_files(openssh.directory)
    assert (path.suffix, gpg.decrypt(path)) == (".pgp", content)


def test_the_daily_recipe(start_service, openssh):
    text, commands = recipes()["daily"]
    settings = yaml.safe_load(text)
    settings["destinations"][0] |= openssh.settings()
    service = start_service(settings)
    require("curl", "curl")
    commands = commands.replace("http://127.0.0.1:8080", f"--noproxy '*' {service.url}")
    commands = commands.replace("sftpost queue", " ".join([*SFTPOST, "queue"]))
    environment = product_environment({"SFTPOST_URL": service.url})
    output = subprocess.check_output(["sh", "-ec", commands], env=environment, text=True)
    due = datetime.fromisoformat(re.search('"dueAt":"(.*?)"', output)[1]).astimezone(
        ZoneInfo("Europe/Berlin")
    )
    assert (due.hour, due.weekday() < 5) == (2, True)
    wait_until(lambda: not service.metric("sftpost_queue_deliveries"))
    files = contents_by_path(openssh.directory)
    name = min(files)
    content = b"order,amount\r\n1,19.90\r\n2,5.00\r\nTOTAL,2,24.90\r\n"
    control = f"{name} {hashlib.sha256(content).hexdigest()}\n".encode()
    assert re.fullmatch(r"orders_\d{8}_00001\.csv", name)
    assert (files[name], files[name.replace(".csv", ".done")]) == (content, control)


def test_the_manuals_first_example_is_valid(openssh):
    settings = yaml.safe_load(example("queue.md", "yaml"))
    settings["destinations"][0] |= openssh.settings()
    assert (
        parse(json.loads(json.dumps(settings, default=os.fspath)))
        .destinations[0]
        .is_one_file_per_run
    )
