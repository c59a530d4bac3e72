"""Encrypted files, and the child process that decrypts them."""

import asyncio
import subprocess
import sys

import pysequoia
import pytest

from app import pgp
from tests.integration.sources.rig import numbered, until
from tests.support.gnupg import GnuPG
from tests.support.service import ndjson

RECORDS = numbered(3)


@pytest.fixture
def decrypt(rig, tmp_path):
    """The setting that opens `a.pgp`, which is on the server."""
    secret = pysequoia.Tsk.generate("ours")
    (tmp_path / "key").write_text(str(secret))
    rig.put("a.pgp", pysequoia.encrypt(ndjson(RECORDS), [secret.extract_certificate()]))
    return {"privateKey": {"file": str(tmp_path / "key")}}


@pytest.fixture
def stuck(monkeypatch):
    """The children started from now on, which never get to work."""
    children, popen = [], subprocess.Popen

    def start(_, **options):
        children.append(popen([sys.executable, "-c", "import time; time.sleep(600)"], **options))
        return children[-1]

    monkeypatch.setattr(subprocess, "Popen", start)
    yield children
    for child in children:
        child.kill()


async def test_stopping_ends_the_child(rig, decrypt, stuck):
    async with rig.serving(decrypt=decrypt):
        await until(lambda: stuck)
    await until(lambda: stuck[0].returncode)
    assert rig.records == []


@pytest.mark.parametrize("fault", ["gave nothing", "ended with status -9"])
async def test_a_failed_child_holds_up_no_other_file_and_is_tried_again(
    rig, decrypt, stuck, monkeypatch, fault
):
    rig.put("b", numbered(1, 10))
    if fault == "gave nothing":
        monkeypatch.setattr(pgp, "STALL_SECS", 0.2)
    pulling = asyncio.create_task(rig.pull(decrypt=decrypt))
    if fault != "gave nothing":
        (await until(lambda: stuck))[0].kill()
    assert fault in (await pulling).errors["a.pgp"]
    assert rig.records == numbered(1, 10)

    monkeypatch.undo()
    await rig.pull(decrypt=decrypt)
    assert rig.records == numbered(1, 10) + RECORDS


@pytest.mark.slow
async def test_a_signed_message_is_read_but_a_signature_alone_is_not(rig, decrypt):
    with GnuPG() as gpg:
        gpg.new_key(subkey=None)
        for way in ("sign", "clearsign", "detach-sign"):
            rig.put(f"{way}.asc", gpg.run("--armor", f"--{way}", stdin=ndjson(RECORDS)).stdout)
    run = await rig.pull(decrypt=decrypt, afterRead="delete")
    assert rig.records == RECORDS * 2
    assert rig.left == sorted(run.errors) == ["clearsign.asc", "detach-sign.asc"]
