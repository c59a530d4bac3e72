"""What a destination writes, a source reads back equal; what is damaged, it refuses."""

import base64
import datetime
import decimal
import gzip
import io
import json
import random
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pysequoia
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from app.errors import MalformedError, TooLargeError, UnsupportedError
from app.records.base import Rejects
from app.records.raw import BytesRecord
from tests.support.source_files import originals_in, parts_of, read, reading_for, written

COMPRESSIONS = ["none", "gzip", "snappy", "lz4", "zstd", "zip"]
NOT_OFFERED = {("parquet", "zip"), ("avro", "zip"), ("avro", "lz4")}
ESCAPED = {"framing": "escapedLines"}

TEXTS = ["plain", "", None, ' "quoted", ', "a\r\nb\nc", "日本 😀", "back\\n", "007", "NA", "\x00"]
FLAT = [{"id": str(n), "first name": text} for n, text in enumerate(TEXTS)]
NESTED = [
    row | {"big": 2**63 - 1, "real": 0.1, "yes": True, "in": {"é-1": [1, None]}, "list": [{"a": 1}]}
    for row in FLAT
]
LINES = [{"_raw": text} for text in ("", " a\\n ", "日本", '{"a":1}', "")]
RECORDS = {"ndjson": NESTED, "json": NESTED, "parquet": NESTED, "avro": NESTED, "bytes": NESTED}
RECORDS |= {"csv": FLAT, "text": LINES}


def read_back(kind, file, **options):
    if kind == "bytes":
        kind, options = "ndjson", ESCAPED | options
    return read(kind, file.data, 1000, file.name, **options)


@pytest.mark.parametrize(
    ("kind", "compression"),
    [(k, c) for k in RECORDS for c in COMPRESSIONS if (k, c) not in NOT_OFFERED],
)
def test_every_format_and_compression(kind, compression):
    batch = RECORDS[kind]
    assert read_back(kind, written(kind, batch, batch * 50, compression=compression)) == batch * 51


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    for name in ("ours", "other"):
        secret = pysequoia.Tsk.generate(name)
        (folder / name).write_text(str(secret))
        (folder / f"{name}.pub").write_text(str(secret.extract_certificate()))
    return {path.name: {"file": str(path)} for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("kind", "compression", "armor"),
    [("ndjson", "gzip", False), ("csv", "zip", True), ("parquet", "zstd", False)],
)
def test_encrypted_files(keys, kind, compression, armor):
    encrypt = {"publicKey": keys["ours.pub"], "signWith": keys["other"], "armor": armor}
    file = written(kind, RECORDS[kind], compression=compression, encrypt=encrypt)
    assert read_back(kind, file, decrypt={"privateKey": keys["ours"]}) == RECORDS[kind]


def test_an_encrypted_file_that_cannot_be_read_says_why(keys):
    file = written("ndjson", FLAT, encrypt={"publicKey": keys["ours.pub"]})
    with pytest.raises(UnsupportedError, match="set decrypt"):
        read_back("ndjson", file)
    with pytest.raises(MalformedError, match="not encrypted to this"):
        read_back("ndjson", file, decrypt={"privateKey": keys["other"]})
    with pytest.raises(MalformedError, match="damaged"):
        read_back(
            "ndjson", file._replace(data=file.data[:-1]), decrypt={"privateKey": keys["ours"]}
        )


@pytest.mark.parametrize("kind", ["parquet", "avro"])
def test_typed_values(kind):
    moment = datetime.datetime(1969, 2, 28, 1, 2, 3, 456789, tzinfo=datetime.UTC)
    values = [moment, moment.replace(tzinfo=None), moment.date(), moment.time(), b"\xff", 0.1]
    values += [decimal.Decimal("-1.10"), [moment], {"at": moment.date()}]
    table = pa.table({f"c{n}": [value, None] for n, value in enumerate(values)})
    (part,) = parts_of(written(kind, table).data, reading_for(kind))
    assert part.groups[""].typed_rows(Rejects()).table.to_pylist() == table.to_pylist()


