"""Sources with `format: file`, from one SFTP server to another."""

import asyncio
import gzip
import os
import random
import signal
import subprocess
from types import SimpleNamespace

import pytest

from app.config.root import parse
from app.errors import ConfigError
from app.sources.listing import split
from app.sources.relay_file import path_below
from tests.integration.sources.rig import Rig, SkippingClock, until
from tests.support.ftp_servers import Pyftpdlib
from tests.support.mock_sftp.server import MockSftp
from tests.support.programs import child_process, wait_until
from tests.support.relay_routes import PATH, ROUTES, Routes, sha256_of
from tests.support.s3 import S3Server
from tests.support.service import SFTPOST, product_environment

LARGE = random.Random(1).randbytes(5 * 2**20 + 7)
"""Too large to be held in memory, so it is streamed."""
BOTH_SIZES = pytest.mark.parametrize("content", [b"small", LARGE], ids=["small", "large"])


class RelayRig(Rig):
    """Relays from `server` to `partner`."""

    def __init__(self, server, partner, scratch):
        super().__init__(server, SimpleNamespace(url=""), scratch)
        self.partner, self.clock = partner, SkippingClock()
        self.destination = partner.settings(id="out", format="file")

    def config(self, **settings):
        return super().config(**{"format": "file"} | settings)

    @property
    def landed(self):
        """All files at the partner, temporary ones included."""
        folder = self.partner.directory
        files = [path for path in folder.rglob("*") if path.is_file()]
        return {str(path.relative_to(folder)): path.read_bytes() for path in files}


@pytest.fixture
def rig(running, tmp_path):
    return RelayRig(running(MockSftp()), running(MockSftp()), tmp_path)


async def test_files_keep_their_bytes_and_paths_and_need_no_spool(rig):
    files = {"a.csv.gz": b"not gzip", "empty": b"", "2027/ü b.pgp": b"\0", "2027/big.zip": LARGE}
    for name, content in files.items():
        rig.put(f"out/{name}", content)
    rig.destination["spoolBytes"] = "1MiB"
    run = await rig.pull(paths=[f"{rig.remote}/out/**"], prefix="acme/", afterRead="delete")
    assert (run.state, run.files_read, rig.left) == ("succeeded", 4, [])
    assert rig.landed == {f"acme/{name}": content for name, content in files.items()}


@pytest.mark.parametrize(
    ("patterns", "path", "expected"),
    [
        (["out/*/in/*.pdf"], "out/a/in/x.pdf", "a/in/x.pdf"),
        (["out/a.pdf"], "out/a.pdf", "a.pdf"),
        (["./out/"], "out/b/a.pdf", "b/a.pdf"),
        (["/"], "/b/a.pdf", "b/a.pdf"),
        (["*.pdf"], "a.pdf", "a.pdf"),
        (["out/*.csv", "out/b/*.pdf"], "out/b/a.pdf", "a.pdf"),
        (["out", "outer"], "outer/a.pdf", "a.pdf"),
    ],
)
def test_the_path_is_that_below_the_glob_that_matches(patterns, path, expected):
    assert path_below([split(pattern) for pattern in patterns], path) == expected


async def test_a_bad_name_fails_its_file_alone(rig):
    for name in ("taken", ".hidden", "back\\slash", os.fsdecode(b"caf\xe9"), "file/a", "z"):
        rig.put(name, b"new")
    for name in ("taken", "file"):
        (rig.partner.directory / name).write_bytes(b"old")
    run = await rig.pull(afterRead="delete")
    assert rig.landed == {"taken": b"old", "file": b"old", "z": b"new"}
    causes = {"taken": "exists", ".hidden": "a dot", "back\\slash": "backslash", "a": "is a file"}
    assert run.errors.keys() == {*causes, "caf\\udce9"}
    assert all(cause in run.errors[name] for name, cause in causes.items()), run.errors
    assert "not UTF-8" in run.errors["caf\\udce9"]
    assert len(rig.left) == 5

    rig.destination["ifExists"] = "replace"
    await rig.pull(paths=[f"{rig.remote}/taken"])
    assert rig.landed["taken"] == b"new"


@pytest.mark.parametrize("settings", [{}, {"rename": False}, {"queue": {}}], ids=str)
async def test_a_file_that_changes_in_mid_download_never_lands_mixed(rig, settings):
    path, changed = rig.put("a", LARGE), LARGE[::-1]
    rig.destination |= settings

    def overwrite(_):
        with path.open("r+b") as file:
            file.write(changed)

    rig.server.on("read", overwrite, where=lambda call: call.offset > 2**21)
    async with rig.serving():
        await until((rig.partner.directory / "a").exists)
    assert rig.landed == {"a": changed}


