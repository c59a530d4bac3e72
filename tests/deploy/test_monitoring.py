"""A real Prometheus scrapes three replicas and a source through a round of faults."""

import json
import math
import os
import re
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from string import Template

import httpx
import pytest
import yaml

from app.paths import temporary_name
from tests.deploy.chart import CHART
from tests.deploy.rules import RULE_FILES, RULES
from tests.deploy.tier import BEARER, start_replica
from tests.support.daemon import Daemon
from tests.support.hosted import Partner
from tests.support.manual import example, page
from tests.support.programs import LOOPBACK, require, wait_until
from tests.support.queues import YEARLY
from tests.support.raw_http import request
from tests.support.service import ndjson

DASHBOARD = json.loads((CHART / "files/dashboard.json").read_text())
ALL = {"namespace": ".*", "job": "sftpost.*", "destination": ".*", "source": ".*"}
ORPHAN = temporary_name("left-by-a-crash.ndjson.gz")


class Prometheus(Daemon):
    """The manual's configuration, with `jobs` naming the services to scrape."""

    def __init__(self, jobs, evaluation_interval="1m"):
        self._program = require("prometheus", "prometheus")
        super().__init__()
        self._jobs = jobs
        self._intervals = {"scrape_interval": "1s", "evaluation_interval": evaluation_interval}

    def command(self):
        config = yaml.safe_load(example("deploying.md", "yaml", "Monitoring"))
        config |= {"global": self._intervals, "rule_files": list(map(str, RULE_FILES))}
        for job in config["scrape_configs"]:
            targets = [f"{LOOPBACK}:{service.port}" for service in self._jobs[job["job_name"]]]
            job["static_configs"] = [{"targets": targets, "labels": {"namespace": "tests"}}]
        file = self.write("prometheus.yml", json.dumps(config))
        options = [f"--web.listen-address={LOOPBACK}:{self.port}", "--storage.tsdb.path=data"]
        return [self._program, f"--config.file={file}", *options]

    def is_ready(self):
        return super().is_ready() and self._get("/-/ready").is_success

    def query(self, expression):
        """The series that have a number, as (labels, value), with Grafana's variables filled in."""
        filled = Template(expression).substitute(ALL, __rate_interval="5m", __range="1h")
        answer = self._get("/api/v1/query", query=filled).json()
        assert answer["status"] == "success", (expression, answer)
        series = [(one["metric"], float(one["value"][1])) for one in answer["data"]["result"]]
        return [(labels, value) for labels, value in series if not math.isnan(value)]

    def wait_for(self, expression):
        return wait_until(lambda: self.query(expression), what=expression)

    def _get(self, path, **params):
        url = f"http://{LOOPBACK}:{self.port}{path}"
        return httpx.get(url, params=params, timeout=60, trust_env=False, verify=False)


@pytest.fixture
def start_reader(openssh, start_service, tmp_path):
    def start():
        (openssh.home / "outbox").mkdir()
        source = openssh.settings(directory=None, paths=[str(openssh.home / "outbox")])
        source |= {"id": "outbox", "format": "ndjson", "minimumAgeSecs": 0, "destination": "copy"}
        destination = {"id": "copy", **openssh.settings(fileIntervalSecs=5, orphans="ignore")}
        queued = {
            "id": "daily",
            **openssh.settings(queue=YEARLY, orphans="ignore", fileName="taken"),
        }
        partner = Partner(tmp_path)
        sources = [source, partner.source(format="ndjson", destination="copy")]
        config = {"sources": sources, "server": {"port": partner.port}, "stateDir": "state"}
        return start_replica(start_service, destination, queued, **config)

    return start


def test_promtool_accepts_the_metrics_and_the_manual_lists_them_all(start_reader):
    text = start_reader().client.get("/metrics").text
    promtool = require("promtool", "prometheus")
    subprocess.run([promtool, "check", "metrics"], input=text, text=True, check=True)
    manual = page("deploying.md") + page("hosting.md")
    rows = re.findall(r"(?m)^\| `(sftpost_\w+)` \| (\w+) \| (.*)", manual)
    assert {row[:2] for row in rows} == set(re.findall(r"# TYPE (sftpost_\w+) (\w+)", text))
    for name, _, meaning in rows:
        values = re.findall(rf'(?m)^{name}(?:_count)?{{.*\b(?:cause|outcome|reason)="(\w+)"', text)
        assert [value for value in values if f"`{value}`" not in meaning] == [], name


def test_panels_have_their_own_ids_and_do_not_overlap():
    panels = DASHBOARD["panels"]
    cells = [
        (place["x"] + x, place["y"] + y)
        for place in (panel["gridPos"] for panel in panels)
        for x in range(place["w"])
        for y in range(place["h"])
    ]
    assert len(cells) == len(set(cells))
    assert max(x for x, _ in cells) == 23
    assert len({panel["id"] for panel in panels}) == len(panels)


