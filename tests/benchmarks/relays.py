"""Relays of whole files. Each public function yields the rows of one table."""

import compileall
import filecmp
import json
import re
import subprocess
from functools import partial

from tests.benchmarks import commands
from tests.benchmarks.peers import rclone_config, timed
from tests.benchmarks.rig import peak_mib
from tests.benchmarks.targets import row
from tests.benchmarks.whole_files import SMALL_BYTES, write_random
from tests.support.ftp_servers import Pyftpdlib
from tests.support.openssh import OpenSSH
from tests.support.programs import CHECKOUT, require, wait_until
from tests.support.relay_routes import PATH, ROUTES, Routes, sha256_of
from tests.support.s3 import S3Server
from tests.support.service import Service

PARALLEL = 10
"""A source's default `parallelFiles`, which a tuned rclone gets too."""
_TUNING = re.compile(r"^(disable_hashcheck|set_modtime|shell_type) = .*\n", re.MULTILINE)


def relay(rig):
    """`sftpost pull` against `rclone copy`, between two OpenSSH servers, start-up included."""
    # sftpost hashes and syncs each file, renames it into place and journals it. rclone 1.60 writes
    # under the final name and syncs nothing. By default it copies 4 files at once, sets their times
    # and has both servers run md5sum. Tuned, it does neither, and gets its faster chunk size.
    compileall.compile_dir(CHECKOUT / "app", quiet=1)  # as installing it does
    with OpenSSH() as origin:
        for count, size in ((1, rig.megabytes * 10**6), (2 * rig.megabytes, SMALL_BYTES)):
            work = f"{count:,} of {size / 1e6:g} MB"
            outbox = write_random(rig, "outbox", count, size)
            ours = _measure(rig, outbox, partial(_pull, rig, origin, outbox))
            copy = partial(_rclone_copy, rig, origin, outbox)
            yield row(work, "rclone, defaults", ours, _measure(rig, outbox, copy, runs=1), 1)
            tuned = [_measure(rig, outbox, partial(copy, chunk)) for chunk in ("32k", "255k")]
            yield row(work, "rclone, tuned", ours, max(tuned, key=lambda peer: peer.rate), 1)


def relay_routes(rig):
    """One large file from each type of source to each type of destination, by `sftpost serve`."""
    yield "from", "to", "seconds", "MB/s", "MiB when idle", "peak MiB"
    [original] = write_random(rig, "outbox", 1, rig.megabytes * 10**6).iterdir()
    wanted = {PATH: sha256_of(original)}
    # The S3 server runs in this process, and needs four times the file's size in memory.
    with Pyftpdlib() as ftp, S3Server() as s3:
        for route in ROUTES:
            routes = Routes(rig.server, ftp, s3, rig.empty_folder("routes"))
            with Service(routes.config([route])) as service:
                wait_until(lambda: service.metric("sftpost_source_up"))
                idle = peak_mib(service.pid)
                landed = routes.relay(service, route, original)
                peak = peak_mib(service.pid)
            assert landed.sha256_by_path == wanted, route
            routes.empty_sources()
            rate = rig.megabytes / landed.seconds
            yield *route, f"{landed.seconds:.1f}", f"{rate:.0f}", f"{idle:.0f}", f"{peak:.0f}"


def _pull(rig, origin, outbox):
    source = origin.settings(id="outbox", directory=None, paths=[str(outbox)], minimumAgeSecs=0)
    config = {
        "destinations": [rig.destination(format="file")],
        "sources": [source | {"format": "file", "destination": "partner"}],
        "stateDir": str(rig.folder / "state"),
    }
    path = rig.folder / "config.json"
    path.write_text(json.dumps(config))
    commands.run("pull", "outbox", "--config", path)


def _rclone_copy(rig, origin, outbox, chunk=None):
    """Without `chunk`, it has rclone's default settings."""
    config = rig.folder / "rclone.conf"
    remotes = rclone_config(rig.server) + rclone_config(origin).replace("[partner]", "[origin]")
    config.write_text(remotes if chunk else _TUNING.sub("", remotes))
    command = [require("rclone", "rclone"), "--config", config, "--log-level", "ERROR", "copy"]
    command += [f"--transfers={PARALLEL}", f"--sftp-chunk-size={chunk}"] if chunk else []
    subprocess.run([*command, f"origin:{outbox}", f"partner:{rig.folder / 'inbox'}"], check=True)


def _measure(rig, outbox, work, runs=3):
    """The best of `runs`, as a virtual machine maps new memory in the first."""
    files, results = list(outbox.iterdir()), []
    for _ in range(runs):
        inbox = rig.empty_folder()
        rig.empty_folder("state")
        results.append(timed(sum(file.stat().st_size for file in files), work))
        filecmp.clear_cache()
        for file in files:
            assert filecmp.cmp(file, inbox / file.name, shallow=False), file.name
    return max(results, key=lambda result: result.rate)
