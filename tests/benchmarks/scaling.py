"""What ten times the work costs, and whether the process stays responsive."""

import asyncio
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from tests.benchmarks.peers import timed
from tests.benchmarks.rig import peak_mib
from tests.support import sample_records


def growth(rig):
    """Time, and memory above idle, for some work and for ten times as much."""
    yield "ten times the", "from", "time", "memory"
    cases = {
        "batch size": (19_000, lambda n: {"records": n}),
        "prefixes": (100, lambda n: {"records": 10 * n, "prefixes": n}),
        "held requests": (500, lambda n: {"requests": n}),
        "destinations": (5, lambda n: {"requests": n, "destinations": n, "records": 1000}),
    }
    for name, (small, load) in cases.items():
        costs = zip(_cost(rig, **load(small)), _cost(rig, **load(10 * small)), strict=True)
        seconds, mib = costs
        yield (
            name,
            small,
            "{:.2f} to {:.2f} s".format(*seconds),
            "{:.0f} to {:.0f} MiB".format(*mib),
        )


def _cost(rig, records=10, prefixes=0, requests=1, destinations=1):
    body = b"".join(sample_records.batches("events", records, prefixes)[0])
    with rig.service(destinations=destinations, holdSecs=0) as service:
        names = [destination["id"] for destination in service.config["destinations"]]
        for name in names:
            service.post([{}], name).raise_for_status()
        idle = peak_mib(service.pid)

        async def post_all():
            await asyncio.gather(
                *(_post(service.port, names[n % destinations], body) for n in range(requests))
            )

        seconds = timed(0, lambda: asyncio.run(post_all())).seconds
        return seconds, peak_mib(service.pid) - idle


async def _post(port, name, body):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = f"POST /v1/destinations/{name}/batches HTTP/1.1\r\nHost: bench\r\n"
    writer.writelines([f"{head}Content-Length: {len(body)}\r\n\r\n".encode(), body])
    assert b" 200 " in await reader.readline()
    writer.close()


def responsiveness(rig):
    """/healthz while two callers post batches of 64 MB."""
    yield "input", "format", "calls", "99th percentile"
    cases = [("ndjson", kind) for kind in ("ndjson", "csv", "parquet", "avro")]
    for name, kind in [*cases, *((name, "ndjson") for name in ("json", "envelope", "csv"))]:
        content_type, encode = sample_records.INPUTS[name]
        body = encode(sample_records.lines("events"))
        with rig.service(format=kind) as service, ThreadPoolExecutor(2) as callers:
            posts = [callers.submit(service.post, body, None, content_type) for _ in range(6)]
            waits = []
            while not all(post.done() for post in posts):
                waits.append(timed(0, lambda: service.client.get("/healthz")).seconds)
                time.sleep(0.005)
            assert all(post.result().is_success for post in posts)
        slow = statistics.quantiles(waits, n=100, method="inclusive")[-1]
        yield name, kind, len(waits), f"{slow * 1000:.0f} ms"