def test_json_keeps_its_digits():
    line = b'{"price":1.10,"huge":123456789012345678901234567890,"e":1E+2}'
    for kind in ("ndjson", "json"):
        data = written(kind, line, compression="none").data
        assert originals_in(parts_of(data, reading_for(kind))) == [line]


awkward = st.lists(st.sampled_from([b"\\", b"n", b"r", b"\n", b"\r", b"\xff"])).map(b"".join)


@given(st.lists(st.binary() | awkward, min_size=1), st.integers(1, 50))
@example([b"\xef\xbb\xbfa", b"", b"\r", bytes(range(256)), b""], 1)
@example([b"\xff\xfea\x00"], 1)
@example([b"\x1f\x8b\x08"], 1)
def test_escaped_lines_give_back_any_bytes(values, step):
    data = written("bytes", *map(BytesRecord, values), compression="none").data
    for kind in ("blob", "text"):
        reading = reading_for(kind, keep_originals=True, **ESCAPED)
        assert originals_in(parts_of(data, reading, step)) == values
    records = read("blob", data, step, **ESCAPED)
    assert [base64.b64decode(record["body"]) for record in records] == values


def test_escaped_lines_longer_than_a_block():
    values = [random.Random(n).randbytes(size) for n, size in enumerate([2**20, 5, 3 * 2**20])]
    file = written("bytes", *map(BytesRecord, values))
    reading = reading_for("blob", keep_originals=True, **ESCAPED)
    same = originals_in(parts_of(file.data, reading, name=file.name)) == values
    assert same


def test_escaped_json_may_span_lines():
    sent = json.dumps(FLAT[4], indent=2).replace("\n", "\r\n").encode()
    assert read_back("bytes", written("bytes", BytesRecord(sent))) == [FLAT[4]]


@pytest.mark.parametrize("compression", COMPRESSIONS[1:])
def test_a_cut_off_archive_is_refused(compression):
    name, data = written("ndjson", FLAT, compression=compression)
    between_chunks = {10} if compression == "snappy" else set()  # its frames have no end mark
    for length in {*range(1, len(data))} - between_chunks:
        with pytest.raises(MalformedError, match="cut off"):
            read("ndjson", data[:length], name=name)


@pytest.mark.parametrize("compression", COMPRESSIONS[1:])
def test_a_changed_byte_never_gives_other_records(compression):
    name, data = written("ndjson", FLAT, compression=compression)
    for at in range(len(data)):
        damaged = data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]
        try:
            records = read("ndjson", damaged, name=name)
        except (MalformedError, UnsupportedError):
            continue
        assert records == FLAT, at


def zipped(files):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return data.getvalue()


def test_a_zip_from_a_mac_holds_one_file():
    data = zipped({"x/": "", "x/a.csv": "a\n1\n", "__MACOSX/x/._a.csv": "?"})
    assert read("csv", data, name="x.zip") == [{"a": "1"}]


@pytest.mark.parametrize("kind", ["ndjson", "json", "csv", "text"])
def test_compression_without_its_ending_is_read_when_named_and_else_reported(kind):
    data = written(kind, RECORDS[kind]).data
    assert gzip.decompress(data)
    assert read(kind, data, compression="gzip") == RECORDS[kind]
    with pytest.raises(MalformedError, match="compress"):
        read(kind, data)


@pytest.mark.parametrize("encoding", ["PLAIN", "DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"])
def test_parquet_without_dictionaries_is_read(encoding):
    data = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(FLAT), data, use_dictionary=False, column_encoding=encoding)
    assert read("parquet", data.getvalue()) == FLAT


def test_an_escaped_record_past_the_limit_is_refused_as_such():
    with pytest.raises(TooLargeError, match=r"line 2 .* escapedLines cannot read back"):
        read("blob", b"a\n" + b"x" * 17 * 2**20 + b"\n", **ESCAPED)
