"""Measurements of `sftpost send` and `sftpost pull`, start-up included, and of their peers."""

import json
import subprocess

from tests.benchmarks.peers import rclone, sftp, timed
from tests.support import sample_records
from tests.support.service import run_cli


def write_files(rig, name, shape, input_name, *, copies=1, files=1, records=None):
    """Fills the folder `name`, and gives it, its size and its number of records."""
    folder = rig.empty_folder(name)
    lines = sample_records.lines(shape)[: records and records * files]
    share = len(lines) // files
    for n in range(files):
        batch = lines[n * share : (n + 1) * share]
        data = sample_records.INPUTS[input_name][1](batch)
        if input_name == "json":
            data = b"[%b]" % b",".join([data[1:-1]] * copies)
        else:
            body = data.partition(b"\n")[2] if input_name == "csv" else data
            data += body * (copies - 1)
        (folder / f"{n}.{input_name}").write_bytes(data)
    return folder, sum(file.stat().st_size for file in folder.iterdir()), share * files * copies


def send(rig, files, **settings):
    folder, size, records = files
    with rig.service(**settings) as service:
        result = timed(
            size, lambda: run("send", "partner", *folder.iterdir(), "--url", service.url)
        )
    return rig.check_landed(result, records)


def pull(rig, files, **settings):
    folder, size, records = files
    rig.empty_folder()
    source = rig.server.settings(
        id="outbox",
        directory=None,
        paths=[str(folder)],
        format=next(folder.iterdir()).suffix[1:],
        destination="partner",
        minimumAgeSecs=0,
    )
    state = str(rig.empty_folder("state"))
    config = {"destinations": [rig.destination(**settings)], "sources": [source], "stateDir": state}
    path = rig.folder / "config.json"
    path.write_text(json.dumps(config))
    return rig.check_landed(timed(size, lambda: run("pull", "outbox", "--config", path)), records)


def get_gzip_put(rig, files):
    folder, size, records = files
    inbox, local = rig.empty_folder(), rig.empty_folder("local") / "all.ndjson"

    def work():
        sftp(rig, f"get {next(folder.iterdir())} {local}")
        subprocess.run(["gzip", local], check=True)
        sftp(rig, f"put {local}.gz {inbox}")

    return rig.check_landed(timed(size, work), records)


def rclone_copy(rig, files):
    folder, size, records = files
    words = ["copy", f"partner:{folder}", f"other:{rig.empty_folder()}"]
    return rig.check_landed(timed(size, lambda: rclone(rig, *words)), records)


def run(*args):
    result = run_cli(*args, timeout=600)
    assert result.returncode == 0, result.stderr
