"""The Dockerfile, as far as it can be run without a container engine."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.deploy.chart import skip_without
from tests.deploy.tier import BEARER, TOKEN
from tests.support.files import landed_records
from tests.support.programs import CHECKOUT, LOOPBACK, require
from tests.support.service import Service

DOCKERFILE = CHECKOUT / "Dockerfile"
NAMELESS_UID = 1000680000

# The first unshare may remount; the second gives up that right, and the name of root.
_CONFINED = f"""
mkdir -p "$VOLUME"
mount --bind "$VOLUME" "$VOLUME"
for mount in / $(findmnt --noheadings --output TARGET --target .); do
    mount -o remount,bind,ro "$mount"
done
test ! -w .
exec unshare --map-user={NAMELESS_UID} --map-group=0 env PATH="$IMAGE_PATH" "$@"
"""


def stages(root):
    """Each stage's (instruction, arguments) pairs, with the image's own folders under `root`."""
    text = re.sub(r"(?m)^#.*\n|\\\n", "", DOCKERFILE.read_text())
    text = re.sub(
        r"/(opt|etc|var/lib)/sftpost|/src\b|/var/tmp", lambda path: f"{root}{path[0]}", text
    )
    return [
        [tuple(line.split(maxsplit=1)) for line in stage.splitlines()[1:] if line]
        for stage in text.split("FROM ")[1:]
    ]


def build(steps, context):
    """Runs a stage with this Python as `python`, and nothing of this checkout on its path."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "VIRTUAL"))}
    python = context.parent / "bin/python"
    python.parent.mkdir()
    python.symlink_to(Path(sys.executable).resolve())
    environment["PATH"] = f"{python.parent}:{os.defpath}"
    environment["PIP_COMPILE"] = "no"  # byte code would take most of the test's time
    for instruction, arguments in steps:
        if instruction == "WORKDIR":
            folder = Path(arguments)
            folder.mkdir(parents=True)
        elif instruction == "COPY":
            *names, target = arguments.split()
            subprocess.run(["cp", "-r", *names, folder / target], cwd=context, check=True)
        else:
            assert instruction == "RUN"
            subprocess.run(["sh", "-c", arguments], cwd=folder, env=environment, check=True)


def copy_context(context):
    """Copies only what .dockerignore lets through."""
    context.mkdir()
    names = re.findall(r"(?m)^!(.+)", (CHECKOUT / ".dockerignore").read_text())
    for source in (CHECKOUT / name for name in names):
        if source.is_dir():
            caches = shutil.ignore_patterns("__pycache__")
            shutil.copytree(source, context / source.name, ignore=caches)
        else:
            shutil.copy(source, context)
    return context


class Container(Service):
    """The last stage's command and environment, under a nameless UID on a read-only root."""

    def __init__(self, config, steps):
        super().__init__(config)
        self.image = dict(steps)
        variables = shlex.split(self.image["ENV"].replace(":$PATH", ""))
        self.environment = dict(variable.split("=", 1) for variable in variables)
        self.environment |= {"SFTPOST_HOST": LOOPBACK, "SFTPOST_PORT": str(self.port)}
        # The image has no compiler. If asyncssh finds one, its import needs a temporary file.
        own = self.environment["PATH"]
        self.environment |= {"IMAGE_PATH": own, "PATH": f"{own}:{os.defpath}", "TOKEN": TOKEN}
        # The empty path hides this system's time zones.
        self.environment |= {"VOLUME": self.image["VOLUME"], "PYTHONTZPATH": ""}
        self.environment["PSYCOPG_IMPL"] = "binary"  # the image has no libpq of its own

    def command(self):
        config = Path(self.environment["SFTPOST_CONFIG"])
        config.parent.mkdir(parents=True, exist_ok=True)
        config.write_text(json.dumps(self.config))
        start = json.loads(self.image["ENTRYPOINT"]) + json.loads(self.image["CMD"])
        return [require("unshare", "util-linux"), "-rm", "sh", "-ec", _CONFINED, "sh", *start]

    def is_healthy(self):
        check = json.loads(self.image["HEALTHCHECK"].partition("CMD")[2])
        return not subprocess.call(check, env=self.environment, stderr=subprocess.DEVNULL)


def test_hadolint_finds_nothing():
    hadolint = shutil.which("hadolint", path=Path(sys.executable).parent)
    subprocess.run([hadolint or skip_without("hadolint"), DOCKERFILE], check=True)


def test_every_requirement_is_pinned():
    lines = re.findall(r"(?m)^\w.*", (CHECKOUT / "requirements.txt").read_text())
    assert lines
    assert [line for line in lines if "==" not in line] == []


@pytest.mark.timeout(600)
def test_the_install_steps_give_a_service_that_runs_confined(
    tmp_path, openssh, running, postgresql_url
):
    builder, final = stages(tmp_path)
    build(builder, copy_context(tmp_path / "context"))
    shutil.rmtree(tmp_path / "src")  # the last stage has no sources
    config = {
        "tokens": [{"name": "tests", "token": "TOKEN"}],
        "destinations": [
            {"id": "partner", **openssh.settings()},
            {"id": "files", **openssh.settings(format="file", timezone="Europe/Paris")},
        ],
    }
    container = running(Container(config, final))

    assert re.fullmatch(r"[1-9]\d*:0", container.image["USER"])
    assert container.is_healthy()
    for _ in range(2):  # the journal is in memory
        response = container.post([{"n": 1}], headers=BEARER | {"Idempotency-Key": "k"})
        assert response.status_code == 200, container.logs
    assert container.client.get("/docs").status_code == 200
    assert landed_records(openssh.directory) == [{"n": 1}]
    large = bytes(2**20)  # a smaller file would stay in memory
    container.client.put("/v1/destinations/files/files/a", content=large, headers=BEARER)
    assert (openssh.directory / "a").read_bytes() == large
    assert container.terminate() == 0
    assert not container.is_healthy()

    (tmp_path / "url").write_text(postgresql_url)
    container.config["database"] = {"file": str(tmp_path / "url")}
    container.restart()
    assert container.metric("sftpost_journal_up") == 1, container.logs
    shutil.rmtree(tmp_path / "opt")  # large, and pytest keeps its folders
