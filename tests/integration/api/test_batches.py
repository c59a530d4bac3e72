"""The main job, through the real process."""

import gzip
import hashlib
import json
import re
import subprocess
import zlib
from unittest.mock import ANY

import cramjam
import lz4.frame
import pytest
import zstandard

from tests.support.files import all_files, read_bytes, read_records
from tests.support.mock_sftp.server import MockSftp
from tests.support.programs import require
from tests.support.service import Service, ndjson

RECORDS = [{"n": n, "text": "naïve " * n} for n in range(50)]
BODY = ndjson(RECORDS)
ENCODERS = {
    "gzip": gzip.compress,
    "deflate": zlib.compress,
    "zstd": zstandard.compress,
    "lz4": lz4.frame.compress,
    "snappy": lambda data: bytes(cramjam.snappy.compress_raw(data)),
    "x-snappy-framed": lambda data: bytes(cramjam.snappy.compress(data)),
}
DESTINATIONS = {
    "ndjson": {},
    "json": {"format": "json"},
    "text": {"format": "text"},
    "message": {"format": "text", "field": "message"},
    "bytes": {"format": "bytes"},
    "strict": {"format": "bytes", "newlines": "refuse"},
    "lenient": {"maxErrorCount": 2},
    "small": {"maxObjectBytes": "64 KiB"},
}


@pytest.fixture(scope="module")
def server():
    with MockSftp() as server:
        yield server


@pytest.fixture(scope="module")
def service(server):
    destinations = [{"id": name, **server.settings(**more)} for name, more in DESTINATIONS.items()]
    with Service({"destinations": destinations, "maxBodyBytes": "1 MiB"}) as service:
        yield service


@pytest.fixture
def land(server, service):
    """Posts a batch, and gives the one file that it made."""

    def post(*args, **options):
        answer = service.post(*args, **options)
        assert answer.status_code == 200, answer.text
        (file,) = answer.json()["files"]
        return server.directory / file["path"]

    return post


@pytest.fixture
def refuse(server, service):
    """Posts a batch that must write nothing, and gives the problem."""

    def post(*args, **options):
        before = all_files(server.home)
        answer = service.post(*args, **options)
        assert answer.headers["content-type"] == "application/problem+json"
        assert all_files(server.home) == before
        return answer.json()

    return post


@pytest.mark.parametrize(
    ("compression", "ending"), [("gzip", "gz"), ("zstd", "zst"), ("lz4", "lz4")]
)
def test_curl_to_openssh_reads_back_with_the_standard_tool(openssh, serve, compression, ending):
    url = serve(openssh, compression=compression, holdSecs=0.1).url
    curl = [require("curl", "curl"), "-sS", "--noproxy", "*", "--data-binary", "@-"]
    posted = subprocess.check_output([*curl, f"{url}/v1/destinations/partner/batches"], input=BODY)
    (path,) = all_files(openssh.directory)
    relative = str(path.relative_to(openssh.directory))
    assert re.fullmatch(rf"\d{{4}}/\d\d/\d\d/\d\d/[0-9a-f]{{32}}\.ndjson\.{ending}", relative)
    file = {"path": relative, "records": 50, "bytes": path.stat().st_size}
    file["sha256"] = hashlib.sha256(path.read_bytes()).hexdigest()
    assert json.loads(posted) == {"records": 50, "files": [file], "id": ANY, "landedAt": ANY}
    assert subprocess.check_output([require(compression, compression), "-dc", path]) == BODY


def test_a_json_file_is_one_array(land):
    assert read_records(land(BODY, "json")) == RECORDS


@pytest.mark.parametrize(
    ("destination", "content_type", "body", "content"),
    [
        (
            "ndjson",
            "text/plain",
            b'a "b"\r\n\nc',
            b'{"_raw":"a \\"b\\""}\n{"_raw":""}\n{"_raw":"c"}\n',
        ),
        ("text", "text/plain", b"caf\xe9 \\\n", b"caf\xe9 \\\n"),
        ("message", None, b'{"message":"a\\nb"}\n{"message":[1.10]}', b"a\\nb\n[1.10]\n"),
        ("bytes", "application/octet-stream", b"\xff\\\r\n\0", b"\xff\\\\\\r\\n\0\n"),
        ("bytes", None, b'[{"a":\n1,"__source":2}]', b'{"a":\\n1,"__source":2}\n'),
        ("strict", "text/plain", b"a\\b", b"a\\b\n"),
    ],
)
def test_text_and_bytes(land, destination, content_type, body, content):
    assert read_bytes(land(body, destination, content_type)) == content


@pytest.mark.parametrize("encoding", ENCODERS)
def test_every_member_of_a_compressed_body_is_read(land, encoding):
    parts = [BODY] if encoding == "snappy" else [BODY[:1000], BODY[1000:]]
    body = b"".join(map(ENCODERS[encoding], parts))
    assert read_bytes(land(body, headers={"Content-Encoding": encoding})) == BODY


