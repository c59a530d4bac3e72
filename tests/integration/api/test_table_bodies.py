"""Bodies that are tables, and declared columns, from the request to an independent reader."""

import csv
import gzip
import io
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime
from decimal import Decimal

import duckdb
import pyarrow as pa
import pytest
from avro.datafile import DataFileReader
from avro.io import DatumReader

from tests.support.bodies import ARROW, AVRO, NDJSON, PARQUET, arrow_stream
from tests.support.files import read_bytes, read_records, visible_files
from tests.support.programs import wait_until
from tests.support.typed_files import apache_avro, arrow_parquet

pytestmark = pytest.mark.slow

FORMATS = ["ndjson", "json", "csv", "parquet", "avro"]
COLUMNS = [
    {"name": "id", "type": "int64", "required": True},
    {"name": "price", "type": "decimal(8,2)"},
    {"name": "day", "type": "date", "pattern": "%d.%m.%Y"},
    {"name": "paid", "type": "bool"},
    {"name": "note", "type": "json"},
    {"name": "absent", "type": "float64"},
]
TYPED = [7, Decimal("1.10"), date(2027, 2, 1), True, "[1.10]", None]
AS_JSON = [7, 1.1, "2027-02-01", True, [1.1], None]
AS_TEXT = ["7", "1.10", "2027-02-01", "true", "[1.10]", ""]


@pytest.fixture
def deliver(mock_sftp, start_service):
    """Starts a destination for each format; `post` gives the answer and the file that landed."""

    def start(formats, **settings):
        destinations = [{"id": f, **mock_sftp.settings(format=f, **settings)} for f in formats]
        service = start_service({"destinations": destinations})

        def post(name, body, content_type):
            answer = service.post(body, name, content_type)
            files = answer.json().get("files", [])
            return answer, [mock_sftp.directory / file["path"] for file in files]

        return post

    return start


def read(path):
    if ".parquet" in path.suffixes:
        return duckdb.read_parquet(str(path)).to_arrow_table().to_pylist()
    if ".avro" in path.suffixes:
        with DataFileReader(path.open("rb"), DatumReader()) as reader:
            return list(reader)
    if ".csv" in path.suffixes:
        return list(csv.DictReader(io.StringIO(read_bytes(path).decode(), newline="")))
    return read_records(path)


def test_csv_cells_stay_text_in_every_format(deliver):
    post = deliver([*FORMATS, "bytes", "text"])
    body = 'zip,_raw\r\n007,"2027-01-01, ""é"""\r\n1.10,NA\r\n'
    expected = [{"zip": "007", "_raw": '2027-01-01, "é"'}, {"zip": "1.10", "_raw": "NA"}]
    for name in FORMATS:
        _, [path] = post(name, body, "text/csv")
        assert read(path) == expected, name
    _, [path] = post("bytes", body, "text/csv")
    assert read_bytes(path).decode() == '007,"2027-01-01, ""é"""\n1.10,NA\n'
    _, [path] = post("text", "zip\t_raw\n007\ta,b\n", "text/tab-separated-values")
    assert read_bytes(path) == b"a,b\n"


def test_arrow_types_are_kept(deliver):
    post = deliver(FORMATS)
    moment = datetime(2027, 1, 31, 9, 30, tzinfo=UTC)
    row = {"n": 2**53 + 1, "price": Decimal("1.10"), "at": moment, "blob": b"\xff", "tags": ["a"]}
    as_json = {**row, "price": 1.1, "at": "2027-01-31T09:30:00.000000Z", "blob": "/w=="}
    as_text = {**as_json, "n": str(2**53 + 1), "price": "1.10", "tags": '["a"]'}
    body = arrow_stream(pa.Table.from_pylist([row]), compression="zstd")
    for name, expected in zip(FORMATS, [as_json, as_json, as_text, row, row], strict=True):
        _, [path] = post(name, body, ARROW)
        assert read(path) == [expected], name
    assert post("json", body[:-8], ARROW)[0].status_code == 400


def test_declared_columns_type_csv_and_shape_json(deliver):
    post = deliver(FORMATS, columns=COLUMNS)
    names = [column["name"] for column in COLUMNS]
    as_csv = "Paid;id;day;price;note\nYES;007;1.2.2027;1.10;[1.10]\n"
    as_json = '{"paid": true, "id": "7", "day": "1.2.2027", "price": 1.10, "note": [1.10]}\n'
    for name, values in zip(FORMATS, [AS_JSON, AS_JSON, AS_TEXT, TYPED, TYPED], strict=True):
        expected = list(zip(names, values, strict=True))
        _, [path] = post(name, as_csv, "text/csv; delimiter=semicolon")
        assert [list(row.items()) for row in read(path)] == [expected], name
        _, [path] = post(name, as_json, NDJSON)
        if "json" in name:
            assert as_json.strip() in read_bytes(path).decode()
        else:
            assert [list(row.items()) for row in read(path)] == [expected], name


def test_a_bad_record_refuses_its_own_batch_and_no_other(mock_sftp, serve):
    service = serve(mock_sftp, format="parquet", columns=COLUMNS[:1], holdSecs=600, prefix="")
    with ThreadPoolExecutor() as pool:
        held = pool.submit(service.post, [{"id": 1}], wait=None)
        wait_until(lambda: service.metric("sftpost_open_files") == 1)
        refused = service.post("id\n2\nconfidential\n", content_type="text/csv")
        last = service.post("id\n3\n", content_type="text/csv")
        assert (held.result().status_code, last.status_code) == (200, 200)
    assert refused.status_code == 422
    assert "record 2, field 'id': expected int64" in refused.json()["detail"]
    assert "confidential" not in refused.text + service.logs
    assert [read(path) for path in visible_files(mock_sftp.directory)] == [[{"id": 1}, {"id": 3}]]


