"""A control file follows its data file, and the 200 follows both."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import asyncssh
import pytest

from tests.support.files import all_files, visible_files
from tests.support.in_process import InProcessService, failure, landed_paths, write_config
from tests.support.service import run_cli

RECORDS = [{"n": 1}, {"n": 2}]
SECRET = "k3y-that-must-not-leak"
NAMED = {"filePerBatch": True, "prefix": ""}


def test_the_lines_are_filled_in_and_keep_their_order(mock_sftp, in_process, gpg, monkeypatch):
    monkeypatch.setenv("API_KEY", "{name}")
    lines = {
        "z": "{path} is {name}",
        "size": "{records}/{bytes}",
        "sum": "{sha256}",
        "table": "{recordType}_stg",
        "limit": 1000,
        "key": {"credential": "API_KEY"},
    }
    settings = mock_sftp.settings(
        controlFile={"directory": "ctl", "extension": ".done", "lines": lines},
        encrypt={"publicKey": gpg.public(gpg.new_key())},
        **NAMED,
    )
    headers = {"X-Record-Type": "orders"}
    landed_paths(in_process(settings).post(RECORDS, prefix="a/", name="{bytes}", headers=headers))
    stored = (mock_sftp.directory / "a/{bytes}").read_bytes()
    assert (mock_sftp.directory / "ctl/{bytes}.done").read_bytes().decode().split("\n") == [
        "z=a/{bytes} is {bytes}",
        f"size=2/{len(stored)}",
        f"sum={hashlib.sha256(stored).hexdigest()}",
        "table=orders_stg",
        "limit=1000",
        "key={name}",
        "",
    ]


def test_a_record_type_that_the_lines_need_must_be_sent(mock_sftp, in_process):
    settings = mock_sftp.settings(controlFile={"lines": {"table": "{recordType}"}}, **NAMED)
    answer = in_process(settings).post(RECORDS)
    assert (answer.status_code, all_files(mock_sftp.directory)) == (422, [])
    assert "X-Record-Type" in answer.json()["detail"]


def test_numbers_in_yaml_are_written_as_they_were_typed(mock_sftp, running, tmp_path):
    file = tmp_path / "config.yaml"
    text = write_config(tmp_path, mock_sftp.settings(controlFile="HERE")).read_text()
    file.write_text(text.replace('"HERE"', "{lines: {branch: 0123, cutoff: 12:30, most: 1000}}"))
    (path,) = landed_paths(running(InProcessService(file)).post(RECORDS))
    written = (mock_sftp.directory / f"{path}.ctl").read_text()
    assert written == "branch=0123\ncutoff=12:30\nmost=1000\n"


def test_each_file_of_a_split_batch_gets_an_empty_marker(mock_sftp, in_process):
    settings = mock_sftp.settings(controlFile={}, maxObjectBytes="64 KiB", compression="none")
    paths = landed_paths(in_process(settings).post([{"text": "x" * 1000}] * 150))
    assert len(paths) == 3
    assert all((mock_sftp.directory / f"{path}.ctl").read_bytes() == b"" for path in paths)


def test_data_then_control_file_then_answer(mock_sftp, in_process):
    service = in_process(mock_sftp.settings(controlFile={}, **NAMED))
    data, control = (mock_sftp.hold("rename", path=glob) for glob in ("*/a.csv", "*/a.csv.ctl"))
    with ThreadPoolExecutor() as threads:
        answer = threads.submit(service.post, RECORDS, name="a.csv")
        data.wait()
        assert len(mock_sftp.calls_to("open")) == 1
        data.release()
        control.wait()
        assert [file.name for file in visible_files(mock_sftp.directory)] == ["a.csv"]
        assert not answer.done()
        control.release()
        assert landed_paths(answer.result()) == ["a.csv"]


def test_a_failed_control_file_is_retried_alone(mock_sftp, in_process):
    mock_sftp.drop("write", path="*.ctl.*")
    service = in_process(mock_sftp.settings(controlFile={"lines": {"a": "b"}}, **NAMED))
    landed_paths(service.post(RECORDS, name="a.csv"))
    assert [".ctl" in call.path for call in mock_sftp.calls_to("open")] == [False, True, True]


def test_a_refused_control_folder_is_named_and_the_data_taken_back(mock_sftp, fails):
    mock_sftp.fail("mkdir", asyncssh.FX_PERMISSION_DENIED, times=None)
    settings = mock_sftp.settings(controlFile={"directory": "ctlfiles"}, **NAMED)
    fails(settings, "permission", "controlFile.directory")
    assert all_files(mock_sftp.directory) == []


def test_a_caller_cannot_name_a_file_as_a_control_file(mock_sftp, in_process):
    service = in_process(mock_sftp.settings(controlFile={}, **NAMED))
    for name in ("b.csv.ctl", "b.CTL"):
        answer = service.post(RECORDS, name=name)
        assert answer.status_code == 422
        assert "control file" in answer.text


@pytest.mark.parametrize(
    ("control", "words"),
    [
        ({"directory": "../ctl"}, "controlFile.directory"),
        ({"extension": "ctl/x"}, "controlFile.extension"),
        ({"lines": {"a": "{nmae}"}}, "is not a field; it may hold only {random}"),
        ({"lines": {"a": {"name": None}}}, "needs quotes"),
        ({"lines": {"a": "two\nlines"}}, "one line"),
        ({"lines": {"a": {"credential": SECRET}}}, "never the secret itself"),
        ({"lines": {"a": {"credential": "TWO_LINES"}}}, "one line"),
    ],
)
def test_a_wrong_setting_stops_the_start(mock_sftp, check, monkeypatch, control, words):
    monkeypatch.setenv("TWO_LINES", f"{SECRET}\nmore=1")
    result = check(mock_sftp.settings(controlFile=control), "--offline")
    assert result.status == 2
    assert words in result.err
    assert SECRET not in result.err


@pytest.mark.slow
def test_the_credential_is_in_no_log_answer_or_metric(mock_sftp, serve, tmp_path):
    file = tmp_path / "api-key"
    file.write_text(f"{SECRET}\n")
    control = {"lines": {"key": {"credential": {"file": file}}}}
    service = serve(mock_sftp, controlFile=control, retryForSecs=0)

    def post(folder):
        return service.post(RECORDS, headers={"X-Destination-Prefix": f"{folder}/"})

    answers = [post("good")]
    (path,) = landed_paths(answers[0])
    assert (mock_sftp.directory / f"{path}.ctl").read_text() == f"key={SECRET}\n"
    for operation in ("open", "write", "close", "rename"):
        mock_sftp.fail(operation, path=f"*/{operation}/*.ctl*", times=None)
        answers.append(post(operation))
    checked = run_cli("check", "--config", service.config_file)
    assert checked.returncode == 0
    for spoilt in (f"{SECRET}\nsecond line".encode(), SECRET.encode() + b"\xff"):
        file.write_bytes(spoilt)
        answers.append(post(len(answers)))
        assert "controlFile.lines.key" in failure(answers[-1])
    assert [answer.status_code for answer in answers[1:]] == [503] * 6
    pages = ("/metrics", "/v1/destinations", "/v1/destinations/partner", "/openapi.json")
    answers += [service.client.get(page).raise_for_status() for page in pages]
    assert service.terminate() == 0
    said = [
        service.logs,
        checked.stdout,
        checked.stderr,
        *(f"{a.headers}{a.text}" for a in answers),
    ]
    assert SECRET not in "".join(said)