async def test_the_upload_overlaps_the_download_and_both_survive_a_broken_link(rig):
    rig.put("a", LARGE * 2)
    held = rig.server.hold("read", where=lambda call: call.offset > 9 * 2**20)
    rig.server.drop("read", where=lambda call: call.offset > 5 * 2**20)
    rig.partner.drop("write", where=lambda call: call.offset > 2**20)
    rig.partner.on("write", lambda _: held.release(), where=lambda call: call.offset > 6 * 2**20)
    assert (await rig.pull()).state == "succeeded"
    assert rig.landed["a"] == LARGE * 2


async def test_files_for_one_name_land_in_order(rig):
    for name, content in {"1": LARGE, "2": b"second", "3": b"third"}.items():
        rig.put(name, content)
    rig.destination |= {"fileName": "latest", "ifExists": "replace"}
    sizes = []
    latest = rig.partner.directory / "latest"
    rig.partner.on("rename", lambda _: sizes.append(latest.stat().st_size), when="after", times=3)
    assert (await rig.pull()).state == "succeeded"
    assert sizes == [len(LARGE), 6, 5]


async def test_a_file_that_fails_lets_no_later_one_overtake_an_earlier_one(rig):
    files = {"a": LARGE, "b.1": LARGE, os.fsdecode(b"b.2\xe9"): b"bad name", "b.3": b"newest"}
    for name, content in files.items():
        rig.put(name, content)
    # Large files get one upload slot, so b.1 waits for a.
    rig.destination |= {"fileName": "{stem}", "ifExists": "replace", "parallelFiles": 2}
    assert (await rig.pull()).files_failed == 1
    assert rig.landed["b"] == b"newest"


async def test_a_name_is_never_read_as_a_template(rig):
    names = ["{random}", "%Y{", "{name}/%d}", "a b ", "-rf", "*?[x]", "~/e\u0301", "\u00e9"]
    for name in names:
        rig.put(name, name.encode())
    rig.destination["fileName"] = "{name}.in"
    assert (await rig.pull()).state == "succeeded"
    assert rig.landed == {f"{name}.in": name.encode() for name in names}


async def test_two_globs_that_give_one_name_lose_no_file(rig):
    for folder in "ab":
        rig.put(f"{folder}/x", folder.encode())
    run = await rig.pull(paths=[f"{rig.remote}/{folder}" for folder in "ab"], afterRead="delete")
    assert (rig.landed, run.files_failed) == ({"x": b"a"}, 1)
    assert (rig.put("b/y", b"").parent / "x").read_bytes() == b"b"


@BOTH_SIZES
async def test_skip_identical_passes_over_copies_in_one_run_and_later(rig, content):
    for name, data in {"a": content, "b": content, "c": content + b"!"}.items():
        rig.put(name, data)
    first = await rig.pull(skipIdentical=True, afterRead="delete")
    rig.put("a", content, modified=None)
    second = await rig.pull(skipIdentical=True, afterRead="delete")
    assert rig.landed == {"a": content, "c": content + b"!"}
    assert (first.files_skipped, second.files_skipped, rig.left) == (1, 1, [])


@pytest.mark.slow
async def test_files_are_verified_decrypted_and_encoded_again(rig, gpg):
    ours, theirs = gpg.new_key(), gpg.new_key()
    sealed = ["--encrypt", "--recipient", ours, "--compress-algo", "none"]
    signed = [*sealed, "--sign", "--local-user", theirs]
    rig.put("a.zip.pgp", gpg.run(*signed, stdin=LARGE).stdout)
    rig.put("b.gpg", gpg.run(*signed, stdin=b"small").stdout)
    rig.put("c.pgp", gpg.run(*sealed, stdin=b"unsigned").stdout)
    secret, public = ({"file": str(key["file"])} for key in (gpg.secret(ours), gpg.public(theirs)))
    rig.destination |= {"compression": "gzip", "encrypt": {"publicKey": public}}
    run = await rig.pull(decrypt={"privateKey": secret, "signedBy": public})
    opened = {n: gzip.decompress(gpg.decrypt(rig.partner.directory / n)) for n in rig.landed}
    assert opened == {"a.zip.gz.pgp": LARGE, "b.gz.pgp": b"small"}
    assert "not signed" in run.errors["c.pgp"]


