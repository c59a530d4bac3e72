"""`sftpost serve` and the other commands, each in a process of its own."""

import json
import os
import subprocess
import sys
from urllib.parse import quote

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.support.daemon import Daemon
from tests.support.programs import CHECKOUT, LOOPBACK

SFTPOST = [sys.executable, "-m", "app"]
NDJSON = "application/x-ndjson"


def product_environment(extra=None):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("SFTPOST_")}
    return {**inherited, "PYTHONPATH": str(CHECKOUT), **(extra or {})}


def run_cli(*args, env=None, timeout=120, **run_options):
    """Run a command to its end; the result has `returncode`, `stdout` and `stderr` as text."""
    return subprocess.run(
        [*SFTPOST, *map(str, args)],
        env=product_environment(env),
        capture_output=True,
        text=True,
        timeout=timeout,
        check=False,
        **run_options,
    )


def ndjson(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


class Service(Daemon):
    """`sftpost serve` on the dict `config`, which is read again at each start.

    `client` is an httpx client for its other endpoints. It runs in `folder`, so the default
    `stateDir` is there and survives a restart.
    """

    def __init__(self, config, env=None, args=()):
        super().__init__()
        self.config = config
        self.environment = product_environment(env)
        self.url = f"http://{LOOPBACK}:{self.port}"
        self._args = args

    def prepare(self):
        self.client = httpx.Client(
            base_url=self.url,
            timeout=120,
            limits=httpx.Limits(max_connections=None),
            trust_env=False,
            verify=False,  # plain HTTP: saves loading the certificate store
        )

    def command(self):
        self.config_file = self.write("config.json", json.dumps(self.config, default=os.fspath))
        return [*SFTPOST, "serve", "--config", self.config_file, "--port", self.port, *self._args]

    def is_ready(self):
        try:
            return self.client.get("/readyz").is_success
        except httpx.TransportError:
            return False

    def __exit__(self, *exception):
        self.client.close()
        super().__exit__(*exception)

    def post(self, body, destination=None, content_type=NDJSON, headers=None, wait=0, **options):
        """Post a batch, by default to the first destination, and return the response.

        `body` is bytes, text, an iterator of bytes, or a list of records to send as NDJSON.
        None for `content_type` or `wait` leaves that header out.
        """
        destination = destination or self.config["destinations"][0]["id"]
        sent = {"Content-Type": content_type, "Prefer": None if wait is None else f"wait={wait}"}
        sent.update(headers or {})
        return self.client.post(
            f"/v1/destinations/{destination}/batches",
            content=ndjson(body) if isinstance(body, list) else body,
            headers={
                name: value.encode() if isinstance(value, str) else value
                for name, value in sent.items()
                if value is not None
            },
            **options,
        )

    def put(self, path, content, headers=None, destination=None):
        """Put a whole file, by default to the first destination, and return the response."""
        destination = destination or self.config["destinations"][0]["id"]
        url = f"/v1/destinations/{destination}/files/{quote(path)}"
        return self.client.put(url, content=content, headers=headers)

    def metric(self, name, **labels):
        """The sum of the series of that full name that carry `labels`. There must be one."""
        text = self.client.get("/metrics").raise_for_status().text
        values = [
            sample.value
            for family in text_string_to_metric_families(text)
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        ]
        assert values, f"no series {name} with labels {labels}"
        return sum(values)

    def terminate(self, *, wait=True):
        """Send SIGTERM, and return the exit status unless `wait` is false."""
        self.process.terminate()
        return self.process.wait(timeout=60) if wait else None

    def kill(self):
        self.stop()
