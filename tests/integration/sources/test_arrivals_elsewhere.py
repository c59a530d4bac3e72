"""The settings of arrivals.md on a hosted source, and on one that relays whole files."""

from datetime import UTC, datetime

import pytest

from tests.integration.sources.rig import LONG_AGO, until
from tests.support.hosted import HostedRig, lines, put
from tests.support.receiver import Receiver

DAY = 86400


@pytest.fixture
async def hosted(running, tmp_path):
    rig = HostedRig(running(Receiver()), tmp_path)
    yield rig
    await rig.stop()


async def test_a_hosted_source_waits_for_markers_and_moves_files_with_them(hosted):
    moves = {"afterRead": {"moveTo": "done/%Y"}, "onFailure": {"moveTo": "/up/failed-%Y"}}
    settings = {"home": "/up", "marker": "{name}.ok", "exclude": ["*.bak"], **moves}
    await hosted.start(**settings)
    year = datetime.now(UTC).year
    uploads = [("early.ok", b""), ("early", lines(7)), ("good", lines(1)), ("bad", b"no JSON")]
    uploads += [("a.bak", lines(8)), ("a.bak.ok", b""), ("good.ok", b""), ("bad.ok", b"")]
    async with hosted.session() as sftp:
        for name, content in uploads:
            await put(sftp, f"/up/{name}", content)
        assert await hosted.settle() == [1]
        assert sorted(await sftp.glob(["/up/done/*/*", "/up/failed-*/*"])) == [
            *(f"/up/done/{year}/{name}" for name in ("good", "good.ok")),
            *(f"/up/failed-{year}/{name}" for name in ("bad", "bad.ok")),
        ]
    hosted.clock.ahead = 100 * DAY
    await hosted.start(**settings)
    assert await hosted.settle() == [1]
    source = hosted.running_source
    assert (source.failed_files, source.status.awaiting_marker) == (0, 1)


async def test_a_hosted_source_is_late_until_an_upload_and_retries_on_request(hosted):
    await hosted.start(expect="@daily")
    hosted.clock.ahead = 2 * DAY
    await hosted.start(expect="@daily")
    source = hosted.running_source
    assert source.timetable.late_since
    async with hosted.session() as sftp:
        await put(sftp, "a", b"no JSON")
    await until(lambda: source.failed_files == 1 and not source.timetable.late_since)
    run = source.request_run(retry=True)
    await until(lambda: run.finished)
    assert (run.files_failed, source.failed_files) == (1, 1)


async def test_a_hosted_source_keeps_every_upload_for_its_schedule(hosted):
    config = hosted.config(schedule="@yearly")
    del config["sources"][0]["pollIntervalSecs"]
    hosted.config = lambda: config
    await hosted.start()
    async with hosted.session() as sftp:
        for number in 1, 2:
            await put(sftp, "a", lines(number))
    assert hosted.numbers == []
    hosted.clock.ahead = hosted.running_source.timetable.next_poll - hosted.clock.time()
    await until(lambda: hosted.numbers == [1, 2] or hosted.running_source.wake())


@pytest.mark.parametrize("server", ["mock"], indirect=True)
async def test_a_relay_passes_on_no_marker_and_sets_a_refused_file_aside(rig):
    (target := rig.scratch / "target").mkdir()
    rig.destination = {"id": "out", "type": "directory", "directory": str(target)}
    rig.destination |= {"format": "file", "prefix": "", "maxFileBytes": 1024}
    settings = {"format": "file", "marker": "{stem}.ok", "exclude": ["*.bak"], "expect": "@daily"}
    settings |= {"afterRead": {"moveTo": f"{rig.remote}/done/%Y"}, "minimumAgeSecs": DAY}
    for name, content in ("a.pdf", "%PDF"), ("a.bak", "old"), ("b.pdf", "%"), ("c.pdf", "%" * 2000):
        rig.put(name, content)
    for name in "a.ok", "c.ok":
        rig.put(name, "", LONG_AGO + 1)
    async with rig.serving(**settings) as source:
        await until(lambda: source.failed_files == 1 and "a.ok" not in rig.left)
        assert (source.timetable.last_file, source.status.awaiting_marker) == (LONG_AGO, 1)
        run = source.request_run(retry=True)
        await until(lambda: run.finished)
        assert (run.files_read, run.files_failed) == (0, 1)
    await rig.pull(**settings, onFailure={"moveTo": f"{rig.remote}/failed"})
    done = [f"done/{datetime.now(UTC).year}/{name}" for name in ("a.ok", "a.pdf")]
    assert rig.left == ["a.bak", "b.pdf", *done, "failed/c.ok", "failed/c.pdf"]
    assert {path.name: path.read_text() for path in target.iterdir()} == {"a.pdf": "%PDF"}
