"""What the Helm chart renders, and what it refuses to."""

import json
import math
import re
from pathlib import Path

import pytest
import yaml

from app import __version__
from app.config.destination import SftpDestination
from app.config.root import Config
from tests.deploy.chart import CHART, FULL, NAMESPACE, SOURCES, HelmError, Release, helm, minimal
from tests.support.files import landed_records
from tests.support.programs import LOOPBACK, wait_until
from tests.support.service import ndjson

NGINX = "nginx.ingress.kubernetes.io"
INGRESS = {"enabled": True, "host": "sftpost.example.com"}


@pytest.fixture(scope="module")
def default():
    return Release(minimal())


@pytest.fixture(scope="module")
def full():
    return Release(yaml.safe_load(FULL.read_text()))


@pytest.fixture(scope="module")
def files():
    return Release(minimal({"format": "file"}, ingress=INGRESS))


@pytest.fixture(scope="module")
def large_files():
    destination, config = {"format": "file", "maxFileBytes": 10**11}, {"spoolBytes": 10**12}
    return Release(minimal(destination, config, ingress=INGRESS, spool={"storageClassName": "ssd"}))


def test_helm_lint_finds_nothing():
    assert "[ERROR]" not in helm("lint", yaml.safe_load(FULL.read_text()))


@pytest.mark.parametrize("kubernetes", ["1.25", "1.37"])
def test_objects_match_the_kubernetes_schemas(default, full, files, large_files, kubernetes):
    validator = pytest.importorskip(
        "kubernetes_validate", reason="needs kubernetes-validate: run .ci/chart-tools"
    )
    spooling = [release.find("Deployment") for release in (files, large_files)]
    hosted = Release(hosting(type="NodePort", nodePort=30022))
    objects = default.objects + full.objects + spooling + hosted.objects
    built_in = [o for o in objects if "coreos" not in o["apiVersion"]]
    for manifest in built_in:
        validator.validate(manifest, kubernetes, strict=True)
    assert {o["kind"] for o in built_in} == {
        *("ConfigMap", "Deployment", "Service", "PodDisruptionBudget", "Ingress"),
        *("HorizontalPodAutoscaler", "PersistentVolumeClaim"),
    }


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({}, "list at least one token, or set config.auth to none"),
        (minimal(config={"tokens": []}), "list at least one token"),
        (minimal(config={"auth": "none"}), "cannot be none when there are tokens"),
        (minimal(config={"destinations": []}), "at least one destination"),
        (minimal(config={"stateDir": "/data"}), "config.stateDir: is set by the chart"),
        (minimal(config={"spoolDir": "/data"}), "config.spoolDir: is set by the chart"),
        (minimal({"privateKey": {"secret": "partner"}}), "must name a Secret and its key"),
        (minimal({"password": "hunter2"}), "config.destinations[0].password: must be"),
        (minimal({"jumpHost": {"password": "hunter2"}}), "[0].jumpHost.password: must be"),
        (minimal({"proxy": {"password": "hunter2"}}), "[0].proxy.password: must be"),
        (minimal(config={"database": "postgresql://u:hunter2@db/j"}), "config.database: must be"),
        (minimal({"bufferBytes": "lots"}), "bufferBytes"),
        (minimal({"controlFile": {"lines": {"b": "1", "a": "2"}}}), "Helm would sort these"),
        (minimal(replicas=2), "replicas"),
        (minimal(ingress={"enabled": True}), "ingress.host: is required"),
        (minimal({"holdSecs": 600}, ingress=INGRESS | {"controller": "alb"}), "keep-alive"),
    ],
)
def test_unsafe_or_mistaken_values_do_not_render(values, complaint):
    with pytest.raises(HelmError, match=re.escape(complaint)) as refusal:
        Release(values)
    assert "hunter2" not in str(refusal.value)


def test_running_without_tokens_takes_an_explicit_auth_none():
    assert Release(minimal(config={"tokens": [], "auth": "none"})).config()["auth"] == "none"