def test_max_error_count_covers_every_kind_of_bad_row(deliver):
    post = deliver(["avro"], columns=COLUMNS[:1], maxErrorCount=3)
    body = "id,__destination.prefix\n1,a/\nx,a/\n3\n4,../\n5,a/\n"
    answer, [path] = post("avro", body, "text/csv")
    assert read(path) == [{"id": 1}, {"id": 5}]
    assert [entry["record"] for entry in answer.json()["rejected"]] == [2, 3, 4]
    assert post("avro", body + "y,a/\n", "text/csv")[0].status_code == 422


def test_declared_columns_shape_the_rows_of_every_prefix(deliver):
    post = deliver(["parquet"], columns=COLUMNS[:2], maxErrorCount=1)
    body = "id,price,__destination.prefix\n1,0.5,a/\n2,,b/\n03,7,a/\n"
    for last, rejected in [("", []), ("x,1,b/\n", [4])]:
        answer, paths = post("parquet", body + last, "text/csv")
        assert [entry["record"] for entry in answer.json().get("rejected", [])] == rejected
        assert {path.parent.name: read(path) for path in paths} == {
            "a": [{"id": 1, "price": Decimal("0.50")}, {"id": 3, "price": Decimal("7.00")}],
            "b": [{"id": 2, "price": None}],
        }


def parquet_and_avro(folder, rows):
    """The same rows from DuckDB and from Apache's Avro library. Each is an id and a prefix."""
    values = ", ".join(f"('{id_}', '{prefix}')" for id_, prefix in rows)
    columns = "id, 'é' as _raw, {'prefix': p} as __destination"
    duckdb.sql(f"select {columns} from (values {values}) t(id, p)").write_parquet(f"{folder}/file")
    prefix = {"type": "record", "name": "To", "fields": [{"name": "prefix", "type": "string"}]}
    types = {"id": "string", "_raw": "string", "__destination": prefix}
    fields = [{"name": name, "type": type_} for name, type_ in types.items()]
    records = [{"id": id_, "_raw": "é", "__destination": {"prefix": p}} for id_, p in rows]
    avro = apache_avro({"type": "record", "name": "Row", "fields": fields}, records, "deflate")
    return {PARQUET: (folder / "file").read_bytes(), AVRO: avro}


def test_parquet_and_avro_bodies_land_in_every_format(deliver, tmp_path):
    post = deliver([*FORMATS, "text", "bytes"])
    for content_type, body in parquet_and_avro(tmp_path, [("1", "a/"), ("2", "b/")]).items():
        for name in FORMATS:
            _, paths = post(name, body, content_type)
            assert {path.parent.name: read(path) for path in paths} == {
                "a": [{"id": "1", "_raw": "é"}],
                "b": [{"id": "2", "_raw": "é"}],
            }, name
        assert [read_bytes(p).decode() for p in post("text", body, content_type)[1]] == ["é\n"] * 2
        landed = sorted(read_bytes(p).decode() for p in post("bytes", body, content_type)[1])
        assert landed == ['{"id":"1","_raw":"é"}\n', '{"id":"2","_raw":"é"}\n']


def test_compressed_parquet_and_avro_bodies_meet_the_declared_columns(mock_sftp, serve, tmp_path):
    columns = [COLUMNS[0], {"name": "_raw", "type": "string"}]
    service = serve(mock_sftp, format="parquet", columns=columns, maxErrorCount=2)
    rows = [("1", "a/"), ("x", "a/"), ("3", "../"), ("4", "a/")]
    bodies = parquet_and_avro(tmp_path, rows).values()
    for content_type, body in zip(["application/x-parquet", "avro/binary"], bodies, strict=True):
        gzipped = {"Content-Encoding": "gzip"}
        answer = service.post(
            gzip.compress(body), content_type=content_type, headers=gzipped
        ).json()
        assert [entry["record"] for entry in answer["rejected"]] == [2, 3]
        [file] = answer["files"]
        assert read(mock_sftp.directory / file["path"]) == [{"id": n, "_raw": "é"} for n in (1, 4)]


def test_a_bad_parquet_or_avro_body_is_refused_with_its_cause(mock_sftp, serve, tmp_path):
    service = serve(mock_sftp)
    for content_type, body in parquet_and_avro(tmp_path, [("1", "a/")]).items():
        cut = service.post(body[:-5], content_type=content_type)
        assert (cut.status_code, "cut off" in cut.text) == (400, True)
        for wrong in ("application/json", NDJSON, "text/csv"):
            answer = service.post(body, content_type=wrong)
            assert (answer.status_code, f"Content-Type {content_type}" in answer.text) == (
                400,
                True,
            )
    indexes = pa.repeat(pa.scalar(0, pa.int32()), 10**5)
    ten_gigabytes = pa.DictionaryArray.from_arrays(indexes, ["x" * 10**5])
    body = arrow_parquet(ten_gigabytes, store_schema=False, compression="zstd")
    answer = service.post(body, content_type=PARQUET)
    assert (answer.status_code, "unpacks to more than" in answer.text) == (413, True)
    assert visible_files(mock_sftp.directory) == []
