"""What a file that its caller names holds: the compression of its ending, and maybe no records."""

import gzip
import io
import json

import duckdb
import pyarrow as pa
import pytest
from avro.datafile import DataFileReader
from avro.io import DatumReader

from tests.support.files import all_files, read_bytes
from tests.support.in_process import landed_paths

NAMED = {"filePerBatch": True, "prefix": ""}
ONE = [{"id": 1}]
COLUMNS = [
    {"name": "id", "type": "int64", "required": True},
    {"name": "paid, net", "type": "decimal(9,2)"},
    {"name": "at", "type": "timestamp"},
    {"name": "more", "type": "json"},
]


def landed(server, answer):
    (path,) = landed_paths(answer)
    assert answer.json()["files"][0]["bytes"] == (server.directory / path).stat().st_size
    return server.directory / path


@pytest.mark.parametrize("level", [{}, {"compressionLevel": 9}])
def test_without_a_compression_setting_the_ending_of_the_name_decides(mock_sftp, in_process, level):
    service = in_process(mock_sftp.settings(format="csv", **NAMED, **level))
    for name in ("pay.csv", "PAY.DAT", "pay", "pay.gz.csv"):
        assert landed(mock_sftp, service.post(ONE, name=name)).read_bytes() == b"id\r\n1\r\n"
    for ending in (".gz", ".zip", ".zst", ".lz4", ".sz"):
        file = landed(mock_sftp, service.post(ONE, name=f"pay.csv{ending}"))
        assert read_bytes(file) == b"id\r\n1\r\n"
    shouted = landed(mock_sftp, service.post(ONE, name="LOUD.CSV.GZ"))
    unnamed = landed(mock_sftp, service.post(ONE))
    assert gzip.decompress(shouted.read_bytes()) == gzip.decompress(unnamed.read_bytes())


def test_a_compression_that_is_set_holds_for_every_name(mock_sftp, in_process):
    service = in_process(mock_sftp.settings(compression="gzip", **NAMED))
    file = landed(mock_sftp, service.post(ONE, name="pay.dat"))
    assert json.loads(gzip.decompress(file.read_bytes())) == ONE[0]


def test_the_ending_before_pgp_decides_for_an_encrypted_file(mock_sftp, in_process, gpg):
    encrypt = {"publicKey": gpg.public(gpg.new_key())}
    service = in_process(mock_sftp.settings(format="csv", encrypt=encrypt, **NAMED))
    plain, packed, empty = (
        gpg.decrypt(landed(mock_sftp, service.post(body, name=name)))
        for body, name in [(ONE, "a.csv.pgp"), (ONE, "a.csv.gz.gpg"), (b"", "b.csv.pgp")]
    )
    assert (plain, gzip.decompress(packed), empty) == (b"id\r\n1\r\n", b"id\r\n1\r\n", b"")


@pytest.mark.parametrize(
    ("kind", "name", "words"),
    [
        ("csv", "pay.csv.bz2", ".bz2, which sftpost does not write"),
        ("csv", "pay.tar.gz", ".tar.gz, which sftpost does not write"),
        ("csv", "pay.csv.pgp", "no encrypt setting"),
        ("parquet", "pay.parquet.gz", "parquet is compressed inside"),
        ("avro", "pay.zip", "avro is compressed inside"),
    ],
)
def test_an_ending_that_the_bytes_cannot_match_is_refused(
    mock_sftp, in_process, check, kind, name, words
):
    answer = in_process(mock_sftp.settings(format=kind, **NAMED)).post(ONE, name=name)
    assert (answer.status_code, all_files(mock_sftp.directory)) == (422, [])
    assert words in answer.json()["detail"]
    result = check(mock_sftp.settings(format=kind, extension=name[4:]), "--offline")
    assert result.status == 2
    assert words in result.err


