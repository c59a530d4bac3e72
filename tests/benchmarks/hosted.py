"""Uploads to the hosted server, beside the same to OpenSSH."""

import filecmp
import subprocess
from functools import partial

from tests.benchmarks.peers import timed
from tests.benchmarks.rig import peak_mib
from tests.benchmarks.targets import row
from tests.benchmarks.whole_files import SMALL_BYTES, write_random
from tests.support.hosted import Partner
from tests.support.programs import LOOPBACK
from tests.support.service import Service


def hosted_upload(rig):
    """OpenSSH's `sftp` uploading to the hosted server, against the same to OpenSSH's server."""
    for count, size in (1, rig.megabytes * 10**6), (2 * rig.megabytes, SMALL_BYTES):
        outbox = write_random(rig, "outbox", count, size)
        ours, theirs = _to_sftpost(rig, outbox), _to_openssh(rig, outbox)
        *cells, target, notes = row(f"{count:,} of {size / 1e6:g} MB", "sshd", ours, theirs, 0.6)
        yield *cells, target if count == 1 else "", notes


def _to_sftpost(rig, outbox):
    """No path matches the files, so the time is that of the upload alone, as OpenSSH's is."""
    partner = Partner(rig.empty_folder("keys"))
    source = partner.source(
        format="ndjson", paths=["*.none"], destination="partner", quotaBytes="1 TiB"
    )
    config = {"server": {"port": partner.port}, "stateDir": rig.empty_folder("state")}
    with Service(config | {"sources": [source], "destinations": [rig.destination()]}) as service:
        result = _measure(partner, "/", outbox)
        result.peak_mib = peak_mib(service.pid)
        _run(partner, f"get -R / {rig.empty_folder()}/back")
    _compare(outbox, rig.folder / "inbox/back")
    rig.empty_folder("state")
    return result


def _to_openssh(rig, outbox):
    partner = Partner(rig.empty_folder("keys"), rig.server.port, rig.server.username)
    partner.key_file = rig.server.client_key.path
    result = _measure(partner, rig.empty_folder(), outbox)
    _compare(outbox, rig.folder / "inbox")
    return result


def _measure(partner, folder, outbox):
    """The faster of two uploads, as a virtual machine maps new memory in the first."""
    upload = partial(_run, partner, f"cd {folder}", f"put {outbox}/*")
    size = sum(file.stat().st_size for file in outbox.iterdir())
    return min(timed(size, upload), timed(size, upload), key=lambda result: result.seconds)


def _run(partner, *commands):
    command = [*partner.openssh("sftp"), "-q", "-b", "-", LOOPBACK]
    subprocess.run(
        command, input="\n".join(commands).encode(), stdout=subprocess.DEVNULL, check=True
    )


def _compare(outbox, copy):
    filecmp.clear_cache()
    for file in outbox.iterdir():
        assert filecmp.cmp(file, copy / file.name, shallow=False), file.name
