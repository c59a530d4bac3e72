"""Nothing outside `paths` is removed, and a file is read once however it is reached."""

import pytest

from tests.integration.sources.rig import SERVERS, Rig, numbered
from tests.support.ftp_servers import Vsftpd
from tests.support.receiver import Receiver


@pytest.fixture(scope="module", params=["openssh", "vsftpd", "pyftpdlib"])
def server(request):
    with SERVERS[request.param](unprivileged=True) as started:
        yield started


@pytest.fixture
def rig(server, running, tmp_path):
    rig = Rig(server, running(Receiver()), tmp_path)
    rig.put("outbox/a", numbered(1))
    rig.put("archive/old", numbered(1, 1))
    return rig


def link(rig, name, target):
    (rig.folder / name).symlink_to(target)


async def pull_twice(rig, *paths, **settings):
    paths = [f"{rig.remote}/{path}" for path in paths or ["outbox"]]
    runs = [await rig.pull(paths=paths, allowEmpty=True, **settings) for _ in range(2)]
    assert [run.state for run in runs] == ["succeeded"] * 2, runs
    return runs[0]


def numbers(rig):
    return sorted(record["n"] for record in rig.records)


@pytest.mark.parametrize("moves", [False, True])
async def test_files_behind_a_link_to_a_folder_are_read_once_and_stay(rig, moves):
    rig.put("archive/deep/older", numbered(1, 2))
    link(rig, "outbox/link", "../archive")
    run = await pull_twice(rig, afterRead={"moveTo": f"{rig.remote}/done"} if moves else "delete")
    assert (numbers(rig), rig.left) == (
        [0, 1, 2],
        ["archive/deep/older", "archive/old", *["done/a"] * moves],
    )
    assert any("outbox/link/old was delivered and stays" in text for text in run.warnings)


async def test_a_link_to_a_file_is_removed_and_its_target_stays(rig):
    link(rig, "outbox/link", "../archive/old")
    await pull_twice(rig, afterRead="delete")
    assert (numbers(rig), rig.left) == ([0, 1], ["archive/old"])


@pytest.mark.parametrize("paths", [["outbox", "archive"], ["*"], ["outbox/a", "outbox/0-link"]])
async def test_a_linked_folder_that_paths_names_too_is_emptied(rig, paths):
    link(rig, "outbox/0-link", "../archive")
    link(rig, "0-link", "archive")
    await pull_twice(rig, *paths, afterRead="delete")
    assert (numbers(rig), rig.left) == ([0, 1], [])


@pytest.mark.parametrize("after", ["keep", "delete"])
async def test_links_to_files_repeat_nothing(rig, after):
    link(rig, "outbox/0-latest", "a")
    link(rig, "outbox/1-chain", "0-latest")
    link(rig, "outbox/x", "../archive/old")
    link(rig, "outbox/y", rig.folder / "archive/old")
    await pull_twice(rig, afterRead=after)
    assert numbers(rig) == [0, 1]
    assert ("archive/old" in rig.left, "outbox/a" in rig.left) == (True, after == "keep")


async def test_a_link_into_the_move_to_folder_is_not_read(rig):
    link(rig, "outbox/last", "../archive/old")
    await pull_twice(rig, afterRead={"moveTo": f"{rig.remote}/archive"})
    assert numbers(rig) == [0]


async def test_other_spellings_of_a_path_repeat_nothing(rig):
    paths = ["outbox/../outbox/a", "./outbox/*", "outbox//a", "archive/../outbox", "o*/a"]
    await pull_twice(rig, *paths)
    assert numbers(rig) == [0]


@pytest.mark.parametrize("target", ["../archive", "../archive/old"])
async def test_a_file_is_not_read_again_when_the_links_to_it_change(rig, target):
    link(rig, "outbox/z", target)
    await pull_twice(rig)
    link(rig, "outbox/b", target)
    await pull_twice(rig)
    (rig.folder / "outbox/b").unlink()
    await pull_twice(rig)
    assert numbers(rig) == [0, 1]


@pytest.mark.slow
async def test_a_link_is_noticed_on_an_ftp_server_that_refuses_list(running, tmp_path):
    server = running(Vsftpd(config=["cmds_denied=LIST"]))
    rig = Rig(server, running(Receiver()), tmp_path)
    rig.put("outbox/sub/a", numbered(1))
    rig.put("archive/old", numbered(1, 1))
    link(rig, "outbox/link", "../archive")
    await pull_twice(rig, afterRead="delete")
    assert (numbers(rig), rig.left) == ([0, 1], ["archive/old"])


async def test_a_load_neither_reads_nor_expires_files_behind_a_link(rig, monkeypatch):
    monkeypatch.setenv("API_KEY", "the-key")
    link(rig, "outbox/link", "../archive")
    lines = "uploadFilename=link/old\nuserAPIKey=the-key\nrunTaskJob=j\ntargetTableName=t"
    rig.put("ctl/a.ctl", lines)
    loads = {"directory": f"{rig.remote}/ctl", "apiKey": "API_KEY", "tables": {"t": {}}}
    run = await rig.pull(
        paths=[f"{rig.remote}/outbox"], controlFiles=loads | {"deleteAfterDays": 0}
    )
    assert "through a link" in run.loads[0].error
    assert (rig.records, "archive/old" in rig.left) == ([], True)
