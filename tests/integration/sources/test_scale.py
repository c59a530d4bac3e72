"""Large files and large folders."""

import re
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import pytest

from tests.integration.sources.rig import ONLY_OPENSSH, Rig, numbered
from tests.support.files import visible_files
from tests.support.programs import child_process
from tests.support.receiver import Receiver
from tests.support.service import SFTPOST, ndjson, product_environment

pytestmark = pytest.mark.slow


@ONLY_OPENSSH
def test_a_file_larger_than_the_memory_limit_is_read_within_it(rig, openssh):
    block = ndjson(numbered(1000, pad="x" * 1000))
    for _ in range(400):
        rig.append("large", block)
    rig.destination = openssh.settings(id="out", compression="none")
    command, peak = [*SFTPOST, "pull", "in", "--config", rig.config_file()], 0
    with child_process(command, env=product_environment()) as process:
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak = max([peak, *map(int, re.findall(r"VmHWM:\s*(\d+)", status))])
            time.sleep(0.02)
    (rig.folder / "large").unlink()
    assert process.returncode == 0
    assert sum(file.stat().st_size for file in visible_files(openssh.directory)) == 400 * len(block)
    assert 0 < peak < 370 * 1024  # it takes about 305 MiB, also for a file three times as large


async def test_a_poll_asks_nothing_about_each_file_and_forgets_those_that_vanished(
    mock_sftp, running, tmp_path
):
    rig = Rig(mock_sftp, running(Receiver()), tmp_path)
    paths = [rig.put(f"{n % 2}/{n}", "") for n in range(200)]
    assert (await rig.pull()).files_read == 200
    mock_sftp.calls.clear()
    for path in paths[50:]:
        path.unlink()
    await rig.pull()
    assert {call.path for call in mock_sftp.calls} == {
        rig.remote,
        f"{rig.remote}/0",
        f"{rig.remote}/1",
    }
    with closing(sqlite3.connect(tmp_path / "state/sources.sqlite")) as database:
        assert database.execute("SELECT count(*) FROM marks").fetchall() == [(50,)]