def test_a_control_file_keeps_the_order_of_its_lines():
    lines = {"name": "{name}", "key": {"credential": {"secret": "loader/key"}}, "job": "load"}
    release = Release(minimal({"controlFile": {"lines": [{k: v} for k, v in lines.items()]}}))
    rendered = release.config()["destinations"][0]["controlFile"]["lines"]
    assert list(rendered.items()) == list(lines.items())
    assert "/run/sftpost/loader" in release.mounts()


@pytest.mark.parametrize("name", ["sftpost", SOURCES])
def test_pods_meet_the_restricted_security_standard(full, name):
    pod, container = full.pod(name)["spec"], full.container(name)
    assert pod["securityContext"]["runAsNonRoot"]
    assert pod["securityContext"]["seccompProfile"] == {"type": "RuntimeDefault"}
    assert not pod["automountServiceAccountToken"]
    assert container["securityContext"] == {
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": True,
        "capabilities": {"drop": ["ALL"]},
    }


def derived(release):
    annotations = release.find("Ingress")["metadata"]["annotations"]
    return {
        "memory": release.container()["resources"]["requests"]["memory"],
        "memory limit": release.container()["resources"]["limits"]["memory"],
        "grace": release.pod()["spec"]["terminationGracePeriodSeconds"],
        "pre-stop": release.container()["lifecycle"]["preStop"]["exec"]["command"],
        "timeout": annotations[f"{NGINX}/proxy-read-timeout"],
        "body": annotations[f"{NGINX}/proxy-body-size"],
    }


def test_limits_and_timeouts_follow_the_configuration(full):
    assert derived(full) == {
        "memory": f"{round((270 + 1536 + 128 + 2 * 64) * 1.5)}Mi",
        "memory limit": f"{round((270 + 1536 + 128 + 2 * 64) * 1.5) + 192 + 92}Mi",
        "grace": 15 + 40 + 5,
        "pre-stop": ["sleep", "15"],
        "timeout": str(30 + 120 + 30 + 30 + 10),
        "body": "32000000",
    }


def test_the_chart_assumes_the_defaults_that_the_service_has():
    destination, config = SftpDestination.model_construct(), Config.model_construct()
    names = ("buffer_bytes", "max_object_bytes", "stall_after_secs", "retry_for_secs")
    spelled_out = minimal(
        {SftpDestination.model_fields[n].alias: getattr(destination, n) for n in names}
        | {"holdSecs": destination.hold, "format": "avro"},
        {"maxBodyBytes": config.max_body_bytes, "shutdownSecs": config.shutdown_secs},
        ingress=INGRESS,
    )
    implied = minimal({"format": "avro"}, ingress=INGRESS)
    assert derived(Release(implied)) == derived(Release(spelled_out))
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == __version__


def test_zero_is_a_setting_and_the_operator_has_the_last_word():
    release = Release(
        minimal(
            {"holdSecs": 0, "retryForSecs": 0, "fileIntervalSecs": 600},
            ingress=INGRESS | {"annotations": {f"{NGINX}/proxy-body-size": "1g"}},
            resources={"limits": {"memory": "300Mi"}},
            preStopSecs=30,
        )
    )
    assert derived(release) == {
        "memory": "300Mi",
        "memory limit": "300Mi",
        "grace": 30 + 25 + 5,
        "pre-stop": ["sleep", "30"],
        "timeout": "70",
        "body": "1g",
    }
    assert release.container()["resources"]["requests"] == {"cpu": "500m", "memory": "300Mi"}


def test_whole_files_get_a_disk_that_holds_more_than_the_spool(default, files, large_files):
    config = files.config()
    size = f"{math.ceil(8 * 1024 * 1.1) + 64}Mi"
    assert config["spoolBytes"] == "8 GiB"
    assert files.mounts()[config["spoolDir"]]["emptyDir"] == {"sizeLimit": size}
    assert files.container()["resources"]["requests"]["ephemeral-storage"] == size

    claim = large_files.mounts()[config["spoolDir"]]["ephemeral"]["volumeClaimTemplate"]["spec"]
    assert large_files.config()["spoolBytes"] == 10**12
    assert claim["resources"]["requests"]["storage"] == f"{math.ceil(1.1e12 / 2**20) + 64}Mi"
    for release in (default, large_files):
        assert "ephemeral-storage" not in release.container()["resources"]["requests"]
    assert config["spoolDir"] not in default.mounts()


