"""A tailed log loses and repeats no line when it is rotated."""

import gzip
import itertools
import os
import random
import shutil

import pytest

from tests.integration.sources.rig import LONG_AGO, SERVERS, Rig, polls, until
from tests.support.receiver import Receiver, Response

pytestmark = pytest.mark.slow

GLOBS = pytest.mark.parametrize("glob", ["app.log", "app.log*"])


class Log:
    """Writes numbered lines, and rotates as logrotate does. Each write takes `tick` seconds."""

    def __init__(self, rig, glob="app.log", *, banner=None, tick=0):
        self.rig, self.banner, self.tick = rig, banner, tick
        self.path = rig.folder / "app.log"
        self.written = []
        self.settings = {"mode": "tail", "format": "text", "allowEmpty": True}
        self.settings["paths"] = [f"{rig.remote}/{glob}"]
        self._numbers = itertools.count()
        self._time = LONG_AGO
        self.create()

    @property
    def arrived(self):
        return [record["_raw"] for record in self.rig.records]

    async def pull(self, **more):
        run = await self.rig.pull(**self.settings, **more)
        assert run.state == "succeeded", run

    def create(self):
        self._append("app.log", [self.banner] if self.banner else [], "w")

    def write(self, count=1, name="app.log"):
        self._append(name, [f"line {next(self._numbers):05}" for _ in range(count)], "a")

    def rotate(self, how="create", *, compress_from=None):
        for old in sorted(self.path.parent.glob("app.log.*"), reverse=True):
            _, _, number, *ending = old.name.split(".")
            old.rename(old.with_name(".".join(["app.log", str(int(number) + 1), *ending])))
        (shutil.copy2 if how == "copytruncate" else os.rename)(self.path, f"{self.path}.1")
        if how != "nocreate":
            self.create()
        if (plain := self.path.with_name(f"app.log.{compress_from}")).exists():
            self.rig.put(
                f"{plain.name}.gz", gzip.compress(plain.read_bytes()), plain.stat().st_mtime
            )
            plain.unlink()

    def _append(self, name, lines, mode):
        with (self.rig.folder / name).open(mode) as file:
            file.writelines(f"{line}\n" for line in lines)
        self._time += self.tick
        os.utime(self.rig.folder / name, (self._time, self._time))
        self.written += lines


@pytest.fixture(scope="module", params=["openssh", "vsftpd", "pyftpdlib"])
def each_server(request):
    with SERVERS[request.param](unprivileged=True) as started:
        yield started


@GLOBS
@pytest.mark.parametrize("how", ["create", "nocreate", "copytruncate"])
async def test_a_rotated_log_is_finished_under_its_new_name(
    each_server, running, tmp_path, glob, how
):
    log = Log(Rig(each_server, running(Receiver()), tmp_path), glob, tick=1)
    for _ in range(3):
        log.write(2)
        await log.pull()
        log.write()
        log.rotate(how)
        await log.pull()
        assert log.arrived == log.written


@GLOBS
@pytest.mark.parametrize("tick", [0, 5])
@pytest.mark.parametrize("compress_from", [None, 1, 2])
async def test_several_rotations_between_two_runs(rig, glob, tick, compress_from):
    log = Log(rig, glob, tick=tick)
    log.write(1000)
    await log.pull()
    for rotations in (3, 1, 2):
        for _ in range(rotations):
            log.write()
            log.rotate(compress_from=compress_from)
        log.write(rotations + 1)
        await log.pull()
        assert log.arrived == log.written


@GLOBS
@pytest.mark.parametrize("banner", [None, "#Version: 1.0"])
@pytest.mark.parametrize("seed", range(2))
async def test_any_mix_of_writes_rotations_and_runs(rig, glob, banner, seed):
    chance, log = random.Random(seed), Log(rig, glob, banner=banner, tick=1)
    await log.pull()
    for _ in range(8):
        for _ in range(chance.randrange(2)):
            log.write(chance.choice([1, 2, 200]))
            log.rotate(chance.choice(["create", "copytruncate"]), compress_from=2)
        log.write(chance.choice([0, 0, 1, 200]))
        await log.pull()
        assert log.arrived == log.written


