"""Whole files over real connections: streaming, cut links, clients that break off, full disks."""

import asyncio
import base64
import filecmp
import hashlib
import json
import os
import random
import resource
import subprocess

import psutil
import pytest
import yaml

from app.units import MIB
from tests.support.files import all_files, temporary_sizes
from tests.support.gnupg import GnuPG
from tests.support.manual import example
from tests.support.memory import memory_cap
from tests.support.openssh import require_mount_namespaces
from tests.support.programs import IS_ROOT, require, wait_until
from tests.support.raw_http import connection, put_head, read_reply, send
from tests.support.service import Service

pytestmark = pytest.mark.slow

DATA = random.Random(1).randbytes(4 * MIB)


async def until(condition):
    await asyncio.to_thread(wait_until, condition)


@pytest.mark.parametrize("encrypted", [False, True])
def test_a_large_file_survives_a_cut_link_in_little_memory(
    serve, openssh, relay_to, running, tmp_path, encrypted
):
    path, relay = tmp_path / "feed.bin", relay_to(openssh)
    with path.open("wb") as file:
        file.writelines(bytes([n]) + DATA for n in range(32))
    gpg = running(GnuPG()) if encrypted else None
    settings = {"encrypt": {"publicKey": gpg.public(gpg.new_key())}} if gpg else {}
    service = serve(openssh, format="file", port=relay.port, **settings)
    url = f"{service.url}/v1/destinations/partner/files/"
    command = [require("curl", "curl"), "-fsS", "--noproxy", "*", "-T", path, url]

    with memory_cap(service, 80 * MIB), subprocess.Popen(command) as curl:
        wait_until(lambda: relay.sent > 20 * MIB)
        relay.cut()

    (landed,) = all_files(openssh.directory)
    assert curl.returncode == 0
    assert gpg.decrypt(landed) == path.read_bytes() if gpg else filecmp.cmp(landed, path, False)
    assert service.metric("sftpost_retries_total") >= 1
    wait_until(lambda: service.metric("sftpost_spool_bytes") == 0)


async def test_a_client_that_breaks_off_leaves_nothing_and_disturbs_no_other(serve, openssh):
    service = serve(openssh, format="file")
    async with connection(service.port) as (reader, writer):
        await send(writer, [put_head("whole", len(DATA)), DATA[:MIB]])
        async with connection(service.port) as (short_reader, short):
            await send(short, [put_head("short", len(DATA)), DATA[:MIB]])
            async with connection(service.port) as (_, reset):
                await send(reset, [put_head("reset", None), b"100000\r\n", DATA[:MIB]])
                await until(lambda: len([n for n in temporary_sizes(openssh.directory) if n]) == 3)
            short.write_eof()
            assert (await read_reply(short_reader)).status == 400
        await until(lambda: len(all_files(openssh.directory)) == 1)
        await send(writer, [DATA[MIB:]])
        assert (await read_reply(reader)).status == 200

    assert [path.read_bytes() for path in all_files(openssh.directory)] == [DATA]
    assert service.metric("sftpost_failures_total") == 0


async def test_the_copy_has_no_name_and_a_private_folder(start_service, openssh, tmp_path):
    destination = {"id": "partner", **openssh.settings(format="file")}
    service = start_service({"stateDir": tmp_path, "destinations": [destination]})
    async with connection(service.port) as (_, writer):
        await send(writer, [put_head("a", len(DATA)), DATA[:MIB]])
        await until(lambda: service.metric("sftpost_spool_bytes") == MIB)
        descriptors = os.scandir(f"/proc/{service.pid}/fd")
        targets = [os.path.realpath(descriptor) for descriptor in descriptors]

    assert any(target.startswith(f"{tmp_path}/spool/") for target in targets)
    assert list((tmp_path / "spool").iterdir()) == []
    assert (tmp_path / "spool").stat().st_mode & 0o777 == 0o700