def test_the_ingress_streams_whole_files_and_waits_for_them(files, large_files):
    largest = SftpDestination.model_construct().max_file_bytes
    assert (derived(files)["body"], derived(files)["timeout"]) == (str(largest), "3600")
    assert derived(large_files)["body"] == str(10**11)
    annotations = files.find("Ingress")["metadata"]["annotations"]
    assert annotations[f"{NGINX}/proxy-request-buffering"] == "off"


def test_a_change_restarts_only_the_pods_that_it_concerns(full):
    values = yaml.safe_load(FULL.read_text())
    values["config"]["sources"][0]["paths"] = ["elsewhere"]
    changed = Release(values)
    assert changed.pod() == full.pod()
    assert changed.pod(SOURCES)["metadata"] != full.pod(SOURCES)["metadata"]


def hosting(server=None, **sftp):
    source = {"id": "acme", "type": "hosted", "username": "acme", "format": "csv"}
    source |= {"password": {"secret": "acme/password"}, "destination": "partner-inbox"}
    config = {"sources": [source], **({"server": server} if server else {})}
    return minimal(config=config, sources={"sftp": sftp})


def test_only_the_sftp_port_of_the_sources_pod_is_exposed(full):
    assert "sftpost-sftp" not in {o["metadata"]["name"] for o in full.objects}
    assert Release(hosting()).find("Service", "sftpost-sftp")["spec"]["type"] == "ClusterIP"
    key, ranges = {"privateKey": {"secret": "host/key"}}, ["192.0.2.0/24"]
    release = Release(hosting(key, type="LoadBalancer", loadBalancerSourceRanges=ranges))
    assert release.find("Service", "sftpost-sftp")["spec"] == {
        "type": "LoadBalancer",
        "externalTrafficPolicy": "Local",
        "loadBalancerSourceRanges": ranges,
        "selector": release.find("Service", SOURCES)["spec"]["selector"],
        "ports": [{"name": "sftp", "port": 22, "targetPort": "sftp"}],
    }
    assert release.find("Service", SOURCES)["spec"]["type"] == "ClusterIP"
    assert release.config(SOURCES)["server"] == {"host": "0.0.0.0", "port": 2222, **key}
    assert {"name": "sftp", "containerPort": 2222} in release.container(SOURCES)["ports"]
    assert "/run/sftpost/host" in release.mounts(SOURCES).keys() - release.mounts().keys()
    assert "server" not in release.config()


@pytest.mark.parametrize("server", [{"port": 22}, {"privateKey": "-----BEGIN"}], ids=str)
def test_the_servers_port_and_a_pasted_host_key_are_refused(server):
    with pytest.raises(HelmError, match=f"config.server.{min(server)}"):
        Release(hosting(server))


def test_sources_run_once_with_a_volume_and_apart_from_the_tier(default, full):
    spec = full.find("Deployment", SOURCES)["spec"]
    assert (spec["replicas"], spec["strategy"]) == (1, {"type": "Recreate"})
    state = full.mounts(SOURCES)[str(Path(full.config(SOURCES)["stateDir"]).parent)]
    assert full.find("PersistentVolumeClaim", state["persistentVolumeClaim"]["claimName"])
    assert "sources" not in full.config()
    assert "replicas" not in full.find("Deployment")["spec"]  # the autoscaler's to set
    assert SOURCES not in {o["metadata"]["name"] for o in default.objects}

    for service in ("sftpost", SOURCES):
        selector = full.find("Service", service)["spec"]["selector"].items()
        pods = [n for n in ("sftpost", SOURCES) if selector <= labels(full.pod(n))]
        assert pods == [service]
    paths = full.find("Ingress")["spec"]["rules"][0]["http"]["paths"]
    routes = [(path["path"], path["backend"]["service"]["name"]) for path in paths]
    assert routes == [("/v1/sources", SOURCES), ("/v1", "sftpost")]