@pytest.mark.parametrize(
    ("settings", "limit"),
    [
        ({"maxFileBytes": "1MiB"}, "maxFileBytes"),
        ({"rename": False, "spoolBytes": "1MiB"}, "spoolBytes"),
        ({"queue": {"maxBytes": "1MiB"}}, "queue.maxBytes"),
    ],
)
async def test_a_file_past_a_limit_fails_alone(rig, settings, limit):
    rig.put("a", LARGE)
    rig.put("b", b"fits")
    rig.destination |= settings
    run = await rig.pull()
    assert (run.files_read, run.files_failed) == (1, 1)
    assert f"larger than {limit}" in run.errors["a"]


async def test_a_source_waits_for_its_destination(rig):
    rig.put("a", b"kept")
    rig.destination["retryForSecs"] = 0
    rig.partner.stop()
    async with rig.serving(afterRead="delete") as source:
        await until(lambda: source.last_error)
        assert (source.last_error.cause, source.failed_files, rig.left) == ("destination", 0, ["a"])
        rig.partner.start()
        await until(lambda: not rig.left)
    assert rig.landed == {"a": b"kept"}


async def test_a_stop_in_mid_file_leaves_nothing(rig):
    rig.put("a", LARGE * 2)
    held = rig.partner.hold("write")
    async with rig.serving():
        await until(lambda: held.calls)
        asyncio.get_running_loop().call_soon(held.release)
    assert rig.landed == {}
    assert (await rig.pull()).files_read == 1
    assert rig.landed == {"a": LARGE * 2}


@pytest.mark.slow
@pytest.mark.parametrize("uploaded_again", [False, True])
async def test_a_file_that_landed_just_before_a_kill_is_not_sent_again(rig, uploaded_again):
    path, settings = rig.put("a", LARGE), {"skipIdentical": uploaded_again}
    rig.destination["fileName"] = "{random}"
    held = rig.partner.hold("rename", when="after")
    command = [*SFTPOST, "pull", "in", "--config", rig.config_file(**settings)]
    with child_process(command, env=product_environment(), stdout=subprocess.DEVNULL) as process:
        held.wait(timeout=120)
        process.send_signal(signal.SIGKILL)
        wait_until(lambda: process.poll() is not None)
    held.release()
    downloads = len(rig.server.calls_to("read"))
    if uploaded_again:
        os.utime(path, (1e9, 1e9))
    assert (await rig.pull(**settings)).files_read == 1
    assert list(rig.landed.values()) == [LARGE]
    assert uploaded_again or len(rig.server.calls_to("read")) == downloads


@pytest.mark.parametrize(
    ("source", "destination", "message"),
    [
        ({}, {"format": "csv"}, "out takes records.*set its format: file"),
        ({"format": "csv"}, {}, "set format: file on the source too"),
        ({}, {"type": "http"}, "takes no whole files.*format: blob"),
        ({"compression": "gzip"}, {}, "compression"),
        ({"columns": [{"name": "a"}]}, {}, "columns"),
        ({"recordPrefixes": True}, {}, "recordPrefixes.*remove it"),
        ({"mode": "tail"}, {}, "mode tail needs format"),
    ],
)
def test_settings_that_need_records_are_refused(tmp_path, source, destination, message):
    usual = {"id": "out", "type": "directory", "directory": str(tmp_path), "format": "file"}
    if destination.get("type") == "http":
        usual = {"id": "out", "url": "https://example.com/"}
    key = {"file": str(tmp_path / "password")}
    (tmp_path / "password").write_text("secret")
    server = {"type": "ftp", "host": "ftp.example.com", "username": "acme", "password": key}
    source = {"id": "in", "paths": ["a"], "format": "file", "destination": "out"} | source
    with pytest.raises(ConfigError, match=message):
        parse({"destinations": [usual | destination], "sources": [server | source]})


def test_every_type_of_source_relays_to_every_type_of_destination(
    openssh, running, start_service, tmp_path
):
    routes = Routes(openssh, running(Pyftpdlib()), running(S3Server()), tmp_path)
    original = tmp_path / "original"
    original.write_bytes(LARGE)
    service = start_service(routes.config(ROUTES))
    for route in ROUTES:
        assert routes.relay(service, route, original).sha256_by_path == {PATH: sha256_of(original)}
