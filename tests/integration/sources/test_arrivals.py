"""Markers, `exclude`, `onFailure`, dated folders and `check`, on real servers."""

import time
from datetime import datetime
from zoneinfo import ZoneInfo

import asyncssh
import pytest
import yaml

from app.config.root import parse
from app.errors import SftpostError
from app.sources.context import Clock
from app.sources.inspection import check_source
from tests.integration.sources.rig import LONG_AGO, ONLY_OPENSSH, Rig, numbered, polls, until
from tests.support.ftp_servers import ProFTPDFtp, Pyftpdlib, Vsftpd
from tests.support.manual import example, page
from tests.support.openssh import OpenSSH
from tests.support.programs import wait_until
from tests.support.receiver import Receiver, Response

ONLY_MOCK = pytest.mark.parametrize("server", ["mock"], indirect=True)
EACH_KIND = pytest.mark.parametrize("any_server", ["openssh", "vsftpd", "pyftpdlib"], indirect=True)
MARKED = {"marker": "{name}.done", "minimumAgeSecs": 86400, "allowEmpty": True}
LATER = LONG_AGO + 60


class FixedDay(Clock):
    def __init__(self, text):
        self._offset = datetime.fromisoformat(text).timestamp() - time.time()

    def time(self):
        return time.time() + self._offset


@EACH_KIND
async def test_a_marker_releases_its_file_at_once_and_moves_with_it(any_rig):
    rig, now = any_rig, int(time.time())
    settings = MARKED | {"afterRead": {"moveTo": f"{rig.remote}/done"}}
    settings |= {"onFailure": {"moveTo": f"{rig.remote}/bad"}, "paths": [f"{rig.remote}/*.json"]}
    for name, content in [("a", numbered(1)), ("b", "no JSON"), ("c", numbered(1, 5))]:
        rig.put(f"{name}.json", content, now - 5)
    for name in "a.json.done", "b.json.done", "done/a.json", "done/a.json.done":
        rig.put(name, "", now)
    run = await rig.pull(**settings)
    assert (rig.records, list(run.errors)) == (numbered(1), ["b.json"])
    assert f"{rig.remote}/c.json waits for its marker c.json.done" in run.warnings
    moved = ["done/a-2.json", "done/a-2.json.done", "done/a.json", "done/a.json.done"]
    assert rig.left == ["bad/b.json", "bad/b.json.done", "c.json", *moved]


@ONLY_MOCK
@pytest.mark.parametrize("path", ["", "/a"], ids=["folder", "file"])
@pytest.mark.parametrize("half_time", [LONG_AGO + 1, LATER, LATER + 60])
async def test_a_marker_that_was_used_does_not_release_the_next_upload(rig, path, half_time):
    settings = MARKED | {"paths": [rig.remote + path]}
    rig.put("a", numbered(1))
    rig.put("a.done", "not data", LATER)
    await rig.pull(**settings)
    rig.put("a", numbered(2, 1), half_time)
    for _ in range(2):
        assert "waits for a new marker" in (await rig.pull(**settings)).warnings[0]
    rig.put("a", numbered(4, 1), LATER + 100)
    rig.put("a.done", "not data", LATER + 101)
    assert (await rig.pull(**settings)).state == "succeeded"
    assert (rig.records, rig.left) == (numbered(5), ["a", "a.done"])


@ONLY_MOCK
async def test_an_older_marker_counts_only_if_it_is_seen_to_come_last(rig):
    rig.put("a.done", "")
    rig.put("a", numbered(1), LATER)
    async with rig.serving(**MARKED, afterRead="delete") as source:
        await polls(source)
        assert (rig.records, source.status.awaiting_marker) == ([], 1)
        assert (source.timetable.last_file, source.pending_bytes > 0) == (None, True)
        rig.put("a.done", "", LONG_AGO + 1)  # by a client whose clock is behind
        await until(lambda: not rig.left)
        assert (rig.records, source.timetable.last_file is None) == (numbered(1), False)


@ONLY_MOCK
async def test_a_marker_that_keeps_the_time_of_its_template_counts_for_each_upload(rig):
    settings = MARKED | {"minimumAgeSecs": 0, "afterRead": "delete"}
    await rig.pull(**settings)
    for day in range(2):
        rig.put("a", numbered(1, day), None)
        rig.put("a.done", "", LONG_AGO)
        await rig.pull(**settings)
        assert (rig.records, rig.left) == (numbered(day + 1), [])
    rig.put("a.done", "", time.time() - 5)  # this time may be true, so the marker may be stale
    rig.put("a", numbered(1, 2), None)
    assert "waits for a new marker" in (await rig.pull(**settings)).warnings[0]


@ONLY_MOCK
async def test_a_marker_that_came_first_with_a_later_time_does_not_cut_the_wait(rig):
    rig.put("a.done", "", time.time() + 3600)  # by a client whose clock is ahead
    await rig.pull(**MARKED)
    rig.put("a", numbered(1), None)
    async with rig.serving(**MARKED) as source:
        await polls(source, 5)
        assert (rig.records, source.pending_bytes > 0) == ([], True)


