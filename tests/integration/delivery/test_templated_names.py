"""`fileName`, `entryName`, `tempExtension`, `fileMode` and control files, for batches."""

import gzip
import hashlib
import io
import os
import re
import zipfile
from datetime import datetime
from zoneinfo import ZoneInfo

import asyncssh
import pytest
import yaml

from app.paths import temporary_name
from tests.support.files import all_files, read_records
from tests.support.in_process import failure, landed_paths
from tests.support.manual import examples
from tests.support.programs import wait_until

ONE = [{"n": 1}]


def test_all_templates_of_a_file_share_its_moment_and_random_digits(in_process, mock_sftp):
    shared, zone = "%Y%m%d%H%M%S%f_{random}", "Pacific/Kiritimati"
    settings = mock_sftp.settings(
        format="csv",
        timezone=zone,
        fileName=f"{shared}.zip",
        entryName=f"{shared}.csv",
        preamble=f"{shared}\n",
        trailer=f"{shared}\n",
        controlFile={"name": f"{shared}.ok", "text": f"{shared} {{epoch}} {{records}}"},
    )

    (path,) = landed_paths(in_process(settings).post(ONE))

    stem = path.removesuffix(".zip")
    moment = datetime.strptime(stem[:14], "%Y%m%d%H%M%S").replace(tzinfo=ZoneInfo(zone))
    archive = zipfile.ZipFile(mock_sftp.directory / path)
    assert archive.read(f"{stem}.csv").decode().split() == [stem, "n", "1", stem]
    assert archive.infolist()[0].date_time[:5] == moment.timetuple()[:5]
    control = (mock_sftp.directory / f"{stem}.ok").read_text()
    assert control == f"{stem} {int(moment.timestamp())} 1"


def test_each_file_of_a_split_batch_has_its_own_name(in_process, mock_sftp):
    settings = mock_sftp.settings(fileName="{recordType}_{random}.json", maxObjectBytes="64KiB")
    records = [{"n": n, "text": "x" * 1000} for n in range(200)]

    paths = landed_paths(in_process(settings).post(records, headers={"X-Record-Type": "pay"}))

    assert len(set(paths)) == len(all_files(mock_sftp.directory)) == 4
    assert all(re.fullmatch(r"pay_[0-9a-f]{32}\.json", path) for path in paths)


def test_the_ending_chooses_the_compression_and_a_clients_name_wins(in_process, mock_sftp):
    service = in_process(mock_sftp.settings(fileName="a.gz", filePerBatch=True))

    assert landed_paths(service.post(ONE)) + landed_paths(service.post(ONE, name="b")) == [
        "a.gz",
        "b",
    ]
    assert gzip.decompress((mock_sftp.directory / "a.gz").read_bytes()) == b'{"n": 1}\n'
    assert (mock_sftp.directory / "b").read_bytes() == b'{"n": 1}\n'
    assert "a.gz exists" in failure(service.post(ONE))
    assert service.post(ONE, name="b").status_code == 409


def test_an_empty_batch_replaces_the_last_file(in_process, mock_sftp):
    settings = mock_sftp.settings(fileName="a.ndjson", filePerBatch=True, ifExists="replace")
    service = in_process(settings)
    for records in (ONE, [{"n": 2}], []):
        assert landed_paths(service.post(records)) == ["a.ndjson"]
        assert read_records(mock_sftp.directory / "a.ndjson") == records


@pytest.mark.parametrize(
    "settings", [{"prefix": "{recordType}/"}, {"fileName": "{recordType}{random}"}]
)
@pytest.mark.parametrize("record_type", ["", ".."])
def test_a_record_type_that_a_name_cannot_take_is_refused(
    in_process, mock_sftp, settings, record_type
):
    service = in_process(mock_sftp.settings(**settings))

    response = service.post(ONE, headers={"X-Record-Type": record_type})

    assert (response.status_code, all_files(mock_sftp.home)) == (422, [])


def test_a_clients_prefix_is_no_template(in_process, mock_sftp):
    service = in_process(mock_sftp.settings(filePerBatch=True))

    assert landed_paths(service.post(ONE, prefix="%Y/{epoch}/", name="{random}")) == [
        "%Y/{epoch}/{random}"
    ]


