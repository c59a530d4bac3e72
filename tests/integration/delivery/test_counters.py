"""`{seq}` and `{daySeq}` in one process. Those of several are in `journal/test_exactly_once.py`."""

import json
import os
import zipfile
from datetime import UTC, datetime

import pytest
import yaml

from app.destination.naming import FileNamer, Stamp
from tests.support.in_process import InProcessService, landed_paths
from tests.support.manual import examples

ONE = [{"n": 1}]


@pytest.fixture
def numbered(running, mock_sftp, tmp_path):
    def start(**settings):
        destination = {"id": "partner", **mock_sftp.settings(retryForSecs=0, **settings)}
        config = {"stateDir": tmp_path / "state", "destinations": [destination]}
        (tmp_path / "config.json").write_text(json.dumps(config, default=os.fspath))
        return running(InProcessService(tmp_path / "config.json"))

    return start


@pytest.mark.parametrize("per_batch", [False, True])
def test_all_templates_of_a_file_have_its_number(numbered, mock_sftp, per_batch):
    service = numbered(
        format="csv",
        filePerBatch=per_batch,
        firstSeq=41,
        fileName="{seq:04}.zip",
        entryName="{seq}.csv",
        preamble="H{seq}",
        trailer="T{seq}-{daySeq}",
        controlFile={"name": "{seq}.ok", "text": "{seq}"},
    )

    assert [landed_paths(service.post(ONE)) for _ in range(2)] == [["0041.zip"], ["0042.zip"]]

    archive = zipfile.ZipFile(mock_sftp.directory / "0042.zip")
    assert archive.read("42.csv").split()[:3] == [b"H42", b"n", b"1"]
    assert archive.read("42.csv").split()[3].startswith(b"T42-")
    assert (mock_sftp.directory / "42.ok").read_text() == "42"


def test_day_seq_starts_again_at_midnight_in_the_destinations_zone(numbered, monkeypatch):
    settings = yaml.safe_load(examples("names.md", "yaml")[1])
    service = numbered(**settings, format="csv", timezone="Europe/Berlin")
    names = []
    for minute in ("22:58", "22:59", "23:00", "22:59"):
        now = datetime.fromisoformat(f"2027-01-04T{minute}").replace(tzinfo=UTC)
        stamp = lambda namer, now=now: Stamp(now.astimezone(namer._zone), "0" * 32)  # noqa: E731
        monkeypatch.setattr(FileNamer, "new_stamp", stamp)
        names += landed_paths(service.post(ONE))

    days = ["04_001", "04_002", "05_001", "04_003"]
    assert names == [f"ORDERS_202701{day}.csv" for day in days]


def test_a_split_batch_numbers_each_file_and_leaves_no_gap(numbered):
    service = numbered(fileName="{seq}.ndjson", maxObjectBytes="64KiB")
    records = [{"n": n, "text": "x" * 1000} for n in range(200)]

    assert sorted(landed_paths(service.post(records))) == [f"{n}.ndjson" for n in (1, 2, 3, 4)]
    assert landed_paths(service.post(ONE)) == ["5.ndjson"]


def test_a_refused_or_named_batch_takes_no_number_and_an_empty_one_does(numbered):
    service = numbered(fileName="{seq}.ndjson", filePerBatch=True, maxObjectBytes="64KiB")

    assert service.post([{"text": "x" * 1000}] * 200).status_code == 413
    assert service.post(b"{").status_code == 400
    assert landed_paths(service.post(ONE, name="own.ndjson")) == ["own.ndjson"]
    assert [landed_paths(service.post(body)) for body in (b"", ONE)] == [["1.ndjson"], ["2.ndjson"]]


@pytest.mark.parametrize("whole", [False, True])
def test_a_keyed_file_keeps_its_number_when_its_client_retries(numbered, mock_sftp, whole):
    service = numbered(
        fileName="{seq}.txt", **({"format": "file"} if whole else {"filePerBatch": True})
    )

    def send(key):
        headers = {"Idempotency-Key": key}
        return service.put("a", b"a", headers) if whole else service.post(ONE, headers=headers)

    away = mock_sftp.directory.rename(mock_sftp.directory.with_name("away"))
    assert send("first").status_code == 503
    away.rename(mock_sftp.directory)

    paths = [landed_paths(send(key)) for key in ("second", "first", "first", "third")]
    assert paths == [["2.txt"], ["1.txt"], ["1.txt"], ["3.txt"]]


def test_a_whole_file_takes_its_number_only_once_it_is_accepted(numbered):
    service = numbered(format="file", fileName="{seq}_{name}")
    wrong = {"Content-Digest": f"sha-256=:{'A' * 43}=:"}

    assert service.put("a.txt", b"x" * 10**6, wrong).status_code == 400
    assert landed_paths(service.put("a.txt", b"x" * 10**6)) == ["1_a.txt"]


def test_a_zipped_whole_file_has_its_number_in_its_entry(numbered, mock_sftp):
    service = numbered(format="file", compression="zip", fileName="{seq}.zip", entryName="{stem}.a")

    assert [landed_paths(service.put("a", b"x")) for _ in range(2)] == [["1.zip"], ["2.zip"]]
    assert zipfile.ZipFile(mock_sftp.directory / "2.zip").read("2.a") == b"x"


def test_a_number_that_outgrows_a_fixed_width_is_not_the_clients_fault(numbered):
    service = numbered(format="text", field="n", preamble="{seq:02}", firstSeq=100)

    response = service.post(ONE)

    assert (response.status_code, "widen it" in response.text) == (503, True)