@pytest.mark.parametrize("encoding", ENCODERS)
def test_a_cut_off_or_over_large_compressed_body_is_refused(refuse, encoding):
    headers = {"Content-Encoding": encoding}
    cut = refuse(ENCODERS[encoding](BODY)[:-3], headers=headers)
    assert (cut["status"], "cut off" in cut["detail"]) == (400, True)
    large = refuse(ENCODERS[encoding](b"{}\n" * 400_000), headers=headers)
    assert (large["status"], "maxBodyBytes" in large["detail"]) == (413, True)


@pytest.mark.parametrize("prefix", ["", "año/%Y/día-", "a b/c/"])
def test_a_prefix_is_taken_as_it_is(server, land, prefix):
    path = land([{}], headers={"X-Destination-Prefix": prefix})
    assert str(path.relative_to(server.directory))[: -len("0" * 32 + ".ndjson.gz")] == prefix


@pytest.mark.parametrize(
    "prefix",
    ["../", "a/../../", "/etc/", "a//b/", "./", "a\\b", "a\nb", "a/.", "x" * 200, "abc/" * 300, 7],
)
def test_a_prefix_that_escapes_refuses_the_whole_batch(refuse, prefix):
    problem = refuse([{"n": 1}, {"n": 2, "__destination": {"prefix": prefix}}])
    assert (problem["status"], problem["record"]) == (422, 2)
    assert "prefix" in problem["detail"]


@pytest.mark.parametrize(
    ("body", "options", "status", "words"),
    [
        (b'{}\n{"a"', {}, 400, "record 2: malformed JSON"),
        (b'{"a":"\xc3"}', {}, 400, "UTF-8"),
        (b"\xff", {"content_type": "text/plain"}, 400, "UTF-8"),
        (b"{}", {"destination": "nowhere"}, 404, "nowhere"),
        (b"{}", {"content_type": "text/xml"}, 415, "text/xml"),
        (b"{}", {"headers": {"Content-Encoding": "br"}}, 415, "gzip"),
        (b"{}", {"headers": {"X-Destination-Prefix": "../"}}, 422, "prefix"),
        (b"{}", {"headers": {"X-Record-Type": "a b"}}, 422, "X-Record-Type"),
        (b"{}", {"headers": {"X-File-Name": "a.csv"}}, 422, "filePerBatch"),
        (b"{}", {"content_type": "application/octet-stream"}, 422, "format bytes"),
        (b"{}", {"destination": "message"}, 422, "field 'message': is missing"),
        (b'{"a":\n1}', {"destination": "strict", "content_type": None}, 422, "line break"),
        ([{"a": "x" * 70_000}], {"destination": "small"}, 422, "maxObjectBytes"),
        ([{"a": "x" * 2**20}], {}, 413, "maxBodyBytes"),
    ],
)
def test_bad_input_is_named_and_writes_nothing(refuse, body, options, status, words):
    problem = refuse(body, **options)
    assert problem["status"] == status
    assert words in problem["detail"]


def test_a_problem_gives_the_parameter_that_it_advises_as_data(service):
    problem = service.post(b"a;b\n1;2\n", content_type="text/csv").json()
    (hint,) = problem["hints"]
    assert (hint["parameter"], hint["value"]) == ("delimiter", "semicolon")
    assert hint["text"] in problem["detail"]
    assert "hints" not in service.post(b"{").json()


def test_an_empty_batch_is_answered_at_once(service):
    body = service.post(b"\n", wait=None).json()
    assert (body["records"], body["files"]) == (0, [])


def test_left_out_records_are_listed(service):
    answer = service.post(b'{"__destination.prefix":"/"}\n{}\nnot json', "lenient").json()
    assert answer["records"] == 1
    assert [(r["record"], r["cause"]) for r in answer["rejected"]] == [
        (1, "unfit"),
        (3, "malformed"),
    ]
    assert service.metric("sftpost_records_rejected_total", destination="lenient") == 2


def test_status_and_metrics_show_a_landing(service, land):
    before = service.metric("sftpost_bytes_landed_total", destination="json")
    size = land(BODY, "json").stat().st_size
    assert service.metric("sftpost_bytes_landed_total", destination="json") == before + size
    assert service.metric("sftpost_stalls_total", destination="json", operation="write") == 0
    status = service.client.get("/v1/destinations/json").json()
    assert (status["up"], status["bufferBytes"], status["lastError"]) == (True, 0, None)
    assert status["lastLanding"]
    listed = service.client.get("/v1/destinations").json()["destinations"]
    assert [entry["id"] for entry in listed] == list(DESTINATIONS)


def test_a_failure_is_logged_with_its_request_id_and_without_the_record(service):
    answer = service.post(b'{"card":"confidential"', headers={"X-Request-Id": "req-77"})
    assert answer.headers["x-request-id"] == "req-77"
    (line,) = [json.loads(line) for line in service.logs.splitlines() if "req-77" in line]
    assert (line["destination"], line["cause"]) == ("ndjson", "malformed")
    assert "confidential" not in service.logs
