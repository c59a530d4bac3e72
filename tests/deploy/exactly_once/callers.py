"""Keyed requests of three kinds, and callers that send each one until it gets a 200."""

import itertools
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field

import httpx

from tests.deploy.tier import BEARER
from tests.support.service import NDJSON, ndjson

DESTINATIONS = {
    "gathered": {"holdSecs": 0.1, "maxObjectBytes": "64 KiB"},
    "numbered": {
        "filePerBatch": True,
        "fileName": "{seq}.ndjson",
        "controlFile": {"extension": ".done", "text": "{seq} {sha256}"},
    },
    "whole": {"format": "file", "fileName": "{stem}-{random}.bin"},
}
_MAX_UNANSWERED = 60
_GIVE_UP_SECS = 240
_RETRIED = (408, 429, 502, 503, 504)


@dataclass
class Request:
    key: str
    destination: str
    records: int
    body: bytes = field(repr=False)
    headers: dict
    ids: set = field(default_factory=set)
    """From all its responses, failures included."""
    successes: list = field(default_factory=list)
    """The body of each 200."""


def new_request(key, destination, chance):
    """No name is shared by two keys, so the server refuses nothing that would be a duplicate."""
    if destination == "whole":
        body = key.encode() + chance.randbytes(chance.choice([10, 5000, 300_000]))
        headers = chance.choice([{}, {"X-File-Name": f"{key}.bin"}])
        return Request(key, destination, 0, body, headers)
    count, size, prefixes = chance.randint(1, 20), 20, [f"{key}-"]
    if destination == "gathered":
        prefixes = chance.sample(["a/", "b/", "c/"], chance.randint(1, 3))
        if chance.random() < 0.1:  # too large for one file
            count, size = 200, 1000
    records = [
        {"__destination.prefix": chance.choice(prefixes), "key": key, "n": n}
        | {"filler": chance.randbytes(size).hex()}
        for n in range(count)
    ]
    return Request(key, destination, count, ndjson(records), {"Content-Type": NDJSON})


class Callers:
    """`answers` counts the responses by status and cause, and the errors by type."""

    def __init__(self, url, seed):
        self.requests, self.answers = [], Counter()
        self._url, self._chance = url, random.Random(f"callers {seed}")
        self._lock = threading.Lock()
        limits = httpx.Limits(max_connections=None)
        self.client = httpx.Client(headers=BEARER, limits=limits, trust_env=False, verify=False)

    def new(self, destination):
        self.requests.append(new_request(f"k{len(self.requests)}", destination, self._chance))
        return self.requests[-1]

    @contextmanager
    def running(self, per_second):
        """On leaving, waits until every request has had a 200."""
        stopping = threading.Event()
        with ThreadPoolExecutor(1) as thread:
            run = thread.submit(self._keep_calling, per_second, stopping)
            try:
                yield
            finally:
                stopping.set()
            run.result()

    def repeat_all(self):
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(self.deliver, self.requests))

    def deliver(self, request, patience=60):
        deadline = time.monotonic() + _GIVE_UP_SECS
        while (answer := self.send(request, patience)) not in ("200", "200 replayed"):
            assert time.monotonic() < deadline, f"never acknowledged: {answer} for {request}"
            time.sleep(0.3)

    def send(self, request, patience, url=None):
        is_file = request.destination == "whole"
        path = f"files/{request.key}" if is_file else "batches"
        try:
            response = self.client.request(
                "PUT" if is_file else "POST",
                f"{url or self._url}/v1/destinations/{request.destination}/{path}",
                content=request.body,
                headers=request.headers | {"Idempotency-Key": request.key},
                timeout=patience,
            )
        except httpx.TransportError as error:
            answer = type(error).__name__
        else:
            answer = _record(request, response)
        with self._lock:
            self.answers[answer] += 1
        return answer

    def _keep_calling(self, per_second, stopping):
        """Some callers hang up early, and some requests are sent by two callers at once."""
        calls, destinations = [], itertools.cycle([*DESTINATIONS, "gathered"])
        with ThreadPoolExecutor(_MAX_UNANSWERED) as threads:
            while not stopping.wait(self._chance.expovariate(per_second)):
                calls = [call for call in calls if not call.done() or call.result()]
                if len(calls) < _MAX_UNANSWERED:
                    request = self.new(next(destinations))
                    for _ in range(self._chance.choice([1, 1, 1, 2])):
                        patience = self._chance.choice([2, 5, 60])
                        calls.append(threads.submit(self.deliver, request, patience))
        for call in calls:
            call.result()


def _record(request, response):
    status = response.status_code
    assert status == 200 or status in _RETRIED, (request, response.text)
    body = response.json() if "json" in response.headers.get("Content-Type", "") else {}
    if "id" in body:
        request.ids.add(body["id"])
    if status != 200:
        return f"{status} {body.get('cause', 'from HAProxy')}"
    request.successes.append(body)
    return "200 replayed" if "Idempotent-Replayed" in response.headers else "200"
