"""Settings and accidents that must not lose, repeat or cut records."""

import asyncio
import time

import pytest

from app.config.root import parse
from app.errors import ConfigError
from tests.integration.sources.rig import numbered
from tests.support.files import visible_files


async def test_a_folder_that_was_away_is_not_read_again(rig):
    rig.put("in/old.json", numbered(1))
    settings = {"paths": [f"{rig.remote}/in"], "startFrom": "now", "afterRead": "delete"}
    await rig.pull(**settings)
    (rig.folder / "in").rename(rig.folder / "away")
    assert (await rig.pull(**settings)).state == "failed"
    (rig.folder / "away").rename(rig.folder / "in")
    await rig.pull(**settings)
    assert (rig.records, rig.left) == ([], ["in/old.json"])


async def test_a_file_is_not_moved_onto_itself(rig):
    rig.put("a.json", numbered(1))
    run = await rig.pull(paths=[f"{rig.remote}/a.json"], afterRead={"moveTo": rig.remote})
    assert "is in the moveTo folder" in run.errors["a.json"]
    assert (rig.records, rig.left) == ([], ["a.json"])


async def test_the_line_that_tail_waited_for_is_delivered_before_another_mode_deletes(rig):
    lines = [f"line {n}" for n in range(5000)]
    rig.put("a.log", "\n".join(lines))
    await rig.pull(format="text", mode="tail")
    await rig.pull(format="text", afterRead="delete")
    assert ([record["_raw"] for record in rig.records], rig.left) == (lines, [])


@pytest.mark.parametrize("settings", [{"paths": ["~/in"]}, {"afterRead": {"moveTo": "~/done"}}])
def test_a_tilde_is_refused(rig, settings):
    with pytest.raises(ConfigError, match="starts with ~"):
        parse(rig.config(**settings))


def test_file_per_batch_takes_only_whole_files(rig, openssh):
    rig.destination = openssh.settings(id="out", filePerBatch=True)
    rig.put("a.json", numbered(200_000))
    refused = rig.command("pull", "in")
    assert refused.returncode
    assert "destination: out has filePerBatch" in refused.stderr
    assert rig.command("pull", "in", format="blob").returncode == 0
    assert len(visible_files(openssh.directory)) == 1


async def test_a_file_with_no_good_record_is_not_deleted(rig):
    rig.put("a.json", "not\njson\n")
    run = await rig.pull(afterRead="delete", maxErrorCount=5)
    assert "every record is bad" in run.errors["a.json"]
    assert rig.left == ["a.json"]


@pytest.mark.slow
async def test_a_slow_server_clock_does_not_get_a_paused_upload_deleted(rig):
    path = rig.put("a.log", "one\ntw", modified=time.time() - 3600)
    pulling = asyncio.create_task(rig.pull(format="text", afterRead="delete", minimumAgeSecs=3))
    await asyncio.wait([pulling], timeout=1)
    with path.open("a") as file:
        file.write("o\n")
    await pulling
    assert ([record["_raw"] for record in rig.records], rig.left) == (["one", "two"], [])