def test_a_late_file_and_a_failed_file_each_fire_their_alert(openssh, start_service, running):
    def source(name, content=None, **settings):
        (folder := openssh.home / name).mkdir()
        if content:
            (folder / "a.ndjson").write_text(content)
        usual = {"id": name, "format": "ndjson", "minimumAgeSecs": 0, "destination": "copy"}
        return openssh.settings(directory=None, paths=[str(folder)], **usual, **settings)

    sources = [
        source("silent", expect="* * * * * *"),
        source("punctual", '{"n": 1}\n', expect="@yearly"),
        source("kept", "not JSON\n"),
        source("moved", "not JSON\n", onFailure={"moveTo": str(openssh.home / "failed")}),
    ]
    destination = {"id": "copy", **openssh.settings(orphans="ignore")}
    reader = start_replica(start_service, destination, sources=sources, stateDir="state")
    prometheus = running(Prometheus({"sftpost": [], "sftpost-sources": [reader]}, "1s"))

    def firing():
        alerts = prometheus.query('ALERTS{alertstate="firing"}')
        return sorted((labels["alertname"], labels.get("source")) for labels, _ in alerts)

    failed = [("SftpostSourceFileFailed", name) for name in ("kept", "moved")]
    expected = [*failed, ("SftpostSourceLate", "silent")]
    wait_until(lambda: firing() == expected, 60, what=expected)
    prometheus.wait_for('sftpost_source_failed_files{source="moved"} == 0')
    prometheus.wait_for('sftpost_source_failed_files{source="kept"} == 1')


def inject_faults(replicas, link):
    """Good and bad batches on each replica, then a caller that hangs up, a stall and a cut."""
    for replica in replicas:
        assert replica.post(b'{"n": 1}\nnot JSON\n', headers=BEARER).status_code == 200
        assert replica.post(b"<n/>", content_type="text/xml", headers=BEARER).status_code == 415
        assert replica.post([{"n": 2}], "misplaced", headers=BEARER).status_code == 503
    impatient, patient, _ = replicas
    link.freeze(new_connections=False)
    with ThreadPoolExecutor() as threads:
        held = threads.submit(patient.post, [{"n": 3}], headers=BEARER)
        with socket.create_connection((LOOPBACK, impatient.port)) as caller:
            caller.sendall(b"".join(request(ndjson([{"n": 4}]), Prefer="wait=0", **BEARER)))
            wait_until(lambda: impatient.metric("sftpost_held_requests"), what="a held request")
        assert held.result().status_code == 200
    link.cut()


def test_the_dashboard_and_the_alerts_see_real_faults(
    openssh, relay_to, start_service, start_reader, running
):
    (openssh.directory / ORPHAN).touch()
    os.utime(openssh.directory / ORPHAN, (1e9, 1e9))
    link = relay_to(openssh)
    troubled = {"port": link.port, "stallAfterSecs": 15, "maxErrorCount": 1, "orphans": "report"}
    destinations = [
        {"id": "partner", **openssh.settings(**troubled)},
        {"id": "misplaced", **openssh.settings(directory=str(openssh.home / "missing"))},
        {"id": "files", **openssh.settings(format="file", orphans="ignore")},
        {"id": "impostor", **openssh.settings(hostKey=openssh.client_key.public)},
    ]
    replicas = [start_replica(start_service, *destinations) for _ in range(3)]
    reader = start_reader()
    prometheus = running(Prometheus({"sftpost": replicas, "sftpost-sources": [reader]}))
    wait_until(lambda: len(prometheus.query("up == 1")) == 4, 60, what="the first scrapes")

    (openssh.home / "outbox/good.ndjson").write_bytes(ndjson([{"n": 0}]))
    (openssh.home / "outbox/bad.ndjson").write_text("not JSON\n")
    (openssh.directory / "taken").touch()
    assert reader.post([{"n": 5}], "daily", headers=BEARER).status_code == 202
    assert reader.client.post("/v1/destinations/daily/flush", headers=BEARER).status_code == 202
    inject_faults(replicas, link)

    alerts = "DestinationDown DestinationRefuses BatchesFailing DataRefused Stalls Orphans"
    alerts += " PossibleDuplicates SourceFileFailed QueueStuck"
    waiting = {RULES[f"Sftpost{name}"]["expr"] for name in alerts.split()}
    waiting |= {target["expr"] for p in DASHBOARD["panels"] for target in p.get("targets", [])}

    def all_have_data():
        waiting.difference_update([query for query in waiting if prometheus.query(query)])
        return not waiting

    wait_until(all_have_data, what=waiting)

    def shown(title):
        panel = next(panel for panel in DASHBOARD["panels"] if panel["title"] == title)
        return prometheus.query(panel["targets"][0]["expr"])

    def causes():
        return {(one["destination"], one["cause"]) for one, _ in shown("Failures by cause")}

    # A scrape that takes over a second fails, which hides that replica's series until the next.
    wait_until(lambda: prometheus.query("sum(sftpost_orphaned_temp_files)") == [({}, 3)])
    wait_until(lambda: shown("Orphans") == [({}, 1)])
    wait_until(lambda: shown("Replicas up") == [({}, 4)])
    injected = {("partner", "stall"), ("misplaced", "no_directory"), ("impostor", "host_key")}
    wait_until(lambda: injected <= causes(), what=injected)
    for variable in DASHBOARD["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        assert any(label in labels for labels, _ in prometheus.wait_for(series))
    for rule in RULES.values():  # those that did not fire at least name series that exist
        for selector in re.findall(r"\w+\{.*?\}", rule["expr"]):
            prometheus.wait_for(selector)
