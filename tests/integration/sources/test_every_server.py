"""One suite for OpenSSH, vsftpd and pyftpdlib, plain and with TLS."""

import gzip
import os

import pytest

from tests.integration.sources.rig import LONG_AGO, numbered, polls, until
from tests.support.account import Key
from tests.support.ftp_servers import Pyftpdlib, write_certificate
from tests.support.service import ndjson


@pytest.fixture
def rig(any_rig):
    return any_rig


async def test_each_file_is_read_once_in_order_and_again_when_it_changes(rig):
    rig.put("b/deep/2.ndjson", numbered(2, 4))
    rig.put("b/1.ndjson.gz", gzip.compress(ndjson(numbered(2, 2))))
    rig.put("z.ndjson", numbered(2))
    for unfinished in ("b/.3.ndjson.tmp", "b/3.part", "b/3.filepart"):
        rig.put(unfinished, "{")
    paths = [f"{rig.remote}/*.ndjson", f"{rig.remote}/b", f"{rig.remote}/**/2.*"]

    first, second = await rig.pull(paths=paths), await rig.pull(paths=paths)
    assert (first.state, first.files_read, first.records) == ("succeeded", 3, 6)
    assert (second.state, second.files_read) == ("succeeded", 0)
    assert rig.records == numbered(6)

    rig.put("z.ndjson", numbered(2, 6), modified=LONG_AGO - 1000)
    await rig.pull(paths=paths)
    assert rig.records == numbered(8)


async def test_a_large_file_streams(rig):
    records = numbered(9000, pad="x" * 1000)
    rig.put("large", records)
    run = await rig.pull(afterRead="delete")
    assert (run.state, rig.left) == ("succeeded", [])
    assert rig.records == records


async def test_names_as_people_make_them(rig):
    names = [" lead", "trail ", "-rf", "Zoë 日本", "a*b?", "r [1]", "back\\slash", "in [x]/{a,b}"]
    names += ["50%", 'q"uote']
    for n, name in enumerate(names):
        rig.put(name, [{"n": n}])
    run = await rig.pull(addFields={"path": "path"}, afterRead="delete")
    assert (run.state, rig.left) == ("succeeded", [])
    found = {record["n"]: record["path"] for record in rig.records}
    assert found == {n: f"{rig.remote}/{name}" for n, name in enumerate(names)}


async def test_a_name_that_is_not_utf8_is_read_or_reported(rig):
    rig.put(os.fsdecode(b"latin-\xe9"), numbered(1))
    run = await rig.pull(afterRead="delete")
    if isinstance(rig.server, Pyftpdlib):  # it lists the name with a replacement character
        assert "does not give that file" in run.files[0].error
    else:
        assert (run.files[0].path, rig.left) == (f"{rig.remote}/latin-\\udce9", [])
        assert rig.records == numbered(1)


async def test_one_bad_file_or_folder_blocks_no_other(rig):
    rig.put("a-broken", '{"n": 0}\n{"n": oops}\n')
    rig.put("b-secret", numbered(1, 1)).chmod(0)
    rig.put("c-closed/file", numbered(1, 2)).parent.chmod(0)
    rig.put("d-empty", "")
    rig.put("e-good", numbered(1))
    (rig.folder / "loop").symlink_to(".")

    run = await rig.pull()
    assert (run.state, rig.records) == ("failed", numbered(1))
    assert run.errors.keys() == {"a-broken", "b-secret", "c-closed"}
    assert run.errors["a-broken"].startswith("line 2: ")

    (rig.folder / "b-secret").chmod(0o644)
    (rig.folder / "c-closed").chmod(0o755)
    assert (await rig.pull()).state == "succeeded"
    assert rig.records == numbered(3)


async def test_tail_follows_growth_truncation_and_replacement(rig):
    rig.put("log", 'n,note\r\n0,"two\r\nlines"\r\n1,hal')
    async with rig.serving(mode="tail", format="csv") as source:
        await until(lambda: rig.records)
        await polls(source)
        assert rig.records == [{"n": "0", "note": "two\r\nlines"}]
        rig.append("log", "f\r\n")
        await until(lambda: len(rig.records) == 2)
    rig.append("log", "2,after a restart\r\n")
    async with rig.serving(mode="tail", format="csv") as source:
        await until(lambda: len(rig.records) == 3)
        rig.put("log", "n\n3\n")
        await until(lambda: len(rig.records) == 4)
        rig.put("log", "m\n4\n5\n")
        await until(lambda: len(rig.records) == 6)
        await polls(source)
    assert rig.records[1:] == [
        {"n": "1", "note": "half"},
        {"n": "2", "note": "after a restart"},
        *({"n": "3"}, {"m": "4"}, {"m": "5"}),
    ]


async def test_moved_files_are_not_read_again_and_replace_nothing(rig):
    for n in range(2):
        rig.put("a.ndjson", numbered(1, n))
        run = await rig.pull(afterRead={"moveTo": f"{rig.remote}/done/2027"})
        assert run.state == "succeeded"
    assert rig.records == numbered(2)
    assert rig.left == ["done/2027/a-2.ndjson", "done/2027/a.ndjson"]


async def test_a_missing_path_fails_the_run_unless_allowed(rig):
    paths = [f"{rig.remote}/absent/*.csv", f"{rig.remote}/*.csv"]
    failed, allowed = await rig.pull(paths=paths), await rig.pull(paths=paths, allowEmpty=True)
    assert allowed.warnings == [
        f"{rig.remote}/absent does not exist",
        f"{paths[1]} matches no file",
    ]
    assert (failed.state, allowed.state) == ("failed", "succeeded")
    assert "allowEmpty" in failed.error


async def test_an_impostor_or_a_wrong_password_is_refused(rig, tmp_path):
    rig.put("a", numbered(1))
    kind = rig.server.settings()["type"]
    if kind == "sftp":
        wrong, word = {"hostKey": Key(tmp_path / "other").public}, "host key"
    elif kind == "ftps":
        wrong, word = {"caFile": str(write_certificate(tmp_path)[0])}, "certificate"
    else:
        (tmp_path / "password").write_text("wrong")
        wrong, word = {"password": {"file": str(tmp_path / "password")}}, "password"
    run = await rig.pull(**wrong)
    assert (run.state, rig.records) == ("failed", [])
    assert word in run.error