def test_an_unfinished_file_has_its_extension_and_mode_before_the_rename(in_process, mock_sftp):
    left = mock_sftp.directory / temporary_name("b.asc", ".prg")
    foreign = mock_sftp.directory / "c.prg"
    for path in (left, foreign):
        path.touch()
        os.utime(path, (1, 1))
    service = in_process(
        mock_sftp.settings(filePerBatch=True, prefix="", tempExtension=".prg", fileMode=604)
    )
    modes = []
    mock_sftp.on(
        "rename",
        lambda _: modes.extend(p.stat().st_mode for p in mock_sftp.directory.glob("a.*.prg")),
    )

    assert landed_paths(service.post(ONE, name="a.asc")) == ["a.asc"]

    assert [mode & 0o777 for mode in modes] == [0o604]
    assert service.post(ONE, name="a.prg").status_code == 422
    wait_until(lambda: all_files(mock_sftp.directory) == [mock_sftp.directory / "a.asc", foreign])


def test_a_refused_mode_keeps_the_file_out_and_says_what_to_do(mock_sftp, fails):
    mock_sftp.fail("setstat", asyncssh.FX_OP_UNSUPPORTED, times=None)

    fails(mock_sftp.settings(fileMode="664"), "server", "remove fileMode")

    assert all_files(mock_sftp.directory) == []


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"fileName": "%Y%m%d%H%M%S.csv"}, "fileName can repeat"),
        ({"fileName": "{random:.4}.csv"}, "fileName can repeat"),
        ({"fileName": "%m%d_{daySeq}.csv"}, "fileName can repeat"),
        ({"fileName": "%Y%m_{daySeq}.csv"}, "fileName can repeat"),
        ({"fileName": "%y%j_{daySeq}.csv"}, "{daySeq} must survive a restart, so set stateDir"),
        ({"controlFile": {"text": "{seq}"}}, "{seq} must survive a restart, so set stateDir"),
        ({"prefix": "{seq}/"}, "cannot be known here"),
        ({"fileName": "{records}{random}"}, "{records} cannot be known here"),
        ({"fileName": "{name}{random}"}, "only format file"),
        ({"fileName": "%D{random}"}, "put folders in prefix"),
        ({"fileName": {"random": None}}, "needs quotes"),
        ({"fileName": "{random}.xlsx"}, "does not write"),
        ({"fileName": "{random}", "extension": "a"}, "remove extension"),
        ({"fileName": "{random}.prg", "tempExtension": ".prg"}, "unfinished"),
        ({"prefix": "{sha256}/"}, "cannot be known here"),
        ({"prefix": "{random}/"}, "while batches share files"),
        ({"controlFile": {"name": "done"}}, "controlFile.name can repeat"),
        ({"controlFile": {"text": "a", "lines": {"a": "b"}}}, "only one of text and lines"),
        ({"format": "file", "controlFile": {"text": "{records}"}}, "of a whole file"),
        ({"format": "file", "columns": [{"name": "a"}]}, "columns does not apply"),
        ({"format": "file", "entryName": "a"}, "needs compression: zip"),
        ({"maxFileBytes": 5}, "applies only to format file"),
        ({"timezone": "Berlin"}, "IANA"),
        ({"fileMode": "rw-"}, "octal"),
        ({"tempExtension": ".prg", "rename": False}, "rename: false"),
    ],
)
def test_a_wrong_setting_stops_the_start(mock_sftp, check, settings, words):
    result = check(mock_sftp.settings(**settings), "--offline")

    assert (result.status, words in result.err) == (2, True), result


def test_the_examples_in_the_manual(in_process, mock_sftp, monkeypatch):
    monkeypatch.setenv("PARTNER_API_KEY", "secret")
    named, _, lines, text = map(yaml.safe_load, examples("names.md", "yaml"))

    (archive,) = landed_paths(in_process(mock_sftp.settings(**named, **text)).post(ONE))
    (other,) = landed_paths(in_process(mock_sftp.settings(**lines)).post(ONE))

    stem, data = archive.removesuffix(".zip"), (mock_sftp.directory / archive).read_bytes()
    assert re.fullmatch(r"ORDERS_\d{8}_\d{6}", stem)
    assert zipfile.ZipFile(io.BytesIO(data)).read(f"{stem}.csv") == b"n\r\n1\r\n"
    checksum = (mock_sftp.directory / f"{stem}.sha256").read_text()
    assert checksum == f"{hashlib.sha256(data).hexdigest()}  {archive}\n"
    assert (mock_sftp.directory / f"{other}.done").read_text().endswith("rows=1\nkey=secret\n")
