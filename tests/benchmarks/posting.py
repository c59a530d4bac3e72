"""One measurement of sftpost over HTTP."""

import gzip
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

from tests.benchmarks.rig import TOKEN, Result, peak_mib
from tests.support import sample_records

PATH = "/v1/destinations/partner/batches"


@dataclass(frozen=True)
class Load:
    shape: str = "events"
    batch: int = 1000
    input: str = "ndjson"
    prefixes: int = 0
    gzipped: bool = False
    tokens: bool = False
    keys: bool = False
    database: str | None = None
    connections: int = 64
    settings: dict = field(default_factory=dict)

    def bodies(self):
        _, encode = sample_records.INPUTS[self.input]
        return list(map(encode, sample_records.batches(self.shape, self.batch, self.prefixes)))


def post(rig, load):
    plain = load.bodies()
    bodies = [gzip.compress(body, 1) for body in plain] if load.gzipped else plain
    headers = {
        "Content-Type": sample_records.INPUTS[load.input][0],
        "Content-Encoding": "gzip" if load.gzipped else "identity",
        "Prefer": "wait=0",
        "X-Destination-Prefix": "bench/",
        "Authorization": f"Bearer {TOKEN}",
    }
    headers |= {"Idempotency-Key": "first"} if load.keys else {}
    seconds = 15 if load.prefixes >= 1000 else None  # each batch makes that many files
    with rig.service(tokens=load.tokens, database=load.database, **load.settings) as service:
        service.client.post(PATH, content=bodies[0], headers=headers).raise_for_status()
        result = rig.wrk(service.url, "POST", PATH, bodies, headers, load.connections, seconds)
        result.peak_mib = peak_mib(service.pid)
        service.terminate()
    result.input_bytes = result.batches * sum(map(len, plain)) // len(plain)
    return rig.check_landed(result, result.batches * (1 if load.input == "binary" else load.batch))


def size_with_default_hold(rig, load):
    """Bytes a record for the records that a peer gets. `wait=0` would make much smaller files."""
    bodies = load.bodies()
    with rig.service(**load.settings) as service, ThreadPoolExecutor(len(bodies)) as callers:
        post = partial(service.client.post, PATH, headers={"Content-Type": "application/x-ndjson"})
        for answer in callers.map(lambda body: post(content=body), bodies):
            answer.raise_for_status()
    return rig.check_landed(Result(0, 0), len(bodies) * load.batch).bytes_per_record
