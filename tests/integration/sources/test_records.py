"""What a source makes of records, and that it reads back what a destination wrote."""

import base64
import csv
import io
import json
import random

import pysequoia
import pytest

from app.config.root import parse
from app.errors import ConfigError
from app.runtime import Runtime, load_config
from app.sources.listing import split
from tests.integration.sources.rig import Rig, numbered
from tests.support.files import read_bytes, visible_files
from tests.support.ftp_servers import Vsftpd
from tests.support.receiver import Receiver
from tests.support.tables import read_parquet

FLAT = [{"id": str(n), "text": text} for n, text in enumerate(['a,"b"', "日本\r\n😀", "", None])]
NESTED = [row | {"big": 2**63 - 1, "in": {"list": [0.1, None]}} for row in FLAT]
LINES = [{"_raw": text} for text in ("one", "", " 日本 ")]
SAMPLES = dict.fromkeys(("ndjson", "json", "parquet", "avro", "bytes"), NESTED)
SAMPLES |= {"csv": FLAT, "text": LINES}
NOT_OFFERED = {("parquet", "zip"), ("avro", "zip"), ("avro", "lz4")}


async def run_all(config):
    """Runs each source in turn."""
    async with Runtime(parse(config), polling=False) as runtime:
        for source in runtime.sources.values():
            run = source.new_run("pull")
            await source.run_once(run)
            assert run.summary.state == "succeeded", source.history.details(run.summary, 10)


def there_and_back(rig, writing, reading, last=None, **first):
    """`in` feeds the destination `middle`, whose files the source `back` reads."""
    (rig.folder / "middle").mkdir(exist_ok=True)
    (rig.folder / "middle").chmod(0o777)
    middle = f"{rig.remote}/middle"
    config = rig.config(paths=[f"{rig.remote}/*.in"], destination="middle", **first)
    config["sources"] += rig.config(id="back", paths=[middle], **reading)["sources"]
    written = rig.server.settings(id="middle", directory=middle, **writing)
    return config | {"destinations": [last or rig.destination, written]}


@pytest.mark.slow
@pytest.mark.parametrize("kind", SAMPLES)
async def test_every_format_and_compression_is_read_back_equal(rig, kind):
    reading = (
        {"format": "ndjson", "framing": "escapedLines"} if kind == "bytes" else {"format": kind}
    )
    for compression in ("none", "gzip", "snappy", "lz4", "zstd", "zip"):
        if (kind, compression) not in NOT_OFFERED:
            rig.put(f"{compression}.in", SAMPLES[kind])
            await run_all(
                there_and_back(rig, {"format": kind, "compression": compression}, reading)
            )
            assert rig.records == SAMPLES[kind], compression
            rig.receiver.posts.clear()


async def test_encrypted_files_are_read_back_and_leave_nothing_on_disk(rig, tmp_path):
    secret = pysequoia.Tsk.generate("us")
    (tmp_path / "secret").write_text(str(secret))
    (tmp_path / "public").write_text(str(secret.extract_certificate()))
    rig.put("a.in", NESTED)
    writing = {"encrypt": {"publicKey": {"file": str(tmp_path / "public")}}}
    reading = {"decrypt": {"privateKey": {"file": str(tmp_path / "secret")}}}
    await run_all(there_and_back(rig, writing, reading))
    assert (rig.records, list((tmp_path / "state/spool").glob("*/*"))) == (NESTED, [])


async def test_any_bytes_come_back_through_escaped_lines(rig):
    chance = random.Random(7)
    blobs = [bytes(range(256)), b"\\n\n\\\\r\r\n\\", b"\xef\xbb\xbf\n"]
    blobs += [bytes(chance.choices(b"\\nr\n\r\x00\xff", k=size)) for size in range(1, 20)]
    for n, blob in enumerate(blobs):
        rig.put(f"{n:02}.in", blob)
    reading = {"format": "blob", "framing": "escapedLines"}
    await run_all(there_and_back(rig, {"format": "bytes"}, reading, format="blob"))
    assert [base64.b64decode(record["body"]) for record in rig.records] == blobs


