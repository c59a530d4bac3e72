"""sftpost beside its peers. Each function yields the rows of one table."""

import statistics

from tests.benchmarks import commands, peers
from tests.benchmarks.posting import Load, post, size_with_default_hold
from tests.support import sample_records
from tests.support.relay import Relay

HEADER = ("work", "peer", "sftpost", "peer's", "ratio", "target", "note")
PLAIN = {"compression": "none"}
FASTEST = {"compressionLevel": 1}
ROUND_TRIP_SECS = 0.05


def row(work, peer, ours, theirs, target):
    notes = [f"{ours.peak_mib:.0f} MiB"] if ours.peak_mib else []
    if ours.bytes_per_record and theirs.bytes_per_record:
        notes.append(f"size {ours.bytes_per_record / theirs.bytes_per_record:.2f}x")
    rates = [f"{result.rate:.1f} MB/s" for result in (ours, theirs)]
    return work, peer, *rates, f"{ours.rate / theirs.rate:.2f}x", f"{target}x", ", ".join(notes)


def gateway(rig):
    """Against rclone as a gateway."""
    cases = [
        ("gzip, 1,000 records", Load(), True, 4),
        ("gzip level 1, 1,000 records", Load(settings=FASTEST), True, 4),
        ("gzip, 3.5 MB batches", Load(batch=11_000), True, 2),
        ("gzip level 1, 3.5 MB batches", Load(batch=11_000, settings=FASTEST), True, 2),
        ("gzip, 10 records", Load(batch=10), False, 2),
        ("uncompressed, 1,000 records", Load(settings=PLAIN), False, 1),
    ]
    for work, load, compress, target in cases:
        peer = "rclone, gzip" if compress else "rclone, plain"
        yield row(work, peer, post(rig, load), peers.gateway(rig, load, compress=compress), target)
    routed, plain = post(rig, Load(prefixes=64)), post(rig, Load())
    yield row("gzip, 64 prefixes in records", "prefix in the header", routed, plain, 0.5)


def tables(rig):
    """Parquet, CSV and Avro against a converter followed by `sftp put`."""
    cases = [("parquet", "DuckDB", 2), ("csv", "DuckDB", 3), ("avro", "fastavro", 8)]
    for shape in sample_records.SHAPES:
        for name, peer, target in cases:
            load = Load(shape, settings={"format": name})
            ours = post(rig, load)
            ours.bytes_per_record = size_with_default_hold(rig, load)
            yield row(
                f"{name}, {shape}", peer, ours, peers.convert_and_put(rig, shape, name), target
            )


def distance(rig):
    """Through a relay with a round trip of 50 ms."""
    with Relay(rig.server.port) as relay:
        relay.delay(ROUND_TRIP_SECS)
        settings = {**PLAIN, "port": relay.port}
        load = Load(batch=10, connections=1, settings=settings)
        ours, theirs = post(rig, load), peers.gateway(rig, load, compress=False, port=relay.port)
        times = [f"{result.median_secs * 1000:.0f} ms" for result in (ours, theirs)]
        ratio = f"{theirs.median_secs / ours.median_secs:.2f}x"
        yield "one small batch", "rclone, plain", *times, ratio, "1.5x", ""

        body = b"".join(sample_records.batches("events", 190_000)[0])
        local = rig.folder / "large.ndjson"
        local.write_bytes(body)
        with rig.service(**settings) as service:
            service.post([{}]).raise_for_status()
            ours = _median(len(body), lambda: service.post(body).raise_for_status())
        put = f"put {local} {rig.empty_folder()}"
        theirs = _median(len(body), lambda: peers.sftp(rig, put, relay.port))
        yield row("one 60 MB file", "sftp put", ours, theirs, 1)


def sources(rig):
    """`sftpost pull`, start-up included."""
    large = commands.write_files(rig, "outbox", "events", "ndjson", copies=8)
    ours, theirs = commands.pull(rig, large), commands.get_gzip_put(rig, large)
    yield row("one 512 MB file", "sftp get, gzip, sftp put", ours, theirs, 2)
    small = commands.write_files(rig, "outbox", "events", "ndjson", files=2000, records=10)
    ours, theirs = commands.pull(rig, small), commands.rclone_copy(rig, small)
    theirs.bytes_per_record = 0  # it does not compress
    yield row("2,000 small files", "rclone copy", ours, theirs, 1)


def _median(size, work):
    results = [peers.timed(size, work) for _ in range(3)]
    results[0].seconds = statistics.median(result.seconds for result in results)
    return results[0]
