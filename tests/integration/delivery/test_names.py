"""filePerBatch, X-File-Name, extension, tempDirectory and rename: false."""

import gzip
import re

import asyncssh
import pytest

from app.paths import is_temporary_name
from tests.support.files import all_files, read_records, visible_files
from tests.support.in_process import failure, landed_paths
from tests.support.mock_sftp.server import MockSftp
from tests.support.mock_sftp.vendors import DropBox
from tests.support.openssh import OpenSSH
from tests.support.other_servers import ProFTPD
from tests.support.service import ndjson

ONE, TWO = [{"n": 1}], [{"n": 2}]
NAMED = {"filePerBatch": True, "prefix": "", "compression": "none"}
NAME = "PAY_20270103_001.ndjson"
LAYOUTS = {"renamed": {}, "staged": {"tempDirectory": "staging"}, "direct": {"rename": False}}


def test_each_batch_is_one_file_at_once(mock_sftp, in_process):
    service = in_process(mock_sftp.settings(holdSecs=3600, fileIntervalSecs=3600, **NAMED))
    batches = [[{"n": n}] * n for n in range(1, 11)]
    answers = service.post_together(batches, headers={"Prefer": ""})
    for batch, answer in zip(batches, answers, strict=True):
        (path,) = landed_paths(answer)
        assert read_records(mock_sftp.directory / path) == batch


def test_a_batch_is_refused_rather_than_split(mock_sftp, in_process):
    service = in_process(mock_sftp.settings(maxObjectBytes="64 KiB", **NAMED))
    assert service.post([{"text": "x" * 1000}] * 100).status_code == 413
    assert service.post([{"__destination.prefix": p} for p in ("a/", "b/")]).status_code == 422
    assert all_files(mock_sftp.directory) == []


def test_a_name_is_taken_as_it_is_and_follows_the_prefix(mock_sftp, in_process):
    service = in_process(mock_sftp.settings(**NAMED))
    for name in ("Löhne 100% *.CSV", "no-ending", "x" * 227):
        assert landed_paths(service.post(ONE, name=name, prefix="out/")) == [f"out/{name}"]
        assert (mock_sftp.directory / "out" / name).read_bytes() == b'{"n": 1}\n'


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_prefix_cannot_name_a_home_folder(running, in_process, layout):
    server = running(ProFTPD())
    service = in_process(server.settings(directory=None, **NAMED, **LAYOUTS[layout]))
    for prefix in ("~/", f"~{server.username}/inbox/", "C:/"):
        (path,) = landed_paths(service.post(ONE, name=NAME, prefix=prefix))
        assert read_records(server.home / path) == ONE
    assert all_files(server.directory) == []


def test_a_bad_name_is_refused_and_nothing_is_written(mock_sftp, in_process):
    service = in_process(mock_sftp.settings(**NAMED))
    for name in ("", "..", "../up", "a/b", "/abs", ".hidden", "a\\b", "tab\tbed", "x" * 228):
        answer = service.post(ONE, name=name)
        assert answer.status_code == 422, name
        assert "X-File-Name" in answer.text
    assert "filePerBatch: true" in in_process(mock_sftp.settings()).post(ONE, name=NAME).text
    assert mock_sftp.calls_to("open") == []


@pytest.mark.parametrize("layout", LAYOUTS)
def test_of_rivals_for_a_name_one_wins_though_rename_overwrites(running, in_process, layout):
    server = running(MockSftp(rename_overwrites=True))
    service = in_process(server.settings(**NAMED, **LAYOUTS[layout]))
    statuses = [a.status_code for a in service.post_together([ONE, TWO] * 3, name=NAME)]
    assert sorted(statuses) == [200, *[409] * 5]
    assert all_files(server.directory) == [server.directory / NAME]
    assert read_records(server.directory / NAME) == [ONE, TWO][statuses.index(200) % 2]