@ONLY_MOCK
async def test_a_shared_marker_stays_for_a_file_that_rsync_is_still_copying(rig):
    settings = MARKED | {"marker": "_SUCCESS", "afterRead": "delete", "minimumAgeSecs": 0}
    rig.put("_SUCCESS", "", LATER)
    rig.put("part-0", numbered(1))
    copying = rig.put(".part-1.Xy3zQ1", numbered(1, 1))
    await rig.pull(**settings)
    copying.rename(rig.folder / "part-1")
    await rig.pull(**settings)
    assert (rig.records, rig.left) == (numbered(2), [])


@ONLY_MOCK
async def test_an_upload_that_began_in_the_second_of_its_marker_is_not_read(rig):
    class Uploading(Clock):
        async def sleep(self, seconds, wake=None):
            rig.put("a", numbered(2), now + 1)

    rig.clock, now = Uploading(), int(time.time()) + 60
    rig.put("a.done", "", now)
    rig.put("a", numbered(1), now)
    assert "waits for a new marker" in (await rig.pull(**MARKED)).warnings[0]
    assert rig.records == []


@ONLY_MOCK
async def test_a_shared_marker_stays_until_its_last_file_has_gone(rig):
    settings = MARKED | {"marker": "_SUCCESS", "afterRead": "delete"}
    rig.put("monday/part-0", numbered(1))
    rig.put("monday/part-1", "no JSON")
    rig.put("monday/_SUCCESS", "", LATER)
    rig.put("tuesday/part-0", numbered(1, 9))
    await rig.pull(**settings)
    assert rig.left == ["monday/_SUCCESS", "monday/part-1", "tuesday/part-0"]
    await rig.pull(**settings, onFailure={"moveTo": f"{rig.remote}/bad"})
    assert (rig.left, rig.records) == (
        ["bad/_SUCCESS", "bad/part-1", "tuesday/part-0"],
        numbered(1),
    )


@ONLY_MOCK
async def test_a_marker_that_outlived_its_file_is_removed_after_a_restart(rig):
    rig.put("a", numbered(1))
    rig.put("a.done", "", LATER)
    rig.put("early.done", "", LATER)
    rig.server.fail("remove", asyncssh.FX_PERMISSION_DENIED, path="*a.done")
    assert "is the marker of a removed file" in str(
        (await rig.pull(**MARKED, afterRead="delete")).errors
    )
    await rig.pull(**MARKED, afterRead="delete")
    assert (rig.left, rig.records) == (["early.done"], numbered(1))


@ONLY_OPENSSH
async def test_excluded_files_stay_and_excluded_folders_are_not_listed(rig):
    for name in "a.bak", "sub/b.bak", "lost+found/c":
        rig.put(name, "no JSON")
    rig.put("sub/d", numbered(1))
    (rig.folder / "lost+found").chmod(0)
    run = await rig.pull(exclude=["*.bak", "lost+found"], afterRead="delete")
    (rig.folder / "lost+found").chmod(0o777)
    assert (run.state, rig.records) == ("succeeded", numbered(1))
    assert rig.left == ["a.bak", "lost+found/c", "sub/b.bak"]


@EACH_KIND
async def test_files_in_the_folders_of_other_days_are_never_read_again(any_rig):
    rig = any_rig
    settings = {"afterRead": {"moveTo": f"{rig.remote}/%Y/%b-%-d"}, "timezone": "Asia/Tokyo"}
    settings |= {"onFailure": {"moveTo": f"{rig.remote}/./failed-%F"}}
    for n, day in enumerate(["2026-12-31T20:00Z", "2027-11-30T10:00Z"]):
        rig.clock = FixedDay(day)
        rig.put("good", numbered(1, n))
        rig.put("bad", "no JSON")
        assert list((await rig.pull(**settings)).errors) == ["bad"]
    bad = ["failed-2027-01-01/bad", "failed-2027-11-30/bad"]
    assert rig.left == ["2027/Jan-1/good", "2027/Nov-30/good", *bad]
    (rig.folder / "latest").symlink_to("2027/Nov-30")
    (rig.folder / "newest").symlink_to("2027/Nov-30/good")
    rig.put("2027/new/a", numbered(1, 2))
    rig.put("sub/2027/Jan-1/b", numbered(1, 3))
    assert (await rig.pull(**settings)).state == "succeeded"
    assert rig.records == numbered(4)


@ONLY_MOCK
async def test_on_failure_leaves_delivered_files_and_those_that_wait_for_an_outage(rig):
    rig.put("good", numbered(1))
    rig.server.fail("open", asyncssh.FX_PERMISSION_DENIED, path="*good")
    for failed in 1, 0:
        assert (await rig.pull(onFailure={"moveTo": f"{rig.remote}/bad"})).files_failed == failed
    assert (rig.left, rig.records) == (["good"], numbered(1))