@GLOBS
async def test_a_running_source_gets_what_is_written_to_the_old_file_after_the_rename(rig, glob):
    log = Log(rig, glob, tick=1)
    log.write()
    async with rig.serving(**log.settings) as source:
        await until(lambda: log.arrived)
        log.rotate()
        await polls(source)
        log.write(name="app.log.1")
        await until(lambda: len(log.arrived) == 2)
        log.write()
        await until(lambda: len(log.arrived) == 3)
        await polls(source)
    assert log.arrived == log.written


@pytest.mark.parametrize("late_lines", [0, 1])
async def test_a_copy_that_is_seen_before_the_truncation_is_not_read(rig, late_lines):
    log = Log(rig, "app.log*", tick=1)
    log.write(3)
    async with rig.serving(**log.settings, minimumAgeSecs=3600) as source:
        await until(lambda: log.arrived)
        shutil.copy2(log.path, f"{log.path}.1")
        log.write(late_lines)
        await polls(source)
        log.create()
        log.write()
        await until(lambda: len(log.arrived) >= len(log.written))
        await polls(source)
    assert log.arrived == log.written


async def test_a_copy_that_lacks_the_last_lines_read_is_not_taken_for_a_missed_file(rig):
    log = Log(rig, tick=1)
    for late_lines in (0, 1, 0):
        log.write(2)
        before = log.path.read_bytes(), log.path.stat().st_mtime
        log.write(late_lines)
        await log.pull()
        log.rotate("copytruncate")
        if late_lines:
            rig.put("app.log.1", *before)
        await log.pull()
    assert log.arrived == log.written


@pytest.mark.parametrize("size", [0, 3])
async def test_a_log_that_is_rotated_again_just_as_it_is_opened(mock_sftp, running, tmp_path, size):
    log = Log(Rig(mock_sftp, running(Receiver()), tmp_path), tick=1)
    log.write()
    await log.pull()
    log.write()
    log.rotate()
    log.write(2)

    def rotate_once_more(_):
        log.rotate()
        log.write(size)

    # The first two opens compare the log with its mark, and the third reads it.
    hook = mock_sftp.on("open", rotate_once_more, path="*/app.log", skip=2)
    await log.pull(parallelFiles=1)
    log.write()
    log.rotate()
    await log.pull()
    assert (sorted(log.arrived), len(hook.calls)) == (log.written, 1)


async def test_a_log_that_is_rotated_while_the_destination_is_down_arrives_whole(rig):
    log = Log(rig, tick=1)
    log.write(2)
    rig.receiver.usual = lambda _: Response(503)
    async with rig.serving(**log.settings) as source:
        await until(lambda: source.last_error)
    log.rotate()
    log.write()
    rig.receiver.posts.clear()
    rig.receiver.usual = lambda _: Response()
    await log.pull()
    assert log.arrived == log.written


@pytest.mark.parametrize(
    "name", ["app-2027-01-04.log", "app.log-20270104", "app.1.log", "app.old", "x"]
)
async def test_other_ways_to_name_the_old_file(rig, name):
    log = Log(rig)
    log.write(100 if name == "x" else 2)
    await log.pull()
    log.write()
    log.path.rename(rig.folder / name)
    log.settings["allowEmpty"] = False
    await log.pull()
    assert log.arrived == log.written


async def test_files_that_were_rotated_before_the_first_run_stay_unread(rig):
    log = Log(rig, banner="#Version: 1.0", tick=1)
    log.write()
    log.rotate()
    await log.pull()
    log.write()
    log.rotate()
    await log.pull()
    assert log.arrived == log.written[2:]


@pytest.mark.parametrize(
    ("other", "lines"), [("other.log", 2), ("app-error.log", 2), ("app-2.log", 1)]
)
async def test_an_unlisted_log_with_the_same_first_lines_is_never_read(rig, other, lines):
    log = Log(rig, banner="\n".join(["#Version: 1.0"] * lines))
    await log.pull()
    rig.put(other, f"{log.banner}\nprivate\n", modified=None)
    log.path.unlink()
    await log.pull()
    assert log.arrived == ["#Version: 1.0"] * lines


