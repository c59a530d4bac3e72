"""sftpost alone, across its inputs, formats and sizes. Each function yields one table."""

from tests.benchmarks import commands
from tests.benchmarks.posting import Load, post
from tests.support import sample_records

FORMATS = ("ndjson", "json", "text", "bytes", "csv", "parquet", "avro")
MAIN_FORMATS = ("ndjson", "csv", "parquet", "avro")
EVENT_COLUMNS = [
    {"name": name, "type": kind}
    for kind, names in {
        "string": "id level service method path referrer agent message",
        "timestamp": "time",
        "int64": "user status",
        "float64": "millis",
        "bool": "cached",
    }.items()
    for name in names.split()
]


def _rate(rig, format_name, settings=None, **load):
    settings = {"format": format_name, **(settings or {})}
    if format_name == "text" and load.get("input") != "text":
        settings["field"] = "message"
    return f"{post(rig, Load(settings=settings, **load)).rate:.1f}"


def inputs(rig):
    """MB/s for each input type and format."""
    yield "input", *FORMATS
    for name in sample_records.INPUTS:
        yield (
            name,
            *(
                _rate(rig, kind, input=name) if name != "binary" or kind == "bytes" else "-"
                for kind in FORMATS
            ),
        )


def compressions(rig):
    """MB/s for each compression."""
    yield "compression", *MAIN_FORMATS
    absent = {("zip", "parquet"), ("zip", "avro"), ("lz4", "avro")}
    for name in ("none", "gzip", "snappy", "lz4", "zstd", "zip"):
        yield (
            name,
            *(
                "-" if (name, kind) in absent else _rate(rig, kind, {"compression": name})
                for kind in MAIN_FORMATS
            ),
        )


def batches(rig):
    """MB/s for each shape of record and size of batch."""
    yield "shape", "records", *MAIN_FORMATS
    for shape in sample_records.SHAPES:
        for size in (1, 10, 1000, 20_000):
            connections = 8 if size == 20_000 else 64
            load = {"shape": shape, "batch": size, "connections": connections}
            yield shape, size, *(_rate(rig, kind, **load) for kind in MAIN_FORMATS)


def features(rig):
    """MB/s with prefixes in records, tokens, a compressed body and declared columns."""
    yield "with", *MAIN_FORMATS
    cases = {
        "1 prefix in records": {"prefixes": 1},
        "64 prefixes": {"prefixes": 64},
        "1,000 prefixes": {"prefixes": 1000, "connections": 1},
        "tokens": {"tokens": True},
        "a gzip body": {"gzipped": True},
        "declared columns": {"settings": {"columns": EVENT_COLUMNS}},
    }
    for name, load in cases.items():
        yield name, *(_rate(rig, kind, **load) for kind in MAIN_FORMATS)


def command_line(rig):
    """MB/s of `send` and `pull` for a file of 800,000 records, start-up included."""
    yield "command", "input", *MAIN_FORMATS
    for name in ("ndjson", "json", "csv"):
        files = commands.write_files(rig, "outbox", "events", name, copies=4)
        for command in (commands.send, commands.pull):
            rates = (f"{command(rig, files, format=kind).rate:.1f}" for kind in MAIN_FORMATS)
            yield command.__name__, name, *rates
