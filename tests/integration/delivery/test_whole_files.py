"""Whole files through PUT: their bytes, names and digests."""

import base64
import hashlib
import io
import random
import subprocess
import zipfile

import pytest

from app.units import MIB
from tests.support.files import all_files, read_bytes
from tests.support.in_process import failure, landed_paths
from tests.support.programs import require

DATA = random.Random(1).randbytes(3 * MIB + 17)
SIZES = [0, 1, 300_000, len(DATA)]


@pytest.fixture
def files(in_process, mock_sftp):
    return lambda **settings: in_process(mock_sftp.settings(format="file", **settings))


async def in_parts(data):
    for start in range(0, len(data), 100_000):
        yield data[start : start + 100_000]


def digest(algorithm, data):
    value = base64.b64encode(hashlib.new(algorithm.replace("-", ""), data).digest()).decode()
    return f"{algorithm}=:{value}:"


def assert_describes(response, folder):
    (file,) = response.json()["files"]
    stored = (folder / file["path"]).read_bytes()
    assert (file["bytes"], file["sha256"]) == (len(stored), hashlib.sha256(stored).hexdigest())
    assert all_files(folder) == [folder / file["path"]]


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("size", SIZES)
def test_the_bytes_land_unchanged(files, mock_sftp, size, chunked):
    response = files().put("2027/é ?#%41.zip", in_parts(DATA[:size]) if chunked else DATA[:size])

    assert landed_paths(response) == ["2027/é ?#%41.zip"]
    assert (mock_sftp.directory / "2027/é ?#%41.zip").read_bytes() == DATA[:size]
    assert_describes(response, mock_sftp.directory)


@pytest.mark.parametrize("size", [0, len(DATA)])
@pytest.mark.parametrize(
    ("compression", "ending"),
    [("gzip", ".gz"), ("zstd", ".zst"), ("lz4", ".lz4"), ("snappy", ".sz"), ("zip", ".zip")],
)
def test_compression_applies_when_set(files, mock_sftp, compression, ending, size):
    response = files(compression=compression).put("a.csv", in_parts(DATA[:size]))

    assert landed_paths(response) == [f"a.csv{ending}"]
    assert read_bytes(mock_sftp.directory / f"a.csv{ending}") == DATA[:size]
    assert_describes(response, mock_sftp.directory)


@pytest.mark.slow
@pytest.mark.parametrize("chunked", [False, True])  # an unknown length makes it zip64
def test_unzip_reads_a_streamed_archive(files, mock_sftp, chunked):
    service = files(compression="zip", fileName="in.zip")
    service.put("a.csv", in_parts(DATA) if chunked else DATA)

    command = [require("unzip", "unzip"), "-p", mock_sftp.directory / "in.zip", "a.csv"]
    assert subprocess.run(command, capture_output=True, check=True).stdout == DATA


@pytest.mark.slow
@pytest.mark.parametrize("size", SIZES)
def test_encryption_follows_compression(files, mock_sftp, gpg, size):
    key = gpg.new_key()
    service = files(
        compression="zip", entryName="{stem}.dat", encrypt={"publicKey": gpg.public(key)}
    )

    response = service.put("a.zip", in_parts(DATA[:size]))

    assert landed_paths(response) == ["a.zip.pgp"]
    archive = zipfile.ZipFile(io.BytesIO(gpg.decrypt(mock_sftp.directory / "a.zip.pgp")))
    assert archive.read("a.zip.dat") == DATA[:size]
    assert_describes(response, mock_sftp.directory)


@pytest.mark.parametrize(
    ("settings", "path", "headers", "landed"),
    [
        ({"compression": "gzip"}, "a.GZ", {}, "a.GZ"),
        ({"prefix": "in/x-"}, "a.csv", {}, "in/x-a.csv"),
        ({"prefix": "in/"}, "d/a.csv", {"X-Destination-Prefix": "b/"}, "b/d/a.csv"),
        ({"prefix": "{recordType}/"}, "a", {"X-Record-Type": "pay"}, "pay/a"),
        ({"fileName": "feed.zip"}, "d/a.csv", {}, "d/feed.zip"),
        ({"fileName": "feed.zip"}, "", {}, "feed.zip"),
        ({"fileName": "{stem}.asc"}, "{random}%Y.tar.gz", {}, "{random}%Y.tar.asc"),
        ({"fileName": "feed.zip"}, "a.csv", {"X-File-Name": "own"}, "own"),
    ],
)
def test_the_name(files, settings, path, headers, landed):
    assert landed_paths(files(**settings).put(path, b"x", headers)) == [landed]


@pytest.mark.parametrize(
    "path", ["", "a/", "/a", "a//b", ".a", "a/.b", "a\\b", "a\nb", "a\0", "x" * 250]
)
def test_a_path_follows_the_rules_of_prefixes(files, mock_sftp, path):
    response = files().put(path, b"x")

    assert (response.status_code, mock_sftp.calls_to("open")) == (422, [])