async def test_listed_logs_with_equal_first_lines_are_kept_apart(rig):
    settings = {"mode": "tail", "format": "text", "addFields": {"in": "path"}}
    for name in ("a.log", "b.log", "c.log"):
        rig.put(name, "start\n")
    await rig.pull(**settings)
    rig.receiver.posts.clear()
    for name in ("a.log", "b.log"):
        rig.append(name, f"end of {name}\n")
        (rig.folder / name).rename(rig.folder / f"{name}.1")
    (rig.folder / "c.log").unlink()
    rig.put("d.log", "start\nnew\n")
    await rig.pull(**settings)
    assert sorted((r["in"].rpartition("/")[2], r["_raw"]) for r in rig.records) == [
        ("a.log.1", "end of a.log"),
        ("b.log.1", "end of b.log"),
        ("d.log", "new"),
        ("d.log", "start"),
    ]


async def test_a_rotated_csv_file_keeps_its_header(rig):
    settings = {"mode": "tail", "format": "csv", "paths": [f"{rig.remote}/a.csv"]}
    path = rig.put("a.csv", "n\n1\n")
    await rig.pull(**settings)
    rig.append("a.csv", "2\n")
    path.rename(f"{path}.1")
    rig.put("a.csv", "m\n3\n", modified=None)
    await rig.pull(**settings)
    assert rig.records == [{"n": "1"}, {"n": "2"}, {"m": "3"}]


@GLOBS
@pytest.mark.parametrize("banner", [None, "#Version: 1.0"])
@pytest.mark.parametrize("name", ["app.log.1", "app.log.old"])
async def test_a_log_with_no_lines_yet_is_written_and_rotated_within_a_second(
    rig, glob, banner, name
):
    log = Log(rig, glob, banner=banner)
    await log.pull()
    log.write(3)
    log.path.rename(rig.folder / name)
    log.create()
    log.write()
    await log.pull()
    assert log.arrived == log.written


async def test_a_file_rotated_in_the_second_before_the_first_run_stays_unread(rig):
    log = Log(rig)
    log.write(2)
    log.rotate()
    await log.pull()
    log.write()
    await log.pull()
    assert log.arrived == log.written[2:]


async def test_a_rotated_file_is_not_confused_with_the_next_of_equal_size_and_time(rig):
    log = Log(rig)
    log.write()
    await log.pull()
    log.rotate()
    log.write(2)
    await log.pull()
    log.write()
    log.rotate()
    log.write()
    log.rotate()
    await log.pull()
    assert log.arrived == log.written


@GLOBS
@pytest.mark.parametrize("banner", [None, "#Version: 1.0"])
@pytest.mark.parametrize("how", ["create", "copytruncate"])
async def test_rotations_of_an_idle_log_make_no_line_repeat(rig, glob, banner, how):
    log = Log(rig, glob, banner=banner, tick=1)
    await log.pull()
    for lines in (0, 2, 0, 0, 1):
        log.write(lines)
        await log.pull()
        log.rotate(how)
        await log.pull()
    assert [line for line in log.arrived if line != banner] == [f"line {n:05}" for n in range(3)]


@pytest.mark.parametrize("link", [os.symlink, os.link])
async def test_a_log_that_is_a_link_to_the_days_file_is_read_once(rig, link):
    log = Log(rig, tick=1)
    for day in range(1, 4):
        log.path.unlink()
        link(rig.put(f"app-2027-01-0{day}.log", ""), log.path)
        for _ in range(2):
            log.write()
            await log.pull()
        log.write()
    await log.pull()
    assert log.arrived == log.written


async def test_late_lines_in_an_empty_rotated_file_are_found_after_the_next_rotation(rig):
    log = Log(rig, tick=1)
    await log.pull()
    log.rotate()
    log.write()
    await log.pull()
    log.rotate()
    await log.pull()
    log.rotate()
    log.write()
    await log.pull()
    log.write(name="app.log.1")
    log.write()
    log.rotate()
    await log.pull()
    assert log.arrived == log.written
