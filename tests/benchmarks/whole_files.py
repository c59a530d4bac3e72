"""Whole files beside rclone. Each public function yields the rows of one table."""

import filecmp
import random
import subprocess
from functools import partial

from tests.benchmarks import commands
from tests.benchmarks.peers import Gateway, rclone, timed
from tests.benchmarks.rig import peak_mib
from tests.benchmarks.targets import row
from tests.support.files import visible_files
from tests.support.programs import LOOPBACK, require

PARALLEL = 8
SMALL_BYTES = 10_000


def large_file(rig):
    """One large file by PUT, against rclone as a gateway."""
    yield _by_curl(rig, 1, rig.megabytes * 10**6)


def several_files(rig):
    """Four files at once by PUT, against rclone as a gateway."""
    yield _by_curl(rig, 4, rig.megabytes * 10**6 // 4)


def small_files(rig):
    """Many small files by PUT, 8 at once, against rclone as a gateway."""
    yield _by_curl(rig, 4 * rig.megabytes, SMALL_BYTES)


def put_command(rig):
    """`sftpost put` against `rclone copy`, 8 files at once, start-up included."""
    for count, size in ((1, rig.megabytes * 10**6), (4 * rig.megabytes, SMALL_BYTES)):
        outbox = write_random(rig, "outbox", count, size)
        with rig.service(format="file") as service:
            words = ["put", "partner", f"{outbox}/.", f"--parallel={PARALLEL}"]
            ours = _measure(rig, outbox, partial(commands.run, *words, "--url", service.url))
        words = ["copy", f"--transfers={PARALLEL}", outbox, f"partner:{rig.empty_folder()}"]
        theirs = _measure(rig, outbox, partial(rclone, rig, *words))
        yield row(f"{count:,} of {size / 1e6:g} MB", "rclone copy", ours, theirs, 1)


def _by_curl(rig, count, size):
    outbox = write_random(rig, "outbox", count, size)

    def put_all(url):
        return _measure(rig, outbox, _curl(outbox, url))

    with rig.service(format="file") as service:
        ours = put_all(f"{service.url}/v1/destinations/partner/files")
        ours.peak_mib = peak_mib(service.pid)
    with Gateway(rig, compress=False) as peer:
        theirs = put_all(f"http://{LOOPBACK}:{peer.port}")
    return row(f"{count:,} of {size / 1e6:g} MB", "rclone, plain", ours, theirs, 1)


def write_random(rig, name, count, size):
    folder, rng = rig.empty_folder(name), random.Random(name)
    for n in range(count):
        with (folder / f"{name}-{n}").open("wb") as file:
            file.writelines(rng.randbytes(min(10**6, size - at)) for at in range(0, size, 10**6))
    return folder


def _curl(folder, url):
    """A function that puts each file of the folder."""
    config = "".join(f'-T "{file}"\nurl "{url}/{file.name}"\n' for file in folder.iterdir())
    command = [require("curl", "curl"), "--fail", "--no-progress-meter", "--noproxy", "*"]
    command += ["--parallel", "--parallel-immediate", "--parallel-max", str(PARALLEL)]
    command += ["-H", "Expect:", "--config", "-"]
    return partial(
        subprocess.run, command, input=config.encode(), stdout=subprocess.DEVNULL, check=True
    )


def _measure(rig, outbox, work):
    """Times a second run of `work`, and then compares each file with the one that landed.

    In the first, rclone signs in once for each client, and a virtual machine maps new memory.
    """
    work()
    for file in visible_files(rig.folder / "inbox"):
        file.unlink()
    files = list(outbox.iterdir())
    result = timed(sum(file.stat().st_size for file in files), work)
    filecmp.clear_cache()
    for file in files:
        assert filecmp.cmp(file, rig.folder / "inbox" / file.name, shallow=False), file.name
    return result