def test_a_control_file_describes_the_stored_file(files, mock_sftp):
    control = {"name": "{stem}.done", "text": "{name} {bytes:08} {sha256}\r\n"}

    files(controlFile=control, compression="gzip").put("a.csv", in_parts(DATA))

    stored = (mock_sftp.directory / "a.csv.gz").read_bytes()
    wanted = f"a.csv.gz {len(stored):08} {hashlib.sha256(stored).hexdigest()}\r\n"
    assert (mock_sftp.directory / "a.csv.done").read_bytes() == wanted.encode()


def test_a_file_is_deleted_if_its_control_file_fails(files, mock_sftp):
    mock_sftp.fail("open", times=None, path="*.ctl*")

    response = files(controlFile={}, retryForSecs=0).put("a.csv", b"x")

    assert (response.status_code, all_files(mock_sftp.directory)) == (503, [])


@pytest.mark.parametrize("algorithm", ["sha-256", "sha-512"])
@pytest.mark.parametrize("rename", [True, False])
def test_a_body_unlike_its_digest_leaves_nothing(files, mock_sftp, algorithm, rename):
    service, headers = (
        files(rename=rename),
        {"Content-Digest": f"x=:AA==:, {digest(algorithm, DATA)}"},
    )

    refused = service.put("a", in_parts(DATA[:-1] + b"?"), headers)

    assert (refused.status_code, all_files(mock_sftp.directory)) == (400, [])
    assert not mock_sftp.calls_to("rename")
    assert rename or not mock_sftp.calls_to("open")
    assert landed_paths(service.put("a", in_parts(DATA), headers)) == ["a"]
    assert mock_sftp.connections == 1


@pytest.mark.parametrize(
    ("headers", "status", "words"),
    [
        ({"Content-Digest": f"sha-256=:{hashlib.sha256(b'x').hexdigest()}:"}, 400, "not hex"),
        ({"Content-Digest": "crc32c=:AAAAAA==:"}, 400, "sha-256"),
        ({"Content-Digest": "sha-256"}, 400, "sha-256=:BASE64:"),
        ({"Content-Range": "bytes 5-5/6"}, 400, "in parts"),
        ({"Content-Encoding": "gzip"}, 415, "as it is sent"),
        ({"Content-Type": "multipart/form-data; boundary=a"}, 415, "not a form"),
        ({"X-Record-Type": "../a"}, 422, "X-Record-Type"),
    ],
)
def test_a_header_that_cannot_be_honoured_is_refused(files, headers, status, words):
    response = files().put("a", b"x", headers)

    assert (response.status_code, words in response.json()["detail"]) == (status, True)


@pytest.mark.parametrize("chunked", [False, True])
def test_a_file_past_a_limit_is_refused_and_leaves_nothing(files, mock_sftp, chunked):
    for settings, status in (({"maxFileBytes": MIB}, 413), ({"spoolBytes": MIB}, 429)):
        service = files(**settings)

        refused = service.put("a", in_parts(DATA) if chunked else DATA)

        assert (refused.status_code, all_files(mock_sftp.directory)) == (status, [])
        assert next(iter(settings)) in refused.json()["detail"]
        assert chunked or not mock_sftp.calls_to("open")
        assert landed_paths(service.put("a", DATA[:MIB])) == ["a"]
        (mock_sftp.directory / "a").unlink()
        mock_sftp.calls.clear()


@pytest.mark.parametrize("size", [1, len(DATA)])
def test_a_repeated_key_gets_the_first_response(files, mock_sftp, size):
    service, key = files(), {"Idempotency-Key": "k"}
    first = service.put("a", DATA[:size], key)

    assert service.put("a", DATA[:size], key).json() == first.json()
    assert service.put("a", DATA[: size - 1] + b"?", key).status_code == 422
    assert service.put("b", DATA[:size], key).status_code == 422
    assert service.put("a", DATA[:size]).status_code == 409
    assert len(mock_sftp.calls_to("open")) == 1


def test_a_generated_name_that_is_taken_can_be_retried(files):
    service = files(fileName="feed.xml")
    service.put("a", b"1")

    refused = service.put("b", b"2")

    assert "feed.xml exists" in failure(refused)
    assert refused.json()["cause"] == "name_taken"


def test_the_other_call_names_the_right_one(files, in_process, mock_sftp):
    batch, file = files().post([{"n": 1}]), in_process(mock_sftp.settings()).put("a", b"x")

    assert (batch.status_code, file.status_code) == (404, 404)
    assert "PUT /v1/destinations/partner/files/" in batch.json()["detail"]
    assert "POST /v1/destinations/partner/batches" in file.json()["detail"]