@pytest.mark.parametrize("extension", ["csv", ".TXT", "csv.zip", "csv.zst"])
def test_an_extension_that_names_a_format_decides_the_compression(mock_sftp, in_process, extension):
    service = in_process(mock_sftp.settings(format="csv", extension=extension))
    assert read_bytes(landed(mock_sftp, service.post(ONE))) == b"id\r\n1\r\n"


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["", ".gz", ".zip", ".zst", ".lz4", ".sz"])
@pytest.mark.parametrize(
    ("settings", "content"),
    [
        ({"format": "ndjson"}, b""),
        ({"format": "json"}, b"[]\n"),
        ({"format": "text"}, b""),
        ({"format": "csv"}, b""),
        ({"format": "csv", "columns": COLUMNS}, b'id,"paid, net",at,more\r\n'),
        ({"format": "csv", "columns": COLUMNS, "csv": {"header": False}}, b""),
    ],
)
def test_a_named_batch_with_no_records_makes_its_file(
    mock_sftp, in_process, settings, content, ending
):
    answer = in_process(mock_sftp.settings(**settings, **NAMED)).post(b"", name=f"none{ending}")
    assert answer.json()["records"] == 0
    assert read_bytes(landed(mock_sftp, answer)) == content


@pytest.mark.parametrize("columns", [COLUMNS, None])
def test_an_empty_parquet_file_has_the_declared_columns(mock_sftp, in_process, columns):
    service = in_process(mock_sftp.settings(format="parquet", columns=columns, **NAMED))
    empty, full = (landed(mock_sftp, service.post(b, name=n)) for b, n in [(b"", "a"), (ONE, "b")])
    with duckdb.connect() as database:
        assert database.execute(f"from read_parquet('{empty}')").fetchall() == []
        schemas = [
            database.execute(f"select * exclude file_name from parquet_schema('{file}')").fetchall()
            for file in (empty, full)
        ]
    assert not columns or schemas[0] == schemas[1]


def test_an_empty_avro_file_has_the_declared_columns(mock_sftp, in_process):
    service = in_process(mock_sftp.settings(format="avro", columns=COLUMNS, **NAMED))
    empty, full = (
        DataFileReader(
            io.BytesIO(landed(mock_sftp, service.post(body, name=name)).read_bytes()), DatumReader()
        )
        for body, name in [(b"", "a"), (ONE, "b")]
    )
    assert (list(empty), empty.schema) == ([], full.schema)


def test_an_empty_file_has_its_prefix_and_control_file_and_takes_its_name(mock_sftp, in_process):
    service = in_process(mock_sftp.settings(controlFile={"lines": {"rows": "{records}"}}, **NAMED))
    assert landed_paths(service.post(b"\n", name="a.csv", prefix="out/")) == ["out/a.csv"]
    assert (mock_sftp.directory / "out/a.csv.ctl").read_text() == "rows=0\n"
    assert service.post(b"", name="a.csv", prefix="out/").status_code == 409
    assert service.post(b"", name="a.csv", prefix="../").status_code == 422
    assert landed_paths(service.post(b"")) == []


def test_an_empty_file_has_the_columns_or_the_prefix_that_its_body_gives(mock_sftp, in_process):
    def post(name, content_type, body):
        return landed(
            mock_sftp, service.post(body, name=name, headers={"Content-Type": content_type})
        )

    service = in_process(mock_sftp.settings(format="csv", **NAMED))
    stream = io.BytesIO()
    pa.ipc.new_stream(stream, pa.schema({"id": pa.int8(), "at": pa.date32()})).close()
    arrow = post("a", "application/vnd.apache.arrow.stream", stream.getvalue())
    header = post("b", "text/csv", b"id,__destination.prefix,at\n")
    assert arrow.read_bytes() == header.read_bytes() == b"id,at\r\n"
    envelope = b'{"__destination": {"prefix": "out/"}, "records": []}'
    assert post("c", "application/json", envelope) == mock_sftp.directory / "out/c"


def test_a_named_batch_whose_records_are_all_bad_is_refused(mock_sftp, in_process):
    service = in_process(mock_sftp.settings(columns=COLUMNS, maxErrorCount=9, **NAMED))
    answer = service.post([{"id": "x"}, {"id": "y"}], name="pay.csv")
    assert (answer.status_code, answer.json()["record"]) == (422, 1)
    assert all_files(mock_sftp.directory) == []
