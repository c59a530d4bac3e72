"""Ordinary clients upload to the hosted server as they are."""

import asyncio
import os

import paramiko
import pytest

from app.config.root import parse
from app.remote.hosted.host_key import fingerprint
from tests.integration.sources.rig import until
from tests.support.hosted import PASSWORD, lines, run_program
from tests.support.in_process import InProcessService, landed_paths, write_config
from tests.support.programs import LOOPBACK, require

HOME = "/upload/east/acme"
COUNT = 8000
"""Enough records for several packets."""


def succeeds(result):
    assert result.returncode == 0, result.stderr
    assert not result.stderr.strip()


def openssh_sftp(rig, file):
    succeeds(rig.sftp(f"put -p -f {file}", "ls -l", "df"))


def openssh_scp(rig, file):
    succeeds(run_program([*rig.openssh("scp"), "-p", file, f"{LOOPBACK}:"]))


def rclone(rig, file, flags=("--ignore-times",)):
    remote = f":sftp,host={LOOPBACK},port={rig.port},user=acme,key_file={rig.key_file}:{HOME}/new"
    options = ["--config", "", "--retries=1", "--low-level-retries=1", "--quiet", *flags]
    succeeds(run_program([require("rclone", "rclone"), "copy", *options, file, remote]))


def curl(rig, file):
    options = ["-sS", "--insecure", "--noproxy", "*", "--user", f"acme:{PASSWORD}", "-T", file]
    url = f"sftp://{LOOPBACK}:{rig.port}{HOME}/new/"
    command = [require("curl", "curl"), "-q", *options, "--ftp-create-dirs", url]
    succeeds(run_program(command, env={"HOME": rig.folder}))


def with_paramiko(rig, file):
    with paramiko.Transport((LOOPBACK, rig.port)) as transport:
        transport.connect(username="acme", password=PASSWORD)
        with transport.open_sftp_client() as sftp:
            sftp.put(file, f"{HOME}/{file.name}", confirm=True)


def like_winscp(rig, file):
    with paramiko.Transport((LOOPBACK, rig.port)) as transport:
        transport.connect(username="acme", password=PASSWORD)
        with transport.open_sftp_client() as sftp:
            target = f"{sftp.normalize('.')}/{file.name}"
            sftp.put(file, f"{target}.filepart", confirm=False)
            if file.name in sftp.listdir():
                sftp.remove(target)
            sftp.rename(f"{target}.filepart", target)
            sftp.utime(target, (5, 5))
            assert sftp.lstat(target).st_mtime == 5


def sftpost(rig, file):
    config = parse(rig.config())
    account = {"username": "acme", "privateKey": {"file": rig.key_file}, "directory": HOME}
    server = {
        "host": LOOPBACK,
        "port": rig.port,
        "hostKey": fingerprint(config.server, config.state_dir),
    }
    settings = {"type": "sftp", **account, **server, "format": "file", "ifExists": "replace"}
    with InProcessService(write_config(rig.folder, settings)) as service:
        assert landed_paths(service.put(file.name, file.read_bytes()))


CLIENTS = [openssh_sftp, openssh_scp, rclone, with_paramiko, like_winscp, sftpost]
CLIENTS += [pytest.param(curl, marks=pytest.mark.slow)]


@pytest.mark.parametrize("action", ["keep", "delete"])
@pytest.mark.parametrize("client", CLIENTS)
async def test_two_uploads_to_one_name_arrive_once_each(rig, client, action):
    await rig.start(home=HOME, afterRead=action)
    file = rig.folder / "orders.ndjson"
    for numbers in range(COUNT), [COUNT]:
        file.write_bytes(lines(*numbers))
        os.utime(file, (10**9, 10**9))
        await asyncio.to_thread(client, rig, file)
    await until(lambda: len(rig.records) > COUNT)
    assert await rig.settle() == list(range(COUNT + 1))
    assert rig.metric("uploads_total", source="in", outcome="broken") == 0


@pytest.mark.slow
async def test_openssh_resumes_an_upload_that_broke_off(rig):
    await rig.start()
    (file := rig.folder / "a").write_bytes(content := lines(*range(COUNT)))
    async with rig.connect() as connection:
        await (await (await connection.start_sftp_client()).open("a", "wb")).write(content[:9999])
        connection.abort()
    succeeds(await asyncio.to_thread(rig.sftp, f"reput {file}"))
    assert await rig.settle() == list(range(COUNT))


@pytest.mark.slow
async def test_openssh_is_told_why_the_old_scp_protocol_and_links_are_refused(rig):
    await rig.start()
    command = [*rig.openssh("scp"), "-O", rig.password_file, f"{LOOPBACK}:"]
    result = await asyncio.to_thread(run_program, command)
    assert result.returncode
    assert "This server offers only SFTP" in result.stderr
    for link in "ln -s", "ln":
        result = await asyncio.to_thread(rig.sftp, f"{link} {rig.password_file} link")
        assert result.returncode
    assert not rig.store.files


@pytest.mark.slow
async def test_rclone_uploads_a_tree_over_several_connections_and_then_finds_it_whole(rig):
    await rig.start(home=HOME)
    for number in range(100):
        (folder := rig.folder / f"tree/{number % 7}").mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.ndjson").write_bytes(lines(number))
    for options in ["--transfers=8"], ["--immutable"]:
        await asyncio.to_thread(rclone, rig, rig.folder / "tree", options)
    assert sorted(await rig.settle()) == list(range(100))