def test_a_disk_that_takes_no_more_is_retryable_and_recovers(serve, openssh):
    service = serve(openssh, format="file")
    process = psutil.Process(service.pid)

    process.rlimit(resource.RLIMIT_FSIZE, (MIB, resource.RLIM_INFINITY))
    refused = service.put("a", DATA)
    process.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))

    assert (refused.status_code, "spoolDir" in refused.json()["detail"]) == (503, True)
    wait_until(lambda: all_files(openssh.directory) == [])
    assert service.put("a", DATA).status_code == 200


class SmallSpoolService(Service):
    """Its `spoolDir` is a tmpfs of 6 MiB, in a private mount namespace."""

    def command(self):
        require_mount_namespaces()
        mount = 'mkdir spool && mount -t tmpfs -o size=6m spool spool && exec "$@"'
        return ["unshare", "-m" if IS_ROOT else "-rm", "sh", "-c", mount, "sh", *super().command()]


async def test_a_full_spool_disk_gives_429_and_recovers(running, openssh):
    destination = {"id": "partner", **openssh.settings(format="file")}
    service = running(SmallSpoolService({"spoolDir": "spool", "destinations": [destination]}))
    async with connection(service.port) as (reader, writer):
        await send(writer, [put_head("first", len(DATA) + 1), DATA])
        await until(lambda: service.metric("sftpost_spool_bytes") == len(DATA))
        for body in (DATA, iter([DATA])):  # with a length, and chunked
            refused = service.put("second", body)
            assert (refused.status_code, "no room" in refused.json()["detail"]) == (429, True)
        await send(writer, [b"!"])
        assert (await read_reply(reader)).status == 200
    await until(lambda: service.metric("sftpost_buffer_bytes") == 0)

    assert service.put("second", DATA).status_code == 200
    assert sorted(path.read_bytes() for path in all_files(openssh.directory)) == [DATA, DATA + b"!"]


async def test_a_digest_that_follows_the_body_is_checked(serve, openssh):
    service = serve(openssh, format="file")
    async with connection(service.port) as (reader, writer):
        for algorithm, of, status in (
            ("sha-256", b"y", 400),
            ("md5", b"x", 400),
            ("sha-256", b"x", 200),
        ):
            digest = base64.b64encode(hashlib.new(algorithm.replace("-", ""), of).digest())
            trailer = b"Content-Digest: %b=:%b:\r\n\r\n" % (algorithm.encode(), digest)
            await send(writer, [put_head("a", None), b"1\r\nx\r\n0\r\n", trailer])
            assert (await read_reply(reader)).status == status
            assert (openssh.directory / "a").exists() == (status == 200)


async def test_a_refusal_comes_before_the_body_is_sent(serve, openssh):
    service = serve(openssh, format="file", maxFileBytes=len(DATA))
    assert service.put("taken", b"").status_code == 200
    for path, length, status in (
        ("a", len(DATA) + 1, 413),
        ("taken", len(DATA), 409),
        ("%2e%2e/a", 5, 422),
        ("%ff", 5, 422),
    ):
        async with connection(service.port) as (reader, writer):
            await send(writer, [put_head(path, length)])
            assert (await read_reply(reader)).status == status


def test_the_example_in_the_manual(serve, openssh, tmp_path):
    (destination,) = yaml.safe_load(example("files.md", "yaml"))["destinations"]
    service = serve(openssh, format=destination["format"])
    (tmp_path / "orders.zip").write_bytes(DATA)
    require("curl", "curl")
    require("openssl", "openssl")
    environment = {"PATH": os.environ["PATH"], "SFTPOST_URL": service.url}
    command = ["sh", "-ec", example("files.md", "sh")]

    first, again = (subprocess.check_output(command, cwd=tmp_path, env=environment) for _ in "12")

    assert json.loads(first) == json.loads(again)
    assert (openssh.directory / "2027/orders.zip").read_bytes() == DATA