def labels(manifest):
    return manifest["metadata"]["labels"].items()


def test_each_pod_mounts_only_the_secrets_that_it_uses(full):
    def secrets(name):
        return {v["secret"]["secretName"] for v in full.mounts(name).values() if "secret" in v}

    assert secrets("sftpost") == {"tokens", "partner-inbox", "warehouse"}
    assert secrets(SOURCES) == {"tokens", "partner-outbox", "warehouse"}


def test_alerts_watch_this_release_alone_and_the_dashboard_is_unchanged():
    release = Release(yaml.safe_load(FULL.read_text()), "eu")
    groups = release.find("PrometheusRule", "eu-sftpost")["spec"]["groups"]
    rules = {rule["alert"]: rule["expr"] for group in groups for rule in group["rules"]}
    assert "SftpostSourceDown" in rules
    assert "SftpostOrphans" not in rules
    for expression in rules.values():
        scoped = re.findall(f'namespace="{NAMESPACE}", job=~?"eu-sftpost', expression)
        assert len(scoped) == expression.count("job=") > 0
    dashboard = release.find("ConfigMap", "eu-sftpost-dashboard")["data"]["sftpost.json"]
    assert json.loads(dashboard) == json.loads((CHART / "files/dashboard.json").read_text())


@pytest.fixture
def start_pod(openssh, start_service, tmp_path):
    """Runs a pod's rendered configuration against OpenSSH, with its mounts under `tmp_path`."""
    values = yaml.safe_load(FULL.read_text())
    for entry in values["config"]["destinations"] + values["config"]["sources"]:
        entry.update(host=LOOPBACK, port=openssh.port, username=openssh.username)
        entry.update(hostKey=openssh.host_key.public)
    for destination in values["config"]["destinations"]:
        destination.update(directory=openssh.remote_directory, format="ndjson")
    values["config"]["sources"][0]["paths"] = [str(openssh.home / "outbox")]
    release = Release(values)
    key = openssh.client_key.path.read_text()
    secrets = {
        "tokens": {"billing": "billing-token", "scheduler": "scheduler-token"},
        "partner-inbox": {"ssh-privatekey": key},
        "partner-outbox": {"ssh-privatekey": key},
        "warehouse": {"2": key},
    }

    def start(name):
        for path, volume in release.mounts(name).items():
            folder = Path(f"{tmp_path}{path}")
            folder.mkdir(parents=True)
            for file, text in secrets.get(volume.get("secret", {}).get("secretName"), {}).items():
                (folder / file).write_text(text)
        config = {"stateDir": f"{release.container(name)['workingDir']}/state"}
        config |= release.config(name)
        config |= {key: f"{tmp_path}{config[key]}" for key in ("secretsDir", "stateDir")}
        return start_service(config, env={"ADMIN_TOKEN": "admin-token"})

    return start


def bearer(name):
    return {"Authorization": f"Bearer {name}-token"}


def test_the_rendered_tier_delivers_and_keeps_each_token_in_its_place(start_pod, openssh):
    service = start_pod("sftpost")
    assert service.post([{"n": 1}], headers=bearer("billing")).status_code == 200
    assert service.post([{"n": 2}], headers=bearer("scheduler")).status_code == 403
    assert service.post([{"n": 3}]).status_code == 401
    assert landed_records(openssh.directory) == [{"n": 1}]
    assert service.metric("sftpost_journal_up") == 1


def test_the_rendered_sources_pod_reads_its_source(start_pod, openssh):
    (openssh.home / "outbox").mkdir()
    (openssh.home / "outbox/orders.ndjson").write_bytes(ndjson([{"n": 1}]))
    service = start_pod(SOURCES)
    assert service.post([{"n": 2}], headers=bearer("billing")).status_code == 403
    wait_until(lambda: service.metric("sftpost_open_files") or landed_records(openssh.directory))
    assert service.terminate() == 0
    assert landed_records(openssh.directory) == [{"n": 1}]