@pytest.mark.parametrize("refused", ["stat", "list"])
def test_a_file_that_appears_during_the_upload_is_kept(running, in_process, refused):
    server = running(MockSftp(rename_overwrites=True))
    server.fail(refused, asyncssh.FX_PERMISSION_DENIED, times=None)
    server.on("close", lambda _: (server.directory / NAME).write_text("theirs"))
    assert in_process(server.settings(**NAMED)).post(ONE, name=NAME).status_code == 409
    assert [file.read_text() for file in all_files(server.directory)] == ["theirs"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_drop_box_that_says_the_name_exists_gives_409(running, in_process, layout):
    server = running(DropBox())
    (server.directory / NAME).write_text("theirs")
    answer = in_process(server.settings(**NAMED, **LAYOUTS[layout])).post(ONE, name=NAME)
    assert answer.status_code == 409
    assert (server.directory / NAME).read_text() == "theirs"


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["staged", "direct"])
def test_a_refusal_that_cannot_be_explained_is_a_503_with_a_hint(running, in_process, layout):
    server = running(OpenSSH.variant("upload-only"))
    (server.directory / NAME).write_text("theirs")
    service = in_process(server.settings(retryForSecs=0, **NAMED, **LAYOUTS[layout]))
    assert "A file of that name may exist" in failure(service.post(ONE, name=NAME))
    assert (server.directory / NAME).read_text() == "theirs"


def test_a_drop_box_that_fails_a_rename_is_not_taken_to_hold_the_name(running, in_process):
    server = running(DropBox())
    service = in_process(server.settings(**NAMED))
    server.fail("rename")
    landed_paths(service.post(ONE, name="first"))
    server.fail("rename")
    server.drop("rename", when="after")
    landed_paths(service.post(ONE, name="second"))
    server.fail("rename", times=None)
    failure(in_process(server.settings(**NAMED)).post(ONE, name="third"))
    assert [file.name for file in visible_files(server.directory)] == ["first", "second"]


def test_a_repeat_with_its_idempotency_key_gets_the_first_answer(mock_sftp, in_process):
    service = in_process(mock_sftp.settings(**NAMED))
    for _ in range(2):
        assert landed_paths(service.post(ONE, name=NAME, headers={"Idempotency-Key": "k"}))


@pytest.mark.parametrize(("given", "ending"), [(".dat", ".dat"), ("DAT.gz", ".DAT.gz"), ("", "")])
def test_extension_replaces_the_whole_ending(mock_sftp, in_process, given, ending):
    (path,) = landed_paths(in_process(mock_sftp.settings(prefix="", extension=given)).post(ONE))
    assert re.fullmatch("[0-9a-f]{32}" + re.escape(ending), path)
    assert gzip.decompress((mock_sftp.directory / path).read_bytes()) == ndjson(ONE)


@pytest.mark.parametrize("folder", ["staging/deep", "../staging", "/staging"])
def test_with_temp_directory_nothing_is_opened_elsewhere(mock_sftp, in_process, check, folder):
    mock_sftp.local_path("/staging").mkdir()
    settings = mock_sftp.settings(tempDirectory=folder, controlFile={})
    assert check(settings).status == 0
    (path,) = landed_paths(in_process(settings).post(ONE))
    assert all(f"{folder}/." in call.path for call in mock_sftp.calls_to("open"))
    assert all_files(mock_sftp.home) == [mock_sftp.directory / p for p in (path, f"{path}.ctl")]


def test_without_rename_a_failed_upload_leaves_no_part(mock_sftp, in_process):
    mock_sftp.fail("close")
    failure(in_process(mock_sftp.settings(rename=False, retryForSecs=0)).post(ONE))
    assert all_files(mock_sftp.directory) == []
    assert mock_sftp.calls_to("rename") == []


@pytest.mark.parametrize("directory", ["", "inbox", "~/inbox", "inbox/"])
def test_directory_may_be_under_the_home(mock_sftp, in_process, directory):
    (path,) = landed_paths(in_process(mock_sftp.settings(directory=directory)).post(ONE))
    assert all_files(mock_sftp.home) == [mock_sftp.home / directory.removeprefix("~/") / path]


@pytest.mark.parametrize("extra", [{}, {"rename": False}, {"controlFile": {"directory": "ctl"}}])
def test_check_only_ever_makes_temporary_names(mock_sftp, check, extra):
    assert check(mock_sftp.settings(**extra)).status == 0
    made = [
        c.target or c.path for c in mock_sftp.calls if c.operation in ("open", "mkdir", "rename")
    ]
    assert made
    assert all(is_temporary_name(path.rpartition("/")[2]) for path in made)
    assert list(mock_sftp.directory.iterdir()) == []
