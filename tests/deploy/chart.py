"""Rendering the chart with Helm, and finding things in the result."""

import json
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import yaml

from tests.support.manual import example
from tests.support.programs import CHECKOUT

CHART = CHECKOUT / "helm/sftpost"
NAMESPACE = "exchange"
FULL = Path(__file__).with_name("full-values.yaml")
SOURCES = "sftpost-sources"


class HelmError(Exception):
    pass


def skip_without(tool):
    pytest.skip(f"needs {tool}: run .ci/chart-tools")


def minimal(destination=None, config=None, **values):
    """The values in the manual's first example, with changes."""
    first = yaml.safe_load(example("deploying.md", "yaml"))
    first["config"]["destinations"][0].update(destination or {})
    first["config"].update(config or {})
    return first | values


def helm(command, values, release="sftpost"):
    """The output of `template` or `lint`."""
    if program := shutil.which("helm", path=CHECKOUT / ".tools/bin") or shutil.which("helm"):
        first = [release] if command == "template" else ["--strict"]
        call = [program, command, *first, CHART, "--namespace", NAMESPACE, "--values", "-"]
    elif find_spec("helm_python"):
        engine = Path(__file__).with_name("helm_engine.py")
        call = [sys.executable, engine, command, CHART, release, NAMESPACE]
    else:
        skip_without("helm")
    done = subprocess.run(
        call, input=json.dumps(values), capture_output=True, text=True, check=False
    )
    if done.returncode:
        raise HelmError(done.stdout + done.stderr)
    return done.stdout


class Release:
    """The objects that the chart makes of `values`."""

    def __init__(self, values, name="sftpost"):
        self.objects = list(filter(None, yaml.safe_load_all(helm("template", values, name))))

    def find(self, kind, name="sftpost"):
        (found,) = [o for o in self.objects if (o["kind"], o["metadata"]["name"]) == (kind, name)]
        return found

    def pod(self, name="sftpost"):
        return self.find("Deployment", name)["spec"]["template"]

    def container(self, name="sftpost"):
        (container,) = self.pod(name)["spec"]["containers"]
        return container

    def config(self, name="sftpost"):
        return json.loads(self.find("ConfigMap", name)["data"]["config.json"])

    def mounts(self, name="sftpost"):
        """Each mount's path, and the volume there."""
        volumes = {volume["name"]: volume for volume in self.pod(name)["spec"]["volumes"]}
        return {m["mountPath"]: volumes[m["name"]] for m in self.container(name)["volumeMounts"]}