@ONLY_MOCK
async def test_loads_pass_over_excluded_files_and_dated_folders(rig):
    (key := rig.scratch / "key").write_text("a-key")
    loads = {"directory": f"{rig.remote}/ctl", "apiKey": {"file": str(key)}, "tables": {"t": {}}}
    control = "uploadFilename=**/a*\nrunTaskJob=x\ntargetTableName=t\nuserAPIKey="
    rig.put("a", numbered(1))
    rig.put("a.bak", numbered(1, 7))
    rig.put("2019/a", numbered(1, 8))
    rig.put("ctl/good.ctl", control + "a-key")
    rig.put("ctl/wrong.ctl", control + "another")
    await rig.pull(controlFiles=loads, exclude=["*.bak"], onFailure={"moveTo": f"{rig.remote}/%Y"})
    assert rig.records == numbered(1)
    assert f"{datetime.now(ZoneInfo('UTC')):%Y}/wrong.ctl" in rig.left


@ONLY_MOCK
def test_the_api_retries_a_failed_file_only_when_asked(rig, start_service):
    rig.put("a", numbered(1))
    rig.receiver.usual = lambda _: Response(400)
    service = start_service(rig.config(pollIntervalSecs=None, schedule="0 0 1 1 *"))

    def run(**body):
        location = service.client.post("/v1/sources/in/runs", **body).headers["Location"]
        wait_until(lambda: service.client.get(location).json()["finished"])
        [status] = service.client.get("/v1/sources").json()["sources"]
        assert status["failedFiles"] == service.metric("sftpost_source_failed_files")
        return status

    status = run()
    assert (status["failedFiles"], status["late"], status["lateSince"]) == (1, False, None)
    assert datetime.fromisoformat(status["lastFile"]).timestamp() == LONG_AGO
    assert status["nextPoll"].endswith("-01-01T00:00:00Z")
    rig.receiver.usual = lambda _: Response()
    for wrong in b"retry", b'{"retry": "no"}', b"{retry: true}", b"retry=true":
        assert service.client.post("/v1/sources/in/runs", content=wrong).status_code == 400
    for other in b"null", b"\n", b"go=1", b'{"retryCount": 1}', b"\xff", b"[" * 9999:
        assert run(content=other)["failedFiles"] == 1
    assert run(json={"retry": False})["failedFiles"] == 1
    status = run(json={"retry": True})
    assert (status["failedFiles"], status["lastRun"]["records"]) == (0, 1)


async def checked(rig, **settings):
    try:
        return await check_source(parse(rig.config(**settings)).sources[0])
    except SftpostError as error:
        return f"FAIL {error}"


@EACH_KIND
async def test_check_tries_the_removal_on_a_file_of_its_own(any_rig):
    rig, move = any_rig, {"moveTo": f"{any_rig.remote}/bad/%Y"}
    before = [rig.put(name, "").stat() for name in ("a", "a.done", "sub/b")]
    assert await checked(rig, marker="{name}.done", afterRead="delete", onFailure=move) == (
        "signed in, and 2 files match, 1 with a marker; afterRead works; onFailure works"
    )
    assert [(rig.folder / name).stat() for name in rig.left] == before
    assert not (rig.folder / "bad").exists()
    (rig.folder / "bad").mkdir()
    (rig.folder / "bad").chmod(0o777)
    assert "onFailure works" in await checked(rig, onFailure=move)
    assert not any((rig.folder / "bad").iterdir())
    assert "FAIL afterRead would" in await checked(rig, afterRead={"moveTo": f"{rig.remote}/a/b"})
    assert rig.left == ["a", "a.done", "sub/b"]


@pytest.mark.slow
async def test_the_manuals_example_gives_the_line_that_it_shows(openssh):
    config = yaml.safe_load(example("arrivals.md", "yaml"))
    config["sources"][0] |= openssh.settings(directory=None)
    (outbox := openssh.home / "outbox").mkdir()
    for name in "a.csv", "a.csv.done", "b.csv", "b.csv.done", "c.csv", "c.bak":
        (outbox / name).touch()
    line = await check_source(parse(config).sources[0])
    assert f"ok    source orders: {line}\n" in page("arrivals.md")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("server_type", "options", "mode", "verdict"),
    [
        (OpenSSH, {}, 0o555, "FAIL afterRead would be refused: the account may not change"),
        (OpenSSH, {"denied": "remove"}, 0o777, "would be refused: the account may not delete"),
        (Vsftpd, {}, 0o555, "FAIL afterRead would be refused: the account may not change"),
        (Vsftpd, {"config": ["cmds_denied=DELE"]}, 0o777, "the account may not delete"),
        (ProFTPDFtp, {"config": ["<Limit DELE>", "DenyAll", "</Limit>"]}, 0o777, "may not delete"),
        (Pyftpdlib, {"without": ["STOR"]}, 0o777, "1 file matches; afterRead may be refused"),
    ],
)
async def test_check_finds_a_refusal(running, tmp_path, server_type, options, mode, verdict):
    rig = Rig(running(server_type(unprivileged=True, **options)), running(Receiver()), tmp_path)
    rig.put("a", "")
    rig.folder.chmod(mode)
    assert verdict in await checked(rig, afterRead="delete")
    rig.folder.chmod(0o777)
    assert rig.left == ["a"]