async def test_csv_goes_from_ftps_to_parquet_and_to_http(running, openssh, tmp_path):
    rig = Rig(running(Vsftpd(tls="explicit")), running(Receiver()), tmp_path)
    rows = [{"Airport Name": f'O\'Hare, "{n}"', "Cost $": f"0{n}"} for n in range(5000)]
    text = io.StringIO()
    writer = csv.DictWriter(text, rows[0])
    writer.writeheader()
    writer.writerows(rows)
    rig.put("strikes.csv", "\ufeff" + text.getvalue())
    await rig.pull(format="csv")
    rig.destination = openssh.settings(id="out", format="parquet")
    config = rig.config(format="csv", id="again")
    await run_all(config)
    [file] = visible_files(openssh.directory)
    assert rig.records == read_parquet(read_bytes(file)) == rows


async def test_bad_rows_are_left_out_up_to_the_limit_and_kept_in_the_history(rig):
    rig.put("a.csv", "Title\r\nid,city\r\n1,Graz\r\nx,Linz\r\n\r\n3\r\n4,Wien\r\n")
    rig.put("b.csv", "Title\nid,city\nx,a\ny,b\n5,c\nz,d\n")
    columns = [{"name": "id", "type": "int64"}, {"name": "city"}]
    run = await rig.pull(format="csv", skipLines=1, columns=columns, maxErrorCount=2)
    assert rig.records == [{"id": 1, "city": "Graz"}, {"id": 4, "city": "Wien"}]
    rows = [(row.file[-5:], row.line, row.field, row.text) for row in run.rejected]
    assert sorted(rows)[:2] == [("a.csv", 4, "id", "x,Linz"), ("a.csv", 6, None, "3")]
    assert run.errors["b.csv"].startswith("line 6, field 'id': ")
    assert "maxErrorCount" in run.errors["b.csv"]


@pytest.mark.parametrize(("allowed", "landed"), [(0, []), (1, numbered(1))])
async def test_what_the_destination_rejects_is_reported_with_its_line(rig, allowed, landed):
    rig.put("a", '{"n":0}\n\n{"n":"x"}\n')
    rig.destination |= {"columns": [{"name": "n", "type": "int64"}], "maxErrorCount": allowed}
    run = await rig.pull()
    assert (rig.records, [(row.line, row.field) for row in run.rejected]) == (landed, [(3, "n")])


@pytest.mark.parametrize("declared", [False, True])
@pytest.mark.parametrize(
    ("kind", "text", "records", "offsets"),
    [
        ("ndjson", '{"a":"1"} \r\n\n{ }\n', [{"a": "1"}, {}], [0, 13]),
        ("csv", "a\n1\n22\n", [{"a": "1"}, {"a": "22"}], [2, 4]),
        ("text", "é\ntwo", [{"a": "é"}, {"a": "two"}], [0, 3]),
    ],
)
async def test_fields_are_added(rig, kind, text, records, offsets, declared):
    rig.put('a "b"', text)
    run = await rig.pull(
        format=kind,
        field="a" if kind == "text" else None,
        columns=[{"name": "a"}] if declared else None,
        addFields={"from": "path", "time": "modTime", "at": "offset"},
    )
    facts = {"from": f'{rig.remote}/a "b"', "time": "2020-09-13T12:26:40Z"}
    assert run.errors == {}
    assert rig.records == [r | facts | {"at": at} for r, at in zip(records, offsets, strict=True)]


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({"format": "ndjson"}, '{"p": {"n": 7}}\n{"p": {"n": "x"}}\n'),
        ({"format": "csv"}, "p.n\n7\nx\n"),
        ({"format": "csv", "header": False}, "7\nx\n"),
    ],
)
async def test_columns_read_other_fields_and_constants(rig, settings, text):
    rig.put("a", text)
    columns = [
        {"name": "kind", "value": "007"},
        {"name": "file", "from": "path"},
        {"name": "n", "from": "p.n", "type": "int64"},
    ]
    run = await rig.pull(columns=columns, addFields={"path": "path"}, maxErrorCount=1, **settings)
    assert rig.records == [{"kind": "007", "file": f"{rig.remote}/a", "n": 7}]
    assert [row.field for row in run.rejected] == ["p.n"]


