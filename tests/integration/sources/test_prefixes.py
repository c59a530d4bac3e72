"""A partner's file chooses no folder, unless the source allows it."""

import io
import json

import fastavro
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from app.config.root import parse
from app.errors import ConfigError
from app.runtime import Runtime
from tests.integration.sources.rig import numbered
from tests.support.files import read_bytes, visible_files
from tests.support.service import ndjson

KEY = "__destination.prefix"
ROWS = [{"n": str(n), KEY: to} for n, to in enumerate(["other/", None, "../up/", "other/"])]
BARE = [{"n": row["n"]} for row in ROWS]


def parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


def avro(rows):
    prefix = {"name": "prefix", "type": ["null", "string"]}
    route = {"type": "record", "name": "Route", "fields": [prefix]}
    fields = [{"name": "n", "type": "string"}, {"name": "__destination", "type": route}]
    nested = [{"n": row["n"], "__destination": {"prefix": row[KEY]}} for row in rows]
    schema = {"type": "record", "name": "Row", "fields": fields}
    fastavro.writer(file := io.BytesIO(), schema, nested)
    return file.getvalue()


FILES = [
    ("csv", f"n,{KEY}\n" + "".join(f"{row['n']},{row[KEY] or ''}\n" for row in ROWS)),
    ("ndjson", ndjson(ROWS)),
    ("json", json.dumps(ROWS)),
    ("json", json.dumps({KEY: "other/", "records": BARE})),
    ("parquet", parquet(ROWS)),
    ("avro", avro(ROWS)),
]


@pytest.mark.parametrize("columns", [None, [{"name": "n"}]])
@pytest.mark.parametrize(("kind", "content"), FILES, ids=[kind for kind, _ in FILES])
async def test_a_files_prefixes_are_ignored_with_a_warning(rig, kind, content, columns):
    rig.put("a", content)
    run = await rig.pull(format=kind, columns=columns, prefix="acme/")
    assert (run.state, rig.records) == ("succeeded", BARE)
    assert rig.receiver.header("X-Destination-Prefix") == ["acme/"]
    [warning] = run.warnings
    assert f"{rig.remote}/a" in warning
    assert "recordPrefixes" in warning


NUMBERED = [{KEY: n, "n": str(n), "__source": {"bytes": "x"}} for n in range(4)]
MANY = [{"n": str(n), KEY: f"{n}/"} for n in range(1100)]


@pytest.mark.parametrize(
    ("kind", "content", "count"),
    [
        pytest.param("ndjson", ndjson(NUMBERED), 4, id="numbers in ndjson"),
        pytest.param("json", json.dumps({"__destination": "Oslo", "records": BARE}), 4, id="top"),
        pytest.param("parquet", parquet(NUMBERED), 4, id="numbers in parquet"),
        pytest.param("csv", "n,__destination\n0,Oslo\n", 1, id="no prefix in csv"),
        pytest.param("ndjson", ndjson(MANY), 1100, id="many in ndjson"),
        pytest.param("parquet", parquet(MANY), 1100, id="many in parquet"),
    ],
)
async def test_ignored_prefixes_reject_nothing(rig, kind, content, count):
    rig.put("a", content)
    run = await rig.pull(format=kind)
    assert (run.state, rig.records) == ("succeeded", [{"n": str(n)} for n in range(count)])
    assert "recordPrefixes" in run.warnings[0]


async def test_the_bytes_format_gets_the_lines_in_order_under_the_sources_prefix(rig, openssh):
    rig.destination = openssh.settings(id="out", format="bytes", compression="none", prefix="in/")
    rig.put("a", ROWS)
    await rig.pull(prefix="acme/", columns=[{"name": "n"}])
    [file] = visible_files(openssh.directory)
    assert (file.parent, read_bytes(file)) == (openssh.directory / "acme/in", ndjson(ROWS))


@pytest.mark.parametrize(("kind", "content"), [FILES[1], FILES[4]], ids=["ndjson", "parquet"])
async def test_record_prefixes_stay_below_the_sources_prefix(rig, kind, content):
    rig.put("a", content)
    run = await rig.pull(format=kind, prefix="acme/", recordPrefixes=True, maxErrorCount=1)
    sent = {post.headers["X-Destination-Prefix"]: post.records for post in rig.receiver.posts}
    assert sent == {"acme/other/": [BARE[0], BARE[3]], "acme/": [BARE[1]]}
    assert ([row.field for row in run.rejected], run.warnings) == ([KEY], [])


async def test_a_load_follows_the_same_rule(rig, monkeypatch):
    monkeypatch.setenv("API_KEY", "the-key")
    rig.put("a.csv", FILES[0][1])
    rig.put(
        "ctl/a.ctl", "uploadFilename=a.csv\nuserAPIKey=the-key\nrunTaskJob=j\ntargetTableName=t"
    )
    loads = {"directory": f"{rig.remote}/ctl", "apiKey": "API_KEY", "tables": {"t": {}}}
    run = await rig.pull(format="csv", controlFiles=loads, prefix="acme/")
    assert (run.loads[0].state, rig.records) == ("loaded", BARE)
    assert rig.receiver.header("X-Destination-Prefix") == ["acme/"]


@pytest.mark.parametrize("prefix", ["acme", "../acme/", "/acme/"])
def test_a_prefix_is_whole_folders(rig, prefix):
    with pytest.raises(ConfigError, match=r"sources\[0\].prefix"):
        parse(rig.config(prefix=prefix))


async def test_rows_that_are_left_out_are_counted(rig):
    rig.put("a", ndjson(numbered(1)) + b'not JSON\n{"n": "x"}\n')
    rig.put("b-fails", b"1\n2\n3\n")
    rig.destination["columns"] = [{"name": "n", "type": "int64"}]
    async with Runtime(parse(rig.config(maxErrorCount=2)), polling=False) as runtime:
        source = runtime.sources["in"]
        await source.run_once(source.new_run("pull"))
        count = runtime.metrics.registry.get_sample_value
        assert count("sftpost_source_records_rejected_total", {"source": "in"}) == 2
