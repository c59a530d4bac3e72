"""Replicas behind HAProxy, and callers that keep them busy."""

import csv
import itertools
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx

from tests.support.daemon import Daemon
from tests.support.manual import example
from tests.support.programs import LOOPBACK, require, wait_until
from tests.support.service import NDJSON, ndjson

TOKEN = "a-token-for-tests"
BEARER = {"Authorization": f"Bearer {TOKEN}"}


def start_replica(start_service, *destinations, **config):
    tokens = [{"name": "tests", "token": "TOKEN", "admin": True}]
    config |= {"tokens": tokens, "destinations": list(destinations)}
    return start_service(config, env={"TOKEN": TOKEN})


class HAProxy(Daemon):
    """The manual's configuration, in front of three replicas."""

    def __init__(self, replicas):
        self._program = require("haproxy", "haproxy")
        super().__init__()
        self.url = f"http://{LOOPBACK}:{self.port}"
        self.replicas = dict(zip("abc", replicas, strict=True))

    def command(self):
        config = example("deploying.md", "haproxy")
        config = config.replace("bind :8080", f"bind {LOOPBACK}:{self.port}")
        config, servers = re.subn(
            r"(?m)^( +server (\w)) .*",
            lambda line: f"{line[1]} {LOOPBACK}:{self.replicas[line[2]].port}",
            config,
        )
        assert servers == len(self.replicas)
        return [self._program, "-db", "-f", self.write("haproxy.cfg", config)]

    def is_ready(self):
        try:
            return super().is_ready() and bool(self.tell("show info"))
        except OSError:  # the two sockets do not open at the same moment
            return False

    def tell(self, command):
        with socket.socket(socket.AF_UNIX) as admin:
            admin.connect(str(self.folder / "admin.sock"))
            admin.sendall(f"{command}\n".encode())
            with admin.makefile() as answer:
                return answer.read()

    def state(self, name):
        rows = csv.DictReader(self.tell("show stat").splitlines())
        return next(row for row in rows if row["svname"] == name)

    def wait_for(self, name, status):
        wait_until(lambda: self.state(name)["status"] == status, what=f"{name} to be {status}")


class Load:
    """Callers that post numbered records without pause, and never send a batch again.

    `acknowledged` holds the numbers that got 200; `failures`, every other status or error.
    """

    def __init__(self, url, callers=12, batch_size=100):
        self.acknowledged, self.failures = [], []
        self._url = f"{url}/v1/destinations/partner/batches"
        self.callers, self._batch_size = callers, batch_size
        self._firsts = itertools.count(step=batch_size)
        self._stopping = threading.Event()

    def __enter__(self):
        self._threads = ThreadPoolExecutor(self.callers)
        self._runs = [self._threads.submit(self._call) for _ in range(self.callers)]
        return self

    def __exit__(self, *_):
        self._stopping.set()
        self._threads.shutdown()
        for run in self._runs:
            run.result()

    def wait_for_more(self, batches=24):
        goal = len(self.acknowledged) + batches * self._batch_size
        wait_until(lambda: len(self.acknowledged) >= goal, 60, what="more batches to land")

    def _call(self):
        headers = BEARER | {"Content-Type": NDJSON}
        with httpx.Client(headers=headers, timeout=120, trust_env=False, verify=False) as client:
            while not self._stopping.is_set():
                first = next(self._firsts)
                numbers = range(first, first + self._batch_size)
                try:
                    body = ndjson({"n": number} for number in numbers)
                    client.post(self._url, content=body).raise_for_status()
                except httpx.HTTPError as error:
                    self.failures.append(repr(error))
                    self._stopping.wait(0.1)
                else:
                    self.acknowledged.extend(numbers)