@pytest.mark.parametrize(("kind", "text"), [("ndjson", '{"\\u0061":1}'), ("csv", "a\n1")])
async def test_an_added_field_replaces_none(rig, kind, text):
    rig.put("file", text)
    run = await rig.pull(format=kind, addFields={"a": "path"})
    assert (rig.records, "is in the record already" in run.errors["file"]) == ([], True)


async def test_a_path_filter_and_links_choose_each_file_once(rig):
    rig.put("2027/a.json", json.dumps(numbered(2)))
    rig.put("2027/b.json", "[")
    (rig.folder / "0-current").symlink_to("2027")
    (rig.folder / "2027/up").symlink_to("..")
    paths = [f"{rig.remote}/*", f"{rig.remote}/0-current"]
    run = await rig.pull(format="json", paths=paths, pathRegex=r"/a\.")
    assert ([file.path for file in run.files], run.records) == ([f"{rig.remote}/2027/a.json"], 2)


@pytest.mark.parametrize(
    ("pattern", "root", "matched", "passed"),
    [
        ("/out/*.csv", "/out", ["a.csv", ".a.csv", "x.csv/part"], ["a.csv.gz", "sub/a.csv"]),
        ("out/**/a?", "out", ["ab", "x/y/ab"], ["a", "x/abc"]),
        ("./r [1].csv", "", ["r [1].csv", "r 1.csv"], ["r 2.csv"]),
        ("/Zoë*", "/", ["Zoe\u0308 2"], ["Zoe"]),
        ("/out/", "/out", ["a", "b/c"], []),
    ],
)
def test_globs(pattern, root, matched, passed):
    found, glob = split(pattern)
    assert (found, [path for path in matched + passed if glob.matches(path)]) == (root, matched)


def test_keys_and_the_delimiter_are_checked_at_the_start(rig, tmp_path):
    (tmp_path / "key").write_text("not a key")
    key = {"file": str(tmp_path / "key")}
    path = rig.config_file(format="csv", delimiter='"', privateKey=key, decrypt={"privateKey": key})
    with pytest.raises(ConfigError) as caught:
        load_config(path)
    places = {
        fault.partition(":")[0].removeprefix("sources[0].") for fault in caught.value.messages
    }
    assert places == {"decrypt.privateKey", "privateKey", "delimiter"}


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"destination": "elsewhere"}, r"sources\[0\].destination: elsewhere is not one of out"),
        ({"mode": "tail", "afterRead": "delete"}, "drop afterRead"),
        ({"mode": "tail", "format": "parquet"}, "mode tail needs format"),
        ({"minimumAge": 1}, "did you mean minimumAgeSecs"),
        ({"keepDays": 1}, "only type hosted has it"),
        ({"exclude": "*.bak"}, r"must be a list; write \[a\]"),
    ],
)
def test_settings_that_cannot_work_stop_the_start(rig, settings, complaint):
    with pytest.raises(ConfigError, match=complaint):
        parse(rig.config(**settings))


@pytest.mark.parametrize(
    "name", [{"prefix": "{recordType}/"}, {"fileName": "{recordType}{random}"}]
)
def test_a_destination_that_needs_a_record_type_stops_the_start(rig, name):
    rig.destination = rig.server.settings(id="out", **name)
    with pytest.raises(ConfigError, match=r"out has \{recordType}"):
        parse(rig.config())
